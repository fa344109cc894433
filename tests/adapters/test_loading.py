"""Adapters from files, against PEFT on the dense twin."""

import functools
import json

import pytest
import torch
from peft import PeftModel
from peft.utils.hotswap import hotswap_adapter
from safetensors.torch import load_file

from hf_exq import QuantLinear
from tests.adapters.cases import CASES, LINEARS, add, resized_vocabulary
from tests.adapters.files import ENTRY_POINTS, save_adapter, with_load_adapter
from tests.models import dense_model, load, logits, quant_layers, relative_error

LOADERS = {"PeftModel": PeftModel.from_pretrained, "load_adapter": with_load_adapter}


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)], ids=str)
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_every_entry_point(base_folder, adapter, device, entry, dtype, limit):
    folder, expected = adapter
    model = ENTRY_POINTS[entry](base_folder, folder, dtype=dtype, device_map=device)
    assert len(quant_layers(model)) == 14
    assert relative_error(logits(model), expected) < limit


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_bin_file_with_a_config_from_2023(base_folder, tmp_path, entry):
    expected = save_adapter(load(base_folder), tmp_path, CASES["q_proj and v_proj"], safe_serialization=False)
    config = {
        "base_model_name_or_path": str(base_folder), "bias": "none", "enable_lora": None, "fan_in_fan_out": False,
        "inference_mode": True, "lora_alpha": 8, "lora_dropout": 0.05, "merge_weights": False, "modules_to_save": None,
        "peft_type": "LORA", "r": 8, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM",
    }  # fmt: skip
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert relative_error(logits(ENTRY_POINTS[entry](base_folder, tmp_path)), expected) < 1e-4


@pytest.mark.parametrize(
    "case",
    [
        "rank_pattern", "rsLoRA", "DoRA", "LoRA bias", "modules_to_save", "embedding, head and linears",
        "trainable tokens", "block-diagonal",
    ],
)  # fmt: skip
@pytest.mark.parametrize("loader", LOADERS)
def test_each_kind_of_file(base_folder, tmp_path, device, case, loader):
    base = load(base_folder, device_map=device)
    expected = save_adapter(base, tmp_path, CASES[case])
    assert relative_error(logits(LOADERS[loader](base, tmp_path)), expected) < 1e-3


@pytest.mark.parametrize("loader", LOADERS)
def test_tied_embedding_and_head_adapters(tmp_path, loader):
    dense_model(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    base = load(tmp_path / "base")
    tied = functools.partial(add, target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True)
    expected = save_adapter(base, tmp_path / "adapter", tied)
    assert relative_error(logits(LOADERS[loader](base, tmp_path / "adapter")), expected) < 1e-4


@pytest.mark.parametrize("loader", LOADERS)
def test_a_resized_vocabulary(base_folder, tmp_path, loader):
    base = load(base_folder)
    expected = save_adapter(base, tmp_path, resized_vocabulary)
    with pytest.raises(ValueError, match=r"\[101, 64\] in the adapter and \[96, 64\].*resize_token_embeddings"):
        LOADERS[loader](base, tmp_path)
    base.resize_token_embeddings(101, mean_resizing=False)
    assert relative_error(logits(LOADERS[loader](base, tmp_path)), expected) < 1e-4


@pytest.mark.parametrize("settings", [{"target_modules": ["lm_head", *LINEARS]}, {"modules_to_save": ["lm_head"]}])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_quantized_head_under_an_adapter(base_folder, tmp_path, loader, settings):
    base = load(base_folder)
    base.lm_head = QuantLinear.from_linear(base.lm_head, 32)
    expected = save_adapter(base, tmp_path, functools.partial(add, **settings))
    model = LOADERS[loader](base, tmp_path)
    assert relative_error(logits(model), expected) < 1e-4
    model.save_pretrained(tmp_path / "again")
    assert all(each.is_floating_point() for each in load_file(tmp_path / "again/adapter_model.safetensors").values())


def test_an_adapter_folder_over_a_dense_base(tmp_path):
    dense_model().save_pretrained(tmp_path / "base")
    expected = save_adapter(load(tmp_path / "base"), tmp_path / "adapter")
    assert relative_error(logits(load(tmp_path / "adapter")), expected) < 1e-4


def test_low_cpu_mem_usage(base_folder, adapter):
    model = PeftModel.from_pretrained(load(base_folder), adapter[0], low_cpu_mem_usage=True)
    assert relative_error(logits(model), adapter[1]) < 1e-4


def test_hot_swap_through_peft_to_another_rank(base_folder, adapter, tmp_path):
    expected = save_adapter(load(base_folder), tmp_path, functools.partial(add, r=3, lora_alpha=9))
    model = PeftModel.from_pretrained(load(base_folder), adapter[0])
    hotswap_adapter(model, str(tmp_path), "default")
    assert relative_error(logits(model), expected) < 1e-4


@pytest.mark.parametrize("alpha", [8, 20])
def test_hot_swap_through_transformers(base_folder, adapter, tmp_path, alpha):
    expected = save_adapter(load(base_folder), tmp_path, functools.partial(add, strength=-0.02, lora_alpha=alpha))
    model = with_load_adapter(load(base_folder), adapter[0])
    model.load_adapter(tmp_path, "default", hotswap=True)
    assert relative_error(logits(model), expected) < 1e-4
