import os
import signal
from pathlib import Path

import pytest
import torch

from hf_exq.log import warn_once
from hf_exq.ops import cpu
from tests.models import dense_model, save_tokenizer
from tests.quick import mark_slow, thin_sweeps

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
    """So that the build's progress is in no test's output."""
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


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="every case of the sweeps in tests/quick.py")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    mark_slow(items)
    if not config.getoption("--exhaustive", False):
        thin_sweeps(items)


def pytest_configure(config):
    if config.getoption("dist", None) == "load":
        config.option.dist = "loadfile"  # a file's tests share models, ranks or a server, and some go in order
    if hasattr(config, "workerinput"):
        threads = max(1, torch.get_num_threads() // config.workerinput["workercount"])
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # for the processes that tests start
    # A background job ignores SIGINT, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
