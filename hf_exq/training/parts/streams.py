"""Qwen4's residual streams: their mix into a part's input, and the adding of its output to each."""

from collections.abc import Callable

import torch

from hf_exq.engine.model.parts import StreamMix
from hf_exq.ops import streams
from hf_exq.ops.streams import Sum
from hf_exq.ops.training.streams import activate_backward, add_backward, gated_mean_backward
from hf_exq.training.parts.linears import Product, normalised_gradient
from hf_exq.training.step import Backward, Step


def _mix(
    step: Step, mix: StreamMix, hidden: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, Callable[..., torch.Tensor]]:
    """Returns the mix and the normalised streams.

    The backward takes the mix's gradient, what adds another share of the normalised streams' gradient, and an addend.
    """
    queue, count, width = step.queue, mix.streams, hidden.shape[1] // mix.streams
    down, up = Product(step, mix.down), Product(step, mix.up)
    normed = streams.add_and_norm(queue, Sum(hidden), count, mix.norm, None)
    low = down.forward(normed)
    activated = streams.activate(queue, low, count, torch.empty_like(low))
    gates = up.forward(activated)

    def backward(
        grad: torch.Tensor, add_more: Backward | None = None, addend: torch.Tensor | None = None
    ) -> torch.Tensor:
        total = gated_mean_backward(queue, gates, normed, grad)
        total = down.backward(normed, activate_backward(queue, low, count, up.backward(activated, gates)), total)
        by_stream = (add_more(total) if add_more else total).view(-1, width)
        normalised_gradient(step, mix.norm, hidden.view(-1, width), by_stream, by_stream, addend)
        return total

    return streams.gated_mean(queue, gates, normed, queue.empty((len(hidden), width), hidden.dtype)), normed, backward


def last_mix(step: Step, mix: StreamMix, hidden: torch.Tensor) -> tuple[torch.Tensor, Backward]:
    out, _, backward = _mix(step, mix, hidden)
    return out, backward


def add_to_streams(
    step: Step, mix: StreamMix, hidden: torch.Tensor, run: Callable[[torch.Tensor], tuple[torch.Tensor, Backward]]
) -> tuple[torch.Tensor, Backward]:
    """Runs a part on the mix of the streams, and adds its output to each of them."""
    assert mix.inject
    x, normed, mix_backward = _mix(step, mix, hidden)
    inject = Product(step, mix.inject)
    logits = inject.forward(normed)
    branch, run_backward = run(x)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        logit_grads = add_backward(step.queue, branch, logits, grad)
        return mix_backward(run_backward(branch), lambda total: inject.backward(normed, logit_grads, total), grad)

    return streams.add(step.queue, Sum(hidden, branch, logits)), backward
