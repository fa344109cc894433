"""Decides what a step keeps, recomputes and moves to the host, and gives up more whenever memory runs out."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

from hf_exq.engine.model.mixers.delta import DeltaNet
from hf_exq.engine.model.mixers.sparse import SparseAttention
from hf_exq.engine.model.parts import Projection
from hf_exq.log import warn_once
from hf_exq.ops.experts.matmul import GatedExperts
from hf_exq.ops.launch import lending
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.memory import allowed_of
from hf_exq.ops.linear.matmul import DENSE_SLICE_BYTES
from hf_exq.ops.training.attention import BLOCK_SCORES
from hf_exq.training.layers import Layer, walk
from hf_exq.training.offload import Checkpoint
from hf_exq.training.parts import ngrams

Result = TypeVar("Result")

KEPT_SHARE = 0.6  # the share of the spare memory that may hold activations, which could be recomputed
CHECKPOINT_SHARE = 0.8  # the share that may hold the blocks' inputs, which could be on the host
CHUNK_SHARE = 0.25  # the share of the free memory that a feed-forward works in
HOST_SHARE = 0.7  # the share of the host's available memory that may be pinned
FEWEST_CHUNK_TOKENS = 512


class _Sizes(NamedTuple):
    """Estimates of a block's bytes, on the high side. All but the last are for each token."""

    kept: int
    mixer: int  # at the peak of its backward, like the next
    feed_forward: int
    scratch: int  # dense copies of weights, or whatever else is computed in pieces of a fixed size

    @classmethod
    def of(cls, block: Any) -> "_Sizes":
        def widths(part: Any) -> int:
            projections = [each.parts for each in walk(part) if isinstance(each, Projection)]
            return sum(
                own[0].weight.layout.in_features + sum(each.weight.layout[1] for each in own) for own in projections
            )

        mixer, feed_forward = widths(block.mixer), widths((block.feed_forward, block.layer_input))
        kept, scratch, dense = mixer + feed_forward, 0, DENSE_SLICE_BYTES
        if isinstance(block.mixer, DeltaNet):
            values = block.mixer.output.parts[0].weight.layout.in_features
            kept, scratch = kept + 3 * values, 8 * values
        if isinstance(experts := getattr(block.feed_forward, "experts", None), GatedExperts):
            records, _, (inner, hidden, *_) = experts.down.stacks[0].weight
            k = block.feed_forward.rule.k
            kept += 3 * hidden + k * (2 * inner + hidden)
            feed_forward += 3 * hidden + 4 * k * (inner + hidden)
            dense = max(dense, 2 * len(records) * inner * hidden)
        if isinstance(block.mixer, SparseAttention):
            dense = max(dense, 12 * BLOCK_SCORES)  # A score and its gradient are there in fp32 and in 16 bits.
        if block.ngrams:
            dense = max(dense, ngrams.SCRATCH_BYTES)
        # A mix keeps the streams, their norm and its gates, which is about what its projections read and write.
        before, after = widths((block.ngrams, block.mixer_norm)), widths(block.feed_forward_norm)
        kept, scratch, feed_forward = kept + before + after, scratch + 2 * before, feed_forward + after
        return cls(2 * kept, 7 * mixer + 2 * scratch, 3 * feed_forward, dense)


class Plan(NamedTuple):
    kept: int  # how many of the last blocks keep their activations
    offloaded: int  # how many of the first blocks have their inputs on the host
    chunk: int  # the most tokens that a feed-forward takes at once, unless it keeps its activations


class Held:
    """What one block's forward leaves for its backward."""

    def __init__(self, checkpoint: Checkpoint, keeps: bool, chunk: int) -> None:
        self.checkpoint, self.keeps, self.chunk = checkpoint, keeps, chunk
        self.kept: Any = None  # Without this, the backward starts again from the checkpoint.


