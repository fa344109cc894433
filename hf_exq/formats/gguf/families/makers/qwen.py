"""The Qwen families, with their mixtures of experts and their delta nets."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from hf_exq.formats.gguf.families.entry import NEGATIVE_EXP, PLUS_ONE, Kind, Order
from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.rope import Rope
from hf_exq.formats.gguf.families.settings import (
    DELTA,
    EXPERT_WIDTH,
    FULL,
    MLP_WIDTH,
    SIZES,
    Count,
    Experts,
    Fields,
    Heads,
    Implied,
    Present,
    Setting,
    Unused,
    not_last_of,
    period_of,
)
from hf_exq.formats.gguf.families.tensors import Tensors, indices, swapped

_SECTIONS = "rope.dimension_sections"


def feed_forward(layer: Tensors) -> None:
    config = layer.config
    if not config.model_type.startswith(("qwen2_moe", "qwen3_moe", "qwen3_5_moe", "qwen3_next", "qwen4")):
        layer.mlp()
        return
    layer.router(config.num_experts)
    layer.experts(config.num_experts, config.moe_intermediate_size)
    if config.model_type != "qwen3_moe":
        layer.mlp(config.shared_expert_intermediate_size, module="mlp.shared_expert", suffix="_shexp")
        layer.add("mlp.shared_expert_gate.weight", Kind.MATRIX, {"ffn_gate_inp_shexp.weight": (1, layer.width)})


def qwen2(layer: Tensors) -> None:
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="ffn_norm")
    layer.attention(bias=getattr(layer.config, "qkv_bias", True))
    feed_forward(layer)


def qwen3(layer: Tensors) -> None:
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="ffn_norm")
    layer.attention()
    layer.head_norms()
    feed_forward(layer)


def qwen3_5(layer: Tensors) -> None:
    """Qwen3-Next, 3.5 and 3.6."""
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="post_attention_norm")
    mixer(layer)
    feed_forward(layer)


def prediction_inputs(layer: Tensors, streams: int = 1) -> None:
    """Adds what joins an embedding and a hidden state into a prediction layer's input."""
    layer.norm("pre_fc_norm_embedding", "nextn.enorm")
    layer.norm("pre_fc_norm_hidden", "nextn.hnorm", streams * layer.width)
    layer.linear("fc", {"nextn.eh_proj": layer.width}, 2 * layer.width)


def _prediction(layer: Tensors) -> None:
    prediction_inputs(layer)
    layer.norm("norm", "nextn.shared_head_norm")


def mixer(layer: Tensors) -> None:
    if layer.config.layer_types[layer.index] == DELTA:
        _delta_net(layer)
    else:
        layer.attention(gated=True)
        layer.head_norms()


