"""An error about an adapter's files, or about the base that it names, names the file."""

import json
import re
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from tests.adapters.files import CONFIG, WEIGHTS, with_hot_swap, with_load_adapter
from tests.models import dense_model, load, logits, relative_error

# name: a function of the base's folder, a good adapter's folder, and the adapter to load
FOLDER_ENTRIES = {
    "Auto": lambda base, good, source, **options: load(source, **options),
    "the model's class": lambda base, good, source, **options: load(source, auto=LlamaForCausalLM, **options),
    "AutoPeft": lambda base, good, source, **options: load(source, auto=AutoPeftModelForCausalLM, **options),
}
ENTRIES = FOLDER_ENTRIES | {
    "PeftModel": lambda base, good, source: PeftModel.from_pretrained(load(base), source),
    "second": lambda base, good, source: PeftModel.from_pretrained(load(base), good).load_adapter(source, "second"),
    "load_adapter": lambda base, good, source: with_load_adapter(load(base), source),
    "hot-swap": lambda base, good, source: with_hot_swap(PeftModel.from_pretrained(load(base), good), source),
}


def setting(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


# name: the file, a function of its bytes or None to remove it, and what the error says
FAULTS = {
    "no config": (CONFIG, None, "is missing"),
    "cut config": (CONFIG, lambda content: content[:50], "not valid JSON"),
    "byte-order mark": (CONFIG, lambda content: b"\xef\xbb\xbf" + content, "without a byte-order mark"),
    "UTF-16": (CONFIG, lambda content: content.decode().encode("utf-16"), "save it as UTF-8"),
    "a list": (CONFIG, lambda content: b"[]", "no peft_type"),
    "unknown type": (CONFIG, setting(peft_type="LOREM"), "no peft_type"),
    "quoted rank": (CONFIG, setting(r="8"), "r must be a number, not '8'"),
    "unknown task": (CONFIG, setting(task_type="CHAT"), "CHAT"),
    "no weights": (WEIGHTS, None, "adapter_model.bin"),
    "cut weights": (WEIGHTS, lambda content: content[:-9], "truncated"),
    "LFS pointer": (WEIGHTS, lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


def spoil(folder, name, change):
    (folder / name).write_bytes(change((folder / name).read_bytes())) if change else (folder / name).unlink()


@pytest.fixture
def folder(adapter, tmp_path):
    return shutil.copytree(adapter[0], tmp_path / "adapter")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_damaged_file(base_folder, adapter, folder, entry, fault):
    name, change, message = FAULTS[fault]
    spoil(folder, name, change)
    with pytest.raises(ValueError, match=f"^{re.escape(str(folder))}.*{name}.*{message}"):
        ENTRIES[entry](base_folder, adapter[0], folder)


@pytest.mark.parametrize("change", [{"r": 0}, {"target_modules": "("}, {"target_modules": ["c_attn"]}], ids=str)
@pytest.mark.parametrize("entry", ["Auto", "PeftModel", "second"])
def test_a_setting_that_fails_on_the_model(base_folder, adapter, folder, entry, change):
    spoil(folder, CONFIG, setting(**change))
    with pytest.raises((ValueError, re.error), match=f"^{folder / CONFIG}: "):
        ENTRIES[entry](base_folder, adapter[0], folder)


def test_a_damaged_bin_file(base_folder, folder):
    (folder / WEIGHTS).unlink()
    torch.save({"a": torch.ones(99)}, folder / "adapter_model.bin")
    spoil(folder, "adapter_model.bin", lambda content: content[:-99])
    with pytest.raises(ValueError, match=r"adapter_model\.bin is truncated"):
        PeftModel.from_pretrained(load(base_folder), folder)


@pytest.mark.parametrize(("name", "message"), [(WEIGHTS, "is a file"), ("absent", "There is no folder")])
def test_a_path_that_is_no_folder(base_folder, folder, name, message):
    with pytest.raises(ValueError, match=message):
        load(base_folder).load_adapter(folder / name)


def test_a_subfolder(base_folder, adapter, folder):
    model = PeftModel.from_pretrained(load(base_folder), folder.parent, subfolder=folder.name)
    assert relative_error(logits(model), adapter[1]) < 1e-4
    spoil(folder, *FAULTS["cut config"][:2])
    with pytest.raises(ValueError, match=f"{folder / CONFIG} is not valid JSON"):
        PeftModel.from_pretrained(load(base_folder), folder.parent, subfolder=folder.name)


@pytest.mark.parametrize("fault", ["cut config", "cut weights"])
def test_a_damaged_file_in_the_hubs_cache(base_folder, adapter, tmp_path, fault):
    repository, commit = tmp_path / "models--someone--adapter", 40 * "a"
    folder = shutil.copytree(adapter[0], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    model = with_load_adapter(load(base_folder), "someone/adapter", adapter_kwargs=options)
    assert relative_error(logits(model), adapter[1]) < 1e-4
    name, change, message = FAULTS[fault]
    spoil(folder, name, change)
    with pytest.raises(ValueError, match=f"{folder / name}.*{message}"):
        load(base_folder).load_adapter("someone/adapter", adapter_kwargs=options)


@pytest.mark.parametrize("entry", FOLDER_ENTRIES)
def test_the_base_that_it_names(folder, tmp_path, entry):
    def refusal(base, message):
        spoil(folder, CONFIG, setting(base_model_name_or_path=base and str(base)))
        with pytest.raises((OSError, ValueError), match=message):
            FOLDER_ENTRIES[entry](None, None, folder, local_files_only=True)

    refusal(None, f"{folder / CONFIG} names no base model")
    refusal(tmp_path / "base", f"{folder / CONFIG} names the base model '{tmp_path / 'base'}', which did not load")
    dense_model(hidden_size=32).save_pretrained(tmp_path / "base")
    refusal(tmp_path / "base", f"^{folder / WEIGHTS}: The adapter does not fit this model")
    spoil(tmp_path / "base", "model.safetensors", lambda content: content[:-9])
    refusal(tmp_path / "base", f"{folder / CONFIG} names the base .*base/model.safetensors is truncated")


def test_other_models_keep_upstreams_errors(folder):
    spoil(folder, *FAULTS["cut config"][:2])
    with pytest.raises(json.JSONDecodeError):
        AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(json.JSONDecodeError):
        PeftModel.from_pretrained(dense_model(), folder)
