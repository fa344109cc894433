"""A tiny model of each family, with all of its features on. A line here puts a family through this folder's tests."""

from transformers import CONFIG_MAPPING

SLIDING, FULL, DELTA = "sliding_attention", "full_attention", "linear_attention"
WINDOWS = {"sliding_window": 7, "layer_types": [SLIDING, FULL]}
QWEN_WINDOWS = {"use_sliding_window": True, **WINDOWS}
GEMMA = {"query_pre_attn_scalar": 40, "final_logit_softcapping": 1.5, **WINDOWS}
GEMMA4 = {"final_logit_softcapping": 1.5, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
GEMMA4 |= {"num_attention_heads": 2, "head_dim": 256, "global_head_dim": 512, **WINDOWS}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SHARING = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
SHARING |= {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 96}
DELTA_NET = {"layer_types": [DELTA, FULL], "linear_num_key_heads": 2, "linear_num_value_heads": 8}
CONVOLUTIONS = {"layer_types": ["conv", FULL]}
LFM3 = {"num_hidden_layers": 3, "layer_types": [SLIDING, "conv", FULL], "sliding_window": 7, "conv_L_cache": 4}
LFM3 |= {"use_attention_gate": True, "use_sandwich_norm": True}
GLIMMER = WINDOWS | {"layer_rope_theta": [1e3, 0], "output_multiplier": 2.0, "final_logit_softcapping": 1.5}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.3, "logits_scaling": 4.0}
TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
QWEN_MIXTURE = {"num_experts": 6, **TOP_2}
SHARED = {"shared_expert_intermediate_size": 160, **QWEN_MIXTURE}
GLM_MIXTURE = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.8, **TOP_2}
GLM_MIXTURE |= {"num_experts_per_tok": 3, "num_hidden_layers": 3}  # the first layer is dense
GEMMA_MIXTURE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 88}


def rope(kind="default", theta=1e3, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


def two_ropes(full):
    return {"rope_parameters": {SLIDING: rope(theta=50.0)["rope_parameters"], FULL: full["rope_parameters"]}}


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
GROWTH = rope("yarn", factor=64.0, original_max_position_embeddings=8, llama_4_scaling_beta=0.5)
NEMOTRON = {"layers_block_type": [DELTA, "moe", FULL, "mlp"]}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 24, "n_groups": 2, "mlp_bias": True}
NEMOTRON |= GLM_MIXTURE | {"num_hidden_layers": 4, "moe_shared_expert_intermediate_size": 72, "chunk_size": 8}
GRANITE4 = GRANITE | {"layer_types": [DELTA, FULL], "mamba_n_heads": 8, "mamba_d_state": 128, "mamba_chunk_size": 8}
GRANITE4 |= {"shared_intermediate_size": 96, "num_local_experts": 6, "position_embedding_type": "rope", **rope()}
LATENT = {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 48, "kv_lora_rank": 96, "head_dim": 32}
LATENT |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 32, "attention_bias": True}
LATENT |= GLM_MIXTURE | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
LATENT_YARN = rope("yarn", factor=32.0, original_max_position_embeddings=16, mscale=2.0, mscale_all_dim=0.7)
DEEPSEEK_LITE = {"q_lora_rank": None, "num_attention_heads": 2, "num_key_value_heads": 2}
STREAMS = DELTA_NET | {"hidden_size": 128, "hc_count": 4, "hc_lowrank": 40, "output_gate_type": "sigmoid"}
STREAMS |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_compress_ratio": 4}
STREAMS |= {"indexer_budget": 64, **rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2])}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
NGRAMS |= {"eos_token_id": 89}

