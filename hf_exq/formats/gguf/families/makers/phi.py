"""Phi-3 and Phi-4, whose files keep their fused projections."""

from typing import Any

from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.rope import Rope
from hf_exq.formats.gguf.families.settings import MLP_WIDTH, SIZES, Count, Fields, Heads, Setting, head_size
from hf_exq.formats.gguf.families.tensors import Tensors


def phi3(layer: Tensors) -> None:
    size, heads, shared = head_size(layer.config), layer.config.num_attention_heads, layer.config.num_key_value_heads
    outputs = {"attn_q": heads * size, "attn_k": shared * size, "attn_v": shared * size}
    if layer.has("attn_qkv.weight", by_default=True):
        outputs = {"attn_qkv": sum(outputs.values())}
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="ffn_norm")
    layer.linear("self_attn.qkv_proj", outputs, layer.width)
    layer.linear("self_attn.o_proj", {"attn_output": layer.width}, heads * size)
    layer.fused_mlp()


class Window(Setting):
    """One window for all layers, or 0 for none."""

    def read(self, source: Source, fields: Fields) -> None:
        fields["sliding_window"] = source.count("attention.sliding_window", 0, least=0) or None

    def write(self, config: Any, sink: Sink) -> None:
        window = config.sliding_window or 0
        put = sink.put_unheeded if 0 < window < config.max_position_embeddings else sink.put
        put("attention.sliding_window", window)


_ORIGINAL_CONTEXT = Count(
    "rope.scaling.original_context_length",
    "original_max_position_embeddings",
    lambda fields: fields["max_position_embeddings"],
)
_ROPE = Rope(("default", "longrope"), partial=True)

FAMILIES = (
    Family("phi3", "phi3", (*SIZES, MLP_WIDTH, Heads(fill_width=True), _ORIGINAL_CONTEXT, _ROPE, Window()), phi3),
)
