"""The quantized linear layer."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from hf_exq.formats.packed import PackedWeight
from hf_exq.nn.weight import ReadOnlyWeight, refuse_write
from hf_exq.ops.layout import KernelWeight, Layout, to_kernel
from hf_exq.ops.linear import dequantize, linear
from hf_exq.quantize.rounding import round_to_nearest


class QuantLinear(nn.Linear):
    """A linear layer with a frozen 4- or 8-bit weight.

    The packed tensors are int32 parameters: casting the model cannot round them, and offloading moves them.
    """

    __module__ = "hf_exq"  # so that unpickling a layer installs the patches, as any use of a public name does
    qweight: nn.Parameter
    order: nn.Parameter | None
    layout: Layout
    _is_hf_initialized = True  # transformers leaves such a module out of weight initialisation

    def __init__(self, weight: KernelWeight, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        self.set_kernel_weight(weight)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)
        self.compute_dtype = dtype  # of `weight`; the output has the dtype of the input

    @classmethod
    def from_packed(cls, weight: PackedWeight, bias: torch.Tensor | None = None) -> Self:
        return cls(to_kernel(weight), bias, torch.get_default_dtype() if bias is None else bias.dtype)

    @classmethod
    def from_linear(cls, linear: nn.Linear, group_size: int = 128) -> Self:
        """Round a dense layer to 4 bits, on its device. The dense layer is left as it is."""
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(to_kernel(round_to_nearest(linear.weight, 4, group_size)), bias, linear.weight.dtype)

    @property
    def kernel_weight(self) -> KernelWeight:
        parameters: dict[str, Any] = self._parameters  # skips Module.__getattr__, on the hot path
        return KernelWeight(parameters["qweight"], parameters["order"], self.layout)

    def set_kernel_weight(self, weight: KernelWeight) -> None:
        for name, tensor in (("qweight", weight.records), ("order", weight.order)):
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))
        self.layout = weight.layout
        self.in_features, self.out_features = weight.layout.in_features, weight.layout.out_features

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.kernel_weight, self.bias)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The dense [out, in] weight, by default in the layer's dtype."""
        return dequantize(self.kernel_weight, dtype or self.compute_dtype)

    def to_dense(self, dtype: torch.dtype | None = None) -> nn.Linear:
        """A trainable copy."""
        dense = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        dense.weight = nn.Parameter(self.dequantize(dtype))
        if self.bias is not None:
            dense.bias = nn.Parameter(self.bias.detach().to(dense.weight.dtype, copy=True))
        return dense.train(self.training)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():
            return self.dequantize()  # dropped from the graph where only its dtype or shape is used
        shape = (self.out_features, self.in_features)
        return ReadOnlyWeight(self.dequantize, shape, self.compute_dtype, self.qweight.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, ReadOnlyWeight) and value.read == self.dequantize):  # PEFT assigns it back
            refuse_write()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.compute_dtype = fn(self.qweight.new_empty(0, dtype=self.compute_dtype)).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.layout.bits}, group_size={self.layout.group_size}"


def has_quantized_layers(model: nn.Module) -> bool:
    return any(isinstance(module, QuantLinear) for module in model.modules())


def change_stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """Differs once a packed tensor has moved or been written to. Inference tensors do not count their writes."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
