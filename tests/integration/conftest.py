import shutil

import pytest

import hf_exq
from hf_exq.patches.loading import routing
from tests.models import load, logits, save_tokenizer


@pytest.fixture(scope="session")
def gptq_folder(tmp_path_factory, dense_folder):
    folder = tmp_path_factory.mktemp("gptq")
    load(dense_folder, options=hf_exq.ExqConfig(group_size=32)).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture
def enabled(monkeypatch):
    monkeypatch.setattr(routing, "takes_quantized_checkpoints", False)  # restores it afterwards
    hf_exq.enable()


@pytest.fixture(scope="session")
def gptq_logits(gptq_folder):
    return logits(load(gptq_folder))


@pytest.fixture
def gptq_copy(gptq_folder, tmp_path):
    return shutil.copytree(gptq_folder, tmp_path / "gptq")


@pytest.fixture
def dense_copy(dense_folder, tmp_path):
    return shutil.copytree(dense_folder, tmp_path / "dense")
