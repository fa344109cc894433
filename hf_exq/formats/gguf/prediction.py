"""Qwen's prediction layer, which a GGUF file has as one more block, to and from a checkpoint's `mtp.*` tensors."""

import copy
import dataclasses
import mmap
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from gguf import GGUFValue

from hf_exq.formats.gguf.block_types import BLOCK_TYPES
from hf_exq.formats.gguf.families import Entry, read_config
from hf_exq.formats.gguf.families.registry import family_of
from hf_exq.formats.gguf.families.settings import FULL
from hf_exq.formats.gguf.families.tensors import Tensors
from hf_exq.formats.gguf.file import FLOAT_DTYPES, GgufFile, GgufTensor
from hf_exq.formats.gguf.parameters import GgufParameter
from hf_exq.log import warn_once

_JOINED = "mtp.fc.weight"
_HALVES = ("mtp.fc_embedding.weight", "mtp.fc_hidden.weight")  # Qwen4's checkpoints split its inputs.
_KEY = "nextn_predict_layers"


def _table(config: Any, stored: Container[str] | None) -> list[Entry]:
    """Returns the layer's entries, or none for a family whose prediction layer is not run."""
    family, index, longer = family_of(config), config.num_hidden_layers, copy.copy(config)
    if not family.prediction:
        return []
    longer.layer_types = [*config.layer_types, FULL]
    entries = []
    for describe, prefix in ((family.layer, "mtp.layers.0."), (family.prediction, "mtp.")):
        describe(tensors := Tensors(longer, index, stored, family.norm_change))
        names = (prefix + entry.parameter.removeprefix(f"model.layers.{index}.") for entry in tensors.entries)
        entries += [dataclasses.replace(each, parameter=n) for each, n in zip(tensors.entries, names, strict=True)]
    return entries


def _mapped(tensor: GgufTensor) -> torch.Tensor:
    """Returns bytes that take no memory until they are read, and outlast the file's deletion."""
    skipped = tensor.offset % mmap.ALLOCATIONGRANULARITY
    with tensor.path.open("rb") as file:
        memory = mmap.mmap(
            file.fileno(), skipped + tensor.nbytes, access=mmap.ACCESS_COPY, offset=tensor.offset - skipped
        )
    return torch.frombuffer(memory, dtype=torch.uint8, offset=skipped).view(tensor.byte_shape)


class StoredPrediction(Mapping[str, torch.Tensor]):
    """A file's prediction layer, under a checkpoint's names. Each access decodes to bf16, or a norm to fp32."""

    def __init__(self, parameters: Mapping[str, GgufParameter], is_split: bool) -> None:
        self._parameters = parameters
        self._bytes = {part: _mapped(part) for each in parameters.values() for part in each.parts}
        self._names = [each for name in parameters for each in (_HALVES if is_split and name == _JOINED else [name])]

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._names:
            raise KeyError(name)
        if name in _HALVES:
            return self._decoded(_JOINED).chunk(2, 1)[_HALVES.index(name)].contiguous()
        return self._decoded(name)

    def _decoded(self, name: str) -> torch.Tensor:
        parameter = self._parameters[name]
        if len(shape := parameter.entry.shape) == 1:
            return parameter.read_dense(self._fetch).float().clone()
        values = torch.empty(shape, dtype=torch.bfloat16, device="cpu")
        for run in range(shape[0]) if len(shape) == 3 else (...,):  # One expert at a time takes little memory.
            values[run] = parameter.read_dense(self._fetch, run)
        return values

    def _fetch(self, run: GgufTensor) -> torch.Tensor:
        whole = next(
            each for each in self._bytes if each.path == run.path and 0 <= run.offset - each.offset < each.nbytes
        )
        return self._bytes[whole].view(-1)[run.offset - whole.offset :][: run.nbytes].view(run.byte_shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __deepcopy__(self, memo: Any) -> "StoredPrediction":
        return self

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _fits(file: GgufFile, name: str, shape: tuple[int, ...]) -> bool:
    if (tensor := file.tensors.get(name)) is None or not (tensor.type in FLOAT_DTYPES or tensor.type in BLOCK_TYPES):
        return False
    return (1,) * (len(shape) - len(tensor.shape)) + tensor.shape == shape


def read_prediction(file: GgufFile) -> Mapping[str, torch.Tensor]:
    """Returns the first prediction layer's tensors, if the file has one that the engine can draft with."""
    if not file.metadata.get(f"{file.metadata['general.architecture']}.{_KEY}"):
        return {}
    table = _table(config := read_config(file), file.tensors)
    if lost := [name for entry in table for name, shape in entry.parts.items() if not _fits(file, name, shape)]:
        warn_once(f"the prediction layer of {file.name} is left out, as {lost[0]} is missing or of another kind.")
        return {}
    parameters = {entry.parameter: GgufParameter(file, entry) for entry in table}
    return StoredPrediction(parameters, hasattr(config, "hc_count")) if table else {}


def with_one_more_block(metadata: Mapping[str, GGUFValue]) -> dict[str, GGUFValue]:
    """Returns the keys that change when a prediction layer is added to a Qwen4's file."""
    prefix = metadata["general.architecture"].value
    count, recurrent, ratios = (
        f"{prefix}.{key}" for key in ("block_count", "attention.recurrent_layers", "attention.compress_ratios")
    )
    values = {
        count: metadata[count].value + 1,
        recurrent: [*metadata[recurrent].value, False],
        ratios: [*metadata[ratios].value, max(metadata[ratios].value)],
    }
    changed = {key: dataclasses.replace(metadata[key], value=value) for key, value in values.items()}
    return changed | {f"{prefix}.{_KEY}": dataclasses.replace(metadata[count], value=1)}


def _parameter(tensors: Mapping[str, torch.Tensor], entry: Entry) -> torch.Tensor:
    """Returns a parameter, which a checkpoint may have in halves, or for one expert at a time."""
    module, _, name = entry.parameter.rpartition(".")
    if entry.parameter in tensors:
        return tensors[entry.parameter]
    if entry.parameter == _JOINED:
        return torch.cat([tensors[half] for half in _HALVES], 1)
    roles = ("gate", "up") if name == "gate_up_proj" else ("down",)
    experts = ([tensors[f"{module}.{at}.{role}_proj.weight"] for role in roles] for at in range(entry.shape[0]))
    return torch.stack([torch.cat(each) for each in experts])


def prediction_to_write(config: Any, tensors: Mapping[str, torch.Tensor]) -> list[tuple[Entry, torch.Tensor]]:
    """Returns a checkpoint's prediction layer by entry, or nothing if the file is to be without it."""
    if not (tensors and family_of(config).writes_prediction):
        return []
    try:
        found = [(entry, _parameter(tensors, entry)) for entry in _table(config, None)]
    except KeyError:
        return []
    return found if all(values.shape == entry.shape for entry, values in found) else []
