"""LFM2, dense or with experts. Most of its layers have a short convolution in place of attention."""

from typing import Any

from gguf import ExpertGatingFuncType

from hf_exq.formats.gguf.families.entry import Kind
from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.rope import Rope
from hf_exq.formats.gguf.families.settings import (
    EXPERT_WIDTH,
    FULL,
    MLP_WIDTH,
    Constant,
    Count,
    Experts,
    Fields,
    Heads,
    Implied,
    Setting,
    head_size,
    read_head_size,
    sizes,
)
from hf_exq.formats.gguf.families.tensors import Tensors

_CONVOLUTION = "conv"
_KEY_HEADS = "attention.head_count_kv"


def _mixer(layer: Tensors) -> None:
    config, width = layer.config, layer.width
    layer.norms(operator_norm="attn_norm", ffn_norm="ffn_norm")
    if config.layer_types[layer.index] == FULL:
        layer.attention(output="out_proj")
        for letter in "qk":
            layer.norm(f"self_attn.{letter}_layernorm", f"attn_{letter}_norm", head_size(config))
        return
    layer.linear("conv.in_proj", {"shortconv.in_proj": 3 * width}, width)
    layer.add("conv.conv.weight", Kind.MATRIX, {"shortconv.conv.weight": (width, config.conv_L_cache)}, unit_axis=1)
    layer.linear("conv.out_proj", {"shortconv.out_proj": width}, width)


def _mlp(layer: Tensors, size: int) -> None:
    layer.linear("feed_forward.w1", {"ffn_gate": size}, layer.width)
    layer.linear("feed_forward.w3", {"ffn_up": size}, layer.width)
    layer.linear("feed_forward.w2", {"ffn_down": layer.width}, size)


def _mlp_width(config: Any) -> int:
    """Returns the width that transformers gives a dense LFM2's MLP."""
    if not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    size, step = 2 * config.intermediate_size // 3, config.block_multiple_of
    if config.block_ffn_dim_multiplier is None:
        return size
    return -(-int(config.block_ffn_dim_multiplier * size) // step) * step


def lfm2(layer: Tensors) -> None:
    _mixer(layer)
    _mlp(layer, _mlp_width(layer.config))


def lfm2_moe(layer: Tensors) -> None:
    config = layer.config
    _mixer(layer)
    if layer.index < config.num_dense_layers:
        _mlp(layer, config.intermediate_size)
        return
    layer.router(config.num_experts, "feed_forward.gate")
    layer.vector("feed_forward.expert_bias", "exp_probs_b.bias", config.num_experts)
    layer.experts(config.num_experts, config.moe_intermediate_size, "feed_forward.experts")


class Mixers(Setting):
    """The file counts the key heads of each layer. A layer without any is a convolution."""

    def read(self, source: Source, fields: Fields) -> None:
        heads = fields["num_attention_heads"] = source.count("attention.head_count")
        counts = source.counts(_KEY_HEADS, fields["num_hidden_layers"], heads, least=0)
        if len(set(counts) - {0}) != 1 or heads % max(counts):
            raise source.refuse(_KEY_HEADS)
        fields |= {
            "num_key_value_heads": max(counts),
            "head_dim": read_head_size(source, "", fields["hidden_size"] // heads),
            "layer_types": [FULL if count else _CONVOLUTION for count in counts],
        }

    def write(self, config: Any, sink: Sink) -> None:
        Heads(fill_width=True).write(config, sink)
        sink.put(_KEY_HEADS, [config.num_key_value_heads if kind == FULL else 0 for kind in config.layer_types])

    def effective(self, config: Any) -> Fields:
        return {"full_attn_idxs": None}  # It only gives the default of layer_types.


class AdjustedWidth(Setting):
    """A dense LFM2's config may derive the MLP's width from several fields. The file has only the result."""

    def read(self, source: Source, fields: Fields) -> None:
        MLP_WIDTH.read(source, fields)
        fields["block_auto_adjust_ff_dim"] = False

    def write(self, config: Any, sink: Sink) -> None:
        sink.put(MLP_WIDTH.key, _mlp_width(config))

    def effective(self, config: Any) -> Fields:
        spent = ("block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of")
        return {"intermediate_size": _mlp_width(config), **dict.fromkeys(spent)}


_BASE = (*sizes("norm_eps"), Mixers(), Rope(), Count("shortconv.l_cache", "conv_L_cache", least=2))
_MIXTURE = (
    MLP_WIDTH,
    Experts("num_experts"),
    EXPERT_WIDTH,
    Count("leading_dense_block_count", "num_dense_layers", 0, least=0),
    Constant("expert_gating_func", (ExpertGatingFuncType.SIGMOID.value,)),
    Implied("use_expert_bias", lambda _: True),
    Implied("norm_topk_prob", lambda _: True),
    Implied("routed_scaling_factor", lambda _: 1.0),
)
_LAST_NORM = ("model.embedding_norm", "token_embd_norm")  # Despite both names, it follows the last layer.

FAMILIES = (
    Family("lfm2", "lfm2", (*_BASE, AdjustedWidth()), lfm2, last_norm=_LAST_NORM),
    Family("lfm2moe", "lfm2_moe", (*_BASE, *_MIXTURE), lfm2_moe, last_norm=_LAST_NORM),
)
