"""Tiny models with every feature that GGUF can express, and their way into a file of F32 tensors and back."""

import copy

import gguf
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hf_exq.formats.gguf.families import InHeader, read_config, tensor_table, whole_config, write_settings
from hf_exq.formats.gguf.families.registry import family_of
from hf_exq.formats.gguf.file import GgufFile
from tests.engine.model.architectures.table import (
    DELTA,
    FULL,
    GLIMMER,
    LFM3,
    SLIDING,
    TEXT_MODELS,
    YARN,
    rope,
    two_ropes,
)
from tests.gguf_writing import finish

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
NO_WINDOWS = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
NARROW = {"head_dim": 16}  # the heads together are as wide as the model
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 6, "head_dim": 32}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
OLMO3 = rope("yarn", 50.0, factor=4.0, original_max_position_embeddings=128)
LONG_CONTEXT = {"max_position_embeddings": 32768}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 64, "v_head_dim": 64, "head_dim": 16}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "n_shared_experts": 2, "routed_scaling_factor": 1.8}
ROUTER = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_group": 4, "topk_group": 2}
DEEPSEEK = LATENT | ROUTER | {"first_k_dense_replace": 1}
DEEPSEEK |= rope("yarn", factor=4.0, original_max_position_embeddings=128, mscale=0.707, mscale_all_dim=0.707)
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 8}
NEMOTRON |= {"num_hidden_layers": 3, "layer_norm_epsilon": 0.01}
NEMOTRON_MIXTURE = NEMOTRON | ROUTER | {"layers_block_type": [DELTA, "moe", FULL], "routed_scaling_factor": 2.5}
NEMOTRON_MIXTURE |= {"moe_shared_expert_intermediate_size": 96, "moe_latent_size": 32}
GRANITE4 = {"layer_types": [DELTA, FULL], "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 8, **NARROW}
GRANITE4 |= {"shared_intermediate_size": 96, "residual_multiplier": 0.4, "logits_scaling": 4.0}
QWEN4 = DELTA_NET | {"layer_types": [DELTA, FULL], "linear_num_key_heads": 2, "output_gate_type": "sigmoid"}
QWEN4 |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "hc_lowrank": 32}
QWEN4 |= {"indexer_n_heads": 3, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_compress_ratio": 4}
QWEN4 |= {"indexer_budget": 8, "shared_expert_intermediate_size": 96}
QWEN4 |= rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2])
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 1, "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
NGRAMS |= {"seed": 7, "eos_token_id": 44}  # `logits_of` has this token first.


def longrope(pairs, original, **more):
    factors = {"short_factor": [1 + n / 8 for n in range(pairs)], "long_factor": [2.0 + n for n in range(pairs)]}
    return rope("longrope", original_max_position_embeddings=original, factor=512 / original, **factors, **more)


def _like(case, **changes):
    model_type, settings = TEXT_MODELS[case]
    return model_type, {name: value for name, value in (settings | changes).items() if name != "attn_implementation"}


