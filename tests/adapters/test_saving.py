"""PEFT's own save and count, on a quantized model."""

import os
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.adapters.cases import add
from tests.models import dense_twin, load, logits


def reloaded(base_folder, folder):
    return logits(PeftModel.from_pretrained(load(base_folder), folder))


def test_a_failure_between_weights_and_config_leaves_the_old_adapter(base_folder, tmp_path):
    old, new = add(load(base_folder)), add(load(base_folder), strength=-0.05, lora_alpha=32)
    old.save_pretrained(tmp_path)
    before = set(os.listdir(tmp_path))
    with mock.patch.object(LoraConfig, "save_pretrained", side_effect=OSError), pytest.raises(OSError):
        new.save_pretrained(tmp_path)
    assert torch.equal(reloaded(base_folder, tmp_path), logits(old)) and set(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("is_safe", [False, True])
def test_a_save_in_the_other_file_form_wins(base_folder, tmp_path, is_safe):
    add(load(base_folder)).save_pretrained(tmp_path, safe_serialization=not is_safe)
    (new := add(load(base_folder), strength=-0.05)).save_pretrained(tmp_path, is_safe)
    assert torch.equal(reloaded(base_folder, tmp_path), logits(new))


@pytest.mark.parametrize("selected", [None, ["second"]])
def test_the_files_are_those_of_a_dense_models_save(base_folder, tmp_path, selected):
    saves = []
    for name, base in (("dense", dense_twin(load(base_folder))), ("ours", load(base_folder))):
        (folder := tmp_path / name).mkdir()
        (folder / "README.md").write_text("My notes")
        add(add(base), "second", r=4).save_pretrained(folder, selected_adapters=selected)
        assert "My notes" in (folder / "README.md").read_text()
        paths = {path.relative_to(folder): path for path in folder.rglob("*")}
        saves.append({name: path.suffix == ".safetensors" and path.read_bytes() for name, path in paths.items()})
    assert saves[0] == saves[1]


@pytest.mark.parametrize("mixed", [False, True])
def test_peft_counts_weights(base_folder, mixed):
    bases = load(base_folder), dense_twin(load(base_folder))
    ours, dense = (get_peft_model(base, LoraConfig(target_modules=["q_proj"]), mixed=mixed) for base in bases)
    assert ours.get_nb_trainable_parameters() == dense.get_nb_trainable_parameters()
