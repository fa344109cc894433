"""OLMo 2, and OLMo 3, which is the same architecture with windows."""

from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.rope import Rope
from hf_exq.formats.gguf.families.settings import MLP_WIDTH, SIZES, Heads, Windows, head_size
from hf_exq.formats.gguf.families.tensors import Tensors


def olmo(layer: Tensors) -> None:
    config = layer.config
    layer.attention()
    layer.norm("self_attn.q_norm", "attn_q_norm", config.num_attention_heads * head_size(config))
    layer.norm("self_attn.k_norm", "attn_k_norm", config.num_key_value_heads * head_size(config))
    layer.norms(post_attention_layernorm="post_attention_norm", post_feedforward_layernorm="post_ffw_norm")
    layer.mlp()


_BASE = (*SIZES, MLP_WIDTH, Heads(fill_width=True))

FAMILIES = (
    Family(
        "olmo2",
        "olmo3",
        (*_BASE, Windows(4), Rope(by_layer_type=True)),
        olmo,
        fits=lambda source: bool(source.values.get("attention.sliding_window")),
        tied=False,
    ),
    Family("olmo2", "olmo2", (*_BASE, Rope()), olmo, tied=False),
)
