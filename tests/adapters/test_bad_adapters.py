"""An adapter that cannot be loaded is an error, and the model stays as it was."""

import functools
import itertools
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from peft.utils.hotswap import hotswap_adapter
from safetensors.torch import save_file

from tests.adapters.cases import LINEARS, add
from tests.adapters.files import CONFIG, WEIGHTS, rename_keys, with_hot_swap, with_load_adapter
from tests.models import dense_model, dense_twin, load, logits, relative_error

# name: what the model is before, and a call that loads a folder into it
WAYS = {
    "PeftModel": (lambda base, good: base, PeftModel.from_pretrained),
    "load_adapter": (lambda base, good: base, with_load_adapter),
    "second in PEFT": (PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder, "second")),
    "over the first in PEFT": (PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder, "default")),
    "second in transformers": (with_load_adapter, lambda model, folder: model.load_adapter(folder, "second")),
    "hot-swap": (with_load_adapter, lambda model, folder: model.load_adapter(folder, "default", hotswap=True)),
}
ALL_WAYS = WAYS | {"hot-swap in PEFT": (PeftModel.from_pretrained, with_hot_swap)}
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
        logits(model).tolist(),  # first, as a model's first call gives it the engine's state
        [(name, id(module), module.training, sorted(vars(module))) for name, module in model.named_modules()],
        [(name, id(parameter), parameter.requires_grad) for name, parameter in model.named_parameters()],
        sorted(getattr(model, "peft_config", ())),
    )


@pytest.fixture
def refusal(base_folder, adapter):
    def check(way, folder, error, message):
        prepare, load_into = ALL_WAYS[way]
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
    refusal(way, tmp_path, ValueError, f"^{tmp_path / WEIGHTS}: .*{message}")


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["qkv_proj"], f"{CONFIG}: .*qkv_proj.*not found"), (["qkv_proj", "o_proj"], "no place for.*qkv_proj")],
)
@pytest.mark.parametrize("way", ["PeftModel", "load_adapter", "second in PEFT"])
def test_modules_that_do_not_exist(refusal, tmp_path, way, targets, message):
    add(dense_model("phi3"), target_modules=targets).save_pretrained(tmp_path)
    refusal(way, tmp_path, ValueError, message)


@pytest.mark.parametrize("way", ALL_WAYS)
def test_an_empty_or_truncated_file(refusal, adapter, tmp_path, way):
    folder = shutil.copytree(adapter[0], tmp_path / "adapter")
    (folder / WEIGHTS).write_bytes((adapter[0] / WEIGHTS).read_bytes()[:-100])
    refusal(way, folder, ValueError, f"{folder / WEIGHTS} is truncated")
    save_file({}, folder / WEIGHTS)
    refusal(way, folder, ValueError, "saved incompletely")


@pytest.mark.parametrize("way", ["PeftModel", "load_adapter"])
def test_a_saved_module_that_the_file_lacks(refusal, tmp_path, way):
    add(dense_model(), modules_to_save=["lm_head"]).save_pretrained(tmp_path)
    rename_keys(tmp_path, lambda key: key if "lora" in key else None)
    refusal(way, tmp_path, ValueError, f"{WEIGHTS}: .* lacks .*lm_head")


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


NOTHING_FITS = {
    "names": lambda key: key.replace("layers", "blocks").replace("embed_tokens", "wte"),
    "only the factors A": lambda key: key if "_A" in key else None,
    "only a copy of the base's weight": lambda key: key if "base_layer" in key else None,
}
FLAGS = {
    "PeftModel": functools.partial(PeftModel.from_pretrained, ignore_mismatched_sizes=True),
    "unchecked": functools.partial(PeftModel.from_pretrained, strict_adapter_check="ignore"),
    "load_adapter": functools.partial(with_load_adapter, ignore_mismatched_sizes=True),
}


@pytest.mark.parametrize("fault", NOTHING_FITS)
@pytest.mark.parametrize("flag", FLAGS)
def test_no_flag_lets_an_adapter_go_unapplied(base_folder, tmp_path, flag, fault):
    add(dense_model(), target_modules=["q_proj", "embed_tokens"]).save_pretrained(tmp_path)
    rename_keys(tmp_path, NOTHING_FITS[fault])
    model = load(base_folder)
    before = condition(model)
    with pytest.raises(ValueError, match=f"{WEIGHTS}: None of the adapter's layers fits"):
        FLAGS[flag](model, tmp_path)
    assert condition(model) == before


@pytest.mark.parametrize(
    "config",
    [LoraConfig(target_modules=["k_proj"]), IA3Config(target_modules=["k_proj"], feedforward_modules=[])],
    ids=["LoRA", "IA3"],
)
@pytest.mark.parametrize("flag", ["PeftModel", "load_adapter"])
def test_nor_one_of_which_no_shape_fits(base_folder, tmp_path, flag, config):
    get_peft_model(dense_model(num_key_value_heads=4), config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="None of the adapter's layers fits"):
        FLAGS[flag](load(base_folder), tmp_path)


@pytest.mark.parametrize("way", ALL_WAYS)
def test_half_of_a_layer(refusal, adapter, tmp_path, way):
    folder = shutil.copytree(adapter[0], tmp_path / "adapter")
    rename_keys(folder, lambda key: None if "1.mlp.up_proj.lora_A" in key else key)
    refusal(way, folder, ValueError, "calls for model.layers.1.mlp.up_proj.lora_A")


@pytest.mark.filterwarnings("ignore:Some weights")
@pytest.mark.parametrize("is_a_swap", [False, True])
def test_a_layer_of_which_one_factor_fits_is_left_unadapted(base_folder, adapter, tmp_path, caplog, is_a_swap):
    """In down_proj B fits and A does not. A would be random, or the earlier adapter's."""
    add(dense_model(intermediate_size=96), strength=0.05).save_pretrained(tmp_path)
    model = with_load_adapter(load(base_folder), adapter[0]) if is_a_swap else load(base_folder)
    model.load_adapter(tmp_path, "default", hotswap=is_a_swap, ignore_mismatched_sizes=True)
    expected = add(dense_twin(load(base_folder)), strength=0.05, target_modules=LINEARS[:4])
    assert "8 of the 14 layers" in caplog.text
    assert relative_error(logits(model), logits(expected)) < 1e-4


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_initialisations_that_change_the_base_weight_are_refused(base_folder, method):
    with pytest.raises(RuntimeError, match="read-only"):
        add(load(base_folder), init_lora_weights=method)
