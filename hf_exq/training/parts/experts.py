"""A mixture's routed experts. Between their projections there is a row for each choice, sorted by expert."""

from collections.abc import Callable
from typing import Any

import torch

from hf_exq.ops.experts.matmul import GatedExperts, Stacks, combine
from hf_exq.ops.experts.op import Groups
from hf_exq.ops.experts.routing import RouterLogits, Rule, route
from hf_exq.ops.training.experts import input_gradient, product
from hf_exq.ops.training.routing import combine_backward, route_backward, sort_choices
from hf_exq.ops.training.rowwise import gate, gate_backward
from hf_exq.training.layers import stacks_key
from hf_exq.training.parts.lora import LowRank
from hf_exq.training.step import Step


class _Product:
    """One use of one of the experts' two parameters, with its adapters. Its stacks' outputs lie side by side."""

    def __init__(self, step: Step, parameter: Stacks, groups: Groups) -> None:
        self._step, self._parameter, self._groups = step, parameter, groups
        pair = step.layer.factors.pairs.get(stacks_key(parameter))
        self._lora: Any = LowRank(step, pair, groups) if pair else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return product(self._step.queue, x, self._parameter, self._groups, self._lora and self._lora.forward(x))

    def input_gradient(self, grad: torch.Tensor) -> torch.Tensor:
        update = self._lora and self._lora.input_gradient(grad)[1]
        return input_gradient(self._step.queue, grad, self._parameter, self._groups, update)

    def weight_gradients(self, read_input: Callable[[], torch.Tensor], grad: torch.Tensor) -> None:
        """It must follow `input_gradient`."""
        stacks, bias, *_ = self._parameter
        if self._lora:
            self._lora.weight_gradients(read_input(), grad)
        if bias is not None and bias.requires_grad:
            bias_grad = torch.zeros_like(bias, dtype=torch.float32)
            for (_, first, step), own in zip(stacks, grad.chunk(len(stacks), dim=1), strict=True):
                bias_grad[:, first : first + step * own.shape[1] : step].index_add_(
                    0, self._groups.experts, own.float()
                )
            self._step.add_gradient(bias, bias_grad)


def routed(
    step: Step, experts: GatedExperts, rule: Rule, x: torch.Tensor, logits: torch.Tensor, *addends: torch.Tensor | None
) -> tuple[torch.Tensor, Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]]:
    """Returns each token's weighted sum of its experts. The backward gives the gradients of x and of the logits.

    `addends` are `combine`'s shared expert, its gate and the residual, whose gradients are left to the caller.
    """
    queue, rows, gating = step.queue, step.rows, experts.gate_up.gating
    assert gating is not None
    step.router_logits.append(logits)
    choices, weights = route(queue, RouterLogits(logits), rule, x.dtype)
    order, tokens, places, batches, groups = sort_choices(queue, choices, logits.shape[1])
    first, second = _Product(step, experts.gate_up, groups), _Product(step, experts.down, groups)
    both = first.forward(x.index_select(0, tokens))
    gates, ups = both.chunk(2, dim=1)
    results = second.forward(gate(queue, gates, ups, gating))

    def backward(grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        weight_grads = combine_backward(queue, results, order, weights, grad)
        inner = gate_backward(queue, gates, ups, second.input_gradient(results), gating)
        second.weight_gradients(lambda: inner, results)
        x_grad = combine(queue, first.input_gradient(both), batches, None, places=places)
        first.weight_gradients(lambda: x.index_select(0, tokens), both)
        logits_grad, scales_grad = route_backward(queue, logits, rule, x.dtype, (choices, weights), weight_grads)
        if scales_grad is not None:
            step.add_gradient(rule.expert_scales, scales_grad)  # type: ignore[arg-type]
        return x_grad, logits_grad if step.router_grad is None else logits_grad.add_(step.router_grad[rows])

    return combine(queue, results, batches, weights, *addends, places=places), backward  # type: ignore[misc]