def _delta_net(layer: Tensors) -> None:
    config, width = layer.config, layer.width
    groups, heads, size = config.linear_num_key_heads, config.linear_num_value_heads, config.linear_value_head_dim
    keys, values = groups * config.linear_key_head_dim, heads * size
    mixed = 2 * keys + values
    by_head = by_value = by_channel = None
    if config.model_type == "qwen3_next":
        if layer.has("ssm_in.weight"):
            layer.linear("linear_attn.in_proj_qkvz", {"ssm_in": mixed + values}, width)
        else:
            rows = functools.partial(_by_key_head, groups, (keys, keys, values, values))
            layer.linear("linear_attn.in_proj_qkvz", {"attn_qkv": mixed, "attn_gate": values}, width, rows=rows)
        layer.linear("linear_attn.in_proj_ba", {"ssm_ba": 2 * heads}, width)
    else:
        if 1 < groups < heads:  # The file's value heads are [member, key head], and ours [key head, member].
            by_head, by_value = swapped(1, heads // groups, groups), swapped(1, heads // groups, groups, size)
            by_channel = functools.partial(_after, 2 * keys, by_value)
        own = "linear_attn.in_proj"
        wide = [(f"{own}_qkv", "attn_qkv", mixed, by_channel), (f"{own}_z", "attn_gate", values, by_value)]
        narrow = [(f"{own}_b", "ssm_beta", heads, by_head), (f"{own}_a", "ssm_alpha", heads, by_head)]
        layer.fusable("attn_qkv_gate", wide, width)
        layer.fusable("ssm_beta_alpha", narrow, width)
    layer.convolution("linear_attn.conv1d", "ssm_conv1d", mixed, config.linear_conv_kernel_dim, by_channel)
    layer.vector("linear_attn.dt_bias", "ssm_dt.bias", heads, rows=by_head)
    layer.vector("linear_attn.A_log", "ssm_a", heads, rows=by_head, change=NEGATIVE_EXP)
    layer.vector("linear_attn.norm.weight", "ssm_norm.weight", size)
    layer.linear("linear_attn.out_proj", {"ssm_out": width}, values, inputs=by_value)


def _after(count: int, order: Order) -> torch.Tensor:
    return torch.cat([indices(count), count + order()])


def _by_key_head(groups: int, sizes: tuple[int, ...]) -> torch.Tensor:
    """Qwen3-Next keeps each key head's q, k, v and z together. The file has all of q, then all of k, and so on."""
    return torch.cat([rows.view(groups, -1) for rows in indices(sum(sizes)).split(sizes)], dim=1).flatten()


@dataclass(frozen=True)
class DeltaNets(Setting):
    """Which layers are delta nets, and their value heads, which in llama.cpp are as large as their key heads."""

    is_listed: bool = False  # Every llama.cpp that has the architecture reads the list of layers.

    def read(self, source: Source, fields: Fields) -> None:
        heads, size = fields["linear_num_value_heads"], fields["linear_key_head_dim"]
        if heads % fields["linear_num_key_heads"]:
            raise source.bad_value("ssm.group_count", f"a divisor of its {heads} value heads")
        source.expect("ssm.inner_size", heads * size)
        recurrent = not_last_of(source.count("full_attention_interval", 4), fields["num_hidden_layers"])
        if "attention.recurrent_layers" in source:  # Newer converters list the blocks, prediction layers too.
            recurrent = source.flags("attention.recurrent_layers", source.count("block_count"))[: len(recurrent)]
        fields |= {"linear_value_head_dim": size, "layer_types": [DELTA if each else FULL for each in recurrent]}

    def write(self, config: Any, sink: Sink) -> None:
        if (size := config.linear_value_head_dim) != config.linear_key_head_dim:
            raise sink.refuse("linear_value_head_dim", size, "it equals linear_key_head_dim")
        sink.put("ssm.inner_size", config.linear_num_value_heads * size)
        sink.put("full_attention_interval", period_of([kind == DELTA for kind in config.layer_types]))
        if self.is_listed:
            sink.put("attention.recurrent_layers", [kind == DELTA for kind in config.layer_types])


@dataclass(frozen=True)
class Sections(Setting):
    """How many pairs an image's time, height and width rotate. Text has one position for all three."""

    field: str | None = None  # where a config without multimodal RoPE keeps them, to write them again

    def read(self, source: Source, fields: Fields) -> None:
        sections = source.counts(_SECTIONS, 4, least=0)
        if sections[3] or not any(sections):
            raise source.refuse(_SECTIONS)
        if self.field:
            fields[self.field] = sections[:3]
        else:
            fields["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}

    def write(self, config: Any, sink: Sink) -> None:
        own = getattr(config, self.field) if self.field else config.rope_parameters.get("mrope_section", (11, 11, 10))
        sink.put(_SECTIONS, [*own[:3], 0])


_QWEN2 = (*SIZES, MLP_WIDTH, Heads(fill_width=True), Rope(), Unused(("use_parallel_residual",)))
_QWEN3 = (*SIZES, MLP_WIDTH, Heads(), Rope())
_MIXTURE = (Experts("num_experts"), EXPERT_WIDTH)
_SHARED = Count(
    "expert_shared_feed_forward_length",
    "shared_expert_intermediate_size",
    lambda fields: fields.get("intermediate_size"),
)
_NORMALISED = Implied("norm_topk_prob", lambda _: True)
_QWEN3_MOE = (*_QWEN3, *_MIXTURE, _NORMALISED, Unused(("expert_shared_feed_forward_length",)))
HYBRID = (
    *SIZES,
    Heads(),
    Rope(partial=True),
    Count("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Count("ssm.state_size", "linear_key_head_dim"),
    Count("ssm.group_count", "linear_num_key_heads"),
    Count("ssm.time_step_rank", "linear_num_value_heads"),
)
HYBRID_MIXTURE = (Sections(), *_MIXTURE, _SHARED, Unused(("feed_forward_length",)))
_HYBRID = (*HYBRID, DeltaNets())
_OF_HYBRIDS: dict[str, Any] = {"norm_change": PLUS_ONE, "prediction": _prediction}
_VL = Sections("gguf_rope_sections")
_DEEPSTACK = Count("n_deepstack_layers", "gguf_deepstack_layers", 0, least=0)

FAMILIES = (
    Family("qwen2", "qwen2", _QWEN2, qwen2),
    Family(
        "qwen2moe",
        "qwen2_moe",
        (*_QWEN2, *_MIXTURE, _SHARED, Present("qkv_bias", ("attn_q.bias", "attn_qkv.bias"))),
        qwen2,
        tied=False,
    ),
    Family("qwen3", "qwen3", _QWEN3, qwen3),
    Family("qwen3moe", "qwen3_moe", _QWEN3_MOE, qwen3),
    Family(
        "qwen3next",
        "qwen3_next",
        (*_HYBRID, MLP_WIDTH, *_MIXTURE, _SHARED, _NORMALISED),
        qwen3_5,
        **_OF_HYBRIDS,
    ),
    Family("qwen35", "qwen3_5_text", (*_HYBRID, Sections(), MLP_WIDTH), qwen3_5, **_OF_HYBRIDS),
    Family("qwen35moe", "qwen3_5_moe_text", (*_HYBRID, *HYBRID_MIXTURE), qwen3_5, **_OF_HYBRIDS),
    # A vision model's file holds only its language model, which on text is the plain family.
    Family("qwen2vl", "qwen2", (*_QWEN2, _VL), qwen2),
    Family("qwen3vl", "qwen3", (*_QWEN3, _VL, _DEEPSTACK), qwen3),
    Family("qwen3vlmoe", "qwen3_moe", (*_QWEN3_MOE, _VL, _DEEPSTACK), qwen3),
)
