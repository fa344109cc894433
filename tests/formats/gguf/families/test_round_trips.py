"""Each family goes into a file and comes back, and llama.cpp's own files give the models that they were made from."""

import re

import gguf
import pytest
import torch
from safetensors.torch import load_file

from hf_exq.engine.model.architectures import FAMILIES as ENGINE_FAMILIES
from hf_exq.formats.gguf.families import architecture_of, read_config, table_to_write, tensor_table, write_settings
from hf_exq.formats.gguf.families.registry import FAMILIES
from hf_exq.formats.gguf.file import GgufFile
from tests.formats.gguf.families.models import (
    CASES,
    NOT_IN_LLAMA_CPP,
    NOT_IN_TRANSFORMERS,
    config_of,
    contents_of,
    fuse,
    logits_of,
    model_from,
    random_model,
    save,
)

FIXTURES = ("gemma3_iq4_xs", "llama3_q4_k_m", "llama_q2_k", "llama_q4_0", "qwen2_q8_0", "qwen35_q4_k_m")
FIXTURES += ("qwen3_q5_k_m", "qwen3moe_q4_k_m")


def assert_close(found, expected):
    assert (found - expected).norm() < 2e-5 * expected.norm()


def same_in_fp32(one, other):
    return one == (pytest.approx(other, rel=1e-6) if isinstance(other, float) else other)


def written(case):
    model = random_model(config_of(case))
    return logits_of(model), *contents_of(model.config, model.state_dict())


@pytest.mark.parametrize("case", CASES)
def test_a_model_comes_back_from_its_file_alone(case, tmp_path):
    expected, architecture, metadata, tensors = written(case)
    model = model_from(save(tmp_path / "model.gguf", architecture, metadata, tensors))
    assert_close(logits_of(model), expected)

    _, keys_again, factors_again = contents_of(model.config, model.state_dict())
    assert keys_again.keys() == metadata.keys()
    assert all(same_in_fp32(keys_again[key].value, each.value) for key, each in metadata.items())
    assert all(factors_again[name].equal(tensors[name]) for name in write_settings(model.config.get_text_config())[2])


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith(("qwen4", "lfm3", "muse"))])
def test_names_are_those_of_the_gguf_package(case):
    config = config_of(case)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture_of(config))
    theirs = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    stems = {stem for _, stem in theirs.mapping.values()}
    for entry in tensor_table(config):
        assert {re.sub(r"\.(weight|bias|scale)$", "", name) for name in entry.parts} <= stems
        # The converter renames or splits the others itself.
        name = theirs.get_name(entry.parameter, (".weight", ".bias"))
        if name and len(entry.parts) == 1 and "shared_mlp" not in entry.parameter:
            assert entry.names[0] in (name, f"{name}.weight", f"{name}.bias")


def test_every_text_family_on_the_engine_has_a_case_unless_llama_cpp_lacks_it():
    own = {name for family in FAMILIES for name in (family.model_type, *family.also_writes)}
    assert own == {model_type for model_type, _ in CASES.values()} | NOT_IN_TRANSFORMERS
    written = {name.removesuffix("_text") for name in own - NOT_IN_TRANSFORMERS}
    on_engine = {name for name in ENGINE_FAMILIES if "_vl" not in name}
    assert written <= on_engine
    assert on_engine - written == on_engine.intersection(NOT_IN_LLAMA_CPP)


_QKVO, _FFN = "attn_q attn_k attn_v attn_output attn_q_norm attn_k_norm", "ffn_gate ffn_up ffn_down"
_FOUR_NORMS = "attn_norm ffn_norm post_attention_norm post_ffw_norm"
# What llama.cpp f5e6915 loads, for the architectures that the gguf package lacks: outside the blocks, and within them.
NEWER_NAMES = {
    "lfm3": (
        "token_embd output_norm rope_freqs",
        f"{_QKVO} {_FFN} {_FOUR_NORMS} attn_gate shortconv.conv shortconv.in_proj shortconv.out_proj",
    ),
    "muse_glimmer": ("token_embd output output_norm", f"{_QKVO} {_FFN} {_FOUR_NORMS} attn_gate"),
    "qwen4_exp": (
        "token_embd output output_hc_norm output_hc_down output_hc_up per_layer_token_embd",
        f"{_QKVO} indexer.q_proj indexer.k_proj indexer.q_norm indexer.k_norm attn_qkv attn_gate ssm_conv1d ssm_dt.bias"
        " ssm_a ssm_beta ssm_alpha ssm_norm ssm_out hc_attn_norm hc_attn_down hc_attn_up hc_attn_inject hc_ffn_norm"
        " hc_ffn_down hc_ffn_up hc_ffn_inject ple_key ple_value ple_norm_key ple_norm_query ple_norm_conv ple_conv1d"
        " ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp"
        " ffn_down_shexp",
    ),
}


@pytest.mark.parametrize("case", [case for case in NEWER_NAMES if case in CASES])
def test_newer_names_are_those_of_llama_cpp(case):
    outer, inner = (names.split() for names in NEWER_NAMES[case])
    names = {re.sub(r"(?<=^blk\.)\d+\.|\.weight$", "", name) for name in contents_of(config_of(case))[2]}
    assert names == {*outer, *(f"blk.{name}" for name in inner)}


