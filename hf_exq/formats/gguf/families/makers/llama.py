"""Llama, the Mistral families, Granite and SmolLM3. Their files pair the rows that RoPE rotates together."""

from typing import Any

from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.rope import ANY, Rope
from hf_exq.formats.gguf.families.settings import (
    ATTENTION_BIAS,
    MLP_WIDTH,
    SIZES,
    Constant,
    Experts,
    Fields,
    Heads,
    Implied,
    Number,
    Present,
    Setting,
    Unused,
)
from hf_exq.formats.gguf.families.tensors import Tensors

_GROWTH, _ORIGINAL = "attention.temperature_scale", "rope.scaling.original_context_length"


def _attention(layer: Tensors) -> None:
    bias = getattr(layer.config, "attention_bias", False) and layer.config.model_type in ("llama", "granite", "smollm3")
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="ffn_norm")
    layer.attention(bias, bias, paired=True)


def llama(layer: Tensors) -> None:
    _attention(layer)
    layer.mlp(bias=getattr(layer.config, "mlp_bias", False))


def mixtral(layer: Tensors) -> None:
    _attention(layer)
    layer.router(layer.config.num_local_experts)
    layer.experts(layer.config.num_local_experts, layer.config.intermediate_size)


class QueryGrowth(Setting):
    """Ministral 3 scales its queries up beyond the original context."""

    def read(self, source: Source, fields: Fields) -> None:
        original = source.count(_ORIGINAL, 0, least=0) or fields["max_position_embeddings"]
        growth = source.number(_GROWTH, may_be_zero=True)
        fields["rope_parameters"] |= {"llama_4_scaling_beta": growth, "original_max_position_embeddings": original}

    def write(self, config: Any, sink: Sink) -> None:
        sink.put(_GROWTH, float(config.rope_parameters["llama_4_scaling_beta"]))
        sink.put(_ORIGINAL, config.rope_parameters["original_max_position_embeddings"])


_BASE = (*SIZES, MLP_WIDTH, Heads())
_BIASES = (ATTENTION_BIAS, Present("mlp_bias", ("ffn_up.bias",)))
_MISTRAL = (*_BASE, Implied("sliding_window", lambda _: None))
GRANITE_SCALES = (
    Number("attention.scale", "attention_multiplier", lambda fields: fields["head_dim"] ** -0.5),
    Number("embedding_scale", "embedding_multiplier", 1.0),
    Number("residual_scale", "residual_multiplier", 1.0),
    Number("logit_scale", "logits_scaling", 1.0),
)
_GRANITE = (
    *GRANITE_SCALES,
    Constant("rope.scaling.finetuned", (True,)),  # false turns RoPE off
    Unused(("ssm.", "expert_shared_feed_forward_length")),  # from Granite 4's dense models
)

FAMILIES = (
    Family(
        "llama",
        "mixtral",
        (*_MISTRAL, Rope(ANY), Experts("num_local_experts")),
        mixtral,
        fits=lambda source: bool(source.values.get("expert_count")),
    ),
    Family("llama", "llama", (*_BASE, *_BIASES, Rope(ANY)), llama, also_writes=("mistral", "ministral")),
    Family(
        "mistral3",
        "ministral3",
        (*_MISTRAL, Rope(ANY, tunable_yarn=True), QueryGrowth()),
        llama,
        fits=lambda source: _GROWTH in source,
    ),
    Family("mistral3", "mistral", (*_MISTRAL, Rope(ANY, tunable_yarn=True)), llama),  # Mistral Small 3's text model
    Family("granite", "granite", (*_BASE, *_BIASES, Rope(ANY), *_GRANITE), llama),
    Family("smollm3", "smollm3", (*_BASE, Rope(), Implied("no_rope_layer_interval", lambda _: 4)), llama),
)
