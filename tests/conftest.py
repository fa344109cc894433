import collections
import gc
import os
import shutil
import signal
from pathlib import Path

import huggingface_hub
import pytest
import torch

import hf_exq
from hf_exq.disk.cache import LIMIT_VARIABLE
from hf_exq.log import warn_once
from hf_exq.ops.launch import cpu
from hf_exq.ops.launch.backend import Library
from hf_exq.patches.loading import routing
from tests.backends import has_its_backend
from tests.models import dense_model, load, logits, save_tokenizer
from tests.quick import mark_slow

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def shared():
    """The folder of producers' checkpoints and texts, which is not part of the project."""
    folder = Path(os.environ.get("HF_EXQ_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "checkpoints").is_dir():
        pytest.skip(f"no checkpoints in {folder}; set HF_EXQ_SHARED to the shared folder")
    return folder


@pytest.fixture(scope="session", autouse=True)
def built_cpu_kernels():
    """Builds the CPU kernels first, so that the build's progress is in no test's output."""
    cpu.find()


@pytest.fixture(autouse=True)
def fresh_warnings():
    warn_once.cache_clear()


@pytest.fixture(scope="session")
def dense_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    dense_model().save_pretrained(folder)
    save_tokenizer(folder)
    return folder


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


@pytest.fixture
def launches(monkeypatch):
    """Counts the calls of each function of the kernel libraries, from any thread."""
    counts, real = collections.Counter(), Library.call

    def call(self, name, *arguments):
        counts[name] += 1
        return real(self, name, *arguments)

    monkeypatch.setattr(Library, "call", call)
    return counts


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries and the tests' cases last for the whole run. Scanning them for garbage would take a tenth of it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    items[:] = filter(has_its_backend, items)
    mark_slow(items)


def pytest_configure(config):
    os.environ[LIMIT_VARIABLE] = "0"  # Every load then calibrates, and no test fills the user's cache.
    # TRL would report each trainer to the Hub, in this process and in the ranks that tests start.
    os.environ["HF_HUB_DISABLE_TELEMETRY"], huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = "1", True
    if config.getoption("dist", None) == "load":
        config.option.dist = "loadfile"  # a file's tests share models, ranks or a server, and some go in order
    if hasattr(config, "workerinput"):
        threads = max(1, torch.get_num_threads() // config.workerinput["workercount"])
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # for the processes that tests start
    # A background job ignores SIGINT, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
