"""Loading GGUF files: llama.cpp's own, and tiny ones against the dense model of their decoded weights."""

import json
import struct

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    LlamaForCausalLM,
    Qwen2ForCausalLM,
    pipeline,
)

from hf_exq import ExqConfig, QuantLinear
from hf_exq.formats import CheckpointError
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.nn.embedding import QuantEmbedding
from hf_exq.nn.linear import PackedLayer, has_quantized_layers
from tests.loading.gguf_files import END, MIXED, write_gguf
from tests.models import load, logits, mixtures, quant_layers, relative_error, token_ids

PRODUCED = (
    "llama3_q4_k_m", "gemma3_iq4_xs", "llama_q2_k", "llama_q4_0", "qwen2_q8_0", "qwen35_q4_k_m", "qwen3_q5_k_m",
    "qwen3moe_q4_k_m",
)  # fmt: skip
EXACT = {"dtype": torch.float32}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A tied Llama of mixed types, and the dense model of its weights."""
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    return path, write_gguf(path, is_tied=True)


def check_matches(model, dense):
    assert relative_error(logits(model), logits(dense)) < 1e-5


@pytest.mark.parametrize("name", PRODUCED)
def test_llama_cpps_files_match(shared, device, name):
    folder = shared / "gguf-checkpoints" / name
    expected, checks = load_file(folder / "expected.safetensors"), json.loads((folder / "checks.json").read_text())
    ids, wanted = expected["input_ids"].view(1, -1), expected["logits"].view(1, -1, expected["logits"].shape[-1])
    dense = load(folder, gguf_file="model.gguf", **EXACT).dequantize()
    assert relative_error(logits(dense, ids), wanted) < 1e-4
    start = 26 if "moe" in name else 24  # After 24, a generated token's experts are tied to within 0.006.
    for dtype in ("float32", "bfloat16", "float16"):
        limit = 1e-4 if dtype == "float32" else 2 * checks[f"dense_{dtype}"]
        model = load(folder, gguf_file="model.gguf", dtype=dtype, device_map=device)
        assert relative_error(logits(model, ids), wanted) < limit, dtype
        # Each token is the dense model's best, or is as good to within the dtype's rounding.
        tokens = model.generate(ids[:, :start].to(device), max_new_tokens=6, do_sample=False, eos_token_id=None).cpu()
        scores = logits(dense, tokens)[0, start - 1 : -1]
        assert len(scores) == 6
        assert (scores.amax(1) - scores[range(6), tokens[0, start:]]).max() <= 4 * limit * scores.std(), dtype

    stored = model.hf_quantizer.gguf.tensors.values()
    packed = {layer.qweight for layer in model.modules() if isinstance(layer, PackedLayer)}
    assert isinstance(model.get_input_embeddings(), QuantEmbedding)
    assert sum(each.nbytes for each in packed) < 1.1 * sum(each.nbytes for each in stored if each.type != Type.F32)


@pytest.mark.parametrize(
    ("family", "changes", "is_stacked"),
    [
        ("qwen3moe", {}, True),
        ("qwen3moe", {"ffn_down_exps": Type.F16}, False),
        ("qwen3moe", {"ffn_gate_inp": Type.Q8_0, "ffn_gate_exps": Type.MXFP4}, True),
        ("llama", {"token_embd": Type.BF16, "attn_q": Type.F16, "ffn_up": Type.F32}, False),
    ],
)
def test_each_tensor_goes_by_its_own_type(tmp_path, device, family, changes, is_stacked):
    dense = write_gguf(tmp_path / "m.gguf", family, MIXED | changes, split_max_tensors=9)
    model = load(tmp_path, gguf_file=min(tmp_path.iterdir()).name, device_map=device, **EXACT)
    assert bool(mixtures(model)) == is_stacked
    assert isinstance(model.lm_head, QuantLinear)
    check_matches(model, dense)


def test_a_tied_head_shares_the_packed_embedding(tiny):
    model, report = load(tiny[0], output_loading_info=True, **EXACT)
    assert not any(report.values())
    model.tie_weights()
    assert model.lm_head.qweight is model.model.embed_tokens.qweight
    assert model.config.tie_word_embeddings
    check_matches(model, tiny[1])


def test_the_file_gives_the_settings_and_keywords_override_them(tiny):
    model = load(tiny[0].parent, gguf_file="model.gguf", use_cache=False, attn_implementation="eager")
    assert (model.dtype, model.name_or_path) == (torch.bfloat16, str(tiny[0]))
    assert model.generation_config.eos_token_id == model.config.eos_token_id == END
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")


def test_a_config_that_differs_is_used_and_reported(tiny, caplog):
    config = AutoConfig.from_pretrained(tiny[0])
    check_matches(load(tiny[0], config=config, **EXACT), tiny[1])
    assert "differs" not in caplog.text
    config.rope_parameters["rope_theta"] = 9.0
    assert relative_error(logits(load(tiny[0], config=config, **EXACT)), logits(tiny[1])) > 0.01
    assert "in rope_parameters" in caplog.text


def test_other_classes_take_what_they_need(tiny):
    path, dense = tiny
    ids = token_ids(dense)
    check_matches(load(path, auto=LlamaForCausalLM, **EXACT), dense)
    assert relative_error(load(path, auto=AutoModel, **EXACT)(ids)[0], dense.model(ids)[0]) < 1e-5
    assert load(path, auto=AutoModelForSequenceClassification, num_labels=3)(ids[:1]).logits.shape == (1, 3)
    with pytest.raises(ValueError, match="llama language model, which Qwen2ForCausalLM cannot load"):
        load(path, auto=Qwen2ForCausalLM)


def test_enable_takes_the_file_from_transformers(tiny, enabled):
    model = AutoModelForCausalLM.from_pretrained(tiny[0].parent, gguf_file="model.gguf", **EXACT)
    assert has_quantized_layers(model)
    check_matches(model, tiny[1])


@pytest.mark.parametrize("shared_keys", [("gguf_file",), (), ("gguf_file", "quantization_config"), None])
def test_a_pipeline_reads_everything_from_the_file(tiny, shared_keys):
    name, keywords = tiny[0].parent, {"gguf_file": "model.gguf", "quantization_config": ExqConfig()}
    if shared_keys is None:
        name, keywords = tiny[0], {}
    inner = {key: keywords.pop(key) for key in shared_keys or ()}
    run = pipeline("text-generation", str(name), model_kwargs=inner, device="cpu", **keywords, **EXACT)
    expected = tiny[1].generate(run.tokenizer("abc", return_tensors="pt").input_ids, max_new_tokens=3)[0].tolist()
    assert has_quantized_layers(run.model)
    assert run("abc", max_new_tokens=3, do_sample=False, return_tensors=True)[0]["generated_token_ids"] == expected


def test_an_adapter_finds_the_file_that_it_was_trained_on(tiny, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    (adapted := get_peft_model(load(tiny[0].parent, gguf_file="model.gguf", **EXACT), config)).save_pretrained(tmp_path)
    assert relative_error(logits(adapted), logits(tiny[1])) > 0.01
    for auto in (AutoModelForCausalLM, AutoPeftModelForCausalLM):
        check_matches(auto.from_pretrained(tmp_path, **EXACT), adapted)


@pytest.mark.parametrize("family", ["qwen3moe", "llama"])
def test_a_dense_file_is_quantized_only_on_request(tmp_path, family):
    dense = write_gguf(path := tmp_path / "m.gguf", family, dict.fromkeys(MIXED, Type.BF16), is_tied=True)
    model = AutoModelForCausalLM.from_pretrained(path, **EXACT)
    assert not has_quantized_layers(model)
    check_matches(model, dense)
    dense.save_pretrained(tmp_path / "dense")
    check_matches(rounded := load(path, **EXACT), load(tmp_path / "dense", **EXACT))
    assert quant_layers(rounded)


@pytest.mark.parametrize("on_disk", [("model.layers.0", "model.embed_tokens", "lm_head"), ("lm_head",)])
def test_it_runs_from_the_disk(tiny, tmp_path, on_disk):
    names = ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head")
    device_map = {name: "disk" if name in on_disk else "cpu" for name in names}
    model = load(tiny[0], device_map=device_map, offload_folder=tmp_path, **EXACT)
    assert model.lm_head.qweight.is_meta
    check_matches(model, tiny[1])


@pytest.mark.parametrize("family", ["llama", "qwen3moe"])
def test_an_automatic_map_offloads_what_does_not_fit(tmp_path, family):
    dense = write_gguf(path := tmp_path / "m.gguf", family, is_tied=family == "llama")
    limits = {"cpu": 3 * path.stat().st_size // 4}
    model = load(path, device_map="auto", max_memory=limits, offload_folder=tmp_path / "offload", **EXACT)
    assert "disk" in model.hf_device_map.values()
    check_matches(model, dense)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": MIXED | {"ffn_up": Type.I8}}, "type I8, as blk.0.ffn_up.weight is"),
        ({"metadata": {"general.type": "mmproj"}}, r"vision towers \(mmproj"),
        ({"metadata": {"general.type": "adapter"}}, "an adapter as a model"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, options, message):
    write_gguf(tmp_path / "blob", **options)
    with pytest.raises(CheckpointError, match=f"blob.*{message}"):
        load(tmp_path / "blob")


@pytest.mark.parametrize(("name", "at"), [("token_embd", 0), ("blk.1.attn_v", 2), ("blk.0.ffn_gate_exps", 18)])
def test_scales_that_are_not_finite_are_refused(tmp_path, name, at):
    write_gguf(path := tmp_path / "m.gguf", "qwen3moe")
    with path.open("r+b") as file:
        file.seek(GgufFile.open(path).tensors[f"{name}.weight"].offset + at)
        file.write(struct.pack("<e", float("inf")))
    with pytest.raises(CheckpointError, match=rf"m\.gguf is damaged: tensor {name}\.weight has scales that are not"):
        load(path)


def test_a_folder_with_a_config_is_left_to_transformers_unless_we_are_asked(tiny, tmp_path):
    (tmp_path / "model.gguf").symlink_to(tiny[0])
    assert AutoConfig.from_pretrained(tmp_path).model_type == "llama"
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert AutoConfig.from_pretrained(tmp_path).model_type == "gpt2"
    check_matches(load(tmp_path, **EXACT), tiny[1])
