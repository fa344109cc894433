"""A mixture of experts: its router, and whatever runs beside the routed experts."""

from collections.abc import Callable
from typing import Any

import torch

from hf_exq.engine.model.parts import BesideMlp, Mixture, Projection
from hf_exq.ops.experts.lora import ExpertTerm
from hf_exq.ops.experts.routing import Scorer
from hf_exq.ops.linear.matmul import Part, dense_weight
from hf_exq.ops.rowwise import Norm
from hf_exq.training.parts.experts import routed
from hf_exq.training.parts.linears import gated_mlp, normalise, project
from hf_exq.training.step import Backward, Step

_NO_LINEAR = -1  # the `first_linear` of a projection that can have no adapter


def _factors(term: ExpertTerm, inputs: int, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views tensors that are laid out like a router's term's as [rank, inputs] and [experts, rank]."""
    return a.as_strided((term.rank, inputs), term.a_strides[1:]), b.as_strided(
        (term.outputs, term.rank), term.b_strides[1:]
    )


def _scores(step: Step, scorer: Scorer, x: torch.Tensor) -> tuple[torch.Tensor, Callable[..., torch.Tensor]]:
    """Returns the router's fp32 logits. The backward takes their gradient, and a gradient of x to add its own to."""
    weight, bias, terms = scorer
    factors, merged = [_factors(term, x.shape[1], term.a.float(), term.b.float()) for term in terms], weight.float()
    for term, (a, b) in zip(terms, factors, strict=True):
        merged = merged.addmm(b, a, alpha=term.scale)

    def backward(grad: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        if weight.requires_grad or terms:
            merged_grad = torch.mm(grad.T, x, out_dtype=torch.float32)
        for term, (a, b) in zip(terms, factors, strict=True):
            grads = [torch.empty_like(each, dtype=torch.float32) for each in term[:2]]
            a_grad, b_grad = _factors(term, x.shape[1], *grads)
            a_grad.addmm_(b.T, merged_grad, beta=0, alpha=term.scale)
            b_grad.addmm_(merged_grad, a.T, beta=0, alpha=term.scale)
            step.add_gradient(term.a, grads[0])
            step.add_gradient(term.b, grads[1])
        if weight.requires_grad:
            step.add_gradient(weight, merged_grad)
        if bias is not None and bias.requires_grad:
            step.add_gradient(bias, grad.sum(0, dtype=torch.float32))
        return total.addmm_(grad, merged.to(x.dtype))

    return torch.nn.functional.linear(x.float(), merged, None if bias is None else bias.float()), backward


def _shared_expert(step: Step, part: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, Backward]:
    """Returns the expert's output, and any logits of its gate. The backward is that of the gated output."""
    shared, shared_backward = gated_mlp(step, part.shared, x)
    if (gate := part.shared_gate) is None:
        return shared, None, shared_backward
    gate = gate if isinstance(gate, Projection) else Projection((Part(dense_weight(gate)),), _NO_LINEAR, True)
    logits, gate_backward = project(step, gate, x)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        gates = logits.sigmoid()
        logits_grad = torch.ops.aten.sigmoid_backward((grad * shared).sum(1, keepdim=True), gates)
        return shared_backward(grad * gates).add_(gate_backward(logits_grad))

    return shared, logits, backward


def mixture(
    step: Step, part: Mixture, x: torch.Tensor, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, Backward]:
    logits, scores_backward = _scores(step, part.scorer, x)
    shared, shared_gate, shared_backward = _shared_expert(step, part, x) if part.shared else (None, None, None)
    out, routed_backward = routed(step, part.experts, part.rule, x, logits, shared, shared_gate, residual)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        total, logits_grad = routed_backward(grad)
        total = scores_backward(logits_grad, total)
        return total.add_(shared_backward(grad)) if shared_backward else total

    return out, backward


def beside_mlp(step: Step, part: BesideMlp, x: torch.Tensor, norm: Norm) -> tuple[torch.Tensor, Backward]:
    """x has no norm yet, as each of the three paths has its own. `norm` is the MLP's."""
    normed, before_mlp = normalise(step, norm, x)
    dense, mlp_backward = gated_mlp(step, part.mlp, normed)
    dense, after_mlp = normalise(step, part.mlp_post_norm, dense)
    normed, before_router = normalise(step, part.router_norm, x)
    logits, router_backward = project(step, part.router, normed)
    normed, before_experts = normalise(step, part.experts_norm, x)
    out, routed_backward = routed(step, part.experts, part.rule, normed, logits)
    out, after_experts = normalise(step, part.experts_post_norm, out)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        normed_grad, logits_grad = routed_backward(after_experts(grad))
        total = before_experts(normed_grad).add_(before_router(router_backward(logits_grad)))
        return total.add_(before_mlp(mlp_backward(after_mlp(grad))))

    return out.add_(dense), backward
