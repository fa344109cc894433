"""Read a checkpoint's tensors one at a time."""

from collections import ChainMap
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from hf_exq.formats import dialects
from hf_exq.formats.module import PackedModule
from hf_exq.formats.packed import PackedWeight
from hf_exq.loading.repository import Checkpoint


class TensorSlice(NamedTuple):
    """A dense weight in the checkpoint: a whole tensor, or one expert's rows of a stack."""

    key: str
    rows: Any = ...


class TensorReader(ExitStack):
    """`state` is transformers' view of the checkpoint: lazy for safetensors, loaded or mapped for the rest."""

    def __init__(self, checkpoint: Checkpoint, state: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.index = checkpoint.index
        pickles = {key: info.file for key, info in self.index.items() if info.file.suffix != ".safetensors"}
        state = state or ChainMap(*(load_state_dict(str(file)) for file in set(pickles.values())))
        self.pickled = {key: state[key] for key in pickles if key in state}
        self.files: dict[Path, Any] = {}
        self.latest: dict[Any, Any] = {}  # one result that took long to make, and that the next layer may need too
        self.callback(self.latest.clear)

    def read(self, key: str, rows: Any = ...) -> torch.Tensor:
        path = self.index[key].file
        if key in self.pickled:
            return self.pickled[key][rows].detach()
        if rows is not ...:  # without a map, a slice costs the whole tensor
            with safe_open(path, "pt") as mapped:
                return mapped.get_slice(key)[rows].clone()
        if path not in self.files:
            self.callback(self.files.pop, path)  # calibration enters the loader a second time
            # Pages read through a memory map would stay resident, adding up to the whole dense model.
            self.files[path] = self.enter_context(safe_open(path, "pt", backend="pread"))
        return self.files[path].get_tensor(key)

    def unpack(self, module: PackedModule, device: Any, with_codes: bool = True) -> PackedWeight:
        tensors = {
            suffix: self.read(f"{module.name}.{suffix}").to(device)
            if with_codes or suffix != dialects.codes_suffix(module)
            else torch.empty(info.shape, dtype=info.dtype, device="meta")
            for suffix, info in module.tensors.items()
        }
        return dialects.read(module, tensors)
