"""A gated delta net, from its input projections to its output projection."""

import torch
from torch.nn.functional import silu, softplus

from hf_exq.engine.model.mixers.delta import DeltaNet
from hf_exq.ops import rowwise
from hf_exq.ops.delta import HEAD_SIZE, TAPS, DeltaRule
from hf_exq.ops.training import delta
from hf_exq.ops.training.rowwise import norm_weight_gradient
from hf_exq.training.parts.linears import project
from hf_exq.training.step import Backward, Step


def _rates(logits: torch.Tensor, decay_log: torch.Tensor, decay_bias: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Returns beta and log(decay), as the kernels find them."""
    beta, time = logits.float().chunk(2, dim=1)
    return beta.sigmoid(), -decay_log.float().exp() * softplus(time + decay_bias.float())


def _in_order(step: Step, tensors: list[torch.Tensor], orders: list[torch.Tensor]) -> list[torch.Tensor]:
    reordered = zip(tensors, orders, strict=False)
    return [rowwise.gather(step.queue, x, len(order), order, None) for x, order in reordered] or tensors


def delta_net(
    step: Step, net: DeltaNet, x: torch.Tensor, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, Backward]:
    rule, segments = net.rule, step.batch.segments
    (projected, inputs_backward), (rates, rates_backward) = project(step, net.inputs, x), project(step, net.rates, x)
    projected, rates = _in_order(step, [projected, rates], list(net.orders))
    out, kept = delta.forward(step.queue, projected, rates, rule, segments)
    result, output_backward = project(step, net.output, out, residual)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        inverses = [order.argsort().int() for order in net.orders]  # These come first, as a gather reads them early.
        grad = output_backward(grad)
        grads = delta.backward(step.queue, kept, rule, segments, grad)
        _add_parameter_gradients(step, rule, kept, grad, grads.convolved)
        parameters = [rule.decay_log, rule.decay_bias]
        [rates_grad] = step.pull_back(_rates, [kept.rates], parameters, (grads.beta, grads.log_decay))
        own = _in_order(step, [grads.projected, rates_grad], inverses)
        return inputs_backward(own[0]).add_(rates_backward(own[1]))

    return result, backward


def _add_parameter_gradients(
    step: Step, rule: DeltaRule, kept: delta.Kept, grad: torch.Tensor, convolved_grad: torch.Tensor
) -> None:
    channels, gates = kept.projected.tensor_split([rule.heads.channels], dim=1)
    if rule.norm.weight.requires_grad:
        normed_grad = (grad * (torch.sigmoid if rule.sigmoid_gate else silu)(gates.float())).view(-1, HEAD_SIZE)
        step.add_gradient(
            rule.norm.weight, norm_weight_gradient(kept.raw.view(-1, HEAD_SIZE), normed_grad, rule.norm.eps)
        )
    if rule.taps.requires_grad:
        lasts, rows, taps = step.batch.segments.lasts, len(grad), []
        for back in reversed(range(TAPS)):
            is_read = lasts[back:] == lasts[: max(rows - back, 0)]
            taps.append((convolved_grad[back:].float() * channels[: len(is_read)])[is_read].sum(0))
        step.add_gradient(rule.taps, torch.stack(taps, dim=1)[:, None])
