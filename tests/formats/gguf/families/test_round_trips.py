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
    config_of,
    contents_of,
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

    _, keys_again, factors_again = write_settings(model.config)
    assert keys_again.keys() == metadata.keys()
    assert all(same_in_fp32(keys_again[key].value, each.value) for key, each in metadata.items())
    assert all(torch.equal(values, tensors[name]) for name, values in factors_again.items())


@pytest.mark.parametrize("case", CASES)
def test_names_are_those_of_the_gguf_package(case):
    config = config_of(case)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture_of(config))
    theirs = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    stems = {stem for _, stem in theirs.mapping.values()}
    for entry in tensor_table(config):
        assert {re.sub(r"\.(weight|bias|scale)$", "", name) for name in entry.parts} <= stems
        # The converter renames or splits the others itself.
        if len(entry.parts) == 1 and (name := theirs.get_name(entry.parameter, (".weight", ".bias"))):
            assert entry.names[0] in (name, f"{name}.weight", f"{name}.bias")


def test_every_text_family_on_the_engine_has_a_case_unless_llama_cpp_lacks_it():
    own = {name for family in FAMILIES for name in (family.model_type, *family.also_writes)}
    assert own == {model_type for model_type, _ in CASES.values()}
    written, on_engine = {name.removesuffix("_text") for name in own}, {n for n in ENGINE_FAMILIES if "_vl" not in n}
    assert written <= on_engine
    assert on_engine - written == set(NOT_IN_LLAMA_CPP)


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


def _fuse(tensors, fused, *parts):
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], fused)] = torch.cat(pieces, 1 if "exps" in fused else 0)


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("glm", ("attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("llama", ("attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("qwen3_5_moe", ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")),
    ],
)
def test_projections_that_a_converter_fused_are_read(case, names, tmp_path):
    expected, architecture, metadata, tensors = written(case)
    separate = set(tensors)
    _fuse(tensors, *names)
    tensors = {name: each[0] if "gate_inp_shexp" in name else each for name, each in tensors.items()}
    model = model_from(file := save(tmp_path / "model.gguf", architecture, metadata, tensors))
    assert_close(logits_of(model), expected)
    to_write = {name for entry in table_to_write(model.config, file) for name in entry.parts}
    assert to_write == (separate if names[0] == "attn_qkv" else set(tensors))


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
