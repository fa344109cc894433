"""The CUDA sources compiled for the CPU, so that their logic and all that drives them is tested without a GPU."""

import platform
import shutil

import numpy as np
import pytest
import torch

from hf_exq.capture import cuda
from hf_exq.ops.attention import long_runs
from hf_exq.ops.launch import library
from hf_exq.ops.launch.cpu import FinishedStream
from hf_exq.ops.launch.cuda import CudaLibrary
from hf_exq.ops.training import attention as training_attention
from tests.emulator import attention, recorder
from tests.emulator.build import compiled


class EmulatedStream(FinishedStream):
    def __enter__(self):
        pass

    def __exit__(self, *error):
        pass


class EmulatedLibrary(CudaLibrary):
    def _on_device(self, function, arguments):
        return function(*arguments)

    def free_bytes(self):
        return 1 << 30

    def alias(self, memory):
        memory.__array_interface__ = memory.__cuda_array_interface__ | {"version": 3}
        return torch.from_numpy(np.asarray(memory))

    def stream_handle(self):
        return None

    def current_stream(self):
        return EmulatedStream()

    new_stream = new_event = current_stream


def require_compiler():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("the emulator needs g++ 12 or later on x86-64 Linux")


def _with_out_dtype(real):
    """Only CUDA's products have `out_dtype`."""

    def product(a, b, out_dtype=None, **options):
        return real(a.to(out_dtype), b.to(out_dtype), **options) if out_dtype else real(a, b, **options)

    return product


def install(monkeypatch, multiprocessors=6, shared_bytes=227 << 10, hopper=False):
    """Until the test ends, CPU tensors take the kernels' path: that of sm_90a, or that of all other targets."""
    require_compiler()
    cpu = torch.device("cpu")
    kernels = EmulatedLibrary(lambda name, _: compiled(name), cpu, multiprocessors, shared_bytes)
    kernels.limits = kernels.limits._replace(hopper=hopper)
    monkeypatch.setitem(library._opened, cpu, kernels)
    monkeypatch.setattr(cuda, "Recorder", recorder.Recorder)
    for name in ("mm", "bmm"):
        monkeypatch.setattr(torch, name, _with_out_dtype(getattr(torch, name)))
    monkeypatch.setattr(long_runs, "_has_flash", lambda: True)
    monkeypatch.setattr(long_runs, "_aten", attention)
    monkeypatch.setattr(training_attention, "_aten", attention)
