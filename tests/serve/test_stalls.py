"""What counts as progress, and what the server does without it."""

import contextlib
import json
import os
import pickle
import signal
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from hf_exq.build.cache import build_once
from hf_exq.engine.runtime.runner import Runner
from hf_exq.scheduler.jobs import Job, SchedulerStats
from hf_exq.serve.process.progress import Heartbeat, StackSampler
from hf_exq.serve.process.worker import UpdateMessage
from hf_exq.serve.protocol import limits
from tests.models import dense_model, save_tokenizer
from tests.serve.conftest import PATIENCE, ask, scripted_server, start, wait_until


class Calling(torch.nn.Module):
    def forward(self, function):
        return function()


def beats_from_inside(sampler, count=2):
    """What another thread sees while this one waits for it."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: [sampler.heartbeat(False).has_progressed for _ in range(count)]).result()


def test_each_new_call_of_a_layer_or_a_step_is_progress_once():
    sampler, layer = StackSampler(is_on_cpu=False), Calling()
    assert beats_from_inside(sampler) == [False, False]
    assert layer(lambda: [layer(lambda: beats_from_inside(sampler)) for _ in range(3)]) == [[True, False]] * 3

    class Described:
        @property
        def decoder(self):
            raise LookupError(beats_from_inside(sampler))

    with pytest.raises(LookupError, match=r"\[True, False\]"):
        Runner.step(None, Described(), [], None)


def test_a_kernel_build_is_progress_however_long_it_takes(tmp_path):
    sampler = StackSampler(is_on_cpu=False)

    def find_recipe():
        raise LookupError(beats_from_inside(sampler, 3))

    with pytest.raises(LookupError, match=r"\[True, True, True\]"):
        build_once(tmp_path / "kernels.so", "CPU", {}, find_recipe)


@pytest.mark.parametrize(("is_on_cpu", "module"), [(True, "torch.nn.functional"), (True, "mine"), (False, "torch.nn")])
def test_a_busy_thread_is_progress_only_in_an_operator_on_a_cpu(is_on_cpu, module):
    sampler, has_entered, beats = StackSampler(is_on_cpu), [], []

    def sample():
        wait_until(lambda: has_entered)
        beats.append(sampler.heartbeat(False))

    threading.Thread(target=sample).start()
    exec("entered.append(1)\nwhile not beats: pass", {"__name__": module, "beats": beats, "entered": has_entered})
    assert beats[0].has_progressed == (is_on_cpu and module != "mine")
    assert "test_a_busy_thread" in beats[0].stack.splitlines()[-2]


def test_health_fails_without_progress_even_in_the_middle_of_a_message(monkeypatch, caplog):
    monkeypatch.setattr(limits, "HEARTBEAT_SECONDS", 0.01)
    with scripted_server(stall_seconds=0.5) as server:
        server.pipe.send(UpdateMessage([], SchedulerStats(running=3, waiting=5, kv_bytes=1)))
        wait_until(lambda: "running 3" in ask(server, "/metrics")[1])
        stuck = Heartbeat(False, False, "in upload", pid=1 << 22)  # which no process has
        wait_until(lambda: server.pipe.send(stuck) or ask(server, "/health")[0] == 503)
        assert "in upload" in caplog.text and "3 were running and 5 waiting" in caplog.text
        wait_until(lambda: server.chat() and ask(server, "/health")[0] == 200)
        assert "progress again" in caplog.text

        message = pickle.dumps(UpdateMessage([], SchedulerStats()))
        os.write(server.pipe.connection.fileno(), struct.pack("!i", len(message)) + message[:5])
        wait_until(lambda: ask(server, "/health")[0] == 503)


def test_an_idle_model_is_healthy_unless_a_request_waits_for_it(monkeypatch):
    monkeypatch.setattr(limits, "HEARTBEAT_SECONDS", 0.01)
    with scripted_server(stall_seconds=0.5) as server:

        def health_while_idle():
            server.pipe.send(Heartbeat(False, True, "", pid=1 << 22))
            return ask(server, "/health")[0]

        server.script = ""
        with start(server, "/v1/completions", {"prompt": "a"}):
            wait_until(lambda: health_while_idle() == 503)
        wait_until(lambda: health_while_idle() == 200)


def test_a_request_that_cannot_be_sent_fails_alone(server, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(Job, "__reduce_ex__", None)
        assert ask(server, "/v1/completions", {"prompt": "a"})[0] == 500 and "cannot be sent" in caplog.text
    assert server.chat().choices[0].message.content == "Hello"


@contextlib.contextmanager
def launched(folder, launcher, *options):
    """The real command on a CPU, started by a script that both of its processes run. Its log is in the folder."""
    dense_model(vocab_size=limits.BIASES, max_position_embeddings=4096).save_pretrained(folder)
    save_tokenizer(folder)
    (folder / "launcher.py").write_text(launcher)
    command = [sys.executable, "launcher.py", "serve", ".", "--port", "0", *options]
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            server.port = int(server.stdout.readline().rpartition(":")[2].partition("/")[0])
            yield server
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
def test_messages_far_larger_than_the_pipes_buffer_all_arrive(tmp_path, loop):
    pytest.importorskip(loop)
    launcher = "import sys\nfrom hf_exq.cli import main\n" + "sys.modules['uvloop'] = None\n" * (loop == "asyncio")
    biased = {"prompt": [5], "max_tokens": 1, "logit_bias": dict.fromkeys(range(limits.BIASES), 0.5)}
    many = {"prompt": [[5] * 2000] * 32, "max_tokens": 1}
    scored = {"prompt": [5] * 2000, "max_tokens": 1, "echo": True, "logprobs": 20}
    with launched(tmp_path, f"{launcher}if __name__ == '__main__': main()") as server, ThreadPoolExecutor(18) as pool:
        answers = list(pool.map(lambda body: ask(server, "/v1/completions", body), [many, scored, *[biased] * 16]))
    assert [status for status, _ in answers] == [200] * 18
    assert len(json.loads(answers[1][1])["choices"][0]["logprobs"]["tokens"]) == 2001


LAUNCHER = """
import ctypes, os, sys
from hf_exq.cli import main

