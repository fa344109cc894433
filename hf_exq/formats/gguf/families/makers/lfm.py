"""LFM2, dense or with experts, and LFM3. Most of their layers have a short convolution in place of attention."""

from typing import Any

from gguf import ExpertGatingFuncType

from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.rope import Rope, read_proportional, write_proportional
from hf_exq.formats.gguf.families.settings import (
    EXPERT_WIDTH,
    FULL,
    MLP_WIDTH,
    SLIDING,
    Constant,
    Count,
    Experts,
    Fields,
    Implied,
    Present,
    Setting,
    head_size,
    read_some_heads,
    sizes,
    write_some_heads,
)
from hf_exq.formats.gguf.families.tensors import Tensors

_CONVOLUTION = "conv"
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def _mixer(layer: Tensors) -> None:
    config = layer.config
    layer.norms(operator_norm="attn_norm", ffn_norm="ffn_norm")
    if config.layer_types[layer.index] == FULL:
        layer.attention(output="out_proj")
        for letter in "qk":
            layer.norm(f"self_attn.{letter}_layernorm", f"attn_{letter}_norm", head_size(config))
    else:
        _convolution(layer)


def _convolution(layer: Tensors) -> None:
    width = layer.width
    layer.linear("conv.in_proj", {"shortconv.in_proj": 3 * width}, width)
    layer.convolution("conv.conv", "shortconv.conv", width, layer.config.conv_L_cache)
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


def lfm3(layer: Tensors) -> None:
    config = layer.config
    layer.norms(operator_norm="attn_norm", ffn_norm="ffn_norm")
    if config.use_sandwich_norm:
        layer.norms(post_operator_norm="post_attention_norm", post_ffn_norm="post_ffw_norm")
    if config.layer_types[layer.index] == _CONVOLUTION:
        _convolution(layer)
    else:
        layer.attention()
        layer.head_norms()
        layer.linear("self_attn.g_proj", {"attn_gate": config.num_attention_heads}, layer.width)
    _mlp(layer, config.intermediate_size)


class Mixers(Setting):
    """The file counts the key heads of each layer. A layer without any is a convolution."""

    def read(self, source: Source, fields: Fields) -> None:
        fields["layer_types"] = [FULL if attends else _CONVOLUTION for attends in read_some_heads(source, fields)]

    def write(self, config: Any, sink: Sink) -> None:
        write_some_heads(config, sink, [kind == FULL for kind in config.layer_types], fill_width=True)

    def effective(self, config: Any) -> Fields:
        return {"full_attn_idxs": None}  # It only gives the default of layer_types.


class WindowedMixers(Setting):
    """LFM3's convolutions, and its attention with and without a window, each with a RoPE of its own."""

    def read(self, source: Source, fields: Fields) -> None:
        attends, size = read_some_heads(source, fields), fields["head_dim"]
        kinds = zip(attends, source.flags(_PATTERN, len(attends)), strict=True)
        fields["layer_types"] = [(SLIDING if slides else FULL) if each else _CONVOLUTION for each, slides in kinds]
        fields |= {"sliding_window": source.count(_WINDOW), "rope_parameters": read_proportional(source, size, size)}

    def write(self, config: Any, sink: Sink) -> None:
        if not {SLIDING, FULL} <= set(kinds := config.layer_types):
            raise sink.refuse("layer_types", kinds, "there is attention both with and without a window")
        write_some_heads(config, sink, [kind != _CONVOLUTION for kind in kinds])
        sink.put(_WINDOW, config.sliding_window or config.max_position_embeddings)
        sink.put(_PATTERN, [kind == SLIDING for kind in kinds])
        write_proportional(config.rope_parameters, config.head_dim, sink)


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


_SIZES = (*sizes("norm_eps"), Count("shortconv.l_cache", "conv_L_cache", least=2))
_BASE = (*_SIZES, Mixers(), Rope())
_LFM3 = (*_SIZES, MLP_WIDTH, WindowedMixers(), Present("use_sandwich_norm", ("post_attention_norm.weight",)))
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
    Family("lfm3", "lfm3", _LFM3, lfm3, last_norm=(_LAST_NORM[0], "output_norm")),
)
