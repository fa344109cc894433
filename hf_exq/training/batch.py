"""Turns padded or packed rows into one run of sequences, in which a token is a row and there is no padding."""

import functools
from typing import Any

import numpy as np
import torch

from hf_exq import upstream
from hf_exq.engine.calls.rows import Padding, Positions, read_images, read_mask
from hf_exq.engine.model.family import Family
from hf_exq.engine.model.rotary import Rotary
from hf_exq.log import warn_once
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention import long_runs, sparse
from hf_exq.ops.attention.paged import Heads
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.training.attention import Blocks, Choice, Flash
from hf_exq.ops.training.delta import Segments
from hf_exq.ops.training.hopper_attention import Hopper
from hf_exq.ops.training.rope import Angles

# transformers' collator for packed rows gives these beside position_ids.
PACKING_ARGUMENTS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_HOLES = "the attention mask has padding between tokens"
_NO_FLASH_BACKWARD = range(193, 225)  # Consumer cards have too little shared memory for these head sizes.


def upload(kernels: Library, values: np.ndarray, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Copies integers to the device. The host does not wait for the device."""
    data = values.astype(str(dtype).removeprefix("torch.")).tobytes()
    return kernels.upload(data).view(dtype).view(values.shape)


class Batch:
    def __init__(
        self,
        kernels: Library,
        family: Family,
        rotary: Rotary,
        config: Any,
        shape: torch.Size,
        arguments: dict[str, Any],
    ) -> None:
        """`arguments` are those of the body's forward."""
        self._kernels, self._rotary, self.shape = kernels, rotary, shape
        mask, token_types = arguments.get("attention_mask"), None
        if isinstance(mask, Padding):
            mask, token_types = mask.mask, mask.token_types
        self._firsts, self._ends = (np.array(each)[:, None] for each in read_mask(mask, shape[0], shape[1], _HOLES))
        columns = np.arange(shape[1])
        is_token = (self._firsts <= columns) & (columns < self._ends)
        self.tokens = int(is_token.sum())
        if not self.tokens:
            raise Unsupported("the batch is all padding")
        self._places = None if is_token.all() else upload(kernels, np.flatnonzero(is_token))

        positions = Positions.read(arguments.get("position_ids"), shape[0], range(shape[1]), rotary.has_axes)
        starts = columns == self._firsts
        is_flash = "flash" in (upstream.attention_implementation(config) or "")
        if positions.text and (mask is None or (is_flash and self._places is None)):  # This is transformers' rule.
            starts[:, 1:] |= np.diff(positions.text) != 1
        if (bounds := arguments.get("cu_seq_lens_q")) is not None:
            starts |= np.isin(np.arange(is_token.size), bounds.cpu()).reshape(shape)
        self._bounds = np.append(np.flatnonzero(starts[is_token]), self.tokens)
        self.longest = int(np.diff(self._bounds).max())

        self._positions = upload(kernels, _with_axes(positions)[is_token], torch.int32)
        if rotary.steady_length() != torch.inf:
            rotary.adapt(self._positions.float(), positions.last())
        self._tables = rotary.tables(kernels.device)
        rule = family.images
        self._images = read_images(token_types, rule.types(config) if rule else (), shape[0], range(shape[1]))
        self._image_overrides_window = bool(rule and rule.overrides_window)
        self._angles: dict[Any, Angles] = {}
        self._attentions: dict[Any, Hopper | Flash | Blocks] = {}

    def require_computed(self, scored: np.ndarray) -> None:
        """Refuses a loss on padding. Left padding's last column may predict the first token, as collators have it."""
        columns = np.arange(self.shape[1])
        if (scored & ((columns < self._firsts - 1) | (columns >= self._ends))).any():
            raise Unsupported("the labels score padding; set them to -100 there")

    def without_padding(self, x: torch.Tensor) -> torch.Tensor:
        """Turns [rows, columns, width] into [tokens, width]."""
        return x.flatten(0, 1) if self._places is None else x.flatten(0, 1).index_select(0, self._places)

    def with_padding(self, x: torch.Tensor) -> torch.Tensor:
        """The inverse of `without_padding`, with zeros for the padding."""
        if self._places is not None:
            x = x.new_zeros(self.shape[0] * self.shape[1], x.shape[1]).index_copy_(0, self._places, x)
        return x.unflatten(0, self.shape)

    def angles(self, heads: Heads) -> Angles:
        key = heads.rope, heads.size, heads.variant.pairs
        if key not in self._angles:
            self._angles[key] = Angles.of(heads, self._positions, *self._tables[heads.rope])
        return self._angles[key]

    @functools.cached_property
    def segments(self) -> Segments:
        return Segments.of(self._kernels, self._bounds)

    def choose(self, projected: torch.Tensor, indexer: sparse.Indexer, heads: Heads) -> Choice:
        """Runs an indexer on the output of its projection."""
        queue, lengths = Queue(self._kernels), np.diff(self._bounds).tolist()
        rope = self._positions.T, *self._tables[heads.rope]
        return Choice(sparse.choose_without_cache(queue, projected, indexer, heads, lengths, *rope), indexer.group)

    @functools.cached_property
    def _causal_blocks(self) -> Blocks:
        return self._blocks(None, False)

    def attention(self, heads: Heads, choice: Choice | None = None) -> Hopper | Flash | Blocks:
        if choice is not None:
            return self._causal_blocks._replace(choice=choice)
        has_images = heads.variant.sees_images and any(self._images)
        key = heads.window, heads.size, heads.variant.soft_cap, has_images
        if key not in self._attentions:
            if Hopper.takes(self._kernels, heads) and not has_images:
                self._attentions[key] = Hopper(self._kernels, self._bounds)
            elif reason := self._why_not_flash(heads, has_images):
                warn_once(f"training computes attention in blocks, which is slower, because {reason}.")
                self._attentions[key] = self._blocks(heads.window, has_images)
            else:
                self._attentions[key] = Flash.of(self._kernels, self._bounds)
        return self._attentions[key]

    def _why_not_flash(self, heads: Heads, has_images: bool) -> str | None:
        if not long_runs.is_available(Queue(self._kernels)):
            return "FlashAttention does not run on this card"
        if not heads.takes_long_runs or heads.size in _NO_FLASH_BACKWARD:
            return "FlashAttention takes no soft cap, and no heads of this size"
        return "the tokens of an image see each other" if has_images else None

    def _blocks(self, window: int | None, has_images: bool) -> Blocks:
        ends = np.arange(1, self.tokens + 1)
        firsts = self._bounds[:-1].repeat(np.diff(self._bounds))
        firsts = firsts if window is None else np.maximum(firsts, ends - window)
        offset = 0  # how many tokens the rows before have
        for images, first, end in zip(self._images, self._firsts[:, 0], self._ends[:, 0], strict=True):
            for image in images if has_images else ():
                own = slice(offset + max(image.start, first) - first, offset + max(min(image.stop, end) - first, 0))
                ends[own] = np.minimum(own.stop, self._bounds[self._bounds.searchsorted(ends[own])])
                if self._image_overrides_window:
                    firsts[own] = np.minimum(firsts[own], own.start)
            offset += end - first
        return Blocks(self._kernels, firsts, ends, upload(self._kernels, np.stack([firsts, ends])))


def _with_axes(positions: Positions) -> np.ndarray:
    """Returns [rows, columns, 1] positions, or [rows, columns, 3] if any token has a height and a width."""
    rope = np.array([np.arange(row.start, row.stop) if isinstance(row, range) else row for row in positions.rope])
    if not any(positions.spatial):
        return rope[..., None]
    axes = np.stack([rope] * 3, axis=2)
    for row, spatial in enumerate(positions.spatial):
        if spatial:
            axes[row, :, 1:] = spatial
    return axes
