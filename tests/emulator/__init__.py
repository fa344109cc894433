"""The CUDA sources compiled for the CPU, so that their logic and all that drives them is tested without a GPU."""

import fcntl
import hashlib
import platform
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from hf_exq.build import cuda_build
from hf_exq.build.cache import read_sources
from hf_exq.ops import library, long_attention
from tests.emulator import attention

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-O1", "-mavx2", "-mf16c", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-w"]
# A misaligned access, which a GPU would fault on, stops the process.
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", f"-I{HERE}", f"-I{cuda_build.SOURCES}"]
KERNEL_FLAGS = ["-Wno-psabi", "-include", "cuda_runtime.h", "-include", "hopper.h"]
RUNTIME_FLAGS = ["-O3", "-mfma"]


class ImmediateStream:
    """It is its own event, too."""

    cuda_stream = None

    def wait(self, stream):
        pass

    record = wait

    def synchronize(self):
        pass


class EmulatedLibrary(library.Library):
    def _on_device(self, function, arguments):
        return function(*arguments)

    def stream_handle(self):
        return None

    def current_stream(self):
        return ImmediateStream()

    new_stream = new_event = current_stream


def compiled():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("the emulator needs g++ 12 or later on x86-64 Linux")
    sources = [cuda_build.SOURCES / name for name in read_sources(cuda_build.SOURCES)]
    files = sorted([*sources, *HERE.glob("*.cpp"), *HERE.glob("*.h"), Path(__file__)])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    path = HERE / "__pycache__" / f"emulator-{digest}.so"
    path.parent.mkdir(exist_ok=True)
    with open(__file__) as lock, tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)

        def compile_unit(file):
            flags = FLAGS + (KERNEL_FLAGS if file.suffix == ".cu" else RUNTIME_FLAGS)
            subprocess.run(
                ["g++", *flags, "-xc++", "-c", file, "-o", f"{scratch}/{file.parent.name}-{file.name}.o"], check=True
            )
            return f"{scratch}/{file.parent.name}-{file.name}.o"

        if not path.exists():
            with ThreadPoolExecutor(2) as pool:
                objects = list(pool.map(compile_unit, [file for file in files if file.suffix in (".cu", ".cpp")]))
            subprocess.run(["g++", "-shared", *objects, "-o", f"{scratch}/linked"], check=True)
            Path(scratch, "linked").rename(path)
    return path


def install(monkeypatch, multiprocessors=6, shared_bytes=227 << 10, hopper=False):
    """Until the test ends, CPU tensors take the kernels' path: that of sm_90a, or that of all other targets."""
    cpu = torch.device("cpu")
    kernels = EmulatedLibrary(compiled(), cpu, multiprocessors, shared_bytes)
    kernels.limits = kernels.limits._replace(hopper=hopper)
    monkeypatch.setitem(library._opened, cpu, kernels)
    real_mm = torch.mm

    def mm(a, b, out_dtype=None, **options):  # only CUDA has out_dtype
        return real_mm(a.to(out_dtype), b.to(out_dtype)) if out_dtype else real_mm(a, b, **options)

    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(long_attention, "_has_flash", lambda: True)
    monkeypatch.setattr(long_attention, "_aten", attention)
