"""`--format gguf` for quantize and merge."""

import os

import pytest
import torch
from peft import LoraConfig, PeftModel

from hf_exq.cli import loading
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.formats.gguf.tokenizer import read_tokenizer
from tests.loading.gguf_files import write_gguf
from tests.models import load, logits, relative_error
from tests.saving.test_gguf import changed, contents, error_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a GGUF file, and its weights as a dense checkpoint."""
    folder = tmp_path_factory.mktemp("sources")
    write_gguf(folder / "base.gguf").save_pretrained(folder / "dense")
    read_tokenizer(GgufFile.open(folder / "base.gguf")).save_pretrained(folder / "dense")
    (folder / "dense" / "LICENSE").write_text("MIT")
    return folder


def test_quantize_writes_a_file_that_it_can_score(command, folder, tmp_path):
    (tmp_path / "text.txt").write_text("Some text to score.")
    arguments = ("--format", "gguf", "--no-calibration", "--eval", tmp_path / "text.txt")
    printed = command("quantize", folder / "dense", tmp_path / "out", *arguments).out
    assert "KL" in printed and "Read by: hf-exq, llama.cpp, Ollama." in printed
    assert sorted(os.listdir(tmp_path / "out")) == ["LICENSE", "Modelfile", "README.md", "model.gguf"]
    assert error_of(tmp_path / "out" / "model.gguf", load(folder / "dense")) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"), [(("--bits", 8, "--asymmetric"), "no 8-bit type"), (("--group-size", 16), "multiple of 32")]
)
def test_quantize_refuses_before_it_loads(command, folder, tmp_path, monkeypatch, options, message):
    monkeypatch.delattr(loading, "load_weights")
    assert message in command("quantize", folder / "dense", tmp_path, "--format", "gguf", *options, status=1).err


def test_a_merge_into_gguf_changes_only_the_adapted_tensors(command, folder, tmp_path):
    torch.manual_seed(0)
    base, adapter = folder / "base.gguf", tmp_path / "adapter"
    model = PeftModel(load(base, dtype=torch.float32), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(adapter)
    command("merge", base, adapter, tmp_path / "out", "--dtype", "fp32")
    before, after = contents(base), contents(tmp_path / "out" / "model.gguf")
    assert changed(before[1], after[1]) == {"blk.0.attn_q.weight", "blk.1.attn_q.weight"}
    effect = relative_error(logits(load(base, dtype=torch.float32)), logits(model))
    assert error_of(tmp_path / "out" / "model.gguf", model) < effect / 10
