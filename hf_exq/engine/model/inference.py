"""Runs a block's parts for inference, in place where it can. Each row of an activation is one token."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from hf_exq.engine.model.parts import (
    Attention,
    BesideMlp,
    Block,
    DeltaNet,
    FeedForward,
    GatedMlp,
    LayerInput,
    Mixture,
    Projection,
    ShortConvolution,
)
from hf_exq.engine.model.projection import project
from hf_exq.engine.step.context import Step
from hf_exq.ops import convolution, delta, rowwise
from hf_exq.ops.experts import routing
from hf_exq.ops.launch import pinned
from hf_exq.ops.rowwise import Norm

SharedQkv = dict[int | None, torch.Tensor]  # For each window, the qkv whose keys and values later layers reuse.


def mix(step: Step, block: Block, layer: int, hidden: torch.Tensor, shared: SharedQkv) -> torch.Tensor:
    """Runs the first half of a block."""
    mixer, norm = block.mixer, block.mixer_norm
    if isinstance(mixer, Attention):
        mixed = _attend(step, mixer, layer, hidden, norm, shared, _first_weights(block.feed_forward))
    else:
        mixed = _RECURRENT[type(mixer)](step, mixer, layer, hidden, norm)
    return _add(step, block, hidden, partial(project, step, mixer.output, mixed), block.mixer_post_norm)


def feed(step: Step, block: Block, layer: int, hidden: torch.Tensor, extras: torch.Tensor | None) -> torch.Tensor:
    """Runs the second half of a block."""
    run = partial(_FEED_FORWARDS[type(block.feed_forward)], step, block.feed_forward, hidden, block.feed_forward_norm)
    scale = None if block.layer_input else block.stream_scale
    hidden = _add(step, block, hidden, run, block.feed_forward_post_norm, scale)
    if extras is None:
        return hidden
    if block.layer_input:
        return _add_layer_input(step, block.layer_input, layer, hidden, extras, block.stream_scale)
    features = extras[:, layer * hidden.shape[1] : (layer + 1) * hidden.shape[1]]
    return rowwise.blend(step.queue, features, hidden, residual=hidden) if features.numel() else hidden


def _add(
    step: Step,
    block: Block,
    hidden: torch.Tensor,
    run: Callable[..., torch.Tensor],
    norm: Norm | None,
    stream_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    if norm is None and stream_scale is None and block.branch_scale == 1:
        return run(residual=hidden)
    branch = run(residual=None)
    return rowwise.blend(step.queue, branch, branch, norm, hidden, block.branch_scale, stream_scale)


def _first_weights(part: FeedForward) -> Sequence[torch.Tensor]:
    """Returns two weights that are worth prefetching, or an empty sequence."""
    mlp = part.shared if isinstance(part, Mixture) else part.mlp if isinstance(part, BesideMlp) else part
    records = [each.weight.records for each in mlp.gate_up.parts] if mlp else []
    if not records or any(map(pinned.holds, records)):
        return ()
    return records if len(records) == 2 else records[0].chunk(2)


def _attend(
    step: Step,
    attention: Attention,
    layer: int,
    x: torch.Tensor,
    norm: Norm | None,
    shared: SharedQkv,
    upcoming: Sequence[torch.Tensor],
) -> torch.Tensor:
    """Returns the attention's result before the `output` projection."""
    heads, gates = attention.heads, None
    if attention.gates:
        x, norm = _normed_once(step, x, norm)
        gates = project(step, attention.gates, x, norm)
        if (order := attention.gate_order) is not None:
            gates = rowwise.gather(step.queue, gates, len(order), order, None)
    if heads.variant.shares_kv:
        qkv = shared[heads.window]
        project(step, attention.qkv, x, norm, out=qkv[:, : heads.query_width])
    else:
        qkv = project(step, attention.qkv, x, norm)
    if attention.is_shared:
        shared[heads.window] = qkv
    first = 0
    for whole in attention.whole_norms:
        own = qkv[:, first : (first := first + len(whole.weight))]
        rowwise.blend(step.queue, own, own, whole)
    out = step.attend(layer, qkv, heads, upcoming)
    return out if gates is None else rowwise.sigmoid_gate(step.queue, gates, out)


def _normed_once(step: Step, x: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, Norm | None]:
    """Applies the norm for several matmuls. For one row, each applies it at no cost."""
    return (x, norm) if norm is None or len(x) == 1 else (rowwise.rms_norm(step.queue, x, norm), None)


def _delta_net(step: Step, net: DeltaNet, layer: int, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    x, norm = _normed_once(step, x, norm)
    rates = project(step, net.rates, x, norm)  # It goes first, so the large weights load while it runs.
    projected = [project(step, net.inputs, x, norm), rates]
    for index, order in enumerate(net.orders):
        projected[index] = rowwise.gather(step.queue, projected[index], len(order), order, None)
    return delta.run(step.queue, projected[0], projected[1], net.rule, *step.state_of(layer), step.decodes)


def _convolve(step: Step, part: ShortConvolution, layer: int, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    return convolution.run(step.queue, project(step, part.inputs, x, norm), part.taps, *step.state_of(layer))


_RECURRENT: dict[type, Callable[..., torch.Tensor]] = {DeltaNet: _delta_net, ShortConvolution: _convolve}


def _gated_mlp(
    step: Step, mlp: GatedMlp, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None
) -> torch.Tensor:
    return project(step, mlp.output, project(step, mlp.gate_up, x, norm, mlp.activation), residual=residual)


def _mixture(
    step: Step, mixture: Mixture, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None
) -> torch.Tensor:
    queue, gate = step.queue, mixture.shared_gate
    plain_gate = None if isinstance(gate, Projection) else gate
    x, scores, gate_logits = routing.score(queue, x, mixture.scorer, plain_gate, norm)
    shared = _gated_mlp(step, mixture.shared, x, None, None) if mixture.shared else None
    if isinstance(gate, Projection):
        gate_logits = project(step, gate, x)
    chosen = routing.route(queue, scores, mixture.rule, x.dtype, step.slots)
    experts = mixture.experts.reading(step.copies)
    return experts.run(queue, x, *chosen, shared, None if gate is None else gate_logits, residual)


def _beside_mlp(
    step: Step, part: BesideMlp, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None
) -> torch.Tensor:
    queue, dense = step.queue, _gated_mlp(step, part.mlp, x, norm, None)
    rowwise.blend(queue, dense, dense, part.mlp_post_norm, residual)
    scores = routing.RouterLogits(project(step, part.router, x, part.router_norm))
    chosen = routing.route(queue, scores, part.rule, x.dtype, step.slots)
    routed = part.experts.reading(step.copies).run(queue, rowwise.rms_norm(queue, x, part.experts_norm), *chosen)
    return rowwise.blend(queue, routed, routed, part.experts_post_norm, dense)


_FEED_FORWARDS: dict[type, Callable[..., torch.Tensor]] = {
    GatedMlp: _gated_mlp,
    Mixture: _mixture,
    BesideMlp: _beside_mlp,
}


def _add_layer_input(
    step: Step, part: LayerInput, layer: int, hidden: torch.Tensor, extras: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor:
    gates = project(step, part.gate, hidden)
    own = extras[:, layer * gates.shape[1] : (layer + 1) * gates.shape[1]]
    branch = project(step, part.output, rowwise.gate(step.queue, gates, own, gates, part.activation))
    return rowwise.blend(step.queue, branch, branch, part.norm, hidden, stream_scale=scale)
