"""Saves in GGUF, as the gguf package reads them."""

import os
import shutil

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hf_exq import ExqConfig
from hf_exq.formats.errors import DoesNotFit
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.formats.gguf.tokenizer import read_tokenizer
from hf_exq.saving.gguf import tensors
from tests.formats.gguf.families.models import config_of, model_from, random_model
from tests.loading.gguf_files import MIXED, TOKENS, write_gguf
from tests.models import dense_model, dense_twin, load, logits, quantized_model, relative_error
from tests.placement.offloading import offloaded


def contents(path):
    reader = gguf.GGUFReader(path)
    metadata = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
    return metadata, {each.name: (each.tensor_type, *each.shape, each.data.tobytes()) for each in reader.tensors}


def changed(before, after):
    return {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}


def error_of(path, expected):
    """Compares a model with the stock one that has the file's weights."""
    return relative_error(logits(model_from(GgufFile.open(path))), logits(expected))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "model.gguf"
    write_gguf(path, metadata={"general.license": "mit"})
    return path


@pytest.fixture
def source(original, tmp_path):
    (tmp_path / "source").mkdir()
    return shutil.copyfile(original, tmp_path / "source" / "model.gguf")


@pytest.fixture(scope="module")
def tokenizer(original):
    return read_tokenizer(GgufFile.open(original))


@pytest.mark.parametrize(
    ("case", "options", "expected"),
    [
        ("llama 3", {}, Type.Q4_0),
        ("llama", {"symmetric": False}, Type.Q5_0),
        ("qwen3_5_moe", {}, Type.Q4_0),
        ("gpt_oss", {"bits": 8, "quantize_head": 8}, Type.Q8_0),
    ],
)
def test_our_weights_are_written_without_loss(tmp_path, tokenizer, monkeypatch, case, options, expected):
    monkeypatch.setattr(tensors, "RUN_WEIGHTS", 4096)
    inner = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32} if "moe" in case else {}
    random_model(config_of(case, vocab_size=288, intermediate_size=64, **inner)).save_pretrained(tmp_path / "in")
    tokenizer.save_pretrained(tmp_path / "in")
    model = load(tmp_path / "in", options=ExqConfig(calibration=None, **options))
    model.save_pretrained(tmp_path / "out", quantization_format="gguf")
    assert sorted(os.listdir(tmp_path / "out")) == ["Modelfile", "model.gguf"]
    assert error_of(tmp_path / "out" / "model.gguf", dense_twin(model)) < 1e-5
    metadata, stored = contents(tmp_path / "out" / "model.gguf")
    assert {each[0] for name, each in stored.items() if "ffn_down" in name and "weight" in name} == {expected}
    assert {each[0] for name, each in stored.items() if "norm" in name} == {Type.F32}
    assert metadata["general.file_type"][1] == gguf.LlamaFileType[f"MOSTLY_{expected.name}"]
    assert metadata["tokenizer.ggml.tokens"][1][: len(TOKENS)] == TOKENS


def test_a_vision_model_gives_its_language_model(tmp_path, tokenizer, caplog):
    text = config_of("gemma3", vocab_size=288, intermediate_size=64, final_logit_softcapping=None)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision | {"image_size": 32})
    dense_model(config, auto=AutoModelForImageTextToText).save_pretrained(tmp_path / "in")
    model = load(tmp_path / "in", auto=AutoModelForImageTextToText)
    model.save_pretrained(tmp_path / "out", quantization_format="gguf", tokenizer=tokenizer)
    assert error_of(tmp_path / "out" / "model.gguf", model) < 1e-5 and "only the language model" in caplog.text


def test_experts_that_run_one_by_one_are_stacked(tmp_path, tokenizer):
    random_model(config_of("mixtral", vocab_size=288, intermediate_size=64)).save_pretrained(tmp_path / "in")
    model = load(tmp_path / "in", options=ExqConfig(calibration=None, modules_to_not_convert=["w2"]))
    model.save_pretrained(tmp_path / "out", quantization_format="gguf", tokenizer=tokenizer)
    assert error_of(tmp_path / "out" / "model.gguf", model) < 1e-5


@pytest.mark.parametrize("name", ["llama3_q4_k_m", "gemma3_iq4_xs", "qwen35_q4_k_m", "qwen3moe_q4_k_m"])
def test_llama_cpps_files_keep_their_bytes_though_the_load_rounds_norms(shared, tmp_path, name):
    path = shared / "gguf-checkpoints" / name / "model.gguf"
    load(path, dtype=torch.bfloat16).save_pretrained(tmp_path)
    before, after = GgufFile.open(path), GgufFile.open(tmp_path / "model.gguf")
    assert (before.metadata, before.value_types) == (after.metadata, after.value_types)
    assert before.tensors.keys() == after.tensors.keys()
    assert all(torch.equal(before.read(each), after.read(each)) for each in before.tensors)


def test_only_what_changed_is_written_anew(source, tmp_path, tokenizer):
    model = load(source, dtype=torch.bfloat16, max_position_embeddings=256)
    model.model.norm.weight.data += 1
    model.generation_config.update(do_sample=True, temperature=0.5)
    own = read_tokenizer(GgufFile.open(source))
    own.chat_template = "{{ messages[-1].content }}"
    model.save_pretrained(tmp_path / "out", tokenizer=own)
    before, after = contents(source), contents(tmp_path / "out" / "model.gguf")
    assert changed(before[1], after[1]) == {"output_norm.weight"}
    assert changed(before[0], {key: after[0][key] for key in before[0]}) == {
        "GGUF.kv_count", "llama.context_length", "tokenizer.chat_template",
    }  # fmt: skip
    assert after[0]["llama.context_length"][1] == 256 and after[0]["general.sampling.temp"][1] == 0.5


