"""The names by which the commands take a GGUF file, locally and from a Hub on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers.decoders import ByteLevel as Decoder

from tests.loading.gguf_files import TOKENS, write_gguf

SHORT = ("--max-new-tokens", "3", "--dtype", "fp32")
# huggingface_hub reads its address once, so this needs a process of its own.
ON_THE_HUB = """
import os, pathlib, sys
from tests.hub import MockHub
hub = MockHub({"o/m-GGUF": pathlib.Path(sys.argv[1])})
os.environ["HF_ENDPOINT"] = hub.url
import hf_exq, transformers
from hf_exq.cli.commands.model_report import report
from hf_exq.loading.files import gguf_header
gguf_header.FIRST_BYTES = 1024
assert dict(report("o/m-GGUF:Q8_0", "auto")) == dict(report(sys.argv[1] + ":Q8_0", "auto"))
from hf_exq.cli import main
model = transformers.AutoModelForCausalLM.from_pretrained(
    "o/m-GGUF", gguf_file="M-Q4_0-00001-of-00002.gguf", quantization_config=hf_exq.ExqConfig()
)
assert model.name_or_path == "o/m-GGUF:M-Q4_0-00001-of-00002.gguf" and model.config.model_type == "llama"
assert main(["generate", "o/m-GGUF", "xy"]) == 1
assert main(["generate", "o/m-GGUF:Q4_0", "xy", *sys.argv[2:]]) == 0
hub.go_down("errors")
hub.requests.clear()
assert main(["generate", model.name_or_path, "xy", *sys.argv[2:]]) == 0
assert len(hub.requests) == 1, hub.requests
"""


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder as GGUF repositories are, and what its split Q4_0 answers to "xy"."""
    folder = tmp_path_factory.mktemp("published")
    dense = write_gguf(folder / "M-Q4_0.gguf", split_max_tensors=12)
    write_gguf(folder / "M-Q8_0.gguf", is_tied=True)
    write_gguf(folder / "mmproj-F16.gguf", metadata={"general.type": "mmproj"})
    (folder / "config.json").write_text('{"model_type": "gpt2"}')  # It must not be read.
    prompt = torch.tensor([[TOKENS.index(each) for each in ("<|im_start|>", "x", "y", "<|im_end|>", "<|im_start|>")]])
    return folder, dense.generate(prompt, max_new_tokens=3)[0, 5:].tolist()


def answer(command, name):
    return command("generate", name, "xy", *SHORT).out


def test_a_type_a_part_or_a_file_without_an_extension_names_the_model(published, command, tmp_path):
    folder, tokens = published
    expected = answer(command, f"{folder}:q4_0")
    assert expected.strip() == Decoder().decode([TOKENS[token] for token in tokens]).strip()
    assert answer(command, folder / "M-Q4_0-00002-of-00002.gguf") == expected
    blob = shutil.copy(folder / "M-Q8_0.gguf", tmp_path / "sha256-0123")
    assert answer(command, blob) == answer(command, f"{folder}:M-Q8_0.gguf") != expected


def test_a_file_of_prompts_is_answered(published, command, tmp_path):
    (tmp_path / "in").write_text('"xy"')
    name = f"{published[0]}:Q4_0"
    command("generate", name, "--input", tmp_path / "in", "--output", tmp_path / "out", *SHORT)
    assert json.dumps(answer(command, name).strip())[1:-1] in json.dumps(json.loads((tmp_path / "out").read_text()))


def test_doctor_forecasts_from_the_header(published, command):
    report = command("doctor", f"{published[0]}:Q8_0").out
    assert "LlamaForCausalLM, in bfloat16" in report and "0.1 MiB, as stored" in report


@pytest.mark.parametrize(
    ("ending", "messages"),
    [
        ("", ["has 2 GGUF files", "Q4_0 (M-Q4_0-00001-of-00002.gguf)", "Q8_0 (M-Q8_0.gguf)"]),
        (":Q6_K", ["has no GGUF files that match Q6_K", "M-Q8_0.gguf"]),
        ("/mmproj-F16.gguf", ["vision towers"]),
        ("/absent.gguf", ["absent.gguf is missing"]),
    ],
)
def test_a_name_that_is_no_single_model_is_refused(published, command, ending, messages):
    error = command("generate", f"{published[0]}{ending}", "xy", status=1).err
    assert [each for each in messages if each not in error] == []


@pytest.mark.slow
def test_only_the_chosen_parts_are_downloaded_and_they_outlast_the_hub(published, command, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", ON_THE_HUB, published[0], *SHORT], cwd=Path(__file__).parents[2], capture_output=True,
        env=os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert "o/m-GGUF has 2 GGUF files" in done.stderr
    assert done.stdout == 2 * answer(command, f"{published[0]}:Q4_0")
    assert {path.name[:6] for path in tmp_path.rglob("*.gguf")} == {"M-Q4_0"}
