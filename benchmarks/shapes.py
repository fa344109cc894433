"""The shapes of the models that the benchmarks build."""

from typing import Any

import torch
from transformers import AutoConfig

LLAMA, MIXTURE, HYBRID = "llama-3-8b", "qwen3-30b-a3b", "qwen3.6-27b"
SIZES = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "vocab_size",
)  # fmt: skip
_GEMMA_3 = {"head_dim": 256, "sliding_window": 1024, "sliding_window_pattern": 6}
_GEMMA_4 = {
    "head_dim": 256, "sliding_window": 1024, "global_head_dim": 512, "num_global_key_value_heads": 4,
    "attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0,
}  # fmt: skip
_QWEN_3_MOE = {"head_dim": 128, "norm_topk_prob": True, "num_experts": 128, "moe_intermediate_size": 768}
_OLMOE = _QWEN_3_MOE | {"num_experts": 64, "moe_intermediate_size": 1024}  # OLMoE's sizes
_QWEN_3_6 = {"head_dim": 256, "full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 48}
_QWEN_3_6_MOE = _QWEN_3_6 | {"linear_num_value_heads": 32, "num_experts": 256, "moe_intermediate_size": 512}
_LFM2_LAYERS = ["full_attention" if layer in (2, 6, 10, 14, 18, 21) else "conv" for layer in range(24)]
# The real n-gram table is ten times this one.
_QWEN_4 = _QWEN_3_6_MOE | {
    "num_experts_per_tok": 8, "hc_lowrank": 256, "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128,
    "indexer_budget": 2048, "indexer_compress_ratio": 4, "ple_layer_ids": [2], "ngram_vocab_size_base": 1_000_000,
    "output_gate_type": "sigmoid", "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}  # fmt: skip
_NEMOTRON_LAYERS = {"M": "linear_attention", "E": "moe", "*": "full_attention"}
_NEMOTRON = {
    "layers_block_type": [_NEMOTRON_LAYERS[each] for each in "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"],
    "mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712, "max_position_embeddings": 65536,
}  # fmt: skip
_GLM = {"n_routed_experts": 64, "moe_intermediate_size": 1536}
_QWEN_VL = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}

# Each name has a model type, the values of SIZES, and other settings.
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-3-8b": ("llama", (4096, 14336, 32, 32, 8, 128256), {}),
    "llama-3.2-1b": ("llama", (2048, 8192, 16, 32, 8, 128256), {}),
    "smollm2-1.7b": ("llama", (2048, 8192, 24, 32, 32, 49152), {}),
    "llama-2-70b": ("llama", (8192, 28672, 80, 64, 8, 32000), {}),
    "qwen2.5-7b": ("qwen2", (3584, 18944, 28, 28, 4, 152064), {}),
    "qwen2.5-vl-7b": ("qwen2_5_vl", (3584, 18944, 28, 28, 4, 152064), _QWEN_VL),
    "gemma-3-12b": ("gemma3_text", (3840, 15360, 48, 16, 8, 262208), _GEMMA_3),
    "gemma-4-31b": ("gemma4_text", (5376, 21504, 60, 32, 16, 262144), _GEMMA_4),
    "phi-4": ("phi3", (5120, 17920, 40, 40, 10, 100352), {}),
    "qwen3.6-27b": ("qwen3_5_text", (5120, 17408, 64, 24, 4, 248320), _QWEN_3_6),
    "qwen3-30b-a3b": ("qwen3_moe", (2048, 6144, 48, 32, 4, 151936), _QWEN_3_MOE),
    "mixture-7b-a1b": ("qwen3_moe", (2048, 1024, 16, 16, 16, 50304), _OLMOE),
    "qwen3.6-35b-a3b": ("qwen3_5_moe_text", (2048, 512, 40, 16, 2, 248320), _QWEN_3_6_MOE),
    "qwen4-35b-a3b": ("qwen4_exp_text", (2048, 512, 40, 16, 2, 248320), _QWEN_4),
    "glm-4.7-flash": ("glm4_moe_lite", (2048, 10240, 47, 20, 20, 154880), _GLM),
    "nemotron-3-nano": ("nemotron_h", (2688, 21504, 52, 32, 2, 131072), _NEMOTRON),
    "gpt-oss-20b": ("gpt_oss", (2880, 2880, 24, 64, 8, 201088), {"num_local_experts": 32}),
    "lfm2-8b-a1b": ("lfm2_moe", (2048, 7168, 24, 32, 8, 65536), {"layer_types": _LFM2_LAYERS}),
    "muse-glimmer": ("muse_glimmer", (6656, 19968, 52, 32, 2, 202048), {}),
    # The engine has no description of these three, so they decode on a captured graph.
    "aya-8b": ("cohere", (4096, 14336, 32, 32, 8, 256000), {}),
    "starcoder2-7b": ("starcoder2", (4608, 18432, 32, 36, 4, 49152), {"sliding_window": 4096}),
    "pythia-6.9b": ("gpt_neox", (4096, 16384, 32, 32, 32, 50432), {"max_position_embeddings": 4096}),
}

# A tiny run gives these values to the settings that its shape has.
TINY = dict(zip(SIZES, (256, 256, 2, 2, 1, 512), strict=True)) | {
    "num_experts": 8, "num_local_experts": 4, "moe_intermediate_size": 128, "num_global_key_value_heads": 1,
    "sliding_window_pattern": 2, "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 8,
    "ple_layer_ids": [1], "ngram_vocab_size_base": 100, "n_routed_experts": 8, "mamba_num_heads": 8,
    "moe_shared_expert_intermediate_size": 128, "layers_block_type": list(_NEMOTRON_LAYERS.values()),
}  # fmt: skip


def config_of(shape: str, tiny: bool, **changes: int) -> Any:
    if shape not in SHAPES:
        raise ValueError(f"There is no shape {shape!r}. Choose from {', '.join(SHAPES)}.")
    model_type, sizes, others = SHAPES[shape]
    settings = dict(zip(SIZES, sizes, strict=True)) | others | changes
    settings |= {name: value for name, value in TINY.items() if tiny and name in settings}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if model_type in ("llama", "qwen3_5_text"):
        settings["max_position_embeddings"] = 131072
    if model_type == "glm4_moe_lite":
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if model_type == "nemotron_h":
        del settings["num_hidden_layers"]  # It follows from the list of layers.
    if tiny and "layer_types" in settings:
        settings |= {"layer_types": settings["layer_types"][1:3], "num_dense_layers": 1, "num_experts": 8}
    if model_type == "muse_glimmer":
        vision = {"num_hidden_layers": 2} | ({"hidden_size": 64, "intermediate_size": 64} if tiny else {})
        settings = {"text_config": settings, "vision_config": vision, "image_token_id": 3, "video_token_id": 4}
    if model_type == "qwen2_5_vl":
        vision = {"depth": 2, "out_hidden_size": settings["hidden_size"]}
        vision |= {"hidden_size": 64, "intermediate_size": 64, "num_heads": 2} if tiny else {}
        tokens = {"image_token_id": 3, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
        settings = {"text_config": settings, "vision_config": vision} | tokens
    return AutoConfig.for_model(model_type, dtype=torch.bfloat16, **settings)


def ordinary_tokens(tiny: bool) -> range:
    """Returns the token ids that every shape has, less the special ones."""
    return range(8, TINY["vocab_size"] if tiny else 30000)
