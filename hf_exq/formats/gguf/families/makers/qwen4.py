"""Qwen4: Qwen3.5's mixers and experts, with residual streams, an indexer for attention and a table of n-grams."""

import itertools
import math
from typing import Any

from gguf import GGUFValueType

from hf_exq.formats.gguf.families.entry import PLUS_ONE, InHeader, Kind
from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.makers.qwen import (
    HYBRID,
    HYBRID_MIXTURE,
    DeltaNets,
    feed_forward,
    mixer,
    prediction_inputs,
)
from hf_exq.formats.gguf.families.settings import DELTA, Count, Fields, Implied, Setting, Unused
from hf_exq.formats.gguf.families.tensors import Tensors

_ARCHITECTURE, _TABLE = "qwen4exp", "per_layer_token_embd.weight"
_RATIOS, _LAYERS, _END = "attention.compress_ratios", "ple.layers", "ple.eos_token_id"
_MULTIPLIERS, _SIZES, _OFFSETS = "ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets"
_ROW_SIZE = "embedding_length_per_layer_input"
_MAX_NGRAM, _MAX_HEADS = 8, 64  # as in llama.cpp
_USUAL_DIVISOR = 128
_NGRAM_COUNTS = (
    Count("ple.ngram_size", "ngram_size", least=2),
    Count("ple.heads_per_ngram", "heads_per_ngram"),
    Count("ple.conv_kernel", "ple_conv_kernel_size"),
)


def _mix(tensors: Tensors, module: str, name: str, adds_output: bool = True) -> None:
    """Adds what makes one input of the streams, and what weighs the output for each of them."""
    streams, rank = tensors.config.hc_count, tensors.config.hc_lowrank
    width = streams * tensors.width
    tensors.norm(f"{module}.hc_norm", f"{name}_norm", width)
    layers = [(f"{module}.input_mix_weight_down", f"{name}_down", rank, None)]
    layers += [(f"{module}.block_inject_weight", f"{name}_inject", streams, None)] * adds_output
    tensors.fusable(f"{name}_down_inject", layers, width)
    tensors.linear(f"{module}.input_mix_weight_up", {f"{name}_up": width}, rank)


def _indexer(layer: Tensors) -> None:
    size, heads = layer.config.indexer_head_dim, layer.config.indexer_n_heads
    outputs = {"indexer.q_proj": heads * size, "indexer.k_proj": size}
    layer.linear("self_attn.indexer.index_qk_proj", outputs, layer.width)
    for letter in "qk":
        layer.norm(f"self_attn.indexer.{letter}_layernorm", f"indexer.{letter}_norm", size)


def _ngram_layer(layer: Tensors) -> None:
    config = layer.config
    width = config.hc_count * layer.width
    layer.linear("ple.key_proj", {"ple_key": width}, config.ple_embed_dim)
    layer.linear("ple.value_proj", {"ple_value": layer.width}, config.ple_embed_dim)
    for name in ("key", "query", "conv"):
        layer.norm(f"ple.norm_{name}", f"ple_norm_{name}", width)
    layer.convolution("ple.conv1d", "ple_conv1d", width, config.ple_conv_kernel_size)


def qwen4(layer: Tensors) -> None:
    _mix(layer, "attn_hyper_connection", "hc_attn")
    mixer(layer)
    if layer.config.layer_types[layer.index] != DELTA:
        _indexer(layer)
    _mix(layer, "mlp_hyper_connection", "hc_ffn")
    feed_forward(layer)
    if layer.index + 1 in layer.config.ple_layer_ids:
        _ngram_layer(layer)


def _outer(outer: Tensors) -> None:
    config = outer.config
    _mix(outer, "model.hyper_connection_mixer", "output_hc", adds_output=False)
    for number in config.ple_layer_ids:
        module, heads = f"model.layers.{number - 1}.ple.ple_embedding", _heads(config)
        outer.add(
            f"{module}.ngram_embedding.weight", Kind.TABLE, {_TABLE: (_rows(config), config.ple_embed_dim // heads)}
        )
        for buffer, key, length in (
            ("layer_multipliers", _MULTIPLIERS, config.ngram_size),
            ("ngram_heads_vocab_sizes", _SIZES, heads),
            ("ngram_heads_offsets", _OFFSETS, heads),
        ):
            outer.add(f"{module}.{buffer}", Kind.VECTOR, {}, InHeader, key=f"{_ARCHITECTURE}.{key}", length=length)


def _prediction(layer: Tensors) -> None:
    prediction_inputs(layer, layer.config.hc_count)
    _mix(layer, "hyper_connection_mixer", "nextn.hc_head", adds_output=False)


def _heads(config: Any) -> int:
    return (config.ngram_size - 1) * config.heads_per_ngram


def _primes(least: int, count: int) -> list[int]:
    """Returns the first primes from `least` up, which are the counts of the heads' rows."""
    numbers = itertools.count(max(least, 2))
    return list(itertools.islice((n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1))), count))


