"""Linears that read the same input, run as one matmul where their formats allow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hf_exq.nn.linear import change_stamp
from hf_exq.nn.lora import unwrap
from hf_exq.nn.stock import NOT_ON_ONE_DEVICE, Unsupported
from hf_exq.ops import lora, rowwise
from hf_exq.ops.linear import check_weight
from hf_exq.ops.matmul import Part, matmul, shared_format
from hf_exq.ops.queue import Graph, Queue
from hf_exq.ops.rowwise import Norm

_compared_orders = WeakIdKeyDictionary()


class Batch(NamedTuple):
    """The activations that modules are fused for."""

    sequences: int
    dtype: torch.dtype
    device: torch.device


class Projection(NamedTuple):
    parts: tuple[Part, ...]
    together: bool

    @classmethod
    def of(cls, modules: Sequence[Any], inputs: int, widths: Sequence[int], batch: Batch) -> "Projection":
        parts = tuple(_part(module, inputs, width, batch) for module, width in zip(modules, widths, strict=True))
        first = parts[0].weight
        together = all(
            shared_format(weight.layout) == shared_format(first.layout) and _same_order(weight.order, first.order)
            for weight, *_ in parts[1:]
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
        adapts_later = not isinstance(queue, Graph) and any(part.adapters.terms for part in self.parts)
        if self.together and not adapts_later:
            matmul(queue, x, self.parts, out, norm, gated, residual)
            return out

        product = queue.empty("ungated", (len(x), sum(widths)), x.dtype) if gated else out
        columns, parts = product.split(widths, dim=1), self.parts
        if adapts_later:
            x, norm = x if norm is None else rowwise.rms_norm(queue, x, norm), None
            parts = tuple(Part(part.weight) for part in parts)
        if self.together:
            matmul(queue, x, parts, product)
        else:
            for part, own_columns in zip(parts, columns, strict=True):
                matmul(queue, x, [part], own_columns, norm)
        if adapts_later:
            for part, own_columns in zip(self.parts, columns, strict=True):
                lora.finish(own_columns, x, part.adapters, part.bias)
        if gated:
            rowwise.gate(queue, product, out)
        return out if residual is None else out.add_(residual)


def require_vector(tensor: torch.Tensor, size: int, batch: Batch, what: str) -> torch.Tensor:
    if (tensor.dtype, tensor.device) != (batch.dtype, batch.device):
        raise Unsupported(f"a {what} is {tensor.dtype} on {tensor.device} in a {batch.dtype} model on {batch.device}")
    if tensor.shape != (size,) or not tensor.is_contiguous() or tensor.data_ptr() % 16:
        raise Unsupported(f"a {what} is not an aligned vector of {size} values")
    return tensor


def _part(module: Any, inputs: int, outputs: int, batch: Batch) -> Part:
    layer, adapters = unwrap(module, batch.sequences)
    weight, bias = layer.kernel_weight, layer.bias
    if weight.records.device != batch.device:
        raise Unsupported(NOT_ON_ONE_DEVICE)
    if weight.layout[:2] != (inputs, outputs):
        raise Unsupported("a linear's size differs from the model's config")
    if batch.sequences > lora.MAX_MIXED_SEQUENCES and any(term.sequences for term in adapters.terms):
        raise Unsupported(f"adapter_names has more than {lora.MAX_MIXED_SEQUENCES} rows")
    check_weight(weight)
    return Part(weight, None if bias is None else require_vector(bias, outputs, batch, "bias"), adapters)


def _same_order(order: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    """Remembered until either changes, since comparing waits for the device."""
    if order is None or other is None:
        return order is other
    state = (change_stamp(order), change_stamp(other))
    known_state, same = _compared_orders.get(order, (None, False))
    if known_state != state:
        same = torch.equal(order[0], other[0])
        _compared_orders[order] = state, same
    return same