# The engine's cases, without what GGUF cannot express, and more kinds of RoPE.
CASES = {
    "llama": _like("llama"),
    "llama 3": ("llama", rope("llama3", 5e5, **LLAMA3) | LONG_CONTEXT | {"tie_word_embeddings": True}),
    "llama with other divisors": ("llama", rope("llama3", **LLAMA3 | {"original_max_position_embeddings": 32})),
    "llama with longrope": ("llama", longrope(16, 8)),
    "mistral": _like("mistral", sliding_window=None, **rope("linear", factor=2.0)),
    "ministral": _like("ministral", sliding_window=512),
    "ministral3": _like(
        "ministral3",
        **rope(
            "yarn",
            factor=64.0,
            original_max_position_embeddings=8,
            llama_4_scaling_beta=0.5,
            mscale=1.0,
            mscale_all_dim=0.7,
            beta_fast=2.0,
            beta_slow=0.25,
        ),
    ),
    "mixtral": _like("mixtral", sliding_window=None),
    "granite": _like("granite", attention_bias=True, mlp_bias=True, **NARROW),
    "smollm3": _like("smollm3", num_hidden_layers=5, no_rope_layers=None, **NO_WINDOWS),
    "qwen2": _like("qwen2", **NARROW, **NO_WINDOWS, **YARN),
    "qwen2_moe": _like("qwen2_moe", **NARROW, **NO_WINDOWS),
    "qwen3": _like(
        "qwen3", **NO_WINDOWS, **rope("yarn", factor=4.0, original_max_position_embeddings=128, attention_factor=1.5)
    ),
    "qwen3_moe": _like("qwen3_moe", use_sliding_window=False),
    "qwen3_next": _like("qwen3_next", mlp_only_layers=[], **DELTA_NET),
    "qwen3_5": _like("qwen3_5", **DELTA_NET, **rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2])),
    "qwen3_5_moe": _like("qwen3_5_moe", num_hidden_layers=4, layer_types=[DELTA] * 3 + [FULL], **DELTA_NET),
    "gemma2": _like("gemma2", head_dim=32, query_pre_attn_scalar=32),
    "gemma3": _like("gemma3", head_dim=32, query_pre_attn_scalar=32),
    "gemma4": _like("gemma4", **GEMMA4),
    "gemma4 small": _like("gemma4 small", **GEMMA4),
    "gemma4 mixture": _like("gemma4 mixture", **GEMMA4),
    "gemma4_unified": _like("gemma4_unified", **GEMMA4),
    "phi3": _like("phi3", **NARROW),
    "phi4 mini": (
        "phi3",
        NARROW | longrope(6, 8, partial_rotary_factor=0.75) | {"original_max_position_embeddings": 8},
    ),
    "olmo2": _like("olmo2", **NARROW),
    "olmo3": _like("olmo3", num_hidden_layers=4, layer_types=[SLIDING] * 3 + [FULL], **NARROW, **two_ropes(OLMO3)),
    "glm": _like("glm", **NARROW),
    "glm4": _like("glm4", attention_bias=False),
    "glm4_moe": _like("glm4_moe", attention_bias=True, n_shared_experts=2, num_nextn_predict_layers=0),
    "gpt_oss": _like(
        "gpt_oss", swiglu_limit=7.0, **rope("yarn", factor=4.0, original_max_position_embeddings=128, truncate=False)
    ),
    "gpt_oss with rounded yarn": _like("gpt_oss", swiglu_limit=7.0),
    "lfm2": _like("lfm2", conv_L_cache=4, norm_eps=0.01, tie_word_embeddings=False, **NARROW, **YARN),
    "lfm2 with an adjusted width": (
        "lfm2",
        NARROW | {"full_attn_idxs": [0], "block_ffn_dim_multiplier": 1.5, "block_multiple_of": 32},
    ),
    "lfm2_moe": _like("lfm2_moe", routed_scaling_factor=1.0, **NARROW),
    "lfm3": ("lfm3", LFM3 | two_ropes(rope("proportional", partial_rotary_factor=0.5))),
    "muse_glimmer": ("muse_glimmer_text", GLIMMER | rope() | {"qk_scale_factor": 1.7}),
    "deepseek_v2": ("deepseek_v2", DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | ROUTER),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"layers_block_type": [DELTA, "mlp", FULL], "mlp_bias": True}),
    "nemotron_h mixture": ("nemotron_h", NEMOTRON_MIXTURE),
    "granitemoehybrid": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 4, "tie_word_embeddings": True}),
    "granitemoehybrid with rope": (
        "granitemoehybrid",
        GRANITE4 | rope() | {"num_local_experts": 0, "position_embedding_type": "rope", "attention_bias": True},
    ),
    "granitemoehybrid without mamba": (
        "granitemoehybrid",
        GRANITE4 | rope() | {"num_local_experts": 0, "position_embedding_type": "rope", "layer_types": [FULL, FULL]},
    ),
    "qwen4_exp": ("qwen4_exp_text", QWEN4 | NGRAMS),
    "qwen4_moe": ("qwen4_moe_text", QWEN4 | {"layer_types": [FULL, DELTA]}),
}
NOT_IN_TRANSFORMERS = {model_type for model_type, _ in CASES.values() if model_type not in CONFIG_MAPPING}
CASES = {case: each for case, each in CASES.items() if each[0] not in NOT_IN_TRANSFORMERS}
NOT_IN_LLAMA_CPP = ("qwen4",)  # Its architecture for Qwen4 always has experts.


def config_of(case, **changes):
    model_type, settings = CASES[case]
    return AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | settings | changes))


def empty_model(config):
    auto = AutoModelForImageTextToText if family_of(config).wrapper else AutoModelForCausalLM
    return auto.from_config(whole_config(config), attn_implementation="eager", experts_implementation="eager").eval()


@torch.no_grad()
def random_model(config):
    torch.manual_seed(0)
    model = empty_model(config)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.15) if tensor.ndim > 1 else tensor.add_(0.3 * torch.randn_like(tensor))
    return model


@torch.no_grad()
def logits_of(model):
    return model(torch.randint(96, (1, 24), generator=torch.Generator().manual_seed(0)), use_cache=False).logits


def contents_of(config, state=None):
    """Returns a file's architecture, keys and tensors. Without a state, the weights are ones."""
    architecture, metadata, tensors = write_settings(config := config.get_text_config())
    for entry in tensor_table(config):
        if isinstance(entry, InHeader):
            metadata |= entry.keys(state[entry.parameter]) if state else {}
            continue
        ones = {name: torch.ones(shape) for name, shape in entry.parts.items()}
        tensors |= entry.write(state[family_of(config).name_of(entry)]) if state else ones
    return architecture, metadata, tensors


def fuse(tensors, fused, *parts):
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], fused)] = torch.cat(pieces, 1 if "exps" in fused else 0)


def save(path, architecture, metadata, tensors, types=None):
    """A key's value is a GGUFValue, or a plain one whose type the gguf package chooses."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        typed = (
            value if isinstance(value, gguf.GGUFValue) else gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value))
        )
        writer.add_key_value(key, typed.value, typed.type, typed.sub_type)
    for name, tensor in tensors.items():
        kind = (types or {}).get(name, gguf.GGMLQuantizationType.F32)
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    finish(writer)
    return GgufFile.open(path)


def model_from(file):
    """Returns a stock fp32 model, with the file's weights as the gguf package decodes them."""
    config = read_config(file)
    model, state = empty_model(config), {}
    for entry in tensor_table(config, file):
        parts = [gguf.dequantize(file.read(name).numpy(), file.tensors[name].type) for name in entry.names]
        if isinstance(entry, InHeader):
            state[entry.parameter] = torch.tensor(file.metadata[entry.key])
        else:
            state[family_of(config).name_of(entry)] = entry.read([torch.from_numpy(part) for part in parts])
    if config.tie_word_embeddings:
        state["lm_head.weight"] = state[tensor_table(config)[0].parameter]
    model.load_state_dict(state)
    return model
