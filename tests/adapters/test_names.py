"""Adapters whose keys are not the model's names, against the dense model that they were made on."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.utils import hotswap
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.adapters.cases import add, randomize
from tests.adapters.files import CONFIG, WEIGHTS, rename_keys, save_adapter, with_hot_swap, with_load_adapter
from tests.models import SIZES, dense_model, dense_twin, load, logits, relative_error

TARGETS = ["q_proj", "v_proj", "down_proj"]
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
QWEN3_5 = AutoConfig.for_model(
    "qwen3_5", text_config=SIZES | {"layer_types": 2 * ["full_attention"]}, vision_config=TOWER
)
QWEN2_5_VL = AutoConfig.for_model("qwen2_5_vl", text_config=SIZES | {"rope_parameters": ROPE}, vision_config=TOWER)


def earlier(model, **settings):
    return add(model, strength=-0.05, target_modules=TARGETS, **settings)


def swap_through_transformers(model, folder):
    model.add_adapter(earlier(dense_model()).peft_config["default"])
    return with_load_adapter(model, folder, "default", hotswap=True)


def second(model, folder):
    model = with_load_adapter(earlier(model), folder, "second")
    model.set_adapter("second")
    return model


LOADERS = {"PeftModel": PeftModel.from_pretrained, "second": second, "load_adapter": with_load_adapter}
SWAPS = {
    "hot-swap in PEFT": lambda model, folder: with_hot_swap(earlier(model), folder),
    "hot-swap in transformers": swap_through_transformers,
}


def save_base(config, folder):
    """Gives the model with its vision tower, quantized."""
    dense_model(config, auto=AutoModelForImageTextToText).save_pretrained(folder)
    return load(folder, auto=AutoModelForImageTextToText)


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    return folder, save_base(QWEN3_5, folder)


@pytest.fixture(scope="module")
def qwen2_5_vl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen2_5_vl")
    return folder, save_base(QWEN2_5_VL, folder)


def lora(**settings):
    return lambda model: add(model, **{"target_modules": TARGETS} | settings)


@pytest.mark.parametrize("loader", LOADERS | SWAPS)
def test_trained_with_the_vision_tower_and_loaded_without(qwen3_5, tmp_path, loader):
    expected = save_adapter(qwen3_5[1], tmp_path, lora())
    assert all(".language_model." in key for key in load_file(tmp_path / WEIGHTS))
    assert relative_error(logits((LOADERS | SWAPS)[loader](load(qwen3_5[0]), tmp_path)), expected) < 1e-4


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoPeftModelForCausalLM])
def test_the_same_from_the_adapters_folder(qwen3_5, tmp_path, auto):
    expected = save_adapter(qwen3_5[1], tmp_path, lora())
    assert relative_error(logits(load(tmp_path, auto=auto)), expected) < 1e-4


def test_factors_for_a_tower_that_the_class_leaves_out_are_logged(qwen3_5, tmp_path, caplog):
    expected = save_adapter(qwen3_5[1], tmp_path, lora(target_modules=["q_proj", "qkv"]))
    assert relative_error(logits(load(tmp_path)), expected) < 1e-4
    assert "visual" in caplog.text


@pytest.mark.parametrize("loader", LOADERS | SWAPS)
def test_trained_without_the_vision_tower_and_loaded_with(qwen3_5, tmp_path, loader):
    expected = save_adapter(load(qwen3_5[0]), tmp_path, lora())
    model = load(qwen3_5[0], auto=AutoModelForImageTextToText)
    assert relative_error(logits((LOADERS | SWAPS)[loader](model, tmp_path)), expected) < 1e-4


@pytest.mark.parametrize("option", ["alpha_pattern", "rank_pattern"])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_pattern_under_another_name_is_refused_and_the_remedy_works(qwen3_5, tmp_path, loader, option):
    patterns = {"model.language_model.layers.1.mlp.down_proj": 32, "v_proj": 4}
    expected = save_adapter(qwen3_5[1], tmp_path, lora(**{option: patterns}))
    with pytest.raises(ValueError, match=f"{option} has .* calls model.layers.1.mlp.down_proj"):
        LOADERS[loader](load(qwen3_5[0]), tmp_path)
    (tmp_path / CONFIG).write_text((tmp_path / CONFIG).read_text().replace("language_model.", ""))
    assert relative_error(logits(LOADERS[loader](load(qwen3_5[0]), tmp_path)), expected) < 1e-4


def test_setting_a_state_dict_of_which_nothing_fits(base_folder, tmp_path):
    expected, model = save_adapter(load(base_folder), tmp_path, lora()), earlier(load(base_folder))
    state = load_file(tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match="None of the adapter's layers fits"):
        set_peft_model_state_dict(model, {key.replace("layers", "blocks"): each for key, each in state.items()})
    set_peft_model_state_dict(model, state)
    assert relative_error(logits(model), expected) < 1e-4


def ia3(model):
    model = get_peft_model(model, IA3Config(target_modules=TARGETS, feedforward_modules=["down_proj"]))
    randomize(model, "default", strength=0.3)
    return model.eval()


KINDS = {
    "LoRA": lora(),
    "DoRA": lora(use_dora=True),
    "embedding": lora(target_modules=["embed_tokens", "q_proj"]),
    "modules_to_save": lora(modules_to_save=["embed_tokens", "input_layernorm"]),
    "trainable tokens": lora(trainable_token_indices={"embed_tokens": list(range(2, 40))}),
    "IA3": ia3,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loader", ["PeftModel", "load_adapter"])
def test_the_names_of_transformers_4(qwen2_5_vl, tmp_path, loader, kind):
    expected = save_adapter(qwen2_5_vl[1], tmp_path, KINDS[kind])
    rename_keys(tmp_path, lambda key: key.replace("language_model.", ""))
    model = LOADERS[loader](load(qwen2_5_vl[0], auto=AutoModelForImageTextToText), tmp_path)
    assert relative_error(logits(model), expected) < 1e-4


@pytest.mark.parametrize("prefix", ["base_model.model.", "model.", ""])
@pytest.mark.parametrize("loader", LOADERS | SWAPS)
def test_trained_without_the_head_or_saved_without_pefts_prefix(base_folder, tmp_path, loader, prefix):
    expected = save_adapter(load(base_folder), tmp_path, lora())
    rename_keys(tmp_path, lambda key: key.replace("base_model.model.model.", prefix))
    assert relative_error(logits((LOADERS | SWAPS)[loader](load(base_folder), tmp_path)), expected) < 1e-4


def test_a_key_mapping_given_with_the_folder(base_folder, tmp_path):
    expected = save_adapter(load(base_folder), tmp_path, lora())
    rename_keys(tmp_path, lambda key: key.replace("self_attn", "attention"))
    assert relative_error(logits(load(tmp_path, key_mapping={r"\.attention\.": ".self_attn."})), expected) < 1e-4


def test_a_state_dict_in_memory(qwen3_5, tmp_path):
    adapted, model = lora()(dense_twin(qwen3_5[1])), load(qwen3_5[0])
    adapted.save_pretrained(tmp_path)
    model.load_adapter(peft_config=adapted.peft_config["default"], adapter_state_dict=load_file(tmp_path / WEIGHTS))
    assert relative_error(logits(model), logits(adapted)) < 1e-4


def test_one_tensor_under_two_names(base_folder):
    model, key = earlier(load(base_folder)), "layers.0.self_attn.q_proj.lora_A.default.weight"
    state = {f"base_model.model.{name}": torch.ones(8, 64) for name in (key, f"model.{key}")}
    with pytest.raises(ValueError, match=r"q_proj\.lora_A\S* twice"):
        hotswap.hotswap_adapter_from_state_dict(model, state, "default", model.peft_config["default"])
