"""Fixtures that run a test on a backend: the CPU's, CUDA's in the emulator, and a GPU where there is one."""

import pytest
import torch

from hf_exq.ops.launch import library
from tests import emulator
from tests.conftest import needs_gpu
from tests.weights import BLOCKS

LIMITS = {torch.float16: 1e-3, torch.bfloat16: 5e-3, torch.float32: 1e-5}
CUDA = pytest.param("cuda", marks=needs_gpu)

# Above 16 rows sm_90a has a matmul of its own. The emulator has both, and takes the other unless a test has one of
# these marks. A GPU has the one that it was built for, which HF_EXQ_ARCH can choose.
on_both_matmuls = pytest.mark.parametrize("kernels", ["cpu", "emulated", "emulated_hopper", CUDA], indirect=True)
on_hopper = pytest.mark.parametrize("kernels", ["emulated_hopper", CUDA], indirect=True)


@pytest.fixture(params=["cpu", "emulated", CUDA])
def kernels(request, monkeypatch):
    """tests/backends.py says which of the first two a test gets."""
    if request.param == "cuda":
        return library.load(torch.device("cuda"))
    if request.param != "cpu":
        emulator.install(monkeypatch, hopper=request.param == "emulated_hopper")
    return library.find(torch.device("cpu"))


@pytest.fixture(params=[CUDA])
def gpu():
    return library.load(torch.device("cuda"))


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request, kernels):
    if request.param not in kernels.dtypes:
        pytest.skip(f"these kernels have no {request.param}")
    return request.param


def wide_matmul(kernels):
    return "exq_matmul_hopper" if kernels.limits.hopper else "exq_matmul_tiled"


def randn(*shape, seed=0, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(**options)


def error(actual, expected):
    """Returns the relative error, which is infinite if there is a NaN."""
    ratio = (actual.double() - expected.double()).norm() / expected.double().norm()
    return ratio.nan_to_num(torch.inf).item()


@pytest.fixture(params=BLOCKS)
def gguf_type(request):
    return request.param
