"""One real `hf-exq serve`, of a dense model with adapters, and the real `openai` client. The last test stops it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from hf_exq import ExqConfig
from tests.conftest import needs_gpu
from tests.engine.models import SIZES
from tests.models import dense_model, load, save_tokenizer
from tests.serve.conftest import PATIENCE, client_of, wait_until
from tests.serve.letters import user

CONTEXT = 200_000  # more than is generated before a test gives up
TEMPLATE = (
    "{% for turn in messages %}{% if turn.content == 'w9 w9 w9' %}{{ raise_exception('Not that') }}{% endif %}"
    "w3 {{ turn.content }} {% endfor %}{{ opening | default('w4') }}"
)


class Server:
    def __init__(self, root, device):
        self.root, self.device, self.name = root, device, str(root / "model")
        dense = dense_model(max_position_embeddings=CONTEXT, **SIZES)
        dense.save_pretrained(self.name)
        dense.config.dtype = torch.float16
        dense.config.save_pretrained(self.name)
        save_tokenizer(self.name)
        lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        get_peft_model(dense, lora).save_pretrained(root / "adapter")
        get_peft_model(dense_model(seed=1, **SIZES), lora).save_pretrained(root / "second")
        save_tokenizer(root / "adapter")
        (root / "adapter/chat_template.jinja").write_text(TEMPLATE)

        command = [sys.executable, "-m", "hf_exq", "serve", self.name, "--port", "0"]
        (root / "stored").mkdir()
        command += ["--adapter-dir", root / "stored"]
        cards = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        with open(root / "out", "w") as out, open(root / "err", "w") as err:
            self.process = subprocess.Popen(
                [*command, "--adapter", root / "adapter", "--adapter", f"v1.2={root / 'second'}", "--kv-memory", "0.5"],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"HF_HUB_OFFLINE": "1", "TMPDIR": str(root), "HF_EXQ_API_KEY": "key, second"} | cards,
                stdin=subprocess.DEVNULL, stdout=out, stderr=err,
            )  # fmt: skip

    def wait_for_url(self):
        wait_until(lambda: self.process.poll() is not None or (self.root / "out").read_text().endswith("\n"))
        assert self.process.poll() is None, (self.root / "err").read_text()
        return (self.root / "out").read_text().split()[-1]

    def metric(self, name):
        text = self.client.get(str(self.client.base_url.join("/metrics")), cast_to=str)
        return next(float(line.split()[1]) for line in text.splitlines() if line.startswith(f"hf_exq_{name} "))

    def chat(self, content="w5", max_tokens=5, **options):
        request = {"model": self.name, "messages": user(content), "max_tokens": max_tokens}
        return self.client.chat.completions.create(**request | options)

    def say(self, *arguments, stream=False, **options):
        answer = self.chat(*arguments, stream=stream, **options)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        return answer.choices[0].message.content

    def expected(self, prompt, count=5, **options):
        """What generate() gives in this process, on the same kernels."""
        output = self.model.generate(torch.tensor([prompt], device=self.device), max_new_tokens=count, **options)
        return " ".join(f"w{token}" for token in output[0, len(prompt) :].tolist() if token)  # 0 pads


def _serve(request, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("served"), request.param)
    try:
        base = load(server.name, options=ExqConfig(), device_map=server.device)
        server.model = PeftModel.from_pretrained(base, server.root / "adapter")
        server.model.load_adapter(server.root / "second", "second")
        with client_of(server.wait_for_url(), "key") as client:
            server.client = client
            yield server
    finally:
        server.process.kill()
        server.process.wait()


DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
server = pytest.fixture(_serve, name="server", scope="module", params=DEVICES)
own_server = pytest.fixture(_serve, name="own_server", params=DEVICES)  # for a test that stops it


def test_it_listens_on_loopback_and_lists_its_models(server):
    assert server.client.base_url.host == "127.0.0.1"
    assert [model.id for model in server.client.models.list()] == [server.name, "v1.2"]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="other").models.list()
    assert server.client.get(str(server.client.base_url.join("/health")), cast_to=object) == {"status": "ok"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_gets_the_quantized_models_answer_with_the_adapter_from_the_scheduler(server, stream):
    answer = server.say("w5 w6", stream=stream)
    assert answer == server.expected([3, 5, 6, 4])
    with server.model.disable_adapter():
        assert answer != server.expected([3, 5, 6, 4])
    assert "hf-exq:" not in (server.root / "err").read_text() and server.metric("cache_limit_bytes") == 2**29


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on /v1/completions
def test_completions_and_responses(server):
    completion = server.client.completions.create(model=server.name, prompt="w7 w8", max_tokens=5)
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == (server.expected([7, 8]), "length")
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (2, 5)
    named = server.client.completions.create(model="v1.2", prompt=[7, 8], max_tokens=5).choices[0].text
    assert completion.choices[0].text != named == server.expected([7, 8], adapter_names=["second"])
    response = server.client.responses.create(model=server.name, input="w9", max_output_tokens=5)
    assert response.output_text == server.expected([3, 9, 4])


@pytest.mark.filterwarnings("ignore:deprecated")
def test_an_adapter_is_served_once_it_is_in_the_folder_and_follows_its_files(server):
    def complete():
        return server.client.completions.create(model="new", prompt=[7, 8] * 20, max_tokens=5)

    folder, answers = server.root / "stored/new", []
    for source, name in (("second", "second"), ("adapter", "default")):
        shutil.copytree(server.root / source, folder, dirs_exist_ok=True)
        assert [complete().usage.prompt_tokens_details.cached_tokens for _ in range(2)] == [0, 32]
        answers.append(complete().choices[0].text)
        assert answers[-1] == server.expected([7, 8] * 20, adapter_names=[name])
    assert len(set(answers)) == 2 and server.say("w5 w6", model="new") == server.say("w5 w6")
    assert [model.id for model in server.client.models.list()] == [server.name, "v1.2", "new"]
    (folder / "adapter_model.safetensors").write_bytes(b"half")
    with pytest.raises(openai.BadRequestError, match="new/adapter_model.safetensors is truncated"):
        complete()
    shutil.rmtree(folder)
    with pytest.raises(openai.NotFoundError):
        complete()


@pytest.mark.slow
def test_concurrent_requests_each_get_their_own_answer(server):
    prompts = [list(range(10 + n, 11 + 2 * n)) for n in range(6)]

    def ask(prompt):
        return server.say(" ".join(f"w{token}" for token in prompt), stream=len(prompt) % 2 == 0)

    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(ask, prompts))
    assert answers == [server.expected([3, *prompt, 4]) for prompt in prompts]
    assert len(set(answers)) > 1


def test_a_prefix_is_found_only_by_its_owner(server):
    def cached(key="key", **fields):
        client = server.client.with_options(api_key=key)
        answer = client.chat.completions.create(model=server.name, messages=user("w11 " * 40), max_tokens=1, **fields)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached("second"), cached(user="ann"), cached(), cached("second")] == [0, 0, 0, 32, 32]


def test_sampling_settings_and_template_variables_arrive(server):
    settings = {"top_k": 20, "repetition_penalty": 1.2}
    extra = {"generation_config": json.dumps(settings), "chat_template_kwargs": {"opening": "w8"}}
    assert server.say(extra_body=extra) == server.expected([3, 5, 8], **settings)
    sampled = [server.say(seed=seed, temperature=1.5, extra_body=extra) for seed in (3, 3, 4)]
    assert sampled[0] == sampled[1] != sampled[2]


def test_what_only_generate_does_is_served_too(server):
    answer = server.say(logit_bias={"42": 100}, extra_body={"generation_config": '{"no_repeat_ngram_size": 2}'})
    assert answer.startswith("w42 w42 ") and "w42 w42 w42" not in answer
    assert "one at a time" in (server.root / "err").read_text()


def test_a_schema_that_the_models_process_cannot_enforce_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="tokenizer"):
        server.say(response_format={"type": "json_object"})


def test_openais_own_fields_keep_their_meaning(server):
    assert server.say(max_tokens=None, max_completion_tokens=3, logit_bias={"42": 100}) == "w42 w42 w42"
    assert server.say(temperature=0, extra_body={"generation_config": '{"do_sample": true}'}) == server.say()


def test_a_client_that_leaves_frees_the_model(server):
    with server.chat(max_tokens=CONTEXT, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    wait_until(lambda: not server.metric("sequences_running"))
    assert server.say("w6") == server.expected([3, 6, 4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"content": "w5 " * CONTEXT}, "200,?000"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": "w5"}, "list of objects"),
        ({"content": 5}, "list of objects"),
        ({"extra_body": {"generation_config": "top_k=1"}}, "not JSON"),
        ({"content": "w9 w9 w9"}, "Not that"),
        ({"content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}, "only text"),
        ({"extra_body": {"generation_config": {"top_k": 1}}}, "must be a string"),
        ({"extra_body": {"generation_config": '{"top_k": "few"}'}}, "top_k .* must be a number"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "w5"}}}, "cannot set chat_template"),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(server, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        server.chat(**options)
    assert server.say(max_tokens=2) == server.expected([3, 5, 4], 2)


@pytest.mark.parametrize(
    ("path", "body"),
    [("chat/completions", {"messages": user("w5")}), ("completions", {"prompt": "w5"}), ("responses", {"input": "w5"})],
)
def test_a_request_cannot_name_another_model_or_its_code(server, dense_folder, path, body):
    with pytest.raises(openai.NotFoundError, match="no model"):
        server.client.post(path, body={"model": str(dense_folder)} | body, cast_to=object)
    for fields, message in [
        ({"generation_config": json.dumps({"custom_generate": str(dense_folder)})}, "cannot set custom_generate"),
        ({"generation_config": json.dumps({"trust_remote_code": True})}, "cannot set trust_remote_code"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            server.client.post(path, body={"model": server.name} | body | fields, cast_to=object)


@pytest.mark.parametrize("path", ["/load_model", "/reset", "/v1/audio/transcriptions"])
def test_the_routes_that_load_and_drop_models_are_gone(server, dense_folder, path):
    with pytest.raises(openai.NotFoundError):
        server.client.post(str(server.client.base_url.join(path)), body={"model": str(dense_folder)}, cast_to=object)


@pytest.mark.slow
def test_ctrl_c_stops_it_in_the_middle_of_an_answer(own_server):
    server = own_server
    [scratch] = server.root.glob("hf-exq-*")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.chat, max_tokens=CONTEXT)
        wait_until(lambda: server.metric("sequences_running"))
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 130
    assert isinstance(answer.exception(), openai.APIError)
    log = (server.root / "err").read_text()
    assert "hf-exq: interrupted" in log and "Traceback" not in log
    assert not scratch.exists()
