"""Reads a checkpoint's tensors as they are needed."""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from hf_exq.formats.gguf.file import GgufTensor
from hf_exq.formats.module import PackedModule
from hf_exq.formats.packed import PackedWeight
from hf_exq.formats.readers import registry
from hf_exq.loading.files import bulk
from hf_exq.loading.files.repository import Checkpoint


class TensorSlice(NamedTuple):
    """A dense weight in the checkpoint: a whole tensor, or one expert's rows of a stack."""

    key: str
    rows: Any = ...


class TensorReader(ExitStack):
    """Reads tensors by key. `state` is transformers' state dict, which saves loading pickled files a second time."""

    def __init__(self, checkpoint: Checkpoint, state: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.index, self.settings = checkpoint.index, checkpoint.settings
        others = ((key, info.file) for key, info in self.index.items() if not info.gguf)
        pickles = {key: file for key, file in others if file.suffix != ".safetensors"}
        state = state or ChainMap(*(load_state_dict(str(file)) for file in set(pickles.values())))
        self.pickled = {key: state[key] for key in pickles if key in state}
        self.files: dict[Path, Any] = {}
        self.latest: dict[Any, Any] = {}  # the last conversion's result, which the next layer may need too
        self.callback(self.latest.clear)
        self._bulk: bulk.BulkReader | None = None

    def read(self, key: str, rows: Any = ...) -> torch.Tensor:
        path = self.index[key].file
        if parameter := self.index[key].gguf:
            if not isinstance(rows, tuple):
                return parameter.read_dense(self.fetcher("cpu"), rows)
            values = parameter.read_dense(self.fetcher("cpu"), rows[0])
            return values[rows[1:] if isinstance(rows[0], int) else (slice(None), *rows[1:])]
        if key in self.pickled:
            return self.pickled[key][rows].detach()
        if rows is not ...:  # Without a memory map, reading a slice would read the whole tensor.
            return self._bulk_reader().mapped(key, self.index[key])[rows].clone()
        if path not in self.files:
            self.callback(self.files.pop, path)  # Calibration enters the reader again, and must reopen the file.
            # Pages read through a memory map would stay resident, adding up to the whole dense model.
            self.files[path] = self.enter_context(safe_open(path, "pt", backend="pread"))
        return self.files[path].get_tensor(key)

    def stack(self, keys: Sequence[str], device: Any) -> torch.Tensor:
        """Read tensors of one shape into one stacked tensor on `device`."""
        tensors = [(key, self.index[key]) for key in keys]
        if tensors[0][1].gguf:
            parts = [info.gguf.read_dense(self.fetcher(device)) for _, info in tensors]
        elif not bulk.IS_AVAILABLE or self.pickled or len({info.dtype for _, info in tensors}) > 1:
            parts = [self.read(key).to(device) for key in keys]
        else:
            return self._bulk_reader().stack(tensors, device)
        return torch.stack(parts) if len(parts) > 1 else parts[0][None]

    def fetcher(self, device: Any) -> Callable[[GgufTensor], torch.Tensor]:
        """Return a function that reads a GGUF tensor's bytes to `device`."""
        if not bulk.IS_AVAILABLE:
            return lambda tensor: tensor.read().to(device)
        return functools.partial(self._bulk_reader().fetch, device=device)

    def _bulk_reader(self) -> bulk.BulkReader:
        if self._bulk is None:
            self.callback(setattr, self, "_bulk", None)
            self._bulk = self.enter_context(bulk.BulkReader())
        return self._bulk

    def unpack(self, module: PackedModule, device: Any, with_codes: bool = True) -> PackedWeight:
        if module.gguf:  # Its codes lie between its scales, so they are read in any case.
            return module.gguf.read_packed(self.fetcher(device))
        codes = registry.codes_suffix(module)
        tensors = {each: self.read(f"{module.name}.{each}").to(device) for each in module.tensors if each != codes}
        if with_codes:
            tensors[codes] = self.stack([f"{module.name}.{codes}"], device)[0]
        else:
            tensors[codes] = torch.empty(module.tensors[codes].shape, dtype=module.tensors[codes].dtype, device="meta")
        return self.decode(module, tensors)

    def decode(self, module: PackedModule, tensors: Mapping[str, torch.Tensor]) -> PackedWeight:
        """Unpack tensors with the reader's settings, which may have been corrected since the module was described."""
        if self.settings and module.settings is not self.settings:
            module = dataclasses.replace(module, settings=self.settings)
        return registry.read(module, tensors)
