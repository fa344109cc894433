"""Qwen4: Qwen3.5's parts on several residual streams, with sparse attention and an n-gram layer."""

from typing import Any

from hf_exq.engine.model.family import Family
from hf_exq.engine.model.mixers.delta import DeltaNet, read_delta_net
from hf_exq.engine.model.mixers.sparse import read_sparse_attention
from hf_exq.engine.model.mixtures import sparse_block
from hf_exq.engine.model.parts import Block, Mixer
from hf_exq.engine.model.reader import Reader
from hf_exq.engine.model.streams import first_input, read_mix, read_ngrams
from hf_exq.nn.stock import Unsupported


def qwen4(layer: Any, read: Reader) -> Block:
    mixer: Mixer
    if hasattr(layer, "linear_attn"):
        mixer = read_delta_net(read, layer.linear_attn)
    else:
        mixer = read_sparse_attention(read, layer.self_attn)
    feed_forward = sparse_block(read, layer.mlp) or read.gated_mlp(layer.mlp)
    mixes = read_mix(read, layer.attn_hyper_connection), read_mix(read, layer.mlp_hyper_connection)
    ngrams = None if getattr(layer, "ple", None) is None else read_ngrams(read, layer.ple)
    if not all(mix.inject for mix in mixes) or (ngrams and not isinstance(mixer, DeltaNet)):
        raise Unsupported("a layer adds nothing to the streams, or has n-grams beside attention")
    return Block(mixes[0], mixer, mixes[1], feed_forward, ngrams=ngrams)


_QWEN4 = Family("Qwen4", qwen4, norm_offset=1, members={"norm": "hyper_connection_mixer"})
_MIXTURE = _QWEN4._replace(name="Qwen4Moe", first_input=first_input, arguments=frozenset({"ple_input_ids"}))
FAMILIES = {"qwen4": _QWEN4, "qwen4_moe": _MIXTURE, "qwen4_exp": _MIXTURE._replace(name="Qwen4Exp")}
