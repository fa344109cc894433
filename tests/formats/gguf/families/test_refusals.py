"""What a config would leave out of a file, or a file out of a config, is refused by name."""

import math
import random
import re

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.families import read_config, tensor_table, write_settings
from hf_exq.formats.gguf.families.registry import family_of
from hf_exq.formats.gguf.file import GgufFile
from tests.engine.model.architectures.table import DELTA, FULL, SLIDING, rope
from tests.formats.gguf.families.models import (
    CASES,
    LLAMA3,
    NOT_IN_LLAMA_CPP,
    config_of,
    contents_of,
    empty_model,
    save,
)


def file_of(folder, case, keys=None, tensors=None, architecture=None):
    """Returns the case's file with changes. None removes a key or a tensor."""
    own, metadata, stored = contents_of(config_of(case))
    metadata, stored = (
        {name: value for name, value in (old | (new or {})).items() if value is not None}
        for old, new in ((metadata, keys), (stored, tensors))
    )
    return save(folder / "model.gguf", architecture or own, metadata, stored)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("llama", "llama.attention.max_alibi_bias", 8.0),
        ("llama", "llama.attention.causal", False),
        ("llama", "llama.attention.sliding_window", 8),
        ("llama", "llama.something_new", 1),
        ("llama", "prism.hadamard.kind", "sylvester"),
        ("llama", "fork.rotation", [1, 2]),
        ("llama", "llama.rope.dimension_count", 16),
        ("llama", "llama.rope.scaling.type", "dynamic"),
        ("llama", "llama.rope.scaling.attn_factor", 2.0),
        ("llama", "llama.attention.value_length", 16),
        ("llama", "llama.attention.head_count_kv", [2, 1]),
        ("llama", "llama.attention.head_count_kv", 3),
        ("llama", "llama.attention.layer_norm_rms_epsilon", math.nan),
        ("llama", "llama.embedding_length", None),
        ("llama", "llama.block_count", 2**31 - 1),
        ("llama", "llama.nextn_predict_layers", 2),
        ("granite", "granite.rope.scaling.finetuned", False),
        ("qwen3", "qwen3.pooling_type", 3),
        ("qwen3_moe", "qwen3moe.expert_used_count", 7),
        ("qwen3_moe", "qwen3moe.expert_group_count", 2),
        ("qwen3_5", "qwen35.ssm.inner_size", 96),
        ("gemma3", "gemma3.rope.global.freq_base", 1e6),
        ("gemma4 small", "gemma4.feed_forward_length", [48, 96, 96, 96]),
        ("gemma4 small", "gemma4.attention.shared_kv_layers", 3),
        ("phi3", "phi3.rope.scaling.factor", 2.0),
        ("glm4", "glm4.rope.dimension_sections", [2, 3, 3, 0]),
        ("glm4_moe", "glm4moe.expert_gating_func", 1),
        ("lfm2", "lfm2.attention.head_count_kv", [1, 2]),
        ("lfm2", "lfm2.attention.head_count_kv", [0, 0]),
        ("lfm2", "lfm2.attention.sliding_window", 8),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1),
        ("deepseek_v2", "deepseek2.expert_weights_norm", True),
        ("deepseek_v2", "deepseek2.expert_gating_func", 4),
        ("deepseek_v3", "deepseek2.attention.temperature_scale", 0.1),
        ("deepseek_v3", "deepseek2.rope.scaling.attn_factor", 2.0),
        ("nemotron_h", "nemotron_h.feed_forward_length", [48, 96, 0]),
        ("nemotron_h mixture", "nemotron_h_moe.expert_used_count", [2, 3, 2]),
        ("granitemoehybrid with rope", "granitehybrid.rope.dimension_count", 8),
        ("qwen4_exp", "qwen4exp.attention.compress_ratios", [0, 0]),
        ("qwen4_exp", "qwen4exp.ple.layers", [0, 1]),
        ("qwen4_exp", "qwen4exp.ple.head_vocab_sizes", [53, 54]),
        ("qwen4_exp", "qwen4exp.ple.head_offsets", [0, 54]),
        ("qwen4_exp", "qwen4exp.ple.layer_multipliers", [1, -1, 1]),
    ],
)
def test_a_key_that_is_unknown_or_wrong_is_named(case, key, value, tmp_path):
    with pytest.raises(CheckpointError, match=rf"model\.gguf.*{re.escape(key)}"):
        read_config(file_of(tmp_path, case, {key: value}))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llama", {"architecture": "mamba"}, "architecture 'mamba'.*qwen35"),
        ("llama", {"architecture": "clip"}, "vision towers"),
        ("llama", {"keys": {"general.type": "adapter"}}, "an adapter as a model"),
        ("gemma3", {"tensors": {"v.blk.0.attn_q.weight": torch.ones(2, 2)}}, "vision towers.*v.blk.0.attn_q"),
        ("llama", {"tensors": {"blk.0.attn_q.scale": torch.ones(1)}}, "tensor blk.0.attn_q.scale"),
        ("llama", {"tensors": {"blk.1.attn_k.bias": None}}, "blk.1.attn_k.bias is missing"),
        ("llama", {"keys": {"llama.block_count": 1}}, "tensor blk.1.* of 1 layers"),
        ("llama", {"keys": {"llama.feed_forward_length": 2**30}}, r"blk.0.ffn_gate.weight has the shape \[48, 64\]"),
        ("qwen2", {"tensors": {"rope_freqs.weight": torch.ones(8)}}, "tensor rope_freqs.weight"),
        ("llama 3", {"tensors": {"rope_freqs.weight": torch.zeros(16)}}, "rope_freqs.weight holds"),
        ("phi4 mini", {"tensors": {"rope_factors_short.weight": None}}, "rope_factors_short.weight is missing"),
        ("gemma4", {"tensors": {"rope_freqs.weight": torch.arange(1.0, 17)}}, "proportional RoPE"),
        ("muse_glimmer", {"tensors": {"blk.1.attn_q_norm.weight": torch.ones(32)}}, "blk.1.attn_q_norm.weight holds"),
        ("qwen4_exp", {"tensors": {"per_layer_token_embd.weight": torch.ones(111, 32)}}, "per_layer_token_embd"),
        ("nemotron_h", {"tensors": {"output.weight": None}}, "output.weight is missing"),
    ],
)
def test_other_models_and_tensors_are_named(case, changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        read_config(file_of(tmp_path, case, **changes))


def test_keys_that_change_nothing_are_accepted(tmp_path):
    keys = {"publisher.note": "text", "quantize.imatrix.chunks_count": 9, "granite.expert_count": 0}
    keys |= {"granite.attention.head_count_kv": [2, 2], "granite.ssm.state_size": 256}
    keys |= {"tokenizer.ggml.eos_token_id": 5, "tokenizer.ggml.padding_token_id": 96}
    config = read_config(file_of(tmp_path, "granite", keys))
    assert (config.num_key_value_heads, config.eos_token_id, config.pad_token_id) == (2, 5, None)


ODD_VALUES = (0, 1, 2, 3, -1, 64, 2**31 - 1, 2**63, 0.0, 0.5, 1e38, math.inf, True, "yarn", [], [1], [0, 1], ["a", "b"])


@pytest.mark.parametrize("case", CASES)
def test_a_changed_header_is_refused_or_describes_its_tensors(case, tmp_path):
    file, generator = file_of(tmp_path, case), random.Random(case)
    keys = [key for key in file.metadata if key != "general.architecture"]
    for key in keys * 4:
        metadata = file.metadata | {key: generator.choice(ODD_VALUES)}
        if generator.random() < 0.2:
            del metadata[generator.choice(keys)]
        changed = GgufFile(file.path, metadata, file.value_types, file.tensors)
        try:
            config = read_config(changed)
        except CheckpointError:
            continue
        accepted = config, changed
        assert all(name in file.tensors for entry in tensor_table(config, changed) for name in entry.parts)
    with torch.device("meta"):
        state = empty_model(accepted[0]).state_dict()
        for entry in tensor_table(*accepted):
            assert entry.shape == state[family_of(accepted[0]).name_of(entry)].shape
            parts = [torch.empty(file.tensors[name].shape) for name in entry.names]
            assert not parts or entry.read(parts).shape == entry.shape


@pytest.mark.parametrize(
    ("case", "changes", "name"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", rope("dynamic", factor=2.0), "rope_type"),
        ("mistral", {"sliding_window": 7}, "sliding_window"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0, 1]}, "no_rope_layers"),
        ("smollm3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "layer_types": [SLIDING, FULL]}, "sliding_window"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2", rope("llama3", **LLAMA3), "rope_type"),
        ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=128, truncate=False), "truncate"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3_5", {"layer_types": [FULL, DELTA]}, "layer_types"),
        ("qwen3_5", {"linear_value_head_dim": 16}, "linear_value_head_dim"),
        ("gemma2", {"query_pre_attn_scalar": 40}, "query_pre_attn_scalar"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        (
            "gemma3",
            {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, FULL], "sliding_window": 512},
            "layer_types",
        ),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4 small", {"vocab_size_per_layer_input": 64}, "vocab_size_per_layer_input"),
        ("olmo2", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("glm4_moe", {"n_shared_experts": 0}, "expert_shared_count"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"head_dim": 32}, "head_dim"),
        ("lfm2_moe", {"routed_scaling_factor": 1.8}, "routed_scaling_factor"),
        ("lfm2_moe", {"use_expert_bias": False}, "use_expert_bias"),
        ("lfm2_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3", rope("yarn", factor=4.0, original_max_position_embeddings=128), "mscale"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types"),
        ("nemotron_h", {"layers_block_type": ["moe", "mlp", FULL]}, "layers_block_type"),
        ("nemotron_h", {"time_step_limit": (0.0, 1.0)}, "time_step_limit"),
        ("nemotron_h mixture", {"mlp_bias": True}, "mlp_bias"),
        ("granitemoehybrid", {"mamba_proj_bias": True}, "mamba_proj_bias"),
        ("granitemoehybrid", {"mamba_expand": 3}, "mamba_expand"),
        ("muse_glimmer", {"layer_rope_theta": [1e3, 1e3]}, "layer_rope_theta"),
        ("muse_glimmer", {"post_norm_eps": 1e-5}, "post_norm_eps"),
        ("qwen4_exp", {"output_gate_type": None}, "output_gate_type"),
        ("qwen4_exp", {"ple_embed_dim": 32}, "ple_embed_dim"),
    ],
)
def test_a_setting_that_gguf_cannot_express_is_named(case, changes, name):
    with pytest.raises(ValueError, match=f"GGUF cannot express .*{name}"):
        write_settings(config_of(case, **changes))


@pytest.mark.parametrize(("model_type", "message"), [("gemma3", "vision towers"), ("gpt2", "model type gpt2")])
def test_other_model_types_are_not_written(model_type, message):
    with pytest.raises(ValueError, match=message):
        write_settings(AutoConfig.for_model(model_type))


@pytest.mark.parametrize("model_type", NOT_IN_LLAMA_CPP)
def test_the_families_that_llama_cpp_lacks_are_not_written(model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers lacks {model_type}")
    with pytest.raises(ValueError, match=f"no GGUF names for the model type {model_type}"):
        write_settings(AutoConfig.for_model(model_type).get_text_config())


def test_a_key_that_llama_cpp_ignores_is_written_with_a_warning(caplog):
    assert write_settings(config_of("phi3", sliding_window=13))[1]["phi3.attention.sliding_window"].value == 13
    assert "llama.cpp ignores phi3.attention.sliding_window" in caplog.text
