"""NVIDIA's Nemotron-H and Nemotron 3. A layer is one part: Mamba-2, attention without RoPE, an MLP or a mixture."""

from typing import Any, NamedTuple

import torch

from hf_exq.engine.model.family import Family
from hf_exq.engine.model.inference import run_feed_forward
from hf_exq.engine.model.mixers.mamba import read_mamba
from hf_exq.engine.model.mixtures import grouped_sigmoid_rule, read_mixture
from hf_exq.engine.model.parts import Block, Mixture, Projection
from hf_exq.engine.model.projection import project
from hf_exq.engine.model.reader import Reader
from hf_exq.engine.step.context import Step
from hf_exq.nn.activation import self_gate_of
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops import rowwise
from hf_exq.ops.experts import routing
from hf_exq.ops.experts.matmul import GatedExperts
from hf_exq.ops.rowwise import Activation, Norm


class PlainMlp(NamedTuple):
    """Computes output(activation(up(x)) * up(x)), which covers the squared ReLU."""

    up: Projection
    output: Projection
    activation: Activation


class LatentMixture(NamedTuple):
    """Computes widen(the routed experts' output for narrow(x)) + shared(x)."""

    scorer: routing.Scorer
    rule: routing.Rule
    narrow: Projection
    experts: GatedExperts
    widen: Projection
    shared: PlainMlp


@run_feed_forward.register
def _plain_mlp(
    mlp: PlainMlp, step: Step, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None
) -> torch.Tensor:
    inner = project(step, mlp.up, x, norm)
    return project(step, mlp.output, rowwise.gate(step.queue, inner, inner, inner, mlp.activation), residual=residual)


@run_feed_forward.register
def _latent_mixture(
    part: LatentMixture, step: Step, x: torch.Tensor, norm: Norm | None, residual: torch.Tensor | None
) -> torch.Tensor:
    x, scores, _ = routing.score(step.queue, x, part.scorer, None, norm)
    residual, latent = _plain_mlp(part.shared, step, x, None, residual), project(step, part.narrow, x)
    chosen = routing.route(step.queue, scores, part.rule, x.dtype, step.slots)
    routed = part.experts.reading(step.copies).run(step.queue, latent, *chosen)
    return project(step, part.widen, routed, residual=residual)


def _mlp(read: Reader, module: Any) -> PlainMlp:
    require_stock(module, "NemotronHMLP")
    hidden, inner = read.config.hidden_size, module.intermediate_size
    up, down = read.projection([module.up_proj], hidden, [inner]), read.projection([module.down_proj], inner, [hidden])
    return PlainMlp(up, down, self_gate_of(module.act_fn))


def _mixture(read: Reader, module: Any) -> Mixture | LatentMixture:
    require_stock(module, "NemotronHMoE")
    hidden, latent = read.config.hidden_size, read.config.moe_latent_size
    mixture = read_mixture(read, module.gate, module.experts, grouped_sigmoid_rule(read, module.gate), latent)
    shared = _mlp(read, module.shared_experts)
    if latent is None:
        require_stock(module.fc1_latent_proj, "Identity")
        require_stock(module.fc2_latent_proj, "Identity")
        return mixture._replace(shared=shared)
    narrow = read.projection([module.fc1_latent_proj], hidden, [latent])
    widen = read.projection([module.fc2_latent_proj], latent, [hidden])
    return LatentMixture(mixture.scorer, mixture.rule, narrow, mixture.experts, widen, shared)


def nemotron_h(layer: Any, read: Reader) -> Block:
    norm, module = read.norm(layer.norm), layer.mixer
    match layer.block_type:
        case "linear_attention":
            return Block(norm, read_mamba(read, module), None, None)
        case "full_attention":
            return Block(norm, read.attention(module, rotates=False), None, None)
        case "mlp":
            return Block(None, None, norm, _mlp(read, module))
        case "moe":
            return Block(None, None, norm, _mixture(read, module))
    raise Unsupported(f"a layer has the type {layer.block_type!r}")


FAMILIES = {
    "nemotron_h": Family(
        "NemotronH",
        nemotron_h,
        classes={"DecoderLayer": "NemotronHBlock", "Mamba": "NemotronHMamba2Mixer"},
        members={"embed_tokens": "embeddings", "norm": "norm_f"},
        has_backward=False,
    )
}
