import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from hf_exq import ExqConfig
from hf_exq.cli import main
from hf_exq.cli.commands.generate import describe_speed
from tests.conftest import needs_gpu
from tests.models import dense_model, dense_twin, load, save_tokenizer, tiny_config

CONTEXT = 24


def save_chat_tokenizer(folder, template):
    save_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(template)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    dense_model(max_position_embeddings=CONTEXT).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(dense_model(), lora).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """Where fp32 stays fp32, so that greedy choices equal the dense model's."""
    original = AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda name, **kwargs: original(name, **kwargs | {"device_map": "cpu"})
    )


def expected_words(folder, prompt, count, adapter=None):
    model = dense_twin(load(folder, options=ExqConfig()))
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
    output = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=count)
    return [f"w{n}" for n in output[0, len(prompt) :].tolist() if n]  # 0 pads


@pytest.fixture
def generate(command):
    return functools.partial(command, "generate")


def test_the_answer_alone_goes_to_stdout_and_the_figures_to_stderr(folder, generate):
    out, err = generate(folder, "w5 w6 w7", "--max-new-tokens", 8)
    assert out.split() == expected_words(folder, [5, 6, 7], 8)
    assert "Stopped at --max-new-tokens" in err
    assert re.match(r"8 new tokens: .* [\d.]+ tokens/s; weights \d+ MiB.* [\d,]+ MiB$", err.splitlines()[-1])


@needs_gpu
def test_a_gpu_is_used_unasked(folder, adapter, generate, monkeypatch):
    monkeypatch.undo()  # of on_the_cpu
    out, err = generate(folder, "w5 w6 w7", "--adapter", adapter, "--max-new-tokens", 8)
    assert out.split()
    assert re.match(r"8 new tokens: .* peak GPU memory", err.splitlines()[-1])


def test_the_rate_counts_the_steps_after_the_first_token():
    assert describe_speed([2.0, 2.25, 2.5]) == "3 new tokens: the first in 2.00 s, then 4.0 tokens/s"
    assert describe_speed([2.0]) == "1 new token: the first in 2.00 s"


def test_the_chat_template_is_applied(folder, generate, tmp_path):
    chat = shutil.copytree(folder, tmp_path / "chat")
    save_chat_tokenizer(chat, "w2 {{ messages[0].content }}{% if add_generation_prompt %} w3{% endif %}")
    assert generate(chat, "w5", "--max-new-tokens", 6).out.split() == expected_words(chat, [2, 5, 3], 6)


def test_the_adapter_is_applied(folder, adapter, generate):
    words = generate(folder, "w5 w6", "--adapter", adapter, "--max-new-tokens", 8).out.split()
    assert words == expected_words(folder, [5, 6], 8, adapter) != expected_words(folder, [5, 6], 8)


def test_an_adapters_own_tokenizer_wins(folder, adapter, generate, tmp_path):
    tuned = shutil.copytree(adapter, tmp_path / "tuned")
    save_chat_tokenizer(tuned, "{{ messages[0].content }} w9")
    words = generate(folder, "w5", "--adapter", tuned, "--max-new-tokens", 6).out.split()
    assert words == expected_words(folder, [5, 9], 6, adapter)


@pytest.mark.parametrize(
    ("safe", "trained"), [(True, None), (False, None), (True, [96])], ids=["safetensors", "bin", "trainable tokens"]
)
def test_an_adapter_may_bring_more_tokens(folder, generate, tmp_path, safe, trained):
    model = load(folder, options=ExqConfig())
    model.resize_token_embeddings(97, mean_resizing=False)
    model = get_peft_model(
        model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, trainable_token_indices=trained)
    )
    model.save_pretrained(tmp_path, safe_serialization=safe, save_embedding_layers=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["w96"])
    tokenizer.save_pretrained(tmp_path)
    expected = model.generate(input_ids=torch.tensor([[5, 96]]), max_new_tokens=6)[0, 2:]
    out, _ = generate(folder, "w5 w96", "--adapter", tmp_path, "--max-new-tokens", 6)
    assert out.split() == tokenizer.decode(expected, skip_special_tokens=True).split()


def test_the_answer_ends_with_the_context(folder, generate):
    out, err = generate(folder, "w5 " * (CONTEXT - 3))
    assert len(out.split()) == 3
    assert "the end of the context" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{0}/absent", "w5"], "no folder .*absent"),
        (["{0}/model.safetensors", "w5"], "is a file"),
        (["{2}", "w5"], "no config.json"),
        (["{1}", "w5"], "names no base model"),
        (["{1}", "w5", "--adapter", "{1}"], "is an adapter"),
        (["{0}", ""], "prompt is empty"),
        (["{0}", "w5 " * CONTEXT], f"{CONTEXT} tokens fill"),
        (["{0}", "w5", "--adapter", "{0}/absent"], "no folder .*absent"),
        (["{0}", "w5", "--adapter", "{0}"], "adapter_config.json"),
    ],
)
def test_bad_input_gets_one_line_before_any_weight_is_read(
    folder, adapter, generate, monkeypatch, tmp_path, arguments, message
):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    out, err = generate(*(argument.format(folder, adapter, tmp_path) for argument in arguments), status=1)
    assert not out
    assert re.fullmatch(f"hf-exq: error: .*{message}.*\n", err)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gemma2", "gpt2"])
def test_a_folder_without_a_tokenizer_is_named(generate, tmp_path, model_type):
    tiny_config(model_type).save_pretrained(tmp_path)
    assert f"{tmp_path} has no usable tokenizer" in generate(tmp_path, "w5", status=1).err


def test_a_model_that_asks_for_beams_still_streams(folder, generate, tmp_path):
    beams = shutil.copytree(folder, tmp_path / "beams")
    (beams / "generation_config.json").write_text('{"num_beams": 4, "bos_token_id": 1}')  # calibration reads it
    assert generate(beams, "w5", "--max-new-tokens", 4).out.split() == expected_words(folder, [5], 4)


@pytest.mark.parametrize("count", ["0", "-1", "1.5", "many"])
def test_a_bad_token_count_is_a_usage_error(capsys, count):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "model", "prompt", "--max-new-tokens", count])
    assert "positive whole number" in capsys.readouterr().err


def test_ctrl_c_keeps_the_text_so_far(folder, generate, monkeypatch):
    def print_then_interrupt(self, text, stream_end=False):
        print(text, end="")
        if text:
            raise KeyboardInterrupt

    monkeypatch.setattr(TextStreamer, "on_finalized_text", print_then_interrupt)
    out, err = generate(folder, "w5", status=130)
    assert out.split() == expected_words(folder, [5], 1)
    assert err.endswith("\nhf-exq: interrupted\n")


def test_the_module_runs_as_a_program_and_leaves_quietly_when_its_reader_does():
    command = [sys.executable, "-m", "hf_exq", "doctor"]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.close()
        assert child.stderr.read() == b""
    assert child.returncode == 141
