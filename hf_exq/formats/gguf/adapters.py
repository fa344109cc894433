"""Converts a LoRA's factors to and from a GGUF adapter, which has a pair for each of the base file's tensors."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType

from hf_exq.formats.errors import CheckpointError, unsupported
from hf_exq.formats.gguf import blocks
from hf_exq.formats.gguf.families import architecture_of, tensor_table
from hf_exq.formats.gguf.families.entry import Entry, Kind, inverse
from hf_exq.formats.gguf.file import FLOAT_DTYPES, GgufFile, damaged
from hf_exq.formats.gguf.file_writer import FileWriter
from hf_exq.log import warn_once

FILE_NAME = "adapter.gguf"
_ALPHA, _BASE, _BASE_URL = "adapter.lora.alpha", "hf_exq.base_model", "general.base_model.0.repo_url"
_HUB = "https://huggingface.co/"
_A, _B = ".lora_a", ".lora_b"
_EMBEDDING = "token_embd.weight"
_NEVER_ADAPTED = ("per_layer_token_embd.weight", "per_layer_model_proj.weight")  # llama.cpp ignores their factors.
_ABORTING_IN_GLM = ("attn_output.weight", "ffn_down.weight", "ffn_down_shexp.weight")
# llama.cpp loads factors for these, by architecture, and then does not apply them.
_IGNORED = {
    "deepseek2": ("attn_q", "attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_kv_b", "output"),
    "nemotron_h_moe": ("ffn_latent_down", "ffn_latent_up"),
}
_USE_PEFT = "Use the adapter in PEFT's format"


class Factors(NamedTuple):
    """An update `scale * b @ a` of a weight of [outputs, inputs]. An embedding's tokens count as its outputs."""

    a: torch.Tensor  # [rank, inputs], after an axis of experts if the weight has one
    b: torch.Tensor  # [outputs, rank], likewise
    scale: float

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


def is_adapter(file: GgufFile) -> bool:
    return file.metadata.get("general.type") == "adapter"


def can_be_adapted(entry: Entry) -> bool:
    is_matrix = entry.kind is not Kind.VECTOR and entry.change is None and entry.unit_axis is None
    return is_matrix and entry.is_by_rows and entry.names[0] not in _NEVER_ADAPTED


def _summed(terms: Sequence[Factors], alpha: float) -> Factors:
    """Return the sum of updates as one, whose scale is alpha / rank. Those that share A need no more rank."""
    groups: list[list[Factors]] = []
    for term in terms:
        if same := next((group for group in groups if group[0].a.equal(term.a)), None):
            same.append(term)
        else:
            groups.append([term])
    scale = alpha / sum(group[0].rank for group in groups)
    b = [torch.stack([term.b * (term.scale / scale) for term in group]).sum(0) for group in groups]
    return Factors(torch.cat([group[0].a for group in groups], -2), torch.cat(b, -1), scale)


def _joined_shape(entry: Entry) -> tuple[int, ...]:
    *experts, _, inputs = next(iter(entry.parts.values()))
    return *experts, sum(shape[-2] for shape in entry.parts.values()), inputs


