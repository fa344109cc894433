"""LoRAs to and from GGUF, against PEFT on the dense model and a file of llama.cpp's converter."""

import copy

import gguf
import numpy
import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, PeftModel, get_peft_model
from peft.utils import hotswap
from safetensors.torch import load_file
from transformers import LlamaForCausalLM

from hf_exq.cli import main
from hf_exq.formats.errors import CheckpointError
from tests.adapters.cases import CASES, LINEARS, add, two_adapters
from tests.formats.gguf.families.models import config_of, contents_of, random_model
from tests.gguf_writing import finish
from tests.loading.gguf_files import write_gguf
from tests.models import dense_model, load, logits, relative_error

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"], "target_modules": []}
Q = "blk.0.attn_q.weight"
PAIR = {f"{Q}.lora_a": torch.ones(2, 64), f"{Q}.lora_b": torch.ones(64, 2)}


def save(model, folder, **options):
    model.save_pretrained(folder, quantization_format="gguf", **options)
    return folder / "adapter.gguf"


def tensors_in(path):
    return {each.name: each.data for each in gguf.GGUFReader(path).tensors}


def write_adapter(path, tensors, architecture="llama", alpha=4.0, **texts):
    writer = gguf.GGUFWriter(path, architecture)
    for key, text in ({"general.type": "adapter", "adapter.type": "lora"} | texts).items():
        writer.add_string(key, text)
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    finish(writer)
    return path


def assert_same(model, expected):
    assert relative_error(logits(model), logits(expected)) < 2e-5


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A GGUF file, and the dense model of its weights."""
    path = tmp_path_factory.mktemp("base") / "model.gguf"
    return path, write_gguf(path)


def test_the_converters_file_loads_and_is_written_bit_for_bit(shared, tmp_path):
    folder = shared / "gguf-checkpoints/llama_q4_0"
    expected, theirs = load_file(folder / "lora/expected.safetensors"), folder / "lora/adapter.gguf"
    model = PeftModel.from_pretrained(load(folder, gguf_file="model.gguf", dtype=torch.float32), theirs)
    assert relative_error(logits(model, expected["input_ids"]), expected["logits"]) < 1e-4
    model.load_adapter(folder / "lora", "peft")
    save(model, tmp_path, selected_adapters=["peft"])
    numpy.testing.assert_equal(tensors_in(tmp_path / "peft/adapter.gguf"), tensors_in(theirs))


@pytest.mark.parametrize("case", ["rsLoRA", "rank_pattern", "alpha_pattern", "embedding, head and linears"])
def test_a_dense_models_adapter_runs_on_the_gguf_base(base, tmp_path, case):
    tuned = CASES[case](copy.deepcopy(base[1]))
    assert_same(PeftModel.from_pretrained(load(base[0], dtype=torch.float32), save(tuned, tmp_path)), tuned)


def test_the_files_product_is_the_update_in_the_files_order(tmp_path):
    """Qwen3.5 orders the rows of some layers and the inputs of another, and splits the experts' gate from their up."""
    model = random_model(
        config := config_of("qwen3_5_moe", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    )
    before = contents_of(config, copy.deepcopy(model.state_dict()))[2]
    targets = ["in_proj_qkv", "in_proj_z", "out_proj", "q_proj", "shared_expert_gate"]
    tuned = add(copy.deepcopy(model), **EXPERTS | {"target_modules": targets, "alpha_pattern": {"out_proj": 3}})
    found = tensors_in(path := save(tuned, tmp_path))
    assert_same(PeftModel.from_pretrained(model, path), tuned)
    for name, after in contents_of(config, tuned.merge_and_unload().state_dict())[2].items():
        update = found.pop(f"{name}.lora_b") @ found.pop(f"{name}.lora_a") if f"{name}.lora_a" in found else 0
        numpy.testing.assert_allclose(before[name].numpy() + update, after, atol=1e-6)
    assert not found


@pytest.mark.parametrize("roles", [("gate", "up"), ("up",)])
def test_separate_factors_of_experts_join_and_an_alpha_of_0_is_a_scale_of_1(tmp_path, roles):
    dense, tensors = write_gguf(tmp_path / "model.gguf", "qwen3moe"), {}
    halves = dense.model.layers[1].mlp.experts.gate_up_proj.data.chunk(2, 1)
    for rank, role in enumerate(roles, 2):
        a, b = torch.randn(4, rank, 64) / 8, torch.randn(4, 32, rank) / 2
        halves[role == "up"].add_(b @ a)
        tensors |= {f"blk.1.ffn_{role}_exps.weight.lora_a": a, f"blk.1.ffn_{role}_exps.weight.lora_b": b}
    path = write_adapter(tmp_path / "lora", tensors, "qwen3moe", alpha=0.0)
    assert_same(PeftModel.from_pretrained(load(tmp_path / "model.gguf", dtype=torch.float32), path), dense)


def test_every_call_takes_a_file_or_its_folder(base, tmp_path):
    tuned = two_adapters(copy.deepcopy(base[1]))
    save(tuned, tmp_path)
    model = load(base[0], dtype=torch.float32)
    model.load_adapter(str(tmp_path))
    assert_same(model, tuned)
    model.save_pretrained(tmp_path / "again", quantization_format="gguf", gguf_file="own.gguf")
    numpy.testing.assert_equal(tensors_in(tmp_path / "again/own.gguf"), tensors_in(tmp_path / "adapter.gguf"))

    model = PeftModel.from_pretrained(
        load(base[0], dtype=torch.float32), model_id=tmp_path / "again", is_trainable=True
    )
    assert model.get_nb_trainable_parameters()[0] > 0
    model.load_adapter(tmp_path, "other", subfolder="other", gguf_file="adapter.gguf")
    for each in (model, tuned):
        each.set_adapter("other")
    assert_same(model, tuned)
    swapped = add(copy.deepcopy(base[1]), strength=0.05, target_modules=LINEARS[:-1])
    hotswap.hotswap_adapter(model, save(swapped, tmp_path), "default")
    model.set_adapter("default")
    assert_same(model, swapped)


def test_pefts_files_find_their_gguf_base_and_keep_added_tokens(base, tmp_path, recwarn):
    tuned = add(load(base[0], dtype=torch.float32))
    tuned.save_pretrained(tmp_path)
    assert not [each for each in recwarn if "config" in str(each.message)]
    assert_same(AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), tuned)
    assert_same(LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), tuned)
    tuned.resize_token_embeddings(300, mean_resizing=False)
    tuned.save_pretrained(tmp_path)
    assert load_file(tmp_path / "adapter_model.safetensors")["base_model.model.lm_head.weight"].shape == (300, 64)
    with pytest.raises(ValueError, match="cannot hold added tokens"):
        save(tuned, tmp_path)