def _rows(config: Any) -> int:
    step = config.make_ngram_vocab_size_divisible_by
    return -(-sum(_primes(config.ngram_vocab_size_base, _heads(config))) // step) * step


def _starts(sizes: list[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes[:-1])]


class Averaging(Setting):
    """How many tokens' keys the indexer averages. The file gives it for each layer, with 0 for the delta nets."""

    def read(self, source: Source, fields: Fields) -> None:
        kinds = fields["layer_types"]
        ratios = {
            ratio for ratio, kind in zip(source.layer_counts(_RATIOS, len(kinds)), kinds, strict=True) if kind != DELTA
        }
        if 0 in ratios:  # The converter writes this if it does not know transformers' name for such layers.
            raise source.bad_value(_RATIOS, "above 0 for each layer with attention, or its indexer is left out")
        if len(ratios) != 1 or 1 in ratios:
            raise source.refuse(_RATIOS)
        fields["indexer_compress_ratio"] = ratios.pop()

    def write(self, config: Any, sink: Sink) -> None:
        sink.put(_RATIOS, [0 if kind == DELTA else config.indexer_compress_ratio or 0 for kind in config.layer_types])


class Ngrams(Setting):
    """The n-gram layer, of which a file has one at most. Its hash's numbers are buffers, which `_outer` lists."""

    def read(self, source: Source, fields: Fields) -> None:
        if not source.get(_LAYERS, []):
            return
        for setting in _NGRAM_COUNTS:
            setting.read(source, fields)
        longest, width = fields["ngram_size"], fields["hidden_size"]
        if longest > _MAX_NGRAM:
            raise source.refuse("ple.ngram_size")
        if (heads := (longest - 1) * fields["heads_per_ngram"]) > _MAX_HEADS or width % heads:
            raise source.refuse("ple.heads_per_ngram")
        source.expect(_ROW_SIZE, width // heads)
        if (end := source.count(_END, least=0)) >= fields["vocab_size"]:
            raise source.bad_value(_END, f"one of its {fields['vocab_size']} tokens")
        # A larger product would have a sign in transformers, and none in llama.cpp.
        self._numbers(source, _MULTIPLIERS, longest, ((1 << 63) - 1) // fields["vocab_size"])
        sizes = self._numbers(source, _SIZES, heads, (1 << 31) // heads)
        if sizes != _primes(sizes[0], heads):
            raise source.refuse(_SIZES)
        if self._numbers(source, _OFFSETS, heads, sum(sizes)) != _starts(sizes):
            raise source.refuse(_OFFSETS)
        spare = source.shapes.get(_TABLE, (0,))[0] - sum(sizes)
        is_usual = spare < 0 or spare == -sum(sizes) % _USUAL_DIVISOR
        fields |= {
            "ple_layer_ids": [1 + source.counts(_LAYERS, 1, least=0)[0]],
            "eos_token_id": end,  # The hash starts anew after it. Generation has its own end tokens.
            "ngram_vocab_size_base": sizes[0],
            "make_ngram_vocab_size_divisible_by": _USUAL_DIVISOR if is_usual else sum(sizes) + spare,
        }

    @staticmethod
    def _numbers(source: Source, key: str, length: int, most: int) -> list[int]:
        values = source.get(key)
        if not isinstance(values, list) or [type(n) is int and 0 <= n <= most for n in values] != [True] * length:
            raise source.bad_value(key, f"{length} numbers up to {most}")
        return values

    def write(self, config: Any, sink: Sink) -> None:
        if not (layers := config.ple_layer_ids):
            return
        if len(layers) > 1:
            raise sink.refuse("ple_layer_ids", layers, "one layer at most has a table")
        if config.ple_embed_dim != config.hidden_size:
            raise sink.refuse("ple_embed_dim", config.ple_embed_dim, "it equals hidden_size")
        for setting in _NGRAM_COUNTS:
            setting.write(config, sink)
        sink.put(_LAYERS, [layers[0] - 1])
        sink.put(_END, config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id)
        sink.put(_ROW_SIZE, config.ple_embed_dim // _heads(config))
        # These keep room in the header. The model's buffers replace them as they are written.
        sizes = _primes(config.ngram_vocab_size_base, _heads(config))
        for key, values in ((_MULTIPLIERS, [1] * config.ngram_size), (_SIZES, sizes), (_OFFSETS, _starts(sizes))):
            sink.put(key, values, GGUFValueType.UINT64)

    def effective(self, config: Any) -> Fields:
        """The hash's numbers and the table's shape are stored, and not what they were made from."""
        spent = ["seed", "split_ngram_parts", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by"]
        unused = [] if config.ple_layer_ids else ["ple_embed_dim", *(each.field for each in _NGRAM_COUNTS)]
        return dict.fromkeys(spent + unused)


_SETTINGS = (
    *HYBRID,
    DeltaNets(is_listed=True),
    *HYBRID_MIXTURE,
    Implied("norm_topk_prob", lambda _: True),
    Implied("output_gate_type", lambda _: "sigmoid"),
    Count("hyper_connection.count", "hc_count", least=2),
    Count("hyper_connection.low_rank", "hc_lowrank"),
    Count("attention.indexer.head_count", "indexer_n_heads"),
    Count("attention.indexer.key_length", "indexer_head_dim"),
    Count("attention.indexer.top_k", "indexer_budget"),
    Implied("indexer_kv_heads", lambda _: 1),
    Averaging(),
    Ngrams(),
    Unused(("ple.image_token_id",)),
)

FAMILIES = (
    Family(
        _ARCHITECTURE,
        "qwen4_exp_text",
        _SETTINGS,
        qwen4,
        _outer,
        norm_change=PLUS_ONE,
        also_writes=("qwen4_moe_text",),
        last_norm=None,
        prediction=_prediction,
        writes_prediction=True,
    ),
)
