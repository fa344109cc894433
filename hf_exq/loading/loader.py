"""Carries out a plan: reads each layer's tensors, and repacks or quantizes them on the layer's device."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers.integrations.accelerate import expand_device_map

from hf_exq import upstream
from hf_exq.formats.errors import CheckpointError, bad_tensor, unsupported
from hf_exq.formats.module import Origin, PackedModule, TensorInfo
from hf_exq.formats.packed import PackedWeight
from hf_exq.formats.readers import gguf, mxfp4, registry
from hf_exq.loading.contradictions import corrected_settings
from hf_exq.loading.experts.sources import DenseExperts, PackedExperts
from hf_exq.loading.experts.stacked import Fp8Experts, in_finer_blocks
from hf_exq.loading.files.tensors import TensorReader, TensorSlice
from hf_exq.loading.kept import open_entry, read_weight
from hf_exq.loading.offloading import DiskIndex, pin
from hf_exq.loading.plan import Plan
from hf_exq.loading.tables import open_tables
from hf_exq.loading.unused import unused_tensor
from hf_exq.nn.embedding import tie_packed
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.linear import QuantLinear
from hf_exq.nn.sharded import ShardedLinear
from hf_exq.nn.state import LAYOUT_KEY
from hf_exq.ops.experts.layout import join, placeholder, run_length
from hf_exq.ops.layout import KernelWeight, Layout, arrange, to_kernel
from hf_exq.parallel.sharding import install_share, own_part, share_activation_scales, share_orders
from hf_exq.quantize.rounding import round_to_nearest, round_to_nf4


class Loader(TensorReader):
    def __init__(self, plan: Plan, state: Mapping[str, Any] | None = None) -> None:
        super().__init__(plan.checkpoint, state)
        self.plan = plan

    def dense_weight(self, name: str, device: Any = "cpu") -> torch.Tensor:
        """Read the [out, in] weight that a layer is quantized from, or the [experts, out, in] weights of a stack."""
        source: Any = self.plan.quantized[name]
        if isinstance(source, DenseExperts):
            return source.read(self, slice(None), device)
        weight = self.stack([source.key], device)[0] if source.rows is ... else self.read(*source).to(device)
        return weight.T if name in self.plan.transposed else weight

    def origins(self) -> dict[str, Origin]:
        """Return the Origin of each layer with float codes, since those are saved in the format that they came in."""
        origins = {name: self._origin(each) for name, each in self.plan.quantized.items() if _has_float_origin(each)}
        heights: list[int] = []
        for mixture in self.plan.mixtures:
            for role, source in mixture.sources.items():
                if isinstance(source, Fp8Experts):
                    origins.update(zip(mixture.layers(role), source.origins(self), strict=False))
                    heights += filter(None, [source.finer_rows])
                elif isinstance(source, PackedExperts) and _has_float_origin(source.modules[0]):
                    origins.update(zip(mixture.layers(role), map(self._origin, source.modules), strict=True))
        if heights and self.settings and self.settings.format == "fp8":
            return {name: in_finer_blocks(origin, math.gcd(*heights)) for name, origin in origins.items()}
        return origins

    def _origin(self, module: Any) -> Origin:
        kept = registry.kept_suffixes(module)
        return Origin(module, {suffix: self.read(f"{module.name}.{suffix}").clone() for suffix in kept})

    def _check_settings(self) -> None:
        """Test the settings against the data, once, before the first packed layer is read."""
        plan = self.plan
        if not plan.is_checked and (settings := corrected_settings(self, plan.checkpoint.name, plan.packed_modules)):
            plan.checkpoint, self.settings = dataclasses.replace(plan.checkpoint, settings=settings), settings
        plan.is_checked = True

    def measure(self, model: Any) -> None:
        """Give each placeholder its exact size, read from all but the codes. A stack's first expert stands for all."""
        self._check_settings()
        for name, source in self.plan.quantized.items():
            module = source.modules[0] if isinstance(source, PackedExperts) else source
            # A GGUF type decides the size, unless the inputs are reordered.
            if isinstance(module, PackedModule) and (not module.gguf or module.gguf.reorders_inputs):
                layout, order = arrange(self.unpack(module, "cpu", with_codes=False))
                layer, weight = model.get_submodule(name), KernelWeight.placeholder(layout, order is not None)
                layer.set_kernel_weight(weight if module is source else placeholder(layer.experts, weight))
                self._add_extra_bias(name, layer, "meta")

    def other_tensors(self, model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the tensors that are left for transformers to load."""
        ours = self.plan.keys.union(self.plan.unused_biases)
        others = {key: value for key, value in state.items() if key in self.index and key not in ours}
        others |= {key: self.read(key) for key, info in self.index.items() if _is_dense_gguf(info) and key not in ours}
        others |= {key: self.read(key).mT.contiguous() for key in self.plan.unflipped}
        others |= {name: each.read(self, model.get_parameter(name).dtype) for name, each in self.plan.assembled.items()}
        for mixture in self.plan.mixtures:
            biases = {role: torch.stack([self.read(key) for key in keys]) for role, keys in mixture.biases.items()}
            for weight in mixture.form.weights if biases else ():
                parts = [biases[role] for role in mixture.form.roles_in(weight)]
                others[f"{mixture.name}.{weight}_bias"] = mixture.form.join_outputs(parts, 1)
        return others

    def fill(self, model: Any, device_map: dict[str, Any] | None, disk: DiskIndex | None) -> list[str]:
        """Load the planned layers, and return the state-dict keys that they fill."""
        self._check_settings()
        self._check_values()
        devices = module_devices(self.plan, device_map)
        kept = self.plan.kept and self.enter_context(open_entry(self.plan.kept))
        keys = [f"{name}.{LAYOUT_KEY}" for name in self.plan.quantized]
        keys += open_tables(model, self.plan.tables, self)
        tied = self._ties(model, devices)
        for name in [
            *self.plan.dense,
            *(each for each in packing_order(model, self.plan, devices) if each not in tied),
        ]:
            module, device = model.get_submodule(name), "cpu" if devices[name] == "disk" else devices[name]
            if self.plan.is_left_empty and name in self.plan.quantized:
                self._add_extra_bias(name, module, "meta")
            elif kept and name in self.plan.quantized:
                module.set_kernel_weight(read_weight(kept, self.plan, name, device))
            elif isinstance(module, ExpertStack):
                self._fill_stack(name, module, device)
            else:
                (self._fill_layer if name in self.plan.quantized else self._fill_dense)(name, module, device)
            if name in self.plan.pinned:
                pin(module, "qweight", self.plan.pinned.pop(name))
            keys += [key for key, _ in module.named_parameters(name) if not key.endswith(".bias")]
            if disk is not None and devices[name] == "disk":
                disk.take(name, module)
        for head, embedding in tied.items():
            tie_packed(model, head, embedding)
            keys += [f"{head}.qweight", f"{head}.order"]
        share_orders(model)
        share_activation_scales(model)
        return keys + [f"{name}.bias" for name in self.plan.extra_biases]

    def _ties(self, model: Any, devices: dict[str, Any]) -> dict[str, str]:
        """Return the heads that can share their embedding's memory. On another device or on disk they get a copy."""
        ties = {head: own for head, own in self.plan.tied.items() if devices[head] == devices[own] != "disk"}
        for head in self.plan.tied.keys() - ties.keys():
            del model.all_tied_weights_keys[f"{head}.qweight"]
        return ties

    def _check_values(self) -> None:
        for key in self.plan.unused_biases:
            if self.read(key).any():
                raise unused_tensor(self.plan.checkpoint, key)
        for key in self.plan.activation_scales:
            if not ((scales := self.read(key)).isfinite() & (scales != 0)).all():
                raise bad_tensor(self.plan.checkpoint.index[key].file, key, "has divisors that are 0 or not finite")

    def _fill_dense(self, name: str, module: Any, device: Any) -> None:
        source = self.plan.dense[name]
        weight = self.read(*source) if isinstance(source, TensorSlice) else self.unpack(source, "cpu").dequantize()
        module.weight = nn.Parameter(own_part(weight, module.weight, device))
        setattr(module.weight, upstream.INITIALIZED, True)

    def _fill_layer(self, name: str, layer: QuantLinear, device: Any) -> None:
        packed = self._packed(name, layer, "cpu" if name in self.plan.packed_on_host else device)
        self._add_extra_bias(name, layer, device)
        if isinstance(layer, ShardedLinear):
            install_share(layer, packed)
        else:
            layer.set_kernel_weight(to_kernel(packed).to(device))

    def _packed(self, name: str, layer: QuantLinear, device: Any) -> PackedWeight:
        source: Any = self.plan.quantized[name]
        if isinstance(source, PackedModule):
            return self.unpack(source, device)
        layout = layer.share.whole if isinstance(layer, ShardedLinear) else layer.layout
        return self._rounded(self.dense_weight(name, device), layout, layer.compute_dtype, source.key)

    def _rounded(self, dense: torch.Tensor, layout: Layout, dtype: torch.dtype, key: str) -> PackedWeight:
        try:
            if layout.encoding:  # bitsandbytes would round the weight to the model's dtype first.
                return round_to_nf4(dense.to(dtype))
            return round_to_nearest(dense, layout.bits, layout.group_size, symmetric=not layout.has_zeros)
        except ValueError as error:
            raise CheckpointError(f"{self.index[key].file}: tensor {key} cannot be quantized: {error}") from error

    def _fill_stack(self, name: str, stack: ExpertStack, device: Any) -> None:
        works_on = "cpu" if name in self.plan.packed_on_host else device
        matrices = [to_kernel(packed) for packed in self._read_runs(name, stack, works_on)]
        try:
            stack.set_kernel_weight(join(matrices, stack.out_features).to(device))
        except ValueError as error:
            raise unsupported(self.plan.checkpoint.name, f"mixtures such as {name}, where {error}") from error

    def _read_runs(self, name: str, stack: ExpertStack, device: Any) -> Iterator[PackedWeight]:
        source: Any = self.plan.quantized[name]
        length = run_length(stack.layout)
        for experts in (slice(first, first + length) for first in range(0, stack.experts, length)):
            if source.modules:
                yield from source.read(self, experts, device)
                continue
            dense = source.read(self, experts, device)
            suspect = experts.start + int(dense.flatten(1).norm(torch.inf, dim=1).argmax())  # argmax picks a NaN.
            key = source.keys[0 if source.is_stacked else suspect]
            yield self._rounded(dense.flatten(0, 1), stack.layout, stack.compute_dtype, key)

    def _add_extra_bias(self, name: str, layer: QuantLinear, device: Any) -> None:
        """Add a stored bias that the model lacks, unless it is the zeros that AutoGPTQ stores for no bias."""
        if (key := self.plan.extra_biases.get(name)) and (bias := self.read(key)).any():
            if not bias.isfinite().all():
                raise bad_tensor(self.plan.checkpoint.index[key].file, key, "has values that are not finite")
            layer.bias = nn.Parameter(bias.to(device, layer.compute_dtype))


def _has_float_origin(source: Any) -> bool:
    is_float = isinstance(source, PackedModule) and bool(source.encoding)
    return is_float and source.settings.format not in (mxfp4.METHOD, gguf.FORMAT)


def _is_dense_gguf(info: TensorInfo) -> bool:
    return info.gguf is not None and not info.is_gguf_blocks


def module_devices(plan: Plan, device_map: dict[str, Any] | None) -> dict[str, Any]:
    """Return the device of each planned module."""
    keys = [f"{name}.weight" for name in plan.dense] + [f"{name}.qweight" for name in plan.quantized]
    return {key.rpartition(".")[0]: device for key, device in expand_device_map(device_map, keys).items()}


def packing_order(model: Any, plan: Plan, devices: dict[str, Any]) -> list[str]:
    """Order layers so that work fits in the room of later ones: first those that leave the device, then the largest."""
    stays = {name: devices[name] != "disk" and name not in plan.pinned for name in plan.quantized}
    return sorted(plan.quantized, key=lambda name: (stays[name], -model.get_submodule(name).qweight.numel()))
