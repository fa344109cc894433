"""A projection with its adapters, RMSNorm, and the gated MLP."""

import itertools
from typing import Any

import torch

from hf_exq.engine.model.parts import GatedMlp, Projection
from hf_exq.ops import rowwise
from hf_exq.ops.experts.matmul import Gating
from hf_exq.ops.linear.gradient import input_gradient
from hf_exq.ops.linear.matmul import Update, matmul
from hf_exq.ops.rowwise import Norm
from hf_exq.ops.training.factors import dropout
from hf_exq.ops.training.rowwise import gate, gate_backward, norm_backward, norm_weight_gradient
from hf_exq.training.step import Backward, Step


class Product:
    """One use of a projection. It does not keep its input, which the caller may have or find again more cheaply."""

    def __init__(self, step: Step, projection: Projection) -> None:
        self._step, self._projection, self._first_row = step, projection, step.rows.start
        self._pair: Any = step.layer.factors.pairs.get(projection.first_linear)
        self._widths = [part.weight.layout.out_features for part in projection.parts]
        self._low: Any = None  # the input times the adapters' A

    def _dropped(self, x: torch.Tensor, is_backward: bool = False) -> torch.Tensor:
        step: Any = self._step
        terms = self._pair.dropped
        return dropout(step.queue, x, terms, step.seed, self._first_row, is_backward) if terms else x

    def _shrunk(self, dropped: torch.Tensor) -> torch.Tensor:
        return torch.mm(dropped, self._pair.a.transposed(self._step.packed))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        queue, (parts, _, together), update = self._step.queue, self._projection, None
        if self._pair:
            self._low = self._shrunk(self._dropped(x))
            update = Update(self._low, self._pair.b.view(self._step.packed))
        out = queue.empty((x.shape[0], sum(self._widths)), x.dtype)
        if together:
            matmul(queue, x, parts, out, update=update)
            return out
        for part, end, width in zip(parts, itertools.accumulate(self._widths), self._widths, strict=True):
            own = slice(end - width, end)
            matmul(queue, x, [part], out[:, own], update=update and Update(update.low, update.factor[own]))
        return out

    def input_gradient(self, grad: torch.Tensor) -> torch.Tensor:
        step, (parts, _, together), pair, total, update = self._step, self._projection, self._pair, None, None
        if pair:
            self._low_grad = torch.mm(grad, pair.b.view(step.packed))
            update = Update(self._low_grad, pair.a.view(step.packed))
            if pair.dropped:
                total, update = self._dropped(torch.mm(*update), is_backward=True), None
        if together:
            return input_gradient(step.queue, grad, parts, total, update)
        for part, own in zip(parts, grad.split(self._widths, dim=1), strict=True):
            total, update = input_gradient(step.queue, own, [part], total, update), None
        return total  # type: ignore[return-value]

    def weight_gradients(self, x: torch.Tensor, grad: torch.Tensor) -> None:
        """It must follow `input_gradient`, but needs no `forward`."""
        step, pair = self._step, self._pair
        if pair and pair.is_trained:
            dropped = self._dropped(x)
            step.add_packed_gradient(pair.a, self._low_grad.T, dropped)
            step.add_packed_gradient(pair.b, grad.T, self._shrunk(dropped) if self._low is None else self._low)
        if not step.layer.others:
            return
        for (weight, bias, _), own in zip(self._projection.parts, grad.split(self._widths, dim=1), strict=True):
            if weight.records.requires_grad:
                step.add_gradient(weight.records, torch.mm(own.T, x, out_dtype=torch.float32))
            if bias is not None and bias.requires_grad:
                step.add_gradient(bias, own.sum(0, dtype=torch.float32))

    def backward(self, x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        total = self.input_gradient(grad)
        self.weight_gradients(x, grad)
        return total


def project(step: Step, projection: Projection, x: torch.Tensor) -> tuple[torch.Tensor, Backward]:
    product = Product(step, projection)
    return product.forward(x), lambda grad: product.backward(x, grad)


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
        step.add_gradient(norm.weight, scale * norm_weight_gradient(x, grad, norm.eps))
    out = step.queue.empty(x.shape, x.dtype) if out is None else out
    return norm_backward(step.queue, x, grad, norm, out, addend, scale)


def normalise(step: Step, norm: Norm, x: torch.Tensor) -> tuple[torch.Tensor, Backward]:
    return rowwise.rms_norm(step.queue, x, norm), lambda grad: normalised_gradient(step, norm, x, grad)


def gated_mlp(step: Step, mlp: GatedMlp, x: torch.Tensor, needs_output: bool = True) -> tuple[Any, Backward]:
    first, second, gating = Product(step, mlp.gate_up), Product(step, mlp.output), Gating(mlp.activation)
    both = first.forward(x)
    gates, ups = both.chunk(2, dim=1)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        second.weight_gradients(gate_backward(step.queue, gates, ups, second.input_gradient(grad), gating), grad)
        return first.backward(x, both)

    return second.forward(gate(step.queue, gates, ups, gating)) if needs_output else None, backward
