import functools
import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_exq import ExqConfig
from hf_exq.build import toolchain
from tests.calibration.test_calibration import same_weights, texts
from tests.loading.files import editing_config, saved_settings
from tests.models import load, logits

TEXT = "\n".join(texts(1200))


@pytest.fixture
def folder(dense_folder):
    return dense_folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    return tmp_path / "text"


@pytest.fixture
def quantize(command):
    return functools.partial(command, "quantize")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {"calibration": "thorough"}),
        (["--no-calibration", "--bits", "8", "--group-size", "32"], {"calibration": None, "bits": 8, "group_size": 32}),
        (["--calibration", "text", "--quantize-head"], {"calibration": [TEXT], "quantize_head": 8}),
        (["--quick", "--quantize-head", "4"], {"calibration": "quick", "quantize_head": 4}),
    ],
    ids=["default", "rounded", "text", "head"],
)
def test_it_saves_what_loading_gives(quantize, folder, text, tmp_path, monkeypatch, flags, options):
    monkeypatch.chdir(text.parent)
    out = tmp_path / "out"
    printed = quantize(folder, out, *flags)
    assert same_weights(load(out, device_map="auto"), load(folder, options=ExqConfig(**options), device_map="auto"))
    assert saved_settings(out)["quant_method"] == "gptq"
    assert AutoTokenizer.from_pretrained(out)("w5 w7")["input_ids"] == [5, 7]
    assert f"{(out / 'model.safetensors').stat().st_size / 2**20:.1f} MiB" in printed.out
    assert re.search(r"Calibrating \w+: .*\d\d:\d\d<\d\d:\d\d", printed.err) or "--no-calibration" in flags


def test_eval_compares_whole_windows_with_the_dense_model(quantize, folder, text, tmp_path):
    out = quantize(folder, tmp_path / "out", "--eval", text).out
    figures = re.search(r"On 1,024 tokens .*: perplexity (\S+) \(dense (\S+)\), KL (\S+)", out).groups()
    ids = torch.tensor([int(word[1:]) for word in TEXT.split()[:1024]]).view(2, 512)
    models = load(tmp_path / "out"), AutoModelForCausalLM.from_pretrained(folder)
    ours, dense = (torch.distributions.Categorical(logits=logits(model, ids)) for model in models)
    expected = [model(ids, labels=ids).loss.exp().item() for model in models]
    expected.append(torch.distributions.kl_divergence(dense, ours).mean().item())
    assert list(map(float, figures)) == pytest.approx(expected, rel=1e-4, abs=1e-4) and expected[2] > 1e-3


@pytest.mark.parametrize("flag", ["--calibration", "--eval"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b" \n", "has no text"), (TEXT.encode("utf-16"), "not UTF-8"), (b"w5", "tokens")],
    ids=["missing", "blank", "utf-16", "short"],
)
def test_a_bad_text_is_named_and_nothing_is_written(quantize, folder, tmp_path, flag, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    assert message in quantize(folder, tmp_path / "out", flag, tmp_path / "text", status=1).err
    assert {path.name for path in tmp_path.iterdir()} <= {"text"}


def test_the_source_is_never_overwritten(quantize, folder):
    assert "never overwritten" in quantize(folder, folder, status=1).err


def test_a_quantized_source_is_refused(quantize, folder, tmp_path):
    quantize(folder, tmp_path / "once", "--no-calibration")
    assert "already quantized" in quantize(tmp_path / "once", tmp_path / "twice", status=1).err
    with editing_config(tmp_path / "once") as config:
        config["quantization_config"] = "gptq"
    assert "must be an object, not 'gptq'" in quantize(tmp_path / "once", tmp_path / "twice", status=1).err


@pytest.mark.slow
def test_data_files_calibrate_and_score_as_their_texts_do(quantize, folder, tmp_path):
    chatty, rows = shutil.copytree(folder, tmp_path / "chatty"), texts(600)
    (chatty / "chat_template.jinja").write_text("{% for turn in messages %}w3 {{ turn.content }} {% endfor %}")
    contents = {
        "a.txt": " ".join(f"w3 {row}" for row in rows),
        "b.jsonl": "\n".join(json.dumps({"id": 1, "body": f"w3 {row}"}) for row in rows),
        "c.jsonl": "\n".join(json.dumps({"messages": [{"role": "user", "content": row}]}) for row in rows),
        "d.csv": "id;text\n" + "\n".join(f"1;w3 {row}" for row in rows),
    }
    results = set()
    for name, content in contents.items():
        (file := tmp_path / name).write_text(content)
        column = ["--column", "body"] if name == "b.jsonl" else []
        scores = quantize(chatty, tmp_path / name[0], "--calibration", file, "--eval", file, *column).out
        results.add((scores.split("perplexity")[1], (tmp_path / name[0] / "model.safetensors").read_bytes()))
    assert len(results) == 1


@pytest.mark.slow
def test_eval_reads_only_the_start_of_a_file(quantize, folder, tmp_path):
    (tmp_path / "long.jsonl").write_text(f"{json.dumps({'text': TEXT})}\n" * 100 + "broken")
    assert (
        "On 8,192 tokens"
        in quantize(folder, tmp_path / "out", "--no-calibration", "--eval", tmp_path / "long.jsonl").out
    )


def test_a_card_that_goes_unused_is_named(quantize, folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(toolchain, "driver_release", lambda: (12, 4))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    quantize(folder, folder, status=1)
    assert re.search("the GPU is unused: this torch needs CUDA 13.0, and the driver runs CUDA 12.4.*cu126", caplog.text)
