"""The start of `hf-exq serve`. tests/tools/test_server.py talks to a running one."""

import importlib.util
import re
import shutil
import socket
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import GenerationConfig

from hf_exq.cli import main
from hf_exq.cli.inputs import read_inputs
from hf_exq.cli.loading import load_model
from hf_exq.cli.serve import PACKAGES
from hf_exq.serve.model import load_for_serving
from tests.models import logits, quant_layers, relative_error, save_tokenizer

needs_extra = pytest.mark.skipif(not all(map(importlib.util.find_spec, PACKAGES)), reason="needs the [serve] extra")


def served(folder, context):
    inputs = read_inputs(str(folder))
    inputs.config.max_position_embeddings = context
    return load_for_serving(partial(load_model, inputs), inputs.room_after)


@pytest.fixture
def refusal(capfd):
    def refusal(*arguments):
        assert main(["serve", "--port", "0", *map(str, arguments)]) == 1
        out, err = capfd.readouterr()
        assert not out and "Traceback" not in err
        return err.splitlines()[-1]

    return refusal


def test_a_missing_package_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert re.search(r"\[serve\] extra.*pip install .*uvicorn", refusal("model"))


def test_the_packages_looked_for_are_the_extras():
    extras = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert tuple(re.match(r"\w+", line)[0] for line in extras["serve"]) == PACKAGES


@pytest.mark.parametrize("port", ["-1", "65536", "http"])
def test_a_bad_port_is_a_usage_error(capsys, port):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "model", "--port", port])
    assert "0 to 65535" in capsys.readouterr().err


@needs_extra
def test_a_taken_port_is_refused_before_the_model_is_looked_at(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.search(f"in use.*{port}.*--port", refusal("./absent", "--port", port))


@needs_extra
def test_a_wrong_model_or_adapter_is_refused(refusal, dense_folder):
    assert "no folder" in refusal(dense_folder / "absent")
    assert "adapter_config.json" in refusal(dense_folder, "--adapter", dense_folder)


@needs_extra
@pytest.mark.slow
def test_damaged_weights_stop_the_start_with_one_line(refusal, dense_folder, tmp_path):
    weights = shutil.copytree(dense_folder, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert re.match("hf-exq: error: .*model.safetensors", refusal(weights.parent))


@pytest.mark.parametrize("name", ["gptq_v1_asym_actorder_g32", "awq_gemm_g128", "ct_asym_g128", "autoround_sym_g128"])
def test_each_dialect_is_served_as_its_producer_meant(shared, name, tmp_path):
    for file in (shared / "checkpoints" / name / "model").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    save_tokenizer(tmp_path)
    model = served(tmp_path, 64)
    expected = load_file(shared / "checkpoints" / name / "expected.safetensors")
    assert len(quant_layers(model)) == 14
    assert relative_error(logits(model, expected["input_ids"]), expected["logits"]) < 0.05


@pytest.mark.parametrize("in_config", [False, True])  # as transformers 5.27 and 5.17 pass it
def test_an_answer_ends_with_the_context(dense_folder, in_config):
    model = served(dense_folder, 12)
    for asked, length in [(2, 11), (50, 12), (None, 12)]:
        options = {"max_new_tokens": asked}
        options = {"generation_config": GenerationConfig(**options)} if in_config else options
        assert model.generate(input_ids=torch.full((1, 9), 5, device=model.device), **options).shape == (1, length)
