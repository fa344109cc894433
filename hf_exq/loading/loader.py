"""Carry out a plan: read each layer's tensors, and repack or quantize them on the device it goes to."""

from collections import ChainMap
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.integrations.accelerate import expand_device_map
from transformers.modeling_utils import load_state_dict

from hf_exq.formats import dialects
from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.module import Origin, PackedModule
from hf_exq.formats.packed import PackedWeight
from hf_exq.loading.experts import TensorSlice
from hf_exq.loading.placement import DiskIndex
from hf_exq.loading.plan import Plan
from hf_exq.loading.unused import unused_tensor
from hf_exq.nn.linear import QuantLinear
from hf_exq.nn.sharded import ShardedLinear
from hf_exq.nn.state import LAYOUT_KEY
from hf_exq.ops.layout import KernelWeight, arrange, to_kernel
from hf_exq.parallel.sharding import install_share, own_part, share_activation_scales, share_orders
from hf_exq.quantize.rounding import round_to_nearest, round_to_nf4


class Loader(ExitStack):
    """`state` is transformers' view of the checkpoint: lazy for safetensors, loaded or mapped for the rest."""

    def __init__(self, plan: Plan, state: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.plan = plan
        pickles = {key: info.file for key, info in plan.checkpoint.index.items() if info.file.suffix != ".safetensors"}
        state = state or ChainMap(*(load_state_dict(str(file)) for file in set(pickles.values())))
        self.pickled = {key: state[key] for key in pickles if key in state}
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

    def unpack(self, module: PackedModule, device: Any, with_codes: bool = True) -> PackedWeight:
        tensors = {
            suffix: self.read(f"{module.name}.{suffix}").to(device)
            if with_codes or suffix != dialects.codes_suffix(module)
            else torch.empty(info.shape, dtype=info.dtype, device="meta")
            for suffix, info in module.tensors.items()
        }
        return dialects.read(module, tensors)

    def origins(self) -> dict[str, Origin]:
        """Of the float layers, which are saved in the format that they were read from."""
        return {
            name: Origin(
                source, {each: self.read(f"{source.name}.{each}").clone() for each in dialects.kept_suffixes(source)}
            )
            for name, source in self.plan.quantized.items()
            if isinstance(source, PackedModule) and source.encoding
        }

    def measure(self, model: Any) -> None:
        """Give each placeholder its exact size, which depends on the group map, the scales and the zero points."""
        for name, source in self.plan.quantized.items():
            if isinstance(source, PackedModule):
                layout, order = arrange(self.unpack(source, "cpu", with_codes=False))
                layer = model.get_submodule(name)
                layer.set_kernel_weight(KernelWeight.placeholder(layout, order is not None))
                self._add_extra_bias(name, layer, "meta")

    def other_tensors(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What is left for transformers to load."""
        ours = self.plan.keys.union(self.plan.unused_biases)
        return {key: value for key, value in state.items() if key in self.plan.checkpoint.index and key not in ours}

    def fill(self, model: Any, device_map: dict[str, Any] | None, disk: DiskIndex | None) -> list[str]:
        """Load the planned layers. Returns the names of their state."""
        self._check_values()
        devices = places(self.plan, device_map)
        keys = [f"{name}.{LAYOUT_KEY}" for name in self.plan.quantized]
        for name in [*self.plan.dense, *packing_order(model, self.plan, devices)]:
            module, device = model.get_submodule(name), "cpu" if devices[name] == "disk" else devices[name]
            (self._fill_layer if name in self.plan.quantized else self._fill_dense)(name, module, device)
            keys += [key for key, _ in module.named_parameters(name) if not key.endswith(".bias")]
            if disk is not None and devices[name] == "disk":
                disk.take(name, module)
        share_orders(model)
        share_activation_scales(model)
        return keys + [f"{name}.bias" for name in self.plan.extra_biases]

    def _check_values(self) -> None:
        for key in self.plan.unused_biases:
            if self.read(key).any():
                raise unused_tensor(self.plan.checkpoint, key)
        for key in self.plan.activation_scales:
            if not ((scales := self.read(key)).isfinite() & (scales != 0)).all():
                file = self.plan.checkpoint.index[key].file
                raise CheckpointError(f"{file}: tensor {key} has divisors that are 0 or not finite. Download it again.")

    def _fill_dense(self, name: str, module: Any, device: Any) -> None:
        source = self.plan.dense[name]
        weight = self.read(*source) if isinstance(source, TensorSlice) else self.unpack(source, "cpu").dequantize()
        module.weight = nn.Parameter(own_part(weight, module.weight, device))
        module.weight._is_hf_initialized = True

    def _fill_layer(self, name: str, layer: QuantLinear, device: Any) -> None:
        packed = self._packed(name, layer, "cpu" if name in self.plan.packed_on_host else device)
        self._add_extra_bias(name, layer, device)
        if isinstance(layer, ShardedLinear):
            install_share(layer, packed)
        else:
            layer.set_kernel_weight(to_kernel(packed).to(device))

    def _packed(self, name: str, layer: QuantLinear, device: Any) -> PackedWeight:
        source = self.plan.quantized[name]
        if isinstance(source, PackedModule):
            return self.unpack(source, device)
        layout = layer.share.whole if isinstance(layer, ShardedLinear) else layer.layout
        try:
            weight = self.dense_weight(name).to(device)
            if layout.encoding:  # bitsandbytes sees a weight in the model's dtype
                return round_to_nf4(weight.to(layer.compute_dtype))
            return round_to_nearest(weight, layout.bits, layout.group_size, symmetric=not layout.has_zeros)
        except ValueError as error:
            file = self.plan.checkpoint.index[source.key].file
            raise CheckpointError(f"{file}: tensor {source.key} cannot be quantized: {error}") from error

    def _add_extra_bias(self, name: str, layer: QuantLinear, device: Any) -> None:
        """AutoGPTQ stores zeros for layers that have no bias. Anything else there is part of the layer."""
        if (key := self.plan.extra_biases.get(name)) and (bias := self.read(key)).any():
            if not bias.isfinite().all():
                file = self.plan.checkpoint.index[key].file
                raise CheckpointError(f"{file}: tensor {key} has values that are not finite. Download it again.")
            layer.bias = nn.Parameter(bias.to(device, layer.compute_dtype))


def places(plan: Plan, device_map: dict[str, Any] | None) -> dict[str, Any]:
    """Where each of the plan's modules goes."""
    keys = [f"{name}.weight" for name in plan.dense] + [f"{name}.qweight" for name in plan.quantized]
    return {key.rpartition(".")[0]: device for key, device in expand_device_map(device_map, keys).items()}


def packing_order(model: Any, plan: Plan, devices: dict[str, Any]) -> list[str]:
    """Those for the disk, then the largest first: a layer's working memory fits in the room of later ones."""
    return sorted(
        plan.quantized, key=lambda name: (devices[name] != "disk", -model.get_submodule(name).qweight.numel())
    )