# Each case's name maps to its model type and its settings.
TEXT_MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "ministral": ("ministral", WINDOWS),
    "ministral3": ("ministral3", GROWTH),
    "qwen2": ("qwen2", QWEN_WINDOWS),
    "qwen3": ("qwen3", QWEN_WINDOWS),
    "qwen3_5": ("qwen3_5_text", {"head_dim": 256, **DELTA_NET, **rope(partial_rotary_factor=0.25)}),
    "gemma2": ("gemma2", {"head_dim": 256, "attn_logit_softcapping": 1.0, "attn_implementation": "eager", **GEMMA}),
    "gemma2 sdpa": ("gemma2", {"attn_logit_softcapping": 1.0, **GEMMA}),
    "gemma3": ("gemma3_text", {"head_dim": 256, **GEMMA, **two_ropes(rope("linear", factor=8.0))}),
    "gemma4": ("gemma4_text", GEMMA4 | K_IS_V),
    "gemma4 small": ("gemma4_text", GEMMA4 | SHARING | {"head_dim": 64, "global_head_dim": 128}),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4 | K_IS_V | {"head_dim": 64, "global_head_dim": 128}),
    "phi3": ("phi3", {"head_dim": 96, "sliding_window": 7}),
    "phi4 mini": ("phi3", {"head_dim": 128, **rope(partial_rotary_factor=0.75)}),
    "granite": ("granite", GRANITE),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], **QWEN_WINDOWS}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", WINDOWS | two_ropes(YARN)),
    "glm": ("glm", rope(partial_rotary_factor=0.5)),
    "glm4": ("glm4", rope(partial_rotary_factor=0.5)),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 7}),
    "qwen2_moe": ("qwen2_moe", SHARED | QWEN_WINDOWS),
    "qwen3_moe": (
        "qwen3_moe",
        QWEN_MIXTURE | {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 7},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", SHARED | DELTA_NET | rope(partial_rotary_factor=0.25)),
    "qwen3_next": ("qwen3_next", SHARED | DELTA_NET | {"mlp_only_layers": [1]}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_limit": 1.0, **WINDOWS, **YARN}),
    "glm4_moe": ("glm4_moe", GLM_MIXTURE | {"use_qk_norm": True}),
    "gemma4 mixture": ("gemma4_text", GEMMA4 | GEMMA_MIXTURE | {"head_dim": 64, "global_head_dim": 128}),
    "lfm2": ("lfm2", CONVOLUTIONS | {"block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2_moe", CONVOLUTIONS | QWEN_MIXTURE | {"num_dense_layers": 1, "routed_scaling_factor": 1.8}),
    "lfm3": ("lfm3", LFM3 | two_ropes(rope())),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "granitemoehybrid": ("granitemoehybrid", GRANITE4),
    "deepseek_v2": ("deepseek_v2", LATENT | LATENT_YARN | DEEPSEEK_LITE | {"topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("deepseek_v3", LATENT | LATENT_YARN | {"rope_interleave": False}),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"v_head_dim": 96}),
    "qwen4_exp": ("qwen4_exp_text", STREAMS | NGRAMS | SHARED),
    "qwen4": ("qwen4_text", STREAMS | {"hc_count": 2}),
}
TEXT_MODELS = {case: each for case, each in TEXT_MODELS.items() if each[0] in CONFIG_MAPPING}  # 5.17 lacks some.

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SQUARES = TOWER | {"image_size": 12, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
QWEN3_TOWER = QWEN_TOWER | {"out_hidden_size": 64, "num_position_embeddings": 16}
GEMMA4_TOWER = TOWER | {"patch_size": 4, "pooling_kernel_size": 2, "num_key_value_heads": 2, "head_dim": 16}
QWEN2_TEXT = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    **rope(theta=10.0, mrope_section=[4, 6, 6]),
}
QWEN3_5_TEXT = TEXT_MODELS["qwen3_5"][1] | rope(theta=10.0, partial_rotary_factor=0.25, mrope_section=[11, 11, 10])
QWEN4_MIXTURE = "qwen4_moe" if "qwen4_moe" in CONFIG_MAPPING else "qwen4_exp"
QWEN4_TEXT = TEXT_MODELS["qwen4_exp"][1] | rope(theta=10.0, partial_rotary_factor=0.5, mrope_section=[6, 5, 5])

# Each model type maps to its language model, as above, and the settings of its vision tower.
VISION_MODELS = {
    "llava": (TEXT_MODELS["llama"], SQUARES | {"model_type": "clip_vision_model"}),
    "idefics3": (TEXT_MODELS["llama"], SQUARES),
    "mistral3": (TEXT_MODELS["ministral3"], SQUARES | {"model_type": "pixtral", "head_dim": 16}),
    "qwen2_vl": (("qwen2_vl_text", QWEN2_TEXT), QWEN_TOWER | {"embed_dim": 32, "hidden_size": 64}),
    "qwen2_5_vl": (("qwen2_5_vl_text", QWEN2_TEXT), QWEN_TOWER | {"out_hidden_size": 64, "window_size": 16}),
    "qwen3_vl": (("qwen3_vl_text", rope(mrope_section=[12, 10, 10])), QWEN3_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (("qwen3_5_text", QWEN3_5_TEXT), QWEN3_TOWER),
    "qwen3_vl_moe": (
        ("qwen3_vl_moe_text", QWEN_MIXTURE | rope(mrope_section=[12, 10, 10])),
        QWEN3_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5_moe": (("qwen3_5_moe_text", QWEN3_5_TEXT | SHARED), QWEN3_TOWER),
    QWEN4_MIXTURE: ((f"{QWEN4_MIXTURE}_text", QWEN4_TEXT), QWEN3_TOWER | {"out_hidden_size": 128}),
    "muse_glimmer": (
        ("muse_glimmer_text", GLIMMER),
        TOWER | {"patch_size": 4, "pos_emb_height": 6, "pos_emb_width": 6},
    ),
    "gemma3": (TEXT_MODELS["gemma3"], SQUARES),
    "gemma4": (TEXT_MODELS["gemma4 small"], GEMMA4_TOWER),
    "gemma4_unified": (
        ("gemma4_unified_text", TEXT_MODELS["gemma4_unified"][1] | {"sliding_window": 11}),
        {"patch_size": 4, "pooling_kernel_size": 1, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 16},
    ),
}
