"""Gemma 2, 3 and 4."""

import functools
from typing import Any

from hf_exq.formats.gguf.families.entry import PLUS_ONE, Kind
from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.rope import Rope, read_proportional, write_proportional
from hf_exq.formats.gguf.families.settings import (
    FULL,
    MLP_WIDTH,
    SIZES,
    SLIDING,
    Count,
    Experts,
    Fields,
    Heads,
    Implied,
    Number,
    NumberOrNone,
    Setting,
    Windows,
    read_head_size,
    write_head_size,
)
from hf_exq.formats.gguf.families.tensors import Tensors


def _sandwich(layer: Tensors) -> None:
    layer.norms(
        input_layernorm="attn_norm",
        post_attention_layernorm="post_attention_norm",
        pre_feedforward_layernorm="ffn_norm",
        post_feedforward_layernorm="post_ffw_norm",
    )


def gemma2(layer: Tensors) -> None:
    _sandwich(layer)
    layer.attention()
    layer.mlp()


def gemma3(layer: Tensors) -> None:
    gemma2(layer)
    layer.head_norms()


def _query_scalar(layers_of_27b: int, fields: Fields) -> int:
    """No key states it. It is the head size, except in the 27B models, which llama.cpp knows by their depth."""
    is_27b = fields["num_hidden_layers"] == layers_of_27b
    return max(fields["hidden_size"] // fields["num_attention_heads"], 1) if is_27b else fields["head_dim"]


def _heads_of(config: Any, index: int) -> tuple[int, int]:
    """Returns a Gemma 4 layer's head size, and its count of key heads."""
    own = config.per_layer_config[index]
    return own.head_dim, own.num_key_value_heads


def _mlp_widths(size: int, layers: int, doubled: int) -> list[int]:
    return [size] * (layers - doubled) + [2 * size] * doubled


def _mlp_widths_of(config: Any) -> list[int]:
    doubled = config.num_kv_shared_layers if config.use_double_wide_mlp else 0
    return _mlp_widths(config.intermediate_size, config.num_hidden_layers, doubled)


def gemma4(layer: Tensors) -> None:
    config, width = layer.config, layer.width
    size, shared = _heads_of(config, layer.index)
    _sandwich(layer)
    layer.linear("self_attn.q_proj", {"attn_q": config.num_attention_heads * size}, width)
    layer.norm("self_attn.q_norm", "attn_q_norm", size)
    if layer.index < config.num_hidden_layers - config.num_kv_shared_layers:
        layer.linear("self_attn.k_proj", {"attn_k": shared * size}, width)
        layer.norm("self_attn.k_norm", "attn_k_norm", size)
        if not (config.attention_k_eq_v and config.layer_types[layer.index] == FULL):
            layer.linear("self_attn.v_proj", {"attn_v": shared * size}, width)
    layer.linear("self_attn.o_proj", {"attn_output": width}, config.num_attention_heads * size)
    layer.mlp(_mlp_widths_of(config)[layer.index])
    layer.vector("layer_scalar", "layer_output_scale.weight", 1)
    if getattr(config, "enable_moe_block", False):
        layer.router(config.num_experts, "router.proj")
        layer.vector("router.scale", "ffn_gate_inp.scale", width)
        layer.vector("router.per_expert_scale", "ffn_down_exps.scale", config.num_experts)
        layer.experts(config.num_experts, config.moe_intermediate_size, "experts", fused=True)
        layer.norms(
            post_feedforward_layernorm_1="post_ffw_norm_1",
            pre_feedforward_layernorm_2="pre_ffw_norm_2",
            post_feedforward_layernorm_2="post_ffw_norm_2",
        )
    if own := getattr(config, "hidden_size_per_layer_input", 0):
        layer.linear("per_layer_input_gate", {"inp_gate": own}, width)
        layer.linear("per_layer_projection", {"proj": width}, own)
        layer.norm("post_per_layer_input_norm", "post_norm")


def _layer_inputs(outer: Tensors) -> None:
    config = outer.config
    if own := getattr(config, "hidden_size_per_layer_input", 0):
        shape = (config.vocab_size, own * config.num_hidden_layers)
        outer.add("model.embed_tokens_per_layer.weight", Kind.EMBEDDING, {"per_layer_token_embd.weight": shape})
        outer.linear("model.per_layer_model_projection", {"per_layer_model_proj": shape[1]}, outer.width)
        outer.norm("model.per_layer_projection_norm", "per_layer_proj_norm", own)


class TwoAttentions(Setting):
    """Gemma 4's global layers have their own heads, and may take their values from the key projection."""

    def read(self, source: Source, fields: Fields) -> None:
        kinds, heads = fields["layer_types"], fields["num_attention_heads"]
        if kinds[-1] != FULL:
            raise source.refuse("attention.sliding_window_pattern")
        counts = source.counts("attention.head_count_kv", len(kinds), heads)
        by_kind = dict(zip(kinds, counts, strict=True))
        if counts != [by_kind[kind] for kind in kinds] or any(heads % count for count in counts):
            raise source.refuse("attention.head_count_kv")
        own = {"head_dim": read_head_size(source, "", None), "num_key_value_heads": by_kind[FULL]}
        fields |= {
            "head_dim": read_head_size(source, "_swa", None),
            "num_key_value_heads": by_kind.get(SLIDING, by_kind[FULL]),
            "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in source.shapes,
            "per_layer_config": {index: dict(own) for index, kind in enumerate(kinds) if kind == FULL},
        }

    def write(self, config: Any, sink: Sink) -> None:
        sizes, counts = zip(*(_heads_of(config, index) for index in range(config.num_hidden_layers)), strict=True)
        by_kind = dict(zip(config.layer_types, sizes, strict=True))
        sink.put("attention.head_count_kv", list(counts) if len(set(counts)) > 1 else counts[0])
        write_head_size(sink, "", by_kind[FULL])
        write_head_size(sink, "_swa", by_kind[SLIDING if SLIDING in by_kind else FULL])


class TwoRopes(Setting):
    """Gemma 4's global layers have the proportional RoPE, and larger heads."""

    def read(self, source: Source, fields: Fields) -> None:
        size = fields["per_layer_config"][fields["num_hidden_layers"] - 1]["head_dim"]
        fields["rope_parameters"] = read_proportional(source, size, fields["head_dim"])

    def write(self, config: Any, sink: Sink) -> None:
        last = config.num_hidden_layers - 1
        sliding = config.layer_types.index(SLIDING) if SLIDING in config.layer_types else last
        write_proportional(config.rope_parameters, _heads_of(config, last)[0], sink)
        sink.put("rope.dimension_count_swa", _heads_of(config, sliding)[0])


class Sharing(Setting):
    """The last layers of a small Gemma 4 reuse earlier keys and values, and may have twice the MLP."""

    def read(self, source: Source, fields: Fields) -> None:
        kinds, sharing = fields["layer_types"], source.count("attention.shared_kv_layers", 0, least=0)
        first = len(kinds) - sharing
        if sharing and (first < 2 or kinds[first - 2 : first] != [SLIDING, FULL]):  # the two that llama.cpp reuses
            raise source.refuse("attention.shared_kv_layers")
        widths = source.counts("feed_forward_length", len(kinds))
        is_doubled = len(set(widths)) > 1
        if is_doubled and widths != _mlp_widths(widths[0], len(kinds), sharing):
            raise source.refuse("feed_forward_length")
        fields |= {"num_kv_shared_layers": sharing, "intermediate_size": widths[0], "use_double_wide_mlp": is_doubled}
        # Early checkpoints, and so their files, keep the projections that these layers do not use.
        unused = ("attn_k", "attn_v", "attn_k_norm")
        source.used_tensors.update(f"blk.{index}.{n}.weight" for index in range(first, len(kinds)) for n in unused)

    def write(self, config: Any, sink: Sink) -> None:
        widths = _mlp_widths_of(config)
        sink.put("attention.shared_kv_layers", config.num_kv_shared_layers)
        sink.put("feed_forward_length", widths if len(set(widths)) > 1 else widths[0])


class Mixture(Setting):
    """Gemma 4 may run experts beside each MLP."""

    _ROWS = (Experts("num_experts", "top_k_experts"), Count("expert_feed_forward_length", "moe_intermediate_size"))

    def read(self, source: Source, fields: Fields) -> None:
        fields["enable_moe_block"] = "blk.0.ffn_gate_inp.weight" in source.shapes
        source.get("expert_feed_forward_length", 0)
        for row in self._ROWS if fields["enable_moe_block"] else ():
            row.read(source, fields)

    def write(self, config: Any, sink: Sink) -> None:
        for row in self._ROWS if getattr(config, "enable_moe_block", False) else ():
            row.write(config, sink)


_BASE = (*SIZES, MLP_WIDTH, Heads())
_FINAL_CAP = NumberOrNone("final_logit_softcapping", "final_logit_softcapping")
_GEMMA2 = (
    *_BASE,
    Rope(),
    Windows(2, 4096),
    Number("attn_logit_softcapping", "attn_logit_softcapping", 50.0),
    Number("final_logit_softcapping", "final_logit_softcapping", 30.0),
    Implied("query_pre_attn_scalar", functools.partial(_query_scalar, 46)),
)
_GEMMA3 = (
    *_BASE,
    Rope(by_layer_type=True, sliding_base=1e4),
    Windows(6, 0),
    _FINAL_CAP,
    Implied("query_pre_attn_scalar", functools.partial(_query_scalar, 62)),
)
_GEMMA4 = (
    *SIZES,
    Count("attention.head_count", "num_attention_heads"),
    Windows(None),
    TwoAttentions(),
    TwoRopes(),
    Sharing(),
    Mixture(),
    _FINAL_CAP,
    Count("embedding_length_per_layer_input", "hidden_size_per_layer_input", least=0),
    Implied("vocab_size_per_layer_input", lambda fields: fields["vocab_size"]),
)

FAMILIES = (
    Family("gemma2", "gemma2", _GEMMA2, gemma2, norm_change=PLUS_ONE, tied=True),
    Family("gemma3", "gemma3_text", _GEMMA3, gemma3, norm_change=PLUS_ONE),
    Family("gemma4", "gemma4_text", _GEMMA4, gemma4, _layer_inputs, also_writes=("gemma4_unified_text",)),
)
