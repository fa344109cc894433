"""A block's two halves, each of which adds a branch to the residual stream."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hf_exq.engine.model.mixers.delta import DeltaNet
from hf_exq.engine.model.mixers.sparse import SparseAttention
from hf_exq.engine.model.parts import Attention, BesideMlp, Block, GatedMlp, LayerInput, StreamMix
from hf_exq.ops import rowwise
from hf_exq.ops.experts.matmul import Gating
from hf_exq.ops.rowwise import Norm
from hf_exq.ops.training.rowwise import gate, gate_backward
from hf_exq.training.parts.attention import attention, sparse_attention
from hf_exq.training.parts.delta import delta_net
from hf_exq.training.parts.linears import Product, gated_mlp, normalised_gradient
from hf_exq.training.parts.mixtures import beside_mlp, mixture
from hf_exq.training.parts.ngrams import add_ngrams
from hf_exq.training.parts.streams import add_to_streams
from hf_exq.training.step import Backward, Step


def _add_branch(
    step: Step,
    hidden: torch.Tensor,
    norm: Norm | StreamMix | None,
    run: Callable[..., tuple[Any, Backward]],
    post_norm: Norm | None,
    scale: float = 1.0,
    stream_scale: torch.Tensor | None = None,
) -> tuple[Any, Backward]:
    """Computes (hidden + scale * post_norm(run(norm(hidden)))) * stream_scale, unless `run` gives no output.

    Where that is a plain sum, `run` gets `hidden` as a residual to add.
    """
    if isinstance(norm, StreamMix):
        return add_to_streams(step, norm, hidden, run)
    x = hidden if norm is None else rowwise.rms_norm(step.queue, hidden, norm)
    is_plain = post_norm is None and scale == 1 and stream_scale is None
    out, run_backward = run(x, hidden) if is_plain else run(x)
    branch: Any = out if post_norm else None
    if out is not None and not is_plain:
        target = torch.empty_like(out) if post_norm else out
        out = rowwise.blend(step.queue, out, target, post_norm, hidden, scale, stream_scale)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        grad = grad if stream_scale is None else grad * stream_scale.to(grad.dtype)
        if post_norm:
            total = run_backward(normalised_gradient(step, post_norm, branch, grad, scale=scale))
        else:
            total = run_backward(grad if scale == 1 else grad * scale)
        return total.add_(grad) if norm is None else normalised_gradient(step, norm, hidden, total, total, grad)

    return out, backward


_MIXERS: dict[type, Callable[..., Any]] = {Attention: attention, DeltaNet: delta_net, SparseAttention: sparse_attention}


def mix(step: Step, block: Block, hidden: torch.Tensor) -> tuple[torch.Tensor, Backward]:
    mixer = block.mixer
    run = partial(_MIXERS[type(mixer)], step, mixer)
    if block.ngrams is None:
        return _add_branch(step, hidden, block.mixer_norm, run, block.mixer_post_norm, block.branch_scale)
    hidden, first = add_ngrams(step, block.ngrams, hidden)
    out, second = _add_branch(step, hidden, block.mixer_norm, run, block.mixer_post_norm, block.branch_scale)
    return out, lambda grad: first(second(grad))


def feed(step: Step, block: Block, hidden: torch.Tensor, needs_output: bool = True) -> tuple[Any, Backward]:
    """Runs the second half on `step.rows`. If only the backward is wanted, it may skip its last matmul."""
    part: Any = block.feed_forward
    post_norm, layer_input = block.feed_forward_post_norm, block.layer_input
    norm: Any = block.feed_forward_norm
    if isinstance(part, GatedMlp):
        is_read_again = bool(post_norm or layer_input) or isinstance(norm, StreamMix)
        run = partial(gated_mlp, step, part, needs_output=needs_output or is_read_again)
    elif isinstance(part, BesideMlp):
        run, norm = partial(beside_mlp, step, part, norm=norm), None
    else:
        run = partial(mixture, step, part)
    if layer_input is None:
        return _add_branch(step, hidden, norm, run, post_norm, block.branch_scale, block.stream_scale)
    hidden, first = _add_branch(step, hidden, norm, run, post_norm, block.branch_scale)
    run = partial(_layer_input, step, layer_input)
    out, second = _add_branch(step, hidden, None, run, layer_input.norm, stream_scale=block.stream_scale)
    return out, lambda grad: first(second(grad))


def _layer_input(step: Step, part: LayerInput, x: torch.Tensor) -> tuple[torch.Tensor, Backward]:
    first, second, gating = Product(step, part.gate), Product(step, part.output), Gating(part.activation)
    gates, own = first.forward(x), step.extra[step.rows].clone(memory_format=torch.contiguous_format)

    def backward(grad: torch.Tensor) -> torch.Tensor:
        second.weight_gradients(gate_backward(step.queue, gates, own, second.input_gradient(grad), gating), grad)
        step.extra_grads.append(own)
        return first.backward(x, gates)

    return second.forward(gate(step.queue, gates, own, gating)), backward