def test_the_commands_take_it_as_the_adapter_or_in_place_of_its_base(base, tmp_path, capsys):
    tuned = add(load(base[0], dtype=torch.float32), strength=0.2)
    tuned.save_pretrained(tmp_path / "peft")
    answers, path = [], save(tuned, tmp_path / "own")
    for names in ([base[0]], [tmp_path / "peft"], [base[0], "--adapter", path], [path], [path.parent]):
        assert main(["generate", str(names[0]), "xy", *map(str, names[1:]), "--max-new-tokens=6", "--dtype=fp32"]) == 0
        answers.append(capsys.readouterr().out)
    assert len(set(answers[1:])) == 1 and answers[0] != answers[1]


def test_what_gguf_cannot_hold_is_refused_before_anything_is_written(tmp_path):
    broken = add(dense_model())
    next(each for name, each in broken.named_parameters() if "lora_A" in name).data[0, 0] = torch.nan
    cases = {
        "use_dora": CASES["DoRA"](dense_model()),
        "lora_bias": CASES["LoRA bias"](dense_model()),
        "modules_to_save": CASES["modules_to_save"](dense_model()),
        "trainable_token_indices": CASES["trainable tokens"](dense_model()),
        "alora_invocation_tokens": CASES["aLoRA"](dense_model()),
        "the variant": CASES["block-diagonal"](dense_model()),
        "bias='all'": add(dense_model(attention_bias=True), bias="all"),
        "the method IA3": get_peft_model(dense_model(), IA3Config()),
        "the tied lm_head": CASES["head"](dense_model(tie_word_embeddings=True)),
        "the tied model.embed_tokens": CASES["embedding"](dense_model(tie_word_embeddings=True)),
        "NaN": broken,
    }
    for message, model in cases.items():
        with pytest.raises(ValueError, match=message):
            save(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_save_does_not_replace_a_model(base):
    with pytest.raises(ValueError, match="model.gguf is a model"):
        save(add(dense_model()), base[0].parent, gguf_file="model.gguf")


def test_a_file_that_does_not_fit_is_named_and_changes_nothing(base, tmp_path):
    cases = {
        "architecture 'qwen2'": {"tensors": PAIR, "architecture": "qwen2"},
        "type 'control'": {"tensors": PAIR, "adapter.type": "control"},
        "not an adapter": {"tensors": PAIR, "general.type": "model"},
        "alpha is nan": {"tensors": PAIR, "alpha": torch.nan},
        "no tensors": {"tensors": {}},
        "without blk.0.attn_q.weight.lora_b": {"tensors": {f"{Q}.lora_a": torch.ones(2, 64)}},
        "output_norm.weight, which is no factor": {"tensors": PAIR | {"output_norm.weight": torch.ones(64)}},
        "has no blk.9.attn_q": {"tensors": {name.replace("0", "9"): each for name, each in PAIR.items()}},
        r"\[3, 64\] and \[64, 2\] do not make": {"tensors": PAIR | {f"{Q}.lora_a": torch.ones(3, 64)}},
        "lora_a has values that are not finite": {"tensors": PAIR | {f"{Q}.lora_a": torch.ones(2, 64) / 0}},
    }
    model = load(base[0], dtype=torch.float32)
    for message, contents in cases.items():
        with pytest.raises(CheckpointError, match=f"bad.gguf.*{message}"):
            PeftModel.from_pretrained(model, write_adapter(tmp_path / "bad.gguf", **contents))
    assert_same(model, base[1])
    for name in ("a.gguf", "bad.gguf"):
        write_adapter(tmp_path / name, PAIR)
    with pytest.raises(CheckpointError, match="several adapters: a.gguf, bad.gguf"):
        model.load_adapter(str(tmp_path))
