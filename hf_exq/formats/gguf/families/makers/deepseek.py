"""DeepSeek V2 and V3 and GLM-4.7-Flash, which share one architecture with latent attention."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from gguf import ExpertGatingFuncType

from hf_exq.formats.gguf.families.entry import Entry, Kind
from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.makers.glm import DENSE_LAYERS, ROUTER, SHARED_EXPERTS, mixture
from hf_exq.formats.gguf.families.rope import GAIN, LOG_MULTIPLIER, Parameters, Rope, yarn_gain
from hf_exq.formats.gguf.families.settings import (
    EMBEDDING,
    EXPERT_WIDTH,
    MLP_WIDTH,
    SIZES,
    Constant,
    Count,
    CountOrNone,
    Experts,
    Fields,
    Number,
    Setting,
    WithoutEffect,
)
from hf_exq.formats.gguf.families.tensors import Tensors
from hf_exq.log import warn_once

_GATING, _SOFTMAX, _SIGMOID = "expert_gating_func", *(ExpertGatingFuncType[n].value for n in ("SOFTMAX", "SIGMOID"))
_GLM_TOKENS, _GLM_LAYERS = 154880, (47, 48)  # llama.cpp knows the first files of GLM-4.7-Flash by these.
_LITE_LAYERS = (26, 27)  # With this many, llama.cpp takes the queries to have one projection.
_STORED_SHARE = 0.1  # The file holds this much of YaRN's mscale_all_dim.


class Expansion(Entry):
    """kv_b_proj, as a matrix for each head's keys and one for its values.

    The keys' are transposed, so their blocks run along our outputs, and no packed layer can hold them.
    """

    is_by_rows = False

    @property
    def shape(self) -> tuple[int, ...]:
        (heads, rank, keys), (_, values, _) = self.parts.values()
        return heads * (keys + values), rank

    def read(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        keys, values = (part.reshape(shape) for part, shape in zip(parts, self.parts.values(), strict=True))
        return torch.cat([keys.mT, values], 1).flatten(0, 1)

    def write(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        (heads, _, size), _ = self.parts.values()
        by_head = values.unflatten(0, (heads, -1))
        return dict(zip(self.parts, (by_head[:, :size].mT.contiguous(), by_head[:, size:].contiguous()), strict=True))


def _attention(layer: Tensors) -> None:
    config, width = layer.config, layer.width
    heads, rank, keys, values = (
        config.num_attention_heads,
        config.kv_lora_rank,
        config.qk_nope_head_dim,
        config.v_head_dim,
    )
    queries = heads * (keys + config.qk_rope_head_dim)
    if config.q_lora_rank:
        layer.linear("self_attn.q_a_proj", {"attn_q_a": config.q_lora_rank}, width)
        layer.norm("self_attn.q_a_layernorm", "attn_q_a_norm", config.q_lora_rank)
        layer.linear("self_attn.q_b_proj", {"attn_q_b": queries}, config.q_lora_rank)
    else:
        layer.linear("self_attn.q_proj", {"attn_q": queries}, width)
    layer.linear("self_attn.kv_a_proj_with_mqa", {"attn_kv_a_mqa": rank + config.qk_rope_head_dim}, width)
    layer.norm("self_attn.kv_a_layernorm", "attn_kv_a_norm", rank)
    if layer.has("attn_kv_b.weight"):  # Files from before April 2025 have it whole.
        layer.linear("self_attn.kv_b_proj", {"attn_kv_b": heads * (keys + values)}, rank)
    else:
        parts = {"attn_k_b.weight": (heads, rank, keys), "attn_v_b.weight": (heads, values, rank)}
        layer.add("self_attn.kv_b_proj.weight", Kind.LINEAR, dict(parts), Expansion)
    layer.linear("self_attn.o_proj", {"attn_output": width}, heads * values)


def _dense_layers(config: Any) -> int:
    if config.model_type == "glm4_moe_lite":
        return [*config.mlp_layer_types, "sparse"].index("sparse")
    return config.first_k_dense_replace


def deepseek(layer: Tensors) -> None:
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="ffn_norm")
    _attention(layer)
    if layer.index < _dense_layers(layer.config):
        layer.mlp()
    else:
        mixture(layer, has_bias=layer.config.model_type != "deepseek_v2")


class LatentHeads(Setting):
    """The heads' sizes. The usual keys describe the latent as one head, except in files with a whole kv_b_proj."""

    def read(self, source: Source, fields: Fields) -> None:
        heads, rotated = source.count("attention.head_count"), source.count("rope.dimension_count")
        suffix = "" if "blk.0.attn_kv_b.weight" in source.shapes else "_mla"
        size, values = (source.count(f"attention.{name}_length{suffix}") for name in ("key", "value"))
        if size <= rotated:
            raise source.bad_value("rope.dimension_count", f"less than its heads' {size} values")
        source.expect("attention.head_count_kv", 1 if suffix else heads)
        if suffix:
            source.expect("attention.key_length", fields["kv_lora_rank"] + rotated)
            source.expect("attention.value_length", fields["kv_lora_rank"])
        fields |= {"num_attention_heads": heads, "num_key_value_heads": heads, "v_head_dim": values}
        fields |= {"qk_nope_head_dim": size - rotated, "qk_rope_head_dim": rotated, "head_dim": rotated}

    def write(self, config: Any, sink: Sink) -> None:
        if config.q_lora_rank and config.num_hidden_layers in _LITE_LAYERS:
            raise sink.refuse("q_lora_rank", config.q_lora_rank, "a model of 26 or 27 layers has none")
        sink.put("attention.head_count", config.num_attention_heads)
        sink.put("attention.head_count_kv", 1)
        sink.put("attention.key_length", config.kv_lora_rank + config.qk_rope_head_dim)
        sink.put("attention.value_length", config.kv_lora_rank)
        sink.put("attention.key_length_mla", config.qk_nope_head_dim + config.qk_rope_head_dim)
        sink.put("attention.value_length_mla", config.v_head_dim)


