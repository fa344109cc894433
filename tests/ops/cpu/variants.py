"""Runs the suite's own tests on another build of the CPU kernels. It needs Linux on x86.

    python -m tests.ops.cpu.variants neon                     # cross-compiled, under qemu
    python -m tests.ops.cpu.variants address                  # AddressSanitizer and UndefinedBehaviorSanitizer
    python -m tests.ops.cpu.variants thread                   # ThreadSanitizer
    python -m tests.ops.cpu.variants clang tests/ops -k mamba # Any further arguments are pytest's.

It runs each test that has a case for the CPU backend. Those reach every library and every weight format.
ATEN_CPU_CAPABILITY=avx2 chooses that instruction set over AVX-512.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from hf_exq.build import cpu_build

THREADS = 3
PARALLEL = Path(__file__).with_name("parallel.cpp")
WARNINGS = ("-Wall", "-Werror")


class Variant(NamedTuple):
    compiler: str
    flags: tuple[str, ...] = ()
    runtimes: tuple[str, ...] = ()  # the sanitizers' libraries, which must be loaded before Python's own


VARIANTS = {
    "neon": Variant("aarch64-linux-gnu-g++", ("-DEXQ_CROSS_COMPILED",)),
    "address": Variant(
        "g++", ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover"), ("asan", "ubsan")
    ),
    "thread": Variant("g++", ("-O1", "-g1", "-fsanitize=thread"), ("tsan",)),
    "clang": Variant("clang++", WARNINGS),
}


def sharing_everything(team: bytes) -> bytes:
    """Changes team.h so that even a tiny model's tasks are shared, and no thread takes all before the others wake."""
    team, thresholds = re.subn(rb"(kFewWhen\w+) = [^,;]+", rb"\1 = 0", team)
    team, calls = re.subn(rb"\+\+ended\b", rb"void(ended || sched_yield()), \g<0>", team)
    if not (thresholds and calls):
        raise LookupError("csrc/cpu/runtime/team.h has changed. Adapt `sharing_everything` to it.")
    return team


def _target(name: str) -> str:
    return "neon" if name == "neon" else cpu_build.host_target()


@contextlib.contextmanager
def installed(name: str) -> Iterator[Any]:
    """Makes a variant the CPU's backend, and yields it."""
    from hf_exq.ops.launch import cpu  # Imported late, as a sanitizer must first start the process again.
    from tests.ops.cpu import arm

    variant, target, read_files = VARIANTS[name], _target(name), cpu_build.read_files

    def read_changed(*arguments: Any) -> dict[str, bytes]:
        files = read_files(*arguments)
        return {**files, "cpu/runtime/team.h": sharing_everything(files["cpu/runtime/team.h"])}

    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory() as folder,
        contextlib.ExitStack() as stack,
    ):
        patch.setattr(cpu_build, "FLAGS", (*cpu_build.FLAGS, *variant.flags))  # They also name the cached files.
        patch.setenv("CXX", variant.compiler)
        if variant.runtimes:
            patch.setattr(cpu_build, "read_files", read_changed)
        if name == "neon":
            kernels = arm.ArmLibrary(stack.enter_context(contextlib.closing(arm.Server(Path(folder)))))
        else:
            kernels = cpu.CpuLibrary(target)
        if variant.runtimes:
            built = Path(folder, "parallel.so")
            subprocess.run([variant.compiler, "-shared", "-fPIC", PARALLEL, "-o", built], check=True)
            kernels._parallel = ctypes.cast(ctypes.CDLL(str(built)).parallel, ctypes.c_void_p).value
            patch.setattr(kernels, "thread_count", lambda: THREADS)
        patch.setattr(cpu_build, "host_target", lambda: target)
        patch.setattr(cpu, "CpuLibrary", lambda target: kernels)
        patch.setattr(cpu, "find", lambda: kernels)
        yield kernels


class _Plugin:
    def __init__(self, name: str) -> None:
        self._name = name

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Any:
        with installed(self._name):
            return (yield)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        """Keeps the tests on the CPU's `kernels`, and those whose `library` is this instruction set's."""
        wanted = {"kernels": "cpu", "library": _target(self._name)}
        cases = ((item, item.callspec.params) for item in items if hasattr(item, "callspec"))
        items[:] = [item for item, params in cases if any(params.get(name) == wanted[name] for name in wanted)]


def main(name: str, *arguments: str) -> int:
    variant = VARIANTS[name]
    if variant.runtimes and "LD_PRELOAD" not in os.environ:
        # AddressSanitizer looks for the C++ library's functions as it starts, and Python does not link that.
        commands = ([variant.compiler, f"-print-file-name=lib{each}.so"] for each in (*variant.runtimes, "stdc++"))
        environment = {
            "LD_PRELOAD": " ".join(subprocess.check_output(each, text=True).strip() for each in commands),
            "ASAN_OPTIONS": "detect_leaks=0",
            "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1",
            "OMP_NUM_THREADS": "1",
        }
        os.execve(sys.executable, [sys.executable, "-m", __spec__.name, name, *arguments], os.environ | environment)
    os.environ.pop("LD_PRELOAD", None)  # The compiler needs no sanitizer.
    # A sanitizer ends the process, so its report must not be captured.
    return pytest.main(["--capture=sys", *arguments], [_Plugin(name)])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:2] and sys.argv[1] in VARIANTS else __doc__)
