"""The quantized linear layer."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from accelerate.utils import align_module_device
from torch import nn

from hf_exq import patching, upstream
from hf_exq.formats.packed import Encoding, PackedWeight
from hf_exq.nn.fully_sharded import gathered, is_fully_sharded, is_shard
from hf_exq.nn.state import layout_entry, stored_weight
from hf_exq.nn.weight import ReadOnlyWeight, refuse_write
from hf_exq.ops.launch import pinned
from hf_exq.ops.layout import TILE, KernelWeight, Layout, ceil_div, to_kernel
from hf_exq.ops.linear.op import dequantize, forget_last_call, linear
from hf_exq.quantize.rounding import round_to_nearest

# The `.weight`s that are in use, by their records. Tied layers show the same object, which is how accelerate tells.
_shown: weakref.WeakValueDictionary[Any, ReadOnlyWeight] = weakref.WeakValueDictionary()


class PackedLayer(nn.Module):
    """A module that holds packed weights: a linear layer, an embedding, or one projection of a mixture's experts.

    The packed tensors are int32 parameters: casting the model cannot round them, and offloading moves them.
    """

    qweight: nn.Parameter
    order: nn.Parameter | None
    layout: Layout
    compute_dtype: torch.dtype  # the dense weight's dtype; the output has the input's
    _is_hf_initialized = True  # transformers leaves such a module out of weight initialisation.

    @property
    def kernel_weight(self) -> KernelWeight:
        parameters: dict[str, Any] = self._parameters  # This skips Module.__getattr__, which is slow.
        return KernelWeight(parameters["qweight"], parameters["order"], self.layout)

    def resident_weight(self) -> KernelWeight:
        """Returns `kernel_weight`, which is read in first if the layer is offloaded."""
        with align_module_device(self):
            return self.kernel_weight

    def set_kernel_weight(self, weight: KernelWeight) -> None:
        """Replaces the packed tensors. A layer in pinned host memory stays there."""
        old, new = self._parameters.get("qweight"), weight.records
        if old is not None and old.device == new.device and pinned.holds(old) and not pinned.holds(new):
            weight = weight._replace(records=pinned.copy_to(pinned.reserve(new.device, new.nbytes), new))
        for name, tensor in (("qweight", weight.records), ("order", weight.order)):
            parameter: Any = None if tensor is None else nn.Parameter(tensor, requires_grad=False)
            if parameter is not None:
                setattr(parameter, upstream.INITIALIZED, True)  # Some models initialise every parameter below them.
            self.register_parameter(name, parameter)
        self.layout = weight.layout
        self.in_features, self.out_features = weight.layout.in_features, weight.layout.out_features

    @property
    def weight_count(self) -> int:
        return self.in_features * self.out_features  # Under tensor parallelism, this counts the whole layer.

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.compute_dtype = fn(self.qweight.new_empty(0, dtype=self.compute_dtype)).dtype
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        patching.prepare(*patching.FOR_LAYERS)  # Otherwise an unpickled model would run unfused and save wrongly.
        super().__setstate__(state)

    def get_extra_state(self) -> torch.Tensor:
        return layout_entry(self.kernel_weight)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Does nothing, since `_load_from_state_dict` applies the layout together with its tensors."""

    _extra_state = property(get_extra_state, set_extra_state)  # accelerate reads each state key as an attribute.

    def stored_weight(self, state: Mapping[str, Any], prefix: str) -> KernelWeight | None:
        """Returns the weight that `state` holds for this layer, if any. Raises if it does not fit."""
        return stored_weight(state, prefix, self.kernel_weight)

    def weight_to_load(self, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]) -> KernelWeight | None:
        """Returns the weight that `load_state_dict` would give this layer. Raises if it cannot be loaded."""
        weight = self.stored_weight(state, prefix)
        if weight and (self.qweight.is_meta or weight.records.is_meta) and not metadata.get("assign_to_params_buffers"):
            raise ValueError(
                f"{prefix}qweight is offloaded, in the model or in the state_dict, so it cannot be copied. "
                'Load both models with device_map="cpu" for that.'
            )
        if weight and not self._has_room_for(weight) and is_fully_sharded(self):
            raise ValueError(
                f"{prefix}qweight was quantized with other settings than this model's, and FSDP2's shards cannot "
                "change their size. Load the model as it was loaded when this state was saved."
            )
        return weight

    def _has_room_for(self, weight: KernelWeight) -> bool:
        pairs = zip(weight[:2], self.kernel_weight[:2], strict=True)
        return all(getattr(given, "shape", None) == getattr(own, "shape", None) for given, own in pairs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any) -> None:
        """Loads the tensors after taking on their layout, which may differ even where the shapes agree."""
        weight = self.weight_to_load(state_dict, prefix, local_metadata)
        if weight and is_fully_sharded(self):
            self.layout = weight.layout
        elif weight and (weight.layout != self.layout or (weight.order is None) != (self.order is None)):
            records = self.qweight.new_empty(weight.records.shape)
            order = None if weight.order is None else records.new_empty(weight.order.shape)
            self.set_kernel_weight(KernelWeight(records, order, weight.layout))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)


