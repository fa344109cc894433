"""gpt-oss, whose files separate the gate and up rows that transformers interleaves."""

from hf_exq.formats.gguf.families.entry import Kind
from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.rope import Rope
from hf_exq.formats.gguf.families.settings import MLP_WIDTH, SIZES, Count, Experts, Heads, Windows
from hf_exq.formats.gguf.families.tensors import Tensors, swapped


def gpt_oss(layer: Tensors) -> None:
    config, width = layer.config, layer.width
    count, size = config.num_local_experts, config.intermediate_size
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="post_attention_norm")
    layer.attention(bias=True, output_bias=True)
    layer.vector("self_attn.sinks", "attn_sinks.weight", config.num_attention_heads)
    layer.router(count, "mlp.router")
    layer.vector("mlp.router.bias", "ffn_gate_inp.bias", count)
    for own, names, outputs, inputs, rows in (
        ("mlp.experts.gate_up_proj", ("ffn_gate_exps", "ffn_up_exps"), size, width, swapped(1, 2, size)),
        ("mlp.experts.down_proj", ("ffn_down_exps",), width, size, None),
    ):
        shape = (count, outputs, inputs)
        layer.add(own, Kind.EXPERTS, {f"{name}.weight": shape for name in names}, rows=rows, transposed=True)
        layer.add(f"{own}_bias", Kind.VECTOR, {f"{name}.bias": shape[:2] for name in names}, rows=rows)


_SETTINGS = (
    *SIZES,
    MLP_WIDTH,
    Count("expert_feed_forward_length", "intermediate_size"),
    Heads(),
    Rope(truncates=False),
    Windows(2),
    Experts("num_local_experts"),
)

FAMILIES = (Family("gpt-oss", "gpt_oss", _SETTINGS, gpt_oss, tied=False),)
