"""Tiny GGUF files that the gguf package quantizes, names and writes, each with the dense model of its weights."""

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from tests.gguf_writing import finish
from tests.models import dense_model

TOKENS = [
    *sorted(ByteLevel.alphabet()),
    "ab",
    "<|spare|>",
    "<|im_start|>",
    "<|im_end|>",
]  # Two ranks need an even count.
END = len(TOKENS) - 1
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
MIXED = {
    "token_embd": Type.Q8_0, "attn_q": Type.Q4_0, "attn_k": Type.Q5_0, "attn_v": Type.Q5_1, "attn_output": Type.Q4_1,
    "ffn_gate": Type.MXFP4, "ffn_up": Type.Q8_0, "ffn_down": Type.Q5_0, "output": Type.Q4_0,
    "ffn_gate_exps": Type.Q4_0, "ffn_up_exps": Type.Q5_1, "ffn_down_exps": Type.Q8_0,
}  # fmt: skip
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_FAMILIES = {
    "llama": ("llama", gguf.MODEL_ARCH.LLAMA, {}),
    "qwen3moe": ("qwen3_moe", gguf.MODEL_ARCH.QWEN3MOE, _EXPERTS),
}


def _add_settings(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL if "<|" in each else gguf.TokenType.NORMAL for each in TOKENS])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(END)
    writer.add_chat_template(TEMPLATE)


def _views(model, architecture):
    """Yields each tensor's name in the file, a view of the parameter in the file's order, and its shape there."""
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        views = {name: parameter.data}
        if name.endswith("experts.gate_up_proj"):
            halves = (name.replace("gate_up_proj", f"{role}_proj.weight") for role in ("gate", "up"))
            views = dict(zip(halves, parameter.data.chunk(2, 1), strict=True))
        for key, view in views.items():
            stored, shape = names.get_name(key.removesuffix(".weight")), view.shape
            if architecture == gguf.MODEL_ARCH.LLAMA and stored.endswith(("attn_q", "attn_k")):
                view = view.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2)
            yield stored, view, shape


def write_gguf(path, family="llama", types=MIXED, is_tied=False, metadata=None, **options):
    """Writes a file, and returns the fp32 model with its decoded weights. What `types` leaves out is F32."""
    model_type, architecture, settings = _FAMILIES[family]
    model = dense_model(model_type, vocab_size=len(TOKENS), tie_word_embeddings=is_tied, **settings)
    writer = gguf.GGUFWriter(path, family, **options)
    _add_settings(writer, model.config)
    for key, value in (metadata or {}).items():
        writer.add_string(key, value)
    for name, view, shape in _views(model, architecture):
        kind = types.get(name.rpartition(".")[2], Type.F32)
        values = view.reshape(shape).contiguous().numpy().copy()
        if kind == Type.I8:  # The gguf package only stores this type.
            writer.add_tensor(f"{name}.weight", values.astype("int8"))
            continue
        data = gguf.quantize(values, kind)
        view.copy_(torch.from_numpy(gguf.dequantize(data, kind).copy()).view(view.shape))
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    finish(writer)
    return model