def test_new_end_tokens_and_added_tokens_reach_the_file(original, tmp_path):
    model, own = load(original), read_tokenizer(GgufFile.open(original))
    model.generation_config.eos_token_id = [len(TOKENS) - 1, len(TOKENS) - 2]
    model.save_pretrained(tmp_path)
    assert contents(tmp_path / "model.gguf")[0]["tokenizer.ggml.eot_token_id"][1] == len(TOKENS) - 2
    own.add_tokens(["<new>"])
    model.resize_token_embeddings(len(own), mean_resizing=False)
    with pytest.raises(ValueError, match="tokenizer=tokenizer"):
        model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, tokenizer=own)
    assert contents(tmp_path / "model.gguf")[0]["tokenizer.ggml.tokens"][1] == [*TOKENS, "<new>"]


def test_a_model_saves_offloaded_or_without_its_source(source, tmp_path, caplog):
    model = load(source, dtype=torch.float32)
    offloaded(source, "cpu", "disk", offload_folder=tmp_path / "disk").save_pretrained(tmp_path / "offloaded")
    expected = contents(source)[1]
    source.unlink()
    model.save_pretrained(tmp_path / "alone")
    assert "is gone or has changed" in caplog.text
    assert [contents(tmp_path / each / "model.gguf")[1] for each in ("offloaded", "alone")] == [expected] * 2


def test_the_source_is_replaced_only_by_name(source, tmp_path, monkeypatch):
    monkeypatch.chdir(source.parent)
    model, before = load("model.gguf", dtype=torch.float32), source.read_bytes()
    monkeypatch.chdir(tmp_path)
    model.model.norm.weight.data += 1
    with pytest.raises(ValueError, match="is the file that this model was read from"):
        model.save_pretrained("source")
    (source.parent / "Modelfile").write_text("FROM mine")
    model.save_pretrained("source", gguf_file="second.gguf")
    assert source.read_bytes() == before and (source.parent / "Modelfile").read_text() == "FROM mine"
    for _ in range(2):
        model.save_pretrained("source", gguf_file="model.gguf")
        assert source.read_bytes() == (source.parent / "second.gguf").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gguf_file": "../model.gguf"}, "must be a plain name"),
        ({"gguf_file": "a\nSYSTEM b.gguf"}, "must be a plain name"),
        ({"gguf_file": "a-00001-of-00002.gguf"}, "must be a plain name"),
        ({"variant": "small"}, "takes no variant"),
        ({"state_dict": {}}, "state_dict lacks"),
        (
            {"quantization_format": "gptq"},
            "Only GGUF holds model.layers.0.self_attn.v_proj without loss, as it is Q5_1",
        ),
    ],
)
def test_a_refused_save_writes_nothing(original, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        load(original).save_pretrained(tmp_path, **options)
    assert os.listdir(tmp_path) == []


def test_what_gguf_cannot_hold_is_refused_and_the_old_file_stays(tmp_path, tokenizer):
    (tmp_path / "model.gguf").write_bytes(b"old")
    options = ExqConfig(8, calibration=None, symmetric=False)
    model, arguments = quantized_model(options=options, vocab_size=len(TOKENS)), {"quantization_format": "gguf"}
    with pytest.raises(ValueError, match="tokenizer=tokenizer"):
        model.save_pretrained(tmp_path, **arguments)
    with pytest.raises(DoesNotFit, match=r"model\.layers\.0\..* it has 8 bits with zero points"):
        model.save_pretrained(tmp_path, tokenizer=tokenizer, **arguments)
    model.model.register_parameter("extra", torch.nn.Parameter(torch.ones(1)))
    with pytest.raises(DoesNotFit, match=r"no place for model\.extra"):
        model.save_pretrained(tmp_path, tokenizer=tokenizer, **arguments)
    assert os.listdir(tmp_path) == ["model.gguf"] and (tmp_path / "model.gguf").read_bytes() == b"old"


@pytest.mark.parametrize(("format", "is_tied"), [("gptq", True), ("compressed-tensors", False)])
def test_integer_blocks_convert_to_other_formats(tmp_path, format, is_tied):
    types = dict.fromkeys(MIXED, Type.Q4_0) | {"ffn_down": Type.Q5_0, "token_embd": Type.Q5_1, "output": Type.Q4_1}
    expected = write_gguf(tmp_path / "in.gguf", types=types, is_tied=is_tied)
    load(tmp_path / "in.gguf", dtype=torch.bfloat16).save_pretrained(tmp_path / "out", quantization_format=format)
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert torch.equal(stored["model.embed_tokens.weight"], expected.model.embed_tokens.weight)
    assert ("lm_head.weight" in stored) != is_tied
    for parameter in expected.parameters():
        parameter.data = parameter.data.bfloat16().float() if parameter.ndim == 1 else parameter.data
    assert relative_error(logits(load(tmp_path / "out", dtype=torch.float32)), logits(expected)) < 1e-5


def test_a_dequantized_model_saves_dense_unless_gguf_is_asked_for(tmp_path, tokenizer):
    dense_model(vocab_size=len(TOKENS)).save_pretrained(tmp_path / "in")
    model = load(tmp_path / "in").dequantize(torch.bfloat16)
    model.save_pretrained(tmp_path / "out", quantization_format="gguf", tokenizer=tokenizer)
    assert contents(tmp_path / "out" / "model.gguf")[1]["blk.0.attn_q.weight"][0] == Type.BF16
    again = load(tmp_path / "out", dtype=torch.float32).dequantize()
    again.save_pretrained(tmp_path / "dense")
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "dense")), logits(again)) < 1e-6