@dataclasses.dataclass(frozen=True)
class GgufAdapter:
    """A LoRA's file, checked as far as that is possible without its base."""

    file: GgufFile

    def __post_init__(self) -> None:
        file, metadata = self.file, self.file.metadata
        if not is_adapter(file):
            raise CheckpointError(f"{file.name} is not an adapter. Name it as the model, or name the adapter's file.")
        if (kind := metadata.get("adapter.type")) != "lora":
            raise unsupported(file.name, f"adapters of the type {kind!r:.40}", _USE_PEFT)
        if metadata.get("adapter.alora.invocation_tokens"):
            raise unsupported(file.name, "aLoRA from GGUF", _USE_PEFT)
        if type(alpha := metadata.get(_ALPHA, 0.0)) not in (int, float) or not math.isfinite(alpha):
            raise damaged(file.path, f"{_ALPHA} is {alpha!r:.40}")
        if not file.tensors:
            raise damaged(file.path, "it has no tensors")
        for name, tensor in file.tensors.items():
            if not name.endswith((_A, _B)):  # llama.cpp skips norms, and so runs another model than was trained.
                raise unsupported(file.name, f"{name}, which is no factor of a LoRA", _USE_PEFT)
            if lost := [name[: -len(_A)] + end for end in (_A, _B) if name[: -len(_A)] + end not in file.tensors]:
                raise damaged(file.path, f"it has {name} without {lost[0]}")
            if len(tensor.shape) < 2:
                raise damaged(file.path, f"{name} is not a matrix")

    @property
    def targets(self) -> list[str]:
        """The names of the base's tensors that it adapts."""
        return [name.removesuffix(_B) for name in self.file.tensors if name.endswith(_B)]

    @property
    def rank(self) -> int:
        """The commonest rank."""
        ranks = [self.file.tensors[name + _B].shape[-1] for name in self.targets]
        return max(sorted(set(ranks)), key=ranks.count)

    @property
    def alpha(self) -> float:
        """The alpha that `read` scales by. The file's may be 0, which means a scale of 1."""
        return self.file.metadata.get(_ALPHA) or float(self.rank)

    @property
    def base_name(self) -> str | None:
        own, url = (self.file.metadata.get(key) for key in (_BASE, _BASE_URL))
        if isinstance(own, str):
            return own
        return url.removeprefix(_HUB) if isinstance(url, str) and url.startswith(_HUB) else None

    def _misfit(self, problem: str) -> CheckpointError:
        remedy = "Load it on the model it was trained on"
        return CheckpointError(f"{self.file.name} does not fit this model: {problem}. {remedy}.")

    def _values(self, name: str) -> torch.Tensor:
        if (tensor := self.file.tensors[name]).type in FLOAT_DTYPES:
            values = self.file.read_floats(name).float()
        else:
            blocks.kind_of(tensor.type, self.file.name, name)
            values = blocks.decode(self.file.read(name).flatten(0, -2), tensor.type).dequantize().view(tensor.shape)
        if not values.isfinite().all():
            raise damaged(self.file.path, f"{name} has values that are not finite")
        return values

    def _pair(self, name: str, shape: tuple[int, ...]) -> Factors:
        *experts, outputs, inputs = shape
        found = [self.file.tensors[name + end].shape for end in (_A, _B)]
        rank = found[1][-1]
        expected = [(*experts, rank, inputs), (*experts, outputs, rank)]
        if found != ([(outputs, rank), (inputs, rank)] if name == _EMBEDDING else expected):
            raise self._misfit(
                f"its factors of {list(found[0])} and {list(found[1])} do not make {name}, {list(shape)}"
            )
        a, b = self._values(name + _A), self._values(name + _B)
        scale = self.alpha / rank if self.file.metadata.get(_ALPHA) else 1.0
        return Factors(b.T, a, scale) if name == _EMBEDDING else Factors(a, b, scale)

    def read(self, config: Any) -> list[tuple[Entry, Factors]]:
        """Return the updates, in the order of `tensor_table`. Each scale is `alpha` / rank."""
        if (stated := self.file.metadata.get("general.architecture")) != (own := architecture_of(config)):
            raise self._misfit(f"it was made for the architecture {stated!r:.40}, and the model is {own!r}")
        as_base = dataclasses.replace(self.file, tensors={name: self.file.tensors[name + _B] for name in self.targets})
        entries = [entry for entry in tensor_table(config, as_base) if can_be_adapted(entry)]
        if lost := sorted(as_base.tensors.keys() - {name for entry in entries for name in entry.names}):
            raise self._misfit(f"the model has no {lost[0]} to adapt")
        updates = []
        for entry in entries:
            terms, start, outputs = [], 0, _joined_shape(entry)[-2]
            for name, shape in entry.parts.items():
                if name in as_base.tensors:
                    a, b, scale = self._pair(name, shape)
                    terms.append(Factors(a, F.pad(b, (0, 0, start, outputs - start - shape[-2])), scale))
                start += shape[-2]
            if terms:
                a, b, scale = _summed(terms, self.alpha)
                rows, inputs = entry.row_order, entry.input_order
                a, b = a if inputs is None else a[..., inputs], b if rows is None else b[..., rows, :]
                updates.append((entry, Factors(a, b, scale)))
        return updates


def _in_file_order(entry: Entry, update: Factors) -> dict[str, Factors]:
    a, b, scale = update
    if (inputs := entry.input_order) is not None:
        a = a[..., inverse(inputs)]
    if (rows := entry.row_order) is not None:  # Of a fused q, k and v, a parameter has only some rows.
        b = b.new_zeros(*_joined_shape(entry)[:-1], update.rank).index_copy_(-2, rows, b)
    pieces = b.split([shape[-2] for shape in entry.parts.values()], -2)
    return {name: Factors(a, piece, scale) for name, piece in zip(entry.parts, pieces, strict=True)}


def write_adapter(
    path: Path, architecture: str, updates: Sequence[tuple[Entry, Factors]], alpha: float, base_name: str | None
) -> None:
    """Write updates that are on the CPU in fp32. A scale other than alpha / rank is folded into its factor."""
    terms: dict[str, list[Factors]] = {}
    for entry, update in updates:
        for name, term in _in_file_order(entry, update).items():
            terms.setdefault(name, []).append(term)
    if architecture.startswith("glm4") and any(name.endswith(_ABORTING_IN_GLM) for name in terms):
        warn_once("llama.cpp b9222 aborts on a LoRA of GLM-4's o_proj or down_proj. If yours does, merge the adapter.")
    if ignored := sorted({name.split(".")[-2] for name in terms}.intersection(_IGNORED.get(architecture, ()))):
        warn_once(f"llama.cpp ignores a LoRA of {', '.join(ignored)} in {architecture}. To run it there, merge it.")
    alpha, tensors = torch.tensor(alpha or 1.0, dtype=torch.float32, device="cpu").item(), {}
    for name, each in terms.items():
        a, b, _ = _summed(each, alpha)
        tensors[name + _A], tensors[name + _B] = (b, a.T) if name == _EMBEDDING else (a, b)
    texts: Mapping[str, str | None] = {
        "general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora", _BASE: base_name,
    }  # fmt: skip
    metadata = {key: GGUFValue(text, GGUFValueType.STRING) for key, text in texts.items() if text}
    metadata[_ALPHA] = GGUFValue(alpha, GGUFValueType.FLOAT32)
    with path.open("wb") as file:
        writer = FileWriter(file, metadata, {name: tensor.shape for name, tensor in tensors.items()})
        for name, tensor in tensors.items():
            writer.add(name, GGMLQuantizationType.F32, tensor)
        writer.finish({})