class PackedMatrix(PackedLayer):
    """A layer with one packed matrix, which it shows as a read-only `.weight`.

    Assigning it the `.weight` of another such layer, as `tie_weights` does, makes the two share their packed tensors.
    """

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns the dense [out, in] weight, by default in the layer's dtype. Under FSDP2, call it on all ranks."""
        return dequantize(gathered(self.kernel_weight), dtype or self.compute_dtype)

    def to_dense(self, dtype: torch.dtype | None = None) -> Any:
        """Returns a dense, trainable copy of the layer."""
        raise NotImplementedError

    @property
    def weight(self) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return self.dequantize()  # The compiler drops this where only the dtype or shape is used.
        shape, records = (self.out_features, self.in_features), self.qweight
        if is_shard(records):  # It is gathered only once, since the ranks may differ in how often they read it.
            return ReadOnlyWeight(functools.cache(self.dequantize), shape, self.compute_dtype, records.device)
        key = id(records), self.compute_dtype, records.device
        if (weight := _shown.get(key)) is None or _layer_of(weight).qweight is not records:
            weight = _shown[key] = ReadOnlyWeight(self.dequantize, shape, self.compute_dtype, records.device)
            weight.read_rows = self._dequantize_rows
        return weight

    def _dequantize_rows(self, start: int, end: int) -> torch.Tensor:
        records, order, layout = self.kernel_weight
        if is_shard(records) or layout[:2] != (self.in_features, self.out_features):
            return self.dequantize()[start:end]
        first = start // TILE
        tiles = KernelWeight(
            records[first : ceil_div(end, TILE)], order, layout._replace(out_features=end - first * TILE)
        )
        return dequantize(tiles, self.compute_dtype)[start % TILE :]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qweight" and value is not None:
            forget_last_call(value)  # FSDP2 assigns it while the kernels that fill it are still running.
        if name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(source := _layer_of(value), PackedMatrix) or source.layout[:2] != self.layout[:2]:
            refuse_write()
        elif source is not self:  # PEFT assigns a layer its own weight back.
            self.qweight, self.order, self.layout = source.qweight, source.order, source.layout

    def _format_repr(self) -> str:
        codes = f", codes={Encoding(self.layout.encoding).name.lower()}" if self.layout.encoding else ""
        return f"bits={self.layout.bits}, group_size={self.layout.group_size}{codes}"


def _layer_of(weight: Any) -> Any:
    """Returns the layer whose whole `.weight` this is, if any."""
    return getattr(inspect.unwrap(weight.read), "__self__", None) if isinstance(weight, ReadOnlyWeight) else None


class QuantLinear(nn.Linear, PackedMatrix):
    """A linear layer with a frozen, packed weight."""

    def __init__(self, weight: KernelWeight, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # nn.Linear's constructor would allocate a dense weight.
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)  # Swin V2 takes its dtype from its first parameter.
        self.set_kernel_weight(weight)
        self.compute_dtype = dtype

    @classmethod
    def from_packed(cls, weight: PackedWeight, bias: torch.Tensor | None = None) -> Self:
        return cls(to_kernel(weight), bias, torch.get_default_dtype() if bias is None else bias.dtype)

    @classmethod
    def from_linear(cls, linear: nn.Linear, group_size: int = 128) -> Self:
        """Rounds a dense layer to 4 bits, on its device. The dense layer is left as it is."""
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(to_kernel(round_to_nearest(linear.weight, 4, group_size)), bias, linear.weight.dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.kernel_weight, self.bias)

    def to_dense(self, dtype: torch.dtype | None = None) -> nn.Linear:
        """Returns a dense, trainable copy of the layer."""
        dense = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        dense.weight = nn.Parameter(self.dequantize(dtype))
        if self.bias is not None:
            dense.bias = nn.Parameter(self.bias.detach().to(dense.weight.dtype, copy=True))
        return dense.train(self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._format_repr()}"


def has_quantized_layers(model: nn.Module) -> bool:
    return any(isinstance(module, PackedLayer) for module in model.modules())


def uncounted_weights(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """Returns how many weights a sum over the parameters misses, by counting each packed word as one."""
    layers = {module.qweight: module for module in model.modules() if isinstance(module, PackedLayer)}.values()
    packed = {tensor for layer in layers for tensor in (layer.qweight, layer.order) if tensor is not None}
    excluded = {
        each.qweight for each in model.modules() if isinstance(each, nn.Embedding) and isinstance(each, PackedLayer)
    }
    counted = (layer for layer in layers if not (exclude_embeddings and layer.qweight in excluded))
    return sum(layer.weight_count for layer in counted) - sum(each.numel() for each in packed)


def change_stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns a value that changes when the tensor moves or is written to. Inference tensors do not count writes."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