def test_the_keys_of_kv_b_proj_are_stored_transposed_and_older_files_have_it_whole(tmp_path):
    model = random_model(config_of("deepseek_v3", num_hidden_layers=1))
    architecture, metadata, tensors = contents_of(model.config, model.state_dict())
    expand, latent = model.model.layers[0].self_attn.kv_b_proj, torch.randn(32)
    keys, values = (tensors.pop(f"blk.0.attn_{each}_b.weight") for each in "kv")
    torch.testing.assert_close(torch.cat([latent @ keys, values @ latent], 1).flatten(), expand(latent))

    for name in ("key", "value"):
        metadata[f"deepseek2.attention.{name}_length"] = metadata.pop(f"deepseek2.attention.{name}_length_mla")
    metadata["deepseek2.attention.head_count_kv"], tensors["blk.0.attn_kv_b.weight"] = 4, expand.weight.detach()
    older = model_from(save(tmp_path / "model.gguf", architecture, metadata, tensors))
    assert_close(logits_of(older), logits_of(model))


def test_glm_4_7_flash_is_known_by_its_sizes_where_the_file_does_not_name_its_sigmoid(tmp_path):
    architecture, metadata, tensors = contents_of(config_of("glm4_moe_lite", num_hidden_layers=47))
    del metadata["deepseek2.expert_gating_func"]
    file = save(tmp_path / "model.gguf", architecture, metadata, tensors)
    for name in ("token_embd.weight", "output.weight"):
        file.tensors[name] = file.tensors[name]._replace(shape=(154880, 64))
    config = read_config(file)
    assert (config.model_type, config.mlp_layer_types) == ("glm4_moe_lite", ["dense"] + ["sparse"] * 46)


@pytest.mark.parametrize("name", FIXTURES)
def test_llama_cpps_files_give_their_logits_and_are_written_alike(name, shared):
    folder = shared / "gguf-checkpoints" / name
    file, expected = GgufFile.open(folder / "model.gguf"), load_file(folder / "expected.safetensors")
    model = model_from(file)
    with torch.no_grad():
        assert_close(model(expected["input_ids"]).logits, expected["logits"])

    architecture, metadata, tensors = contents_of(model.config, model.state_dict())
    assert architecture == file.metadata["general.architecture"]
    for key in (key for key in file.metadata if key.startswith(f"{architecture}.")):
        assert same_in_fp32(metadata[key].value, file.metadata[key])
        assert (metadata[key].type, metadata[key].sub_type) == file.value_types[key]
    assert tensors.keys() == file.tensors.keys()
    for key, values in tensors.items():
        stored = gguf.dequantize(file.read(key).numpy(), file.tensors[key].type)
        torch.testing.assert_close(values, torch.from_numpy(stored), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("glm", ("attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("llama", ("attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("qwen3_5_moe", ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")),
        ("qwen3_5", ("attn_qkv_gate", "attn_qkv", "attn_gate")),
        ("qwen3_5", ("ssm_beta_alpha", "ssm_beta", "ssm_alpha")),
    ],
)
def test_projections_that_a_converter_fused_are_read(case, names, tmp_path):
    expected, architecture, metadata, tensors = written(case)
    separate = set(tensors)
    fuse(tensors, *names)
    tensors = {name: each[0] if "gate_inp_shexp" in name else each for name, each in tensors.items()}
    model = model_from(file := save(tmp_path / "model.gguf", architecture, metadata, tensors))
    assert_close(logits_of(model), expected)
    to_write = {name for entry in table_to_write(model.config, file) for name in entry.parts}
    assert to_write == (set(tensors) if "exps" in names[0] else separate)


def test_a_prediction_layer_is_left_out(tmp_path):
    architecture, metadata, tensors = contents_of(config_of("qwen3_5"))
    metadata |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    metadata |= {"qwen35.full_attention_interval": 4, "qwen35.attention.recurrent_layers": [True, False, False]}
    tensors |= {"blk.2.nextn.eh_proj.weight": torch.ones(64, 128), "blk.2.attn_norm.weight": torch.ones(64)}
    config = read_config(file := save(tmp_path / "model.gguf", architecture, metadata, tensors))
    assert config.layer_types == ["linear_attention", "full_attention"]
    assert not [name for entry in tensor_table(config, file) for name in entry.parts if name.startswith("blk.2.")]


@pytest.mark.parametrize(("case", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemmas_27b_scale_queries_by_their_width(case, layers, tmp_path):
    config = config_of(case, num_hidden_layers=layers, layer_types=None, query_pre_attn_scalar=16)
    found = read_config(save(tmp_path / "model.gguf", *contents_of(config)))
    assert (found.query_pre_attn_scalar, found.head_dim, found.layer_types) == (16, 32, config.layer_types)


@pytest.mark.parametrize(
    ("case", "architecture", "keys"),
    [
        ("qwen2", "qwen2vl", {"rope.dimension_sections": [2, 3, 3, 0]}),
        ("qwen3", "qwen3vl", {"rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 3}),
        ("qwen3_moe", "qwen3vlmoe", {"rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 3}),
        ("mistral", "mistral3", {}),
    ],
)
def test_a_vision_models_text_keeps_its_architecture(case, architecture, keys, tmp_path):
    expected, _, metadata, tensors = written(case)
    keys = {key.partition(".")[2]: each.value for key, each in metadata.items()} | keys
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    model = model_from(save(tmp_path / "model.gguf", architecture, keys, tensors))
    assert_close(logits_of(model), expected)
    assert architecture_of(model.config) == architecture
    assert write_settings(model.config)[1].keys() == keys.keys()