class Memory:
    def __init__(self, kernels: Library, blocks: Sequence[Layer], caches: Iterable[lending.Loan]) -> None:
        self._caches = weakref.WeakSet(caches)  # those of the model's experts
        self._kernels, self._stream, self._count = kernels, kernels.new_stream(), len(blocks)
        self._sizes = _Sizes(*map(max, zip(*(_Sizes.of(block.part) for block in blocks), strict=True)))
        self._gradient_bytes = sum(each.nbytes for block in blocks for each in block.trained)
        self._held: weakref.WeakSet[Held] = weakref.WeakSet()  # of every forward whose backward is still to come
        self._caution = 1.0  # It halves at each shortage, so that later steps do not meet the same one.
        self._prefetches = True

    def plan(self, tokens: int, width: int, is_checkpointed: bool, reserve: int) -> Plan:
        """`reserve` is what the caller needs between the forward and the backward."""
        each = 2 * tokens * width
        if not is_checkpointed and self._caution == 1:
            plan = Plan(self._count, 0, tokens)
        else:
            plan = self._fitted(tokens, each, reserve)
        held = (self._count - plan.offloaded) * each + plan.kept * tokens * self._sizes.kept
        # An optimizer's first step allocates its state, at up to three times the gradients' size.
        need = max(held + self._working(tokens, plan.chunk, reserve), 4 * self._gradient_bytes)
        lending.start_step(self._kernels.device, need)
        return plan

    def _working(self, tokens: int, chunk: int, reserve: int) -> int:
        """Returns the most bytes that a step needs beside what its blocks hold."""
        sizes = self._sizes
        return max(tokens * sizes.mixer + chunk * sizes.feed_forward + sizes.scratch + self._gradient_bytes, reserve)

    def _fitted(self, tokens: int, each: int, reserve: int) -> Plan:
        """`each` is the size of one block's input."""
        sizes, device = self._sizes, self._kernels.device
        free = room = lending.room(device, self._caches)
        if free is None:
            free = self._kernels.free_bytes()
            free = allowed_of(free, device)
        for_chunk = CHUNK_SHARE * free
        if room is not None:  # Each chunk fetches the pinned experts again, which costs more than offloading does.
            for_chunk = max(for_chunk, free - self._working(tokens, 0, 0) - 2 * each)
        most = max(FEWEST_CHUNK_TOKENS, int(self._caution * for_chunk) // sizes.feed_forward)
        chunk = -(-tokens // -(-tokens // most))  # The chunks are of equal size.
        spare = max(0, free - self._working(tokens, chunk, reserve)) * self._caution
        kept = int(max(0, spare - self._count * each) * KEPT_SHARE) // (tokens * sizes.kept)
        kept = min(kept, self._count) if room is None else 0  # Cached experts save more time than kept activations.
        offloaded = max(0, self._count - 1 - int(spare * CHECKPOINT_SHARE) // each)
        return Plan(kept, offloaded and min(offloaded, _host_room() // each), chunk)

    def hold(self, hidden: torch.Tensor, keeps: bool, chunk: int) -> Held:
        self._held.add(held := Held(Checkpoint(self._kernels, self._stream, hidden), keeps, chunk))
        return held

    def prefetch(self, held: Held) -> None:
        """Starts to bring back a block's input, unless there has been no room for a second one."""
        try:
            if self._prefetches:
                held.checkpoint.prefetch()
        except torch.OutOfMemoryError:
            self._prefetches = False

    def retrying(self, attempt: Callable[[], Result], own: Held | None = None) -> Result:
        """Returns the result of `attempt`, which is repeated while memory runs out and more can be given up."""
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                if not self._give_up_more(own):
                    raise
            self._caution /= 2

    def _give_up_more(self, own: Held | None) -> bool:
        if lending.recall(self._kernels.device):
            return True
        everyone = list(self._held)
        if any(held.keeps for held in everyone):
            warn_once("training ran short of memory, so it recomputes more of each step, which is slower.")
            for held in everyone:
                held.keeps, held.kept = False, None
            return True
        others = [held.checkpoint for held in everyone if held is not own and held.checkpoint.device_bytes]
        if others and sum(each.device_bytes for each in others) <= _host_room():
            warn_once("training ran short of memory, so it moves the layers' inputs to the host, which is slower.")
            for checkpoint in others:
                checkpoint.offload()
                checkpoint.settle()
            return True
        if own is None or own.chunk <= FEWEST_CHUNK_TOKENS:
            return False
        warn_once("training ran short of memory, so it works in smaller chunks, which is slower.")
        self._prefetches = False
        for held in everyone:
            held.chunk = max(FEWEST_CHUNK_TOKENS, held.chunk // 2)
        return True


def _host_room() -> int:
    return int(HOST_SHARE * psutil.virtual_memory().available)
