"""Runs a block's parts for inference, in place where it can. Each row of an activation is one token."""

from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from typing import Any

import torch

from hf_exq.engine.model.mixers import attention  # noqa: F401  # It registers its function.
from hf_exq.engine.model.mixers.running import Place, SharedQkv, run_mixer
from hf_exq.engine.model.parts import (
    BesideMlp,
    Block,
    FeedForward,
    GatedMlp,
    LayerInput,
    Mixture,
    Projection,
    StreamMix,
)
from hf_exq.engine.model.projection import project
from hf_exq.engine.model.streams import mix_streams
from hf_exq.engine.step.context import Step
from hf_exq.ops import rowwise
from hf_exq.ops.experts import routing
from hf_exq.ops.launch import pinned
from hf_exq.ops.rowwise import Norm
from hf_exq.ops.streams import Sum


def mix(step: Step, block: Block, layer: int, hidden: Sum, shared: SharedQkv) -> Sum:
    """Runs the first half of a block."""
    if (mixer := block.mixer) is None:
        return hidden
    place = Place(layer, shared, _first_weights(block.feed_forward) if block.heads else ())

    def run(x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None) -> torch.Tensor:
        return project(step, mixer.output, run_mixer(mixer, step, place, x, norm), residual=residual)

    return _add(step, block, hidden, block.mixer_norm, run, block.mixer_post_norm)


def feed(step: Step, block: Block, layer: int, hidden: Sum, extras: torch.Tensor | None) -> Sum:
    """Runs the second half of a block."""
    if block.feed_forward is None:
        return hidden
    run, scale = partial(run_feed_forward, block.feed_forward, step), None if block.layer_input else block.stream_scale
    hidden = _add(step, block, hidden, block.feed_forward_norm, run, block.feed_forward_post_norm, scale)
    if extras is None or hidden.branch is not None:  # Streams have extra columns only for their n-gram layer.
        return hidden
    x = hidden.values
    if block.layer_input:
        return Sum(_add_layer_input(step, block.layer_input, layer, x, extras, block.stream_scale))
    features = extras[:, layer * x.shape[1] : (layer + 1) * x.shape[1]]
    return Sum(rowwise.blend(step.queue, features, x, residual=x)) if features.numel() else hidden


def _add(
    step: Step,
    block: Block,
    hidden: Sum,
    norm: Norm | StreamMix | None,
    run: Callable[[torch.Tensor, Norm | None, torch.Tensor | None], torch.Tensor],
    post_norm: Norm | None,
    stream_scale: torch.Tensor | None = None,
) -> Sum:
    """Adds a branch to the residual. `run` takes an input, a norm for it, and a residual."""
    if isinstance(norm, StreamMix):
        x, streams = mix_streams(step, norm, hidden)
        return streams._replace(branch=run(x, None, None))
    x = hidden.values
    if post_norm is None and stream_scale is None and block.branch_scale == 1:
        return Sum(run(x, norm, x))
    branch = run(x, norm, None)
    return Sum(rowwise.blend(step.queue, branch, branch, post_norm, x, block.branch_scale, stream_scale))


def _first_weights(part: FeedForward) -> Sequence[torch.Tensor]:
    """Returns two weights that are worth prefetching, or an empty sequence."""
    mlp = part.shared if isinstance(part, Mixture) else part.mlp if isinstance(part, BesideMlp) else part
    records = [each.weight.records for each in mlp.gate_up.parts] if isinstance(mlp, GatedMlp) else []
    if not records or any(map(pinned.holds, records)):
        return ()
    return records if len(records) == 2 else records[0].chunk(2)


@singledispatch
def run_feed_forward(part: Any, step: Step, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None) -> Any:
    """Returns residual + part(norm(x)). Each kind registers its function."""
    raise TypeError(f"No function runs a {type(part).__name__}.")


@run_feed_forward.register
def _gated_mlp(
    mlp: GatedMlp, step: Step, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None
) -> torch.Tensor:
    return project(step, mlp.output, project(step, mlp.gate_up, x, norm, mlp.activation), residual=residual)


@run_feed_forward.register
def _mixture(
    mixture: Mixture, step: Step, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None
) -> torch.Tensor:
    queue, gate = step.queue, mixture.shared_gate
    plain_gate = None if isinstance(gate, Projection) else gate
    x, scores, gate_logits = routing.score(queue, x, mixture.scorer, plain_gate, norm)
    chosen = routing.route(queue, scores, mixture.rule, x.dtype, step.slots)
    queue.is_settling = True  # The chosen experts' weights can then load while the shared expert runs.
    shared = run_feed_forward(mixture.shared, step, x, None, None) if mixture.shared else None
    are_settled, queue.is_settling = not queue.is_settling, False
    if isinstance(gate, Projection):
        gate_logits = project(step, gate, x)
    experts = mixture.experts.reading(step.copies)
    return experts.run(queue, x, *chosen, shared, None if gate is None else gate_logits, residual, are_settled)


@run_feed_forward.register
def _beside_mlp(
    part: BesideMlp, step: Step, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None
) -> torch.Tensor:
    queue, dense = step.queue, _gated_mlp(part.mlp, step, x, norm, None)
    rowwise.blend(queue, dense, dense, part.mlp_post_norm, residual)
    scores = routing.RouterLogits(project(step, part.router, x, part.router_norm))
    chosen = routing.route(queue, scores, part.rule, x.dtype, step.slots)
    routed = part.experts.reading(step.copies).run(queue, rowwise.rms_norm(queue, x, part.experts_norm), *chosen)
    return rowwise.blend(queue, routed, routed, part.experts_post_norm, dense)


def _add_layer_input(
    step: Step, part: LayerInput, layer: int, hidden: torch.Tensor, extras: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor:
    gates = project(step, part.gate, hidden)
    own = extras[:, layer * gates.shape[1] : (layer + 1) * gates.shape[1]]
    branch = project(step, part.output, rowwise.gate(step.queue, gates, own, gates, part.activation))
    return rowwise.blend(step.queue, branch, branch, part.norm, hidden, stream_scale=scale)
