"""Carry out a plan: read each layer's tensors, and repack or quantize them on the device it goes to."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.integrations.accelerate import expand_device_map
from transformers.utils.logging import tqdm

from hf_exq.formats import dialects
from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.module import PackedModule
from hf_exq.formats.packed import PackedWeight
from hf_exq.integration.experts import Part
from hf_exq.integration.plan import Plan
from hf_exq.nn.linear import QuantLinear
from hf_exq.ops.layout import to_kernel
from hf_exq.quantize.rounding import round_to_nearest


class Loader(ExitStack):
    """`state` is transformers' view of the checkpoint: lazy for safetensors, loaded or mapped for the rest."""

    def __init__(self, plan: Plan, state: Mapping[str, Any]) -> None:
        super().__init__()
        self.plan = plan
        index = plan.checkpoint.index
        self.pickled = {key: state[key] for key in state if key in index and index[key].file.suffix != ".safetensors"}
        self.files: dict[Path, Any] = {}

    def read(self, key: str, rows: Any = ...) -> torch.Tensor:
        path = self.plan.checkpoint.index[key].file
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

    def dense_weight(self, name: str) -> torch.Tensor:
        """The [out, in] weight that a layer is quantized from."""
        source: Any = self.plan.quantized[name]
        weight = self.read(*source)
        return weight.T if name in self.plan.transposed else weight

    def unpack(self, module: PackedModule, device: Any) -> PackedWeight:
        tensors = {suffix: self.read(f"{module.name}.{suffix}").to(device) for suffix in module.tensors}
        return dialects.read(module, tensors)

    def other_tensors(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What is left for transformers to load."""
        ours = set(self.plan.extra_biases.values())
        for source in (self.plan.quantized | self.plan.dense).values():
            ours.update(
                [source.key] if isinstance(source, Part) else (f"{source.name}.{end}" for end in source.tensors)
            )
        return {key: value for key, value in state.items() if key in self.plan.checkpoint.index and key not in ours}

    def fill(self, model: Any, device_map: dict[str, Any] | None) -> list[str]:
        """Load the planned layers. Returns the names of their parameters."""
        keys = [f"{name}.weight" for name in self.plan.dense] + [f"{name}.qweight" for name in self.plan.quantized]
        devices = {key.rpartition(".")[0]: device for key, device in expand_device_map(device_map, keys).items()}
        for name, source in self.plan.dense.items():
            module = model.get_submodule(name)
            weight = self.read(*source) if isinstance(source, Part) else self.unpack(source, "cpu").dequantize()
            module.weight = nn.Parameter(weight.to(devices[name], module.weight.dtype, copy=True))
            module.weight._is_hf_initialized = True
        # Largest first: a layer's working memory then fits in the room that later layers will take.
        layers = {name: model.get_submodule(name) for name in self.plan.quantized}
        for name in tqdm(sorted(layers, key=lambda name: -layers[name].qweight.numel()), desc="Packing layers"):
            self._fill_layer(name, layers[name], devices[name])
        return keys

    def _fill_layer(self, name: str, layer: QuantLinear, device: Any) -> None:
        source = self.plan.quantized[name]
        if isinstance(source, PackedModule):
            packed = self.unpack(source, device)
        else:
            try:
                packed = round_to_nearest(
                    self.dense_weight(name).to(device), layer.layout.bits, layer.layout.group_size
                )
            except ValueError as error:
                file = self.plan.checkpoint.index[source.key].file
                raise CheckpointError(f"{file}: tensor {source.key} cannot be quantized: {error}") from error
        layer.set_kernel_weight(to_kernel(packed))
        # AutoGPTQ stores zeros for layers that have no bias. Anything else there is part of the layer.
        if (key := self.plan.extra_biases.get(name)) and (bias := self.read(key)).any():
            if not bias.isfinite().all():
                file = self.plan.checkpoint.index[key].file
                raise CheckpointError(f"{file}: tensor {key} has values that are not finite. Download it again.")
            layer.bias = nn.Parameter(bias.to(device, layer.compute_dtype))