@dataclasses.dataclass(frozen=True)
class LatentRope(Rope):
    """Here YaRN scales attention's scores by mscale_all_dim, and leaves the rotated values as they are."""

    kinds: tuple[str, ...] = ("default", "yarn")

    def _read_yarn(self, source: Source, factor: float, original: int) -> Parameters:
        source.expect(GAIN, 1.0)
        rope = super()._read_yarn(source, factor, original)
        if stored := source.number(LOG_MULTIPLIER, 0.0, may_be_zero=True):
            rope |= dict.fromkeys(("mscale", "mscale_all_dim"), float(f"{stored / _STORED_SHARE:.7g}"))
        return rope

    def _write_yarn(self, rope: Parameters, factor: float, sink: Sink) -> None:
        if not rope.get("mscale_all_dim") or not math.isclose(yarn_gain(rope, factor), 1, rel_tol=1e-6):
            raise sink.refuse("rope_parameters", rope, "YaRN has an mscale and an mscale_all_dim that are equal")
        super()._write_yarn(rope | {"mscale": None, "attention_factor": None}, factor, sink)
        sink.put(LOG_MULTIPLIER, _STORED_SHARE * rope["mscale_all_dim"])


class SoftmaxGroups(Setting):
    """DeepSeek V2 scores a group of experts by its best one."""

    def read(self, source: Source, fields: Fields) -> None:
        groups, chosen = source.count("expert_group_count", 1), source.count("expert_group_used_count", 1)
        if fields["n_routed_experts"] % groups or chosen > groups:
            raise source.refuse("expert_group_count")
        method = "group_limited_greedy" if chosen < groups else "greedy"
        fields |= {"topk_method": method, "n_group": groups, "topk_group": chosen}

    def write(self, config: Any, sink: Sink) -> None:
        if groups := _softmax_groups(config):
            sink.put("expert_group_count", groups[0])
            sink.put("expert_group_used_count", groups[1])
            warn_once(
                "llama.cpp scores a group of experts by its best two, so its answers can differ from this model's"
            )

    def effective(self, config: Any) -> Fields:
        return {"topk_method": _softmax_groups(config), "n_group": None, "topk_group": None}


def _softmax_groups(config: Any) -> tuple[int, int] | None:
    is_grouped = config.topk_method == "group_limited_greedy" and config.topk_group < config.n_group
    return (config.n_group, config.topk_group) if is_grouped else None


class ListedLayers(Setting):
    """GLM-4.7-Flash lists the layers that have experts. The file counts the dense ones, which come first."""

    def read(self, source: Source, fields: Fields) -> None:
        dense = source.count(DENSE_LAYERS.key, 0, least=0)
        fields["mlp_layer_types"] = ["dense" if at < dense else "sparse" for at in range(fields["num_hidden_layers"])]

    def write(self, config: Any, sink: Sink) -> None:
        if "dense" in config.mlp_layer_types[_dense_layers(config) :]:
            raise sink.refuse("mlp_layer_types", config.mlp_layer_types, "the dense layers come first")
        sink.put(DENSE_LAYERS.key, _dense_layers(config))


def _has_sigmoid(source: Source) -> bool:
    return source.values.get(_GATING) == _SIGMOID


def _is_glm(source: Source) -> bool:
    """GLM-4.7-Flash computes what DeepSeek V3 does, so a file that is taken for the other still runs right."""
    is_implied = not source.values.get(_GATING) and source.count("block_count") in _GLM_LAYERS
    return source.shapes.get(EMBEDDING, (0,))[0] == _GLM_TOKENS and (is_implied or _has_sigmoid(source))


_BASE = (
    *SIZES,
    MLP_WIDTH,
    CountOrNone("attention.q_lora_rank", "q_lora_rank"),
    Count("attention.kv_lora_rank", "kv_lora_rank"),
    LatentHeads(),
    LatentRope(),
    Experts("n_routed_experts"),
    EXPERT_WIDTH,
    SHARED_EXPERTS,
)
_V3 = (*_BASE, *ROUTER, Constant(_GATING, (_SIGMOID, 0)))
_V2 = (
    *_BASE,
    DENSE_LAYERS,
    SoftmaxGroups(),
    Number("expert_weights_scale", "routed_scaling_factor", 1.0),
    Constant("expert_weights_norm", (False,)),
    Constant(_GATING, (_SOFTMAX, 0)),
    WithoutEffect(("norm_topk_prob",)),  # transformers' router does not look at it.
)

FAMILIES = (
    Family("deepseek2", "glm4_moe_lite", (*_V3, ListedLayers()), deepseek, fits=_is_glm),
    Family("deepseek2", "deepseek_v3", (*_V3, DENSE_LAYERS), deepseek, fits=_has_sigmoid),
    Family("deepseek2", "deepseek_v2", _V2, deepseek),
)
