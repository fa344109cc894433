"""An adapter that cannot be loaded is an error, and the model stays as it was."""

import itertools
import shutil

import pytest
import torch
from peft import PeftModel
from peft.utils.hotswap import hotswap_adapter
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tests.adapters.cases import add
from tests.adapters.files import with_load_adapter
from tests.models import dense_model, load, logits, relative_error

WEIGHTS = "adapter_model.safetensors"
# name: what the model is before, and a call that loads a folder into it
WAYS = {
    "PeftModel": (lambda base, good: base, PeftModel.from_pretrained),
    "load_adapter": (lambda base, good: base, with_load_adapter),
    "second in PEFT": (PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder, "second")),
    "over the first in PEFT": (PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder, "default")),
    "second in transformers": (with_load_adapter, lambda model, folder: model.load_adapter(folder, "second")),
    "hot-swap": (with_load_adapter, lambda model, folder: model.load_adapter(folder, "default", hotswap=True)),
}
OTHER_MODELS = {
    "no grouped queries": (
        {"num_key_value_heads": 4},
        r"model.layers.0.self_attn.k_proj.lora_B\S* has the shape \[64, 8\] in the adapter and \[32, 8\] in the model",
    ),
    "more layers": ({"num_hidden_layers": 3}, r"no place for its model.layers.2.mlp.down_proj.lora_A.*13 more"),
    "fewer layers": ({"num_hidden_layers": 1}, r"calls for model.layers.1.mlp.down_proj.lora_A.*13 more"),
}


def condition(model):
    return (
        [(name, id(module), module.training, sorted(vars(module))) for name, module in model.named_modules()],
        [(name, id(parameter), parameter.requires_grad) for name, parameter in model.named_parameters()],
        sorted(getattr(model, "peft_config", ())),
        logits(model).tolist(),
    )


@pytest.fixture
def refusal(base_folder, adapter):
    def check(way, folder, error, message):
        prepare, load_into = WAYS[way]
        model = prepare(load(base_folder), adapter[0])
        before = condition(model)
        with pytest.raises(error, match=message):
            load_into(model, folder)
        assert condition(model) == before
        result = load_into(model, adapter[0])
        assert relative_error(logits(result if isinstance(result, PeftModel) else model), adapter[1]) < 1e-4

    return check


@pytest.mark.parametrize("other", OTHER_MODELS)
@pytest.mark.parametrize("way", WAYS)
def test_an_adapter_for_another_model(refusal, tmp_path, way, other):
    settings, message = OTHER_MODELS[other]
    add(dense_model(**settings), strength=0.05).save_pretrained(tmp_path)
    refusal(way, tmp_path, ValueError, message)


@pytest.mark.parametrize(
    ("targets", "message"), [(["qkv_proj"], "qkv_proj.*not found"), (["qkv_proj", "o_proj"], "no place for.*qkv_proj")]
)
@pytest.mark.parametrize("way", ["PeftModel", "load_adapter", "second in PEFT"])
def test_modules_that_do_not_exist(refusal, tmp_path, way, targets, message):
    add(dense_model("phi3"), target_modules=targets).save_pretrained(tmp_path)
    refusal(way, tmp_path, ValueError, message)


@pytest.mark.parametrize("way", ["PeftModel", "load_adapter"])
def test_an_empty_or_truncated_file(refusal, adapter, tmp_path, way):
    folder = shutil.copytree(adapter[0], tmp_path / "adapter")
    (folder / WEIGHTS).write_bytes((adapter[0] / WEIGHTS).read_bytes()[:-100])
    refusal(way, folder, SafetensorError, "header")
    save_file({}, folder / WEIGHTS)
    refusal(way, folder, ValueError, "saved incompletely")


@pytest.mark.parametrize("way", ["PeftModel", "load_adapter"])
def test_a_saved_module_that_the_file_lacks(refusal, tmp_path, way):
    add(dense_model(), modules_to_save=["lm_head"]).save_pretrained(tmp_path)
    save_file({key: each for key, each in load_file(tmp_path / WEIGHTS).items() if "lora" in key}, tmp_path / WEIGHTS)
    refusal(way, tmp_path, (ValueError, KeyError), "lm_head")


@pytest.mark.parametrize("way", ["PeftModel", "load_adapter", "second in PEFT"])
def test_running_out_of_memory_halfway(refusal, adapter, monkeypatch, way):
    factors, stock = itertools.count(-28 if way == "second in PEFT" else 0), torch.nn.Linear.__init__

    def allocate(layer, inputs, outputs, *args, **kwargs):
        if 8 in (inputs, outputs) and next(factors) == 9:
            raise torch.OutOfMemoryError
        stock(layer, inputs, outputs, *args, **kwargs)

    monkeypatch.setattr(torch.nn.Linear, "__init__", allocate)
    elements = 2 * 8 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 128))
    refusal(way, adapter[0], torch.OutOfMemoryError, f"needs {4 * elements:,} bytes")


@pytest.mark.parametrize("width", [32, 128])
def test_peft_hot_swap_of_another_width(base_folder, adapter, tmp_path, width):
    add(dense_model(hidden_size=width)).save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(load(base_folder), adapter[0])
    before = condition(model)
    with pytest.raises(ValueError, match=rf"down_proj.lora_B\S* has the shape \[{width}, 8\].*\[64, 8\]"):
        hotswap_adapter(model, str(tmp_path), "default")
    assert condition(model) == before


def test_ignore_mismatched_sizes_loads_what_fits(base_folder, tmp_path):
    add(dense_model(num_key_value_heads=4)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="k_proj"):
        model = PeftModel.from_pretrained(load(base_folder), tmp_path, ignore_mismatched_sizes=True)
    expected = add(load(base_folder), target_modules=["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"])
    assert relative_error(logits(model), logits(expected)) < 1e-4


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_initialisations_that_change_the_base_weight_are_refused(base_folder, method):
    with pytest.raises(RuntimeError, match="read-only"):
        add(load(base_folder), init_lora_weights=method)
