"""The GLM-4 families."""

from gguf import ExpertGatingFuncType

from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Source
from hf_exq.formats.gguf.families.rope import Rope
from hf_exq.formats.gguf.families.settings import (
    ATTENTION_BIAS,
    EXPERT_WIDTH,
    MLP_WIDTH,
    SIZES,
    Constant,
    Count,
    Experts,
    Fields,
    Flag,
    Heads,
    Implied,
    Number,
    Present,
    Setting,
)
from hf_exq.formats.gguf.families.tensors import Tensors


def glm(layer: Tensors) -> None:
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="ffn_norm")
    layer.attention(layer.config.attention_bias)
    layer.fused_mlp()


def glm4(layer: Tensors) -> None:
    glm(layer)
    layer.norms(post_self_attn_layernorm="post_attention_norm", post_mlp_layernorm="post_ffw_norm")


def glm4_moe(layer: Tensors) -> None:
    config = layer.config
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="post_attention_norm")
    layer.attention(config.attention_bias)
    if config.use_qk_norm:
        layer.head_norms()
    if layer.index < config.first_k_dense_replace:
        layer.mlp()
    else:
        mixture(layer)


def mixture(layer: Tensors, has_bias: bool = True) -> None:
    config = layer.config
    layer.router(config.n_routed_experts)
    if has_bias:
        layer.vector("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", config.n_routed_experts)
    layer.experts(config.n_routed_experts, config.moe_intermediate_size)
    layer.mlp(config.moe_intermediate_size * config.n_shared_experts, module="mlp.shared_experts", suffix="_shexp")


class Groups(Setting):
    """Checks that the router's groups of experts can be formed. It scores a group by its best two."""

    def read(self, source: Source, fields: Fields) -> None:
        experts, groups = fields["n_routed_experts"], fields["n_group"]
        if experts % groups or experts < 2 * groups:
            raise source.bad_value("expert_group_count", f"a count of groups of two or more of its {experts} experts")
        if fields["topk_group"] > groups:
            raise source.bad_value("expert_group_used_count", f"at most its {groups} groups")


_BASE = (*SIZES, MLP_WIDTH, ATTENTION_BIAS)
_ROPE = Rope(partial=True)
SHARED_EXPERTS = Count("expert_shared_count", "n_shared_experts")
DENSE_LAYERS = Count("leading_dense_block_count", "first_k_dense_replace", 0, least=0)
ROUTER = (
    Count("expert_group_count", "n_group", 1),
    Count("expert_group_used_count", "topk_group", 1),
    Groups(),
    Number("expert_weights_scale", "routed_scaling_factor", 1.0),
    Flag("expert_weights_norm", "norm_topk_prob", False),
)
_MIXTURE = (
    Experts("n_routed_experts"),
    EXPERT_WIDTH,
    SHARED_EXPERTS,
    DENSE_LAYERS,
    *ROUTER,
    Constant("expert_gating_func", (ExpertGatingFuncType.SIGMOID.value, 0)),
    Present("use_qk_norm", ("attn_q_norm.weight",)),
    Implied("num_nextn_predict_layers", lambda _: 0),
)

FAMILIES = (
    Family("chatglm", "glm", (*_BASE, Heads(fill_width=True), _ROPE), glm),
    Family("glm4", "glm4", (*_BASE, Heads(), _ROPE), glm4),
    Family("glm4moe", "glm4_moe", (*_BASE, Heads(), _ROPE, *_MIXTURE), glm4_moe),
)