if __name__ == "__main__":
    sys.exit(main())
from hf_exq.engine.runtime.runner import Runner

def stuck_with_the_interpreters_lock(*arguments, step=Runner.step, **options):
    if os.path.exists("gate"):
        ctypes.PyDLL(None).open(b"gate", os.O_RDONLY)  # which waits for a writer
        os.remove("gate")
    return step(*arguments, **options)

Runner.step = stuck_with_the_interpreters_lock
open("pid", "w").write(str(os.getpid()))
"""


@pytest.mark.slow
def test_a_real_process_that_is_held_in_c_or_stopped_fails_health_and_recovers(tmp_path):
    log = tmp_path / "log"
    with ThreadPoolExecutor(1) as pool, launched(tmp_path, LAUNCHER, "--stall-timeout", "3") as server:
        os.mkfifo(tmp_path / "gate")
        answer = pool.submit(ask, server, "/v1/completions", {"prompt": "w5", "max_tokens": 2})
        wait_until(lambda: "in stuck_with_the_interpreters_lock" in log.read_text())
        assert ask(server, "/health")[0] == 503 and "1 unfinished sequences" in log.read_text()
        (tmp_path / "gate").write_text("")
        assert answer.result(PATIENCE)[0] == ask(server, "/health")[0] == 200

        os.kill(pid := int((tmp_path / "pid").read_text()), signal.SIGSTOP)
        wait_until(lambda: ask(server, "/health")[0] == 503)
        os.kill(pid, signal.SIGCONT)
        wait_until(lambda: ask(server, "/health")[0] == 200)  # with no request, so being idle is healthy
