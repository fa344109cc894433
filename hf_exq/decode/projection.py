"""Linears that read the same input, run as one matmul where their formats allow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hf_exq.decode.stock import Unsupported, require_stock
from hf_exq.ops import rowwise
from hf_exq.ops.linear import check_weight
from hf_exq.ops.matmul import Part, matmul, shared_format
from hf_exq.ops.queue import Queue
from hf_exq.ops.rowwise import Norm

_compared_orders = WeakIdKeyDictionary()


class Projection(NamedTuple):
    parts: tuple[Part, ...]
    together: bool

    @classmethod
    def of(cls, modules: Sequence[Any], inputs: int, widths: Sequence[int], like: torch.Tensor) -> "Projection":
        parts = tuple(_part(module, inputs, width, like) for module, width in zip(modules, widths, strict=True))
        first = parts[0].weight
        together = all(
            shared_format(weight.layout) == shared_format(first.layout) and _same_order(weight.order, first.order)
            for weight, _ in parts[1:]
        )
        return cls(parts, together)

    def run(
        self,
        queue: Queue,
        x: torch.Tensor,
        role: str,
        norm: Norm | None = None,
        gated: bool = False,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        widths = [part.weight.layout.out_features for part in self.parts]
        out = queue.empty(role, (len(x), widths[0] if gated else sum(widths)), x.dtype)
        if self.together:
            matmul(queue, x, self.parts, out, norm, gated, residual)
            return out
        product = queue.empty("ungated", (len(x), sum(widths)), x.dtype) if gated else out
        for part, columns in zip(self.parts, product.split(widths, dim=1), strict=True):
            matmul(queue, x, [part], columns, norm)
        if gated:
            rowwise.gate(queue, product, out)
        return out


def require_vector(tensor: torch.Tensor, size: int, like: torch.Tensor, what: str) -> torch.Tensor:
    if (tensor.dtype, tensor.device) != (like.dtype, like.device):
        raise Unsupported(f"a {what} is {tensor.dtype} on {tensor.device} in a {like.dtype} model on {like.device}")
    if tensor.shape != (size,) or not tensor.is_contiguous() or tensor.data_ptr() % 16:
        raise Unsupported(f"a {what} is not an aligned vector of {size} values")
    return tensor


def _part(module: Any, inputs: int, outputs: int, like: torch.Tensor) -> Part:
    require_stock(module, "QuantLinear")
    weight, bias = module.kernel_weight, module.bias
    if weight.records.device != like.device:
        raise Unsupported("the model is offloaded or spread over several devices")
    if weight.layout[:2] != (inputs, outputs):
        raise Unsupported("a linear's size differs from the model's config")
    check_weight(weight)
    return Part(weight, None if bias is None else require_vector(bias, outputs, like, "bias"))


def _same_order(order: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    """Remembered until either changes, since comparing waits for the device."""
    if order is None or other is None:
        return order is other
    state = [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in (order, other)]
    known_state, same = _compared_orders.get(order, (None, False))
    if known_state != state:
        same = torch.equal(order[0], other[0])
        _compared_orders[order] = state, same
    return same
