"""A tiny Qwen4 with an n-gram table, and the table's tensors in a folder."""

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.models import SIZES, dense_model

SHARDS, ROWS, WIDTH = 11, 256, 16
SETTINGS = {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32, "hc_count": 4, "hc_lowrank": 32, "indexer_n_heads": 2,
    "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 4, "indexer_budget": 64, "num_experts": 2,
    "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "ple_layer_ids": [1],
    "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": SHARDS, "eos_token_id": 89,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [3, 3, 2]},
}  # fmt: skip
TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"


def qwen4(seed=0):
    return dense_model("qwen4_exp_text", seed=seed, **SETTINGS)


def qwen4_with_tower():
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen4_exp", text_config=SIZES | SETTINGS, vision_config=tower | {"patch_size": 2})
    return dense_model(config, auto=AutoModelForImageTextToText)


def table_tensors(folder):
    files = map(load_file, folder.glob("*.safetensors"))
    return {key: each.clone() for tensors in files for key, each in tensors.items() if ".ngram_embedding." in key}


def take_shards(tensors):
    """Removes the shards from `tensors`, and returns the table."""
    return torch.cat([tensors.pop(f"{TABLE}.shard_{number}.weight") for number in range(SHARDS)])


def make_fp8(tensors):
    """Stores the table as transformers' FP8 checkpoints do, and returns its values."""
    scale = torch.tensor([0.0123], dtype=torch.bfloat16)
    codes = (take_shards(tensors) / scale).to(torch.float8_e4m3fn)
    tensors |= {f"{TABLE}.shard_{number}.weight": each.clone() for number, each in enumerate(codes.chunk(SHARDS))}
    tensors[f"{TABLE}.weight_scale"] = scale
    return codes.float() * scale.float()
