import functools
import platform

import pytest
import torch

from hf_exq.build import cpu_build, cuda_build
from hf_exq.build.toolchain import BuildError
from hf_exq.ops.launch import cpu
from hf_exq.ops.layout import to_kernel
from hf_exq.ops.linear.op import linear
from tests.build.compilers import content, steps, write_program
from tests.kernels import error, randn
from tests.weights import random_weight


@pytest.mark.parametrize(
    ("machine", "capability", "has_vnni", "lanes"),
    [
        ("x86_64", "AVX2", True, 8),
        ("x86_64", "AVX512", False, 8),
        ("x86_64", "AVX512", True, 16),
        ("arm64", "", False, 4),
    ],
)
def test_the_processor_chooses_the_library_which_is_built_once(
    cxx, cache, monkeypatch, capsys, machine, capability, has_vnni, lanes
):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: has_vnni)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    path = cpu_build.library_path(cpu_build.host_target())
    assert "building the CPU kernels" in capsys.readouterr().err
    assert content(path) == '#include "cpu/vector.h"\n' and list(cache.iterdir()) == [path]
    assert [f"-DEXQ_LANES={lanes}" in step for step in steps(cxx)] == [True, False]

    cxx.unlink()
    assert cpu_build.library_path(cpu_build.host_target()) == path
    assert capsys.readouterr() == ("", "")


def test_each_kind_of_library_depends_on_its_own_sources_alone(nvcc, cxx, sources):
    def paths():
        return cuda_build.planned_path("sm_80"), cpu_build.planned_path("avx2")

    first = paths()
    (sources / "cpu/vector.h").write_text("edited")
    second = paths()
    for name in ("common.cuh", "cpu/more.cpp"):
        (sources / name).write_text("edited")
    third = paths()
    assert first[0] == second[0] != third[0]
    assert first[1] != second[1] == third[1]


def test_another_processors_target_asks_for_a_cross_compiler(cxx):
    with pytest.raises(BuildError, match="neon is not for x86_64. Set CXX"):
        cpu_build.library_path("neon")


OBSTACLES = {
    "needs a C++ compiler. Run: ": lambda cxx, cache, patch: cxx.unlink(),
    "The compiler said:": lambda cxx, cache, patch: write_program(cxx, "echo no; exit 1"),
    "must be writable": lambda cxx, cache, patch: cache.write_text("a file"),
    "do not load": lambda cxx, cache, patch: None,  # the scripted compiler's output is no library
    "not Linux on riscv64": lambda cxx, cache, patch: patch(platform, "machine", lambda: "riscv64"),
    "need AVX2": lambda cxx, cache, patch: patch(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT"),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_without_kernels_the_reference_runs_and_says_why_once(cxx, cache, monkeypatch, caplog, reason):
    monkeypatch.setattr(cpu, "find", functools.cache(cpu.find.__wrapped__))
    OBSTACLES[reason](cxx, cache, monkeypatch.setattr)
    weight, x = random_weight(100, 40), randn(3, 100)
    for _ in range(2):
        assert error(linear(x, to_kernel(weight)), x @ weight.dequantize().T) <= 1e-5
    (message,) = caplog.messages
    assert "slow PyTorch path" in message and reason in message
