"""Nemotron-H and Granite 4, which have Mamba-2 in place of most attention."""

from dataclasses import dataclass
from typing import Any

from hf_exq.formats.gguf.families.entry import NEGATIVE_EXP, Flattened, Kind
from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.makers.glm import ROUTER
from hf_exq.formats.gguf.families.makers.llama import GRANITE_SCALES
from hf_exq.formats.gguf.families.rope import Rope
from hf_exq.formats.gguf.families.settings import (
    ATTENTION_BIAS,
    DELTA,
    EXPERT_WIDTH,
    FULL,
    MLP_WIDTH,
    OUTLINE,
    SIZES,
    Count,
    Experts,
    Fields,
    Heads,
    Implied,
    Present,
    Setting,
    Unused,
    WithoutEffect,
    read_some_heads,
    write_some_heads,
)
from hf_exq.formats.gguf.families.tensors import Tensors

_MLP, _MOE = "mlp", "moe"  # Nemotron's other kinds of layer. Mamba's is DELTA.
_SHARED_WIDTH, _HAS_ROPE = "expert_shared_feed_forward_length", "rope.scaling.finetuned"


@dataclass(frozen=True)
class Mamba(Setting):
    """The mixer's sizes. Each attribute names a config's field."""

    heads: str
    size: str
    groups: str
    state: str
    taps: str
    has_bias: str  # in its convolution

    @property
    def _counts(self) -> tuple[Count, ...]:
        keys = {"time_step_rank": self.heads, "group_count": self.groups, "state_size": self.state}
        return *(Count(f"ssm.{key}", field) for key, field in keys.items()), Count(
            "ssm.conv_kernel", self.taps, least=2
        )

    def read(self, source: Source, fields: Fields) -> None:
        for setting in (*self._counts, Present(self.has_bias, ("ssm_conv1d.bias",))):
            setting.read(source, fields)
        heads, inner = fields[self.heads], source.count("ssm.inner_size")
        if inner % heads:
            raise source.bad_value("ssm.inner_size", f"a multiple of its {heads} heads")
        if heads % fields[self.groups]:
            raise source.bad_value("ssm.group_count", f"a divisor of its {heads} heads")
        fields[self.size] = inner // heads

    def write(self, config: Any, sink: Sink) -> None:
        for setting in self._counts:
            setting.write(config, sink)
        sink.put("ssm.inner_size", getattr(config, self.heads) * getattr(config, self.size))

    def effective(self, config: Any) -> Fields:
        unused = {} if DELTA in config.layer_types else {self.has_bias: None}
        return {"time_step_limit": tuple(config.time_step_limit or ()), **unused}

    def tensors(self, layer: Tensors, module: str) -> None:
        heads, size, groups, state, taps, has_bias = (getattr(layer.config, field) for field in vars(self).values())
        inner = heads * size
        mixed = inner + 2 * groups * state
        layer.linear(f"{module}.in_proj", {"ssm_in": inner + mixed + heads}, layer.width)
        layer.convolution(f"{module}.conv1d", "ssm_conv1d", mixed, taps)
        if has_bias:
            layer.vector(f"{module}.conv1d.bias", "ssm_conv1d.bias", mixed)
        layer.vector(f"{module}.dt_bias", "ssm_dt.bias", heads)
        layer.add(f"{module}.A_log", Kind.VECTOR, {"ssm_a": (heads, 1)}, Flattened, change=NEGATIVE_EXP)
        layer.add(f"{module}.D", Kind.VECTOR, {"ssm_d": (heads, 1)}, Flattened)
        layer.add(f"{module}.norm.weight", Kind.VECTOR, {"ssm_norm.weight": (groups, inner // groups)}, Flattened)
        layer.linear(f"{module}.out_proj", {"ssm_out": layer.width}, inner)


_NEMOTRON_MAMBA = Mamba(
    "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel", "use_conv_bias"
)
_GRANITE_MAMBA = Mamba(
    "mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv", "mamba_conv_bias"
)


def _ungated(layer: Tensors, module: str, size: int, suffix: str = "", bias: bool = False) -> None:
    layer.linear(f"{module}.up_proj", {f"ffn_up{suffix}": size}, layer.width, bias)
    layer.linear(f"{module}.down_proj", {f"ffn_down{suffix}": layer.width}, size, bias)


def _nemotron_experts(layer: Tensors) -> None:
    config = layer.config
    count, size, width = config.n_routed_experts, config.moe_intermediate_size, config.moe_latent_size or layer.width
    layer.router(count, "mixer.gate")
    layer.vector("mixer.gate.e_score_correction_bias", "exp_probs_b.bias", count)
    if config.moe_latent_size:
        layer.linear("mixer.fc1_latent_proj", {"ffn_latent_down": width}, layer.width)
        layer.linear("mixer.fc2_latent_proj", {"ffn_latent_up": layer.width}, width)
    layer.add("mixer.experts.up_proj", Kind.EXPERTS, {"ffn_up_exps.weight": (count, size, width)})
    layer.add("mixer.experts.down_proj", Kind.EXPERTS, {"ffn_down_exps.weight": (count, width, size)})
    _ungated(layer, "mixer.shared_experts", config.moe_shared_expert_intermediate_size, "_shexp")


def nemotron(layer: Tensors) -> None:
    config = layer.config
    layer.norm("norm", "attn_norm")
    if (kind := config.layer_types[layer.index]) == DELTA:
        _NEMOTRON_MAMBA.tensors(layer, "mixer")
    elif kind == FULL:
        layer.attention(paired=True, module="mixer")  # The converter pairs the rows, although there is no RoPE.
    elif kind == _MOE:
        _nemotron_experts(layer)
    else:
        _ungated(layer, "mixer", config.intermediate_size, bias=config.mlp_bias)


def granite(layer: Tensors) -> None:
    config = layer.config
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="ffn_norm")
    if config.layer_types[layer.index] == DELTA:
        _GRANITE_MAMBA.tensors(layer, "mamba")
    else:
        layer.attention(config.attention_bias, config.attention_bias, paired=True)
    size, suffix = config.shared_intermediate_size, "_shexp" if config.num_local_experts else ""
    layer.linear("shared_mlp.input_linear", {f"ffn_gate{suffix}": size, f"ffn_up{suffix}": size}, layer.width)
    layer.linear("shared_mlp.output_linear", {f"ffn_down{suffix}": layer.width}, size)
    if config.num_local_experts:
        layer.router(config.num_local_experts, "block_sparse_moe.router")
        layer.experts(config.num_local_experts, config.intermediate_size, "block_sparse_moe.experts")


@dataclass(frozen=True)
class SingleParts(Setting):
    """A layer of Nemotron is a feed-forward if it has a width, else attention if it has key heads, else Mamba."""

    kind: str  # of its feed-forwards, which are all alike
    width: str  # the field of their width

    def read(self, source: Source, fields: Fields) -> None:
        attends, widths = (
            read_some_heads(source, fields),
            source.layer_counts(MLP_WIDTH.key, fields["num_hidden_layers"]),
        )
        if len(set(widths) - {0}) > 1:
            raise source.refuse(MLP_WIDTH.key)
        if any(widths):
            fields[self.width] = max(widths)
        kinds = [self.kind if width else FULL if each else DELTA for each, width in zip(attends, widths, strict=True)]
        fields["layers_block_type"] = kinds

    def write(self, config: Any, sink: Sink) -> None:
        if {_MLP, _MOE} <= set(kinds := config.layer_types):
            raise sink.refuse("layers_block_type", kinds, "all feed-forwards have experts, or none")
        write_some_heads(config, sink, [kind == FULL for kind in kinds])
        sink.put(MLP_WIDTH.key, [getattr(config, self.width) if kind == self.kind else 0 for kind in kinds])

    def effective(self, config: Any) -> Fields:
        return {} if self.kind in config.layer_types else {self.width: None, "mlp_bias": None}


class Epsilon(Setting):
    """Nemotron's configs name it in several ways, so a file has either of two keys. Both are written."""

    _KEYS = ("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")

    def read(self, source: Source, fields: Fields) -> None:
        for key in [key for key in self._KEYS if key in source] or self._KEYS:
            fields["layer_norm_epsilon"] = source.number(key)

    def write(self, config: Any, sink: Sink) -> None:
        for key in self._KEYS:
            sink.put(key, float(config.layer_norm_epsilon))


class LatentWidth(Setting):
    """Nemotron 3 Super's experts work on a narrower projection of the stream."""

    def read(self, source: Source, fields: Fields) -> None:
        fields["moe_latent_size"] = source.count("moe_latent_size", 0, least=0) or None

    def write(self, config: Any, sink: Sink) -> None:
        if config.moe_latent_size:
            sink.put("moe_latent_size", config.moe_latent_size)


class GraniteLayers(Setting):
    """A layer without key heads is Mamba, which llama.cpp takes to be twice as wide as the model."""

    def read(self, source: Source, fields: Fields) -> None:
        source.expect("ssm.inner_size", 2 * fields["hidden_size"])
        fields["layer_types"] = [FULL if attends else DELTA for attends in read_some_heads(source, fields)]

    def write(self, config: Any, sink: Sink) -> None:
        if config.mamba_expand != 2:
            raise sink.refuse("mamba_expand", config.mamba_expand, "it is 2")
        write_some_heads(config, sink, [kind == FULL for kind in config.layer_types])


class GraniteFeedForward(Setting):
    """Without experts, the shared one is stored as a plain MLP."""

    _EXPERTS = (MLP_WIDTH, Experts("num_local_experts"), Count(_SHARED_WIDTH, "shared_intermediate_size"))

    def read(self, source: Source, fields: Fields) -> None:
        if source.count("expert_count", 0, least=0):
            for setting in self._EXPERTS:
                setting.read(source, fields)
            return
        source.used_keys |= {_SHARED_WIDTH, "expert_used_count"}
        fields |= dict.fromkeys(("intermediate_size", "shared_intermediate_size"), source.count(MLP_WIDTH.key))
        fields |= {"num_local_experts": 0, "num_experts_per_tok": 0}

    def write(self, config: Any, sink: Sink) -> None:
        for setting in self._EXPERTS if config.num_local_experts else ():
            setting.write(config, sink)
        if not config.num_local_experts:
            sink.put(MLP_WIDTH.key, config.shared_intermediate_size)

    def effective(self, config: Any) -> Fields:
        has_experts = getattr(config, "num_local_experts", 0)
        return {} if has_experts else {"intermediate_size": None, "num_experts_per_tok": None}


class OptionalRope(Rope):
    """Granite's files borrow a key of RoPE's to turn it off."""

    def read(self, source: Source, fields: Fields) -> None:
        if source.flag(_HAS_ROPE, True):
            fields["position_embedding_type"] = "rope"
            super().read(source, fields)
        else:
            fields["position_embedding_type"] = "nope"
            _NO_ROPE.read(source, fields)

    def write(self, config: Any, sink: Sink) -> None:
        sink.put(_HAS_ROPE, has_rope := config.position_embedding_type == "rope")
        if has_rope:
            super().write(config, sink)

    def effective(self, config: Any) -> Fields:
        return {"position_embedding_type": getattr(config, "position_embedding_type", "rope") == "rope"}


_NO_ROPE = Unused(("rope.",))
# These decide how weights start, how a scan is divided or what precision it has, or are not read at all.
_NEMOTRON_UNUSED = (
    "time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual", "hidden_dropout", "chunk_size",
    "use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32", "num_logits_to_keep", "expand", "attention_bias",
    "n_shared_experts", "moe_shared_expert_overlap", "mtp_layers_block_type",
)  # fmt: skip
_ONLY_WITH_EXPERTS = (
    "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "moe_shared_expert_intermediate_size",
    "moe_latent_size", "routed_scaling_factor", "n_group", "topk_group", "norm_topk_prob",
)  # fmt: skip
_NEMOTRON = (
    *OUTLINE,
    Implied("tie_word_embeddings", lambda _: False),
    Epsilon(),
    _NEMOTRON_MAMBA,
    _NO_ROPE,
    WithoutEffect(_NEMOTRON_UNUSED),
)
_NEMOTRON_DENSE = (
    *_NEMOTRON,
    SingleParts(_MLP, "intermediate_size"),
    Present("mlp_bias", ("ffn_up.bias",)),
    WithoutEffect(_ONLY_WITH_EXPERTS),
)
_NEMOTRON_MIXTURE = (
    *_NEMOTRON,
    SingleParts(_MOE, "moe_intermediate_size"),
    Experts("n_routed_experts"),
    EXPERT_WIDTH,
    Count(_SHARED_WIDTH, "moe_shared_expert_intermediate_size"),
    LatentWidth(),
    *ROUTER,
    Unused(("expert_shared_count",)),
    WithoutEffect(("intermediate_size",)),
)
_GRANITE = (GraniteFeedForward(), OptionalRope(), ATTENTION_BIAS, *GRANITE_SCALES)
_GRANITE_HYBRID = (*SIZES, GraniteLayers(), _GRANITE_MAMBA, *_GRANITE, WithoutEffect(("mamba_chunk_size",)))
_NEMOTRON_NAMES: dict[str, Any] = {"embedding": "model.embeddings", "last_norm": ("model.norm_f", "output_norm")}

FAMILIES = (
    Family(
        "nemotron_h_moe",
        "nemotron_h",
        _NEMOTRON_MIXTURE,
        nemotron,
        suits=lambda config: _MOE in config.layer_types,
        **_NEMOTRON_NAMES,
    ),
    Family("nemotron_h", "nemotron_h", _NEMOTRON_DENSE, nemotron, **_NEMOTRON_NAMES),
    Family(
        "granitehybrid", "granitemoehybrid", _GRANITE_HYBRID, granite, suits=lambda config: DELTA in config.layer_types
    ),
    # llama.cpp aborts on a hybrid without Mamba. Such a model is written, and read back, as the plain Granite.
    Family("granite", "granitemoehybrid", (*SIZES, Heads(), *_GRANITE), granite, fits=lambda _: False),
)
