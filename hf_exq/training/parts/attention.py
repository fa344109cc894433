"""An attention layer, from its qkv projection to its output projection."""

from collections.abc import Sequence

import torch

from hf_exq.engine.model.mixers.sparse import SparseAttention
from hf_exq.engine.model.parts import Attention
from hf_exq.ops import rowwise
from hf_exq.ops.attention.paged import Heads
from hf_exq.ops.rowwise import Norm
from hf_exq.ops.training.attention import Choice
from hf_exq.ops.training.rope import rotate
from hf_exq.ops.training.rowwise import norm_weight_gradient
from hf_exq.training.parts.linears import Product, normalised_gradient, project
from hf_exq.training.step import Backward, Step

Grads = Sequence[torch.Tensor]


def _by_role(qkv: torch.Tensor, heads: Heads) -> list[torch.Tensor]:
    """Returns views of the queries, keys and values, each [tokens, heads, size]. A layer may have only queries."""
    counts = [heads.query_width // heads.size, *[heads.kv_heads] * (0 if heads.variant.shares_kv else 2)]
    roles = list(qkv.view(qkv.shape[0], -1, heads.size).split_with_sizes(counts, 1))
    return [roles[0][:, ::2], *roles[1:]] if heads.variant.gated else roles


def _gates(qkv: torch.Tensor, heads: Heads) -> torch.Tensor:
    return qkv.view(qkv.shape[0], -1, heads.size)[:, 1 : 2 * heads.query_heads : 2]


def _columns(norms: Sequence[Norm], x: torch.Tensor) -> Sequence[torch.Tensor]:
    """Returns the columns that each of the norms covers."""
    widths = [len(norm.weight) for norm in norms]
    return x[:, : sum(widths)].split(widths, dim=1)


def attention(
    step: Step, part: Attention, x: torch.Tensor, residual: torch.Tensor | None = None, choice: Choice | None = None
) -> tuple[torch.Tensor, Backward]:
    heads, variant, queue = part.heads, part.heads.variant, step.queue
    projected, qkv_backward = project(step, part.qkv, x)
    qkv = projected.clone() if part.whole_norms else projected
    for norm, own in zip(part.whole_norms, _columns(part.whole_norms, qkv) if part.whole_norms else (), strict=True):
        rowwise.blend(queue, own, own, norm)

    # A norm's backward needs its input. Without one, the heads are rotated in place.
    has_norms = heads.query_norm is not None or variant.normalises_values
    angles, method = step.batch.angles(heads), step.batch.attention(heads, choice)
    roles = _by_role(rotate(queue, qkv, heads, angles, torch.empty_like(qkv) if has_norms else qkv), heads)
    if variant.shares_kv:
        roles += step.kv.unbind()
    elif has_norms and not variant.normalises_values:
        roles[2] = _by_role(qkv, heads)[2]
    if part.is_shared:
        step.kv = torch.stack(roles[1:])

    out, totals, state = method.forward(heads, roles)
    if (sinks := variant.sinks) is not None:
        # With the sinks in the totals and the output, attention's own backward is still right.
        without_sinks, totals = totals, torch.logaddexp(totals, sinks.float()[:, None])
        out.mul_((without_sinks - totals).exp_().T[..., None])
    gated = out * _gates(qkv, heads).sigmoid() if variant.gated else out
    result, output_backward = project(step, part.output, gated.flatten(1), residual)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        grad, qkv_grad = output_backward(grad).view_as(out), torch.empty_like(qkv)
        if variant.gated:
            gates = _gates(qkv, heads).sigmoid()
            _gates(qkv_grad, heads).copy_(torch.ops.aten.sigmoid_backward(grad * out, gates))
            grad.mul_(gates)
        if sinks is not None and sinks.requires_grad:
            shares = (sinks.float()[:, None] - totals).exp()
            step.add_gradient(sinks, -(shares * (grad.float() * out).sum(2).T).sum(1))
        grads = _with_shared(step, part, method.backward(heads, roles, out, totals, state, grad))
        _add_head_norm_gradients(step, heads, qkv, grads)
        rotate(queue, qkv, heads, angles, qkv_grad, grads)
        if norms := part.whole_norms:
            for norm, own, own_grad in zip(norms, _columns(norms, projected), _columns(norms, qkv_grad), strict=True):
                normalised_gradient(step, norm, own, own_grad, own_grad)
        del grad, grads
        return qkv_backward(qkv_grad)

    return result, backward


def sparse_attention(
    step: Step, part: SparseAttention, x: torch.Tensor, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, Backward]:
    """The indexer only chooses, so it has no gradient. It does not run while every token would be chosen."""
    choice = None
    if step.batch.longest > part.indexer.dense_tokens:
        choice = step.batch.choose(Product(step, part.index).forward(x), part.indexer, part.heads)
    return attention(step, part.attention, x, residual, choice)


def _with_shared(step: Step, part: Attention, grads: Grads) -> Grads:
    """Returns the gradients of the layer's own heads. Those of shared keys and values come and go through the step."""
    if part.heads.variant.shares_kv or step.kv_grad is not None:
        grads = [each.sum(0) if each.ndim == 4 else each for each in grads]
    if part.heads.variant.shares_kv:
        step.kv_grad, grads = torch.stack(list(grads[1:])), grads[:1]
    elif step.kv_grad is not None:
        grads = [grads[0], grads[1] + step.kv_grad[0], grads[2] + step.kv_grad[1]]
    return [each.contiguous() for each in grads]


def _add_head_norm_gradients(step: Step, heads: Heads, qkv: torch.Tensor, grads: Grads) -> None:
    weights = [heads.query_norm, heads.key_norm][: len(grads)]
    if not any(weight is not None and weight.requires_grad for weight in weights):
        return
    without_norms = heads._replace(query_norm=None, key_norm=None)
    unrotated = rotate(step.queue, qkv, without_norms, step.batch.angles(heads), torch.empty_like(qkv), grads)
    for weight, own, grad in zip(weights, _by_role(qkv, heads), _by_role(unrotated, heads), strict=False):
        if weight is not None and weight.requires_grad:
            step.add_gradient(weight, norm_weight_gradient(own, grad, heads.norm_eps))
