"""A projection with its adapters, RMSNorm, and the gated MLP."""

from typing import Any

import torch

from hf_exq.engine.model.parts import GatedMlp, Projection
from hf_exq.ops import rowwise
from hf_exq.ops.experts.matmul import Gating
from hf_exq.ops.linear.gradient import input_gradient
from hf_exq.ops.linear.matmul import Parts, alike_runs, keeps_ungated, matmul, takes_update
from hf_exq.ops.rowwise import Activation, Norm
from hf_exq.ops.training.rowwise import describe_gate, gate, gate_backward, norm_backward, norm_weight_gradient
from hf_exq.training.parts.lora import LowRank
from hf_exq.training.step import Backward, Step


class Product:
    """One use of a projection. It does not keep its input, which the caller may have or find again more cheaply."""

    def __init__(self, step: Step, projection: Projection) -> None:
        self._step, self._together = step, projection.together
        pair = step.layer.factors.pairs.get(projection.first_linear)
        self.lora: Any = LowRank(step, pair) if pair else None
        self._parts = Parts(projection.parts)
        self._layouts, self._widths = self._parts.layouts, self._parts.widths
        self._runs = alike_runs(self._parts, self._together)

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the product, plus any contiguous `residual`."""
        queue, runs, rows = self._step.queue, self._runs, x.shape[0]
        out, update = queue.empty((rows, sum(self._widths)), x.dtype), self.lora and self.lora.forward(x)
        if self._together and (update is None or takes_update(queue.library.limits, self._layouts, rows)):
            matmul(queue, x, self._parts, out, residual=residual, update=update)
            return out
        is_inside = not self._together and all(takes_update(queue.library.limits, run.layouts, rows) for run in runs)
        if update and not is_inside:  # The adapters' product is written first, and the large matmuls add to it.
            torch.mm(update.low, update.factor, out=out)
        first = 0
        for run in runs:
            own = out[:, first : first + (width := sum(run.widths))]
            if update and is_inside:
                matmul(queue, x, run, own, update=update._replace(matrix=update.matrix.columns(first, width)))
            else:
                matmul(queue, x, run, own, residual=own if update else None)
            first += width
        return out if residual is None else out.add_(residual)

    def gated(self, x: torch.Tensor, activation: Activation) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the product, and its second half gated by its first."""
        queue, parts, together, rows = self._step.queue, self._parts, self._together, x.shape[0]
        if not (together and keeps_ungated(queue.library.limits, self._layouts, rows)):
            both = self.forward(x)
            gates, ups = both.chunk(2, dim=1)
            return both, gate(queue, gates, ups, Gating(activation))
        both, inner = (queue.empty((rows, count * self._widths[0]), x.dtype) for count in (2, 1))
        update = self.lora and self.lora.forward(x)
        matmul(queue, x, parts, inner, gated=True, activation=activation, update=update, ungated=both)
        return both, inner

    def input_gradient(self, grad: torch.Tensor, total: torch.Tensor | None = None) -> torch.Tensor:
        """It adds to any contiguous `total` in place."""
        queue, parts, together = self._step.queue, self._parts, self._together
        dropped, update = self.lora.input_gradient(grad) if self.lora else (None, None)
        if dropped is not None:
            total = dropped if total is None else total.add_(dropped)
        if together:
            return input_gradient(queue, grad, parts, total, update, self.lora and self.lora.pair.b)
        for run, own in zip(self._runs, grad.split([sum(run.widths) for run in self._runs], dim=1), strict=True):
            total, update = input_gradient(queue, own, run, total, update), None
        return total  # type: ignore[return-value]

    def weight_gradients(self, x: torch.Tensor, grad: torch.Tensor) -> None:
        """It must follow `input_gradient`, but needs no `forward`."""
        step = self._step
        if self.lora:
            self.lora.weight_gradients(x, grad)
        if not step.layer.others:
            return
        for (weight, bias, _), own in zip(self._parts, grad.split(self._widths, dim=1), strict=True):
            if weight.records.requires_grad:
                step.add_gradient(weight.records, torch.mm(own.T, x, out_dtype=torch.float32))
            if bias is not None and bias.requires_grad:
                step.add_gradient(bias, own.sum(0, dtype=torch.float32))

    def backward(self, x: torch.Tensor, grad: torch.Tensor, total: torch.Tensor | None = None) -> torch.Tensor:
        total = self.input_gradient(grad, total)
        self.weight_gradients(x, grad)
        return total


def project(
    step: Step, projection: Projection, x: torch.Tensor, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, Backward]:
    product = Product(step, projection)
    return product.forward(x, residual), lambda grad: product.backward(x, grad)


def normalised_gradient(
    step: Step,
    norm: Norm,
    x: torch.Tensor,
    grad: torch.Tensor,
    out: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
    scale: float = 1.0,
) -> torch.Tensor:
    """Returns addend + the gradient of scale * norm(x), and adds that of the norm's weight. `out` may be `grad`."""
    if norm.weight.requires_grad:
        step.add_gradient(norm.weight, scale * norm_weight_gradient(x, grad, norm.eps, len(norm.weight)))
    out = step.queue.empty(x.shape, x.dtype) if out is None else out
    return norm_backward(step.queue, x, grad, norm, out, addend, scale)


def normalise(step: Step, norm: Norm, x: torch.Tensor) -> tuple[torch.Tensor, Backward]:
    return rowwise.rms_norm(step.queue, x, norm), lambda grad: normalised_gradient(step, norm, x, grad)


def gated_mlp(
    step: Step, mlp: GatedMlp, x: torch.Tensor, residual: torch.Tensor | None = None, needs_output: bool = True
) -> tuple[Any, Backward]:
    first, second = Product(step, mlp.gate_up), Product(step, mlp.output)
    both, inner = first.gated(x, mlp.activation) if needs_output else (first.forward(x), None)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        (gates, ups), gating = both.chunk(2, dim=1), Gating(mlp.activation)
        inner = second.input_gradient(grad)
        if first.lora and second.lora and first.lora.shares_gate_with(second.lora) and not step.layer.others:
            first.lora.gate_backward(second.lora, describe_gate(gates, ups, inner, gating, True))
        else:
            gate_backward(step.queue, gates, ups, inner, gating)
        second.weight_gradients(inner, grad)
        del inner
        return first.backward(x, both)

    return None if inner is None else second.forward(inner, residual), backward
