"""The part of variants.py's checks that is quick enough for every run of the suite."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from hf_exq.build import cpu_build
from hf_exq.ops.launch import library
from tests.engine.models import LIMITS, fused_model, prompts, slow_path_lines, teacher_forced, traced, worst_error
from tests.models import dense_twin
from tests.ops.cpu import arm, variants

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.system() != "Linux" or platform.machine() != "x86_64", reason="needs Linux on x86"),
]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


@pytest.fixture(scope="module")
def neon():
    with variants.installed("neon") as kernels:
        yield kernels


@needs(arm.COMPILER, arm.EMULATOR)
@pytest.mark.parametrize(("dtype", "limit"), [*LIMITS.items(), (torch.float32, 1e-5)], ids=str)
def test_a_model_on_neon_gives_the_stock_logits(neon, launches, caplog, dtype, limit):
    model = fused_model(neon, "qwen3", dtype)
    inputs = prompts(model, [21, 2])
    output = traced(model, inputs, 3)
    assert worst_error(output, teacher_forced(dense_twin(model), inputs, output)) <= limit
    assert library.find(model.device) is neon and launches["exq_graph_launch"] and not slow_path_lines(caplog)


@needs("clang++")
def test_clang_has_no_warning_for_any_unit():
    units = sorted({unit for units in cpu_build.CpuSources().units.values() for unit in units})
    command = ["clang++", *cpu_build.FLAGS, *cpu_build.TARGETS["avx2"], *variants.WARNINGS, "-fsyntax-only", "-I."]
    result = subprocess.run([*command, *units], cwd=cpu_build.SOURCES, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@needs("g++")
def test_a_team_shares_tasks_without_a_race(tmp_path):
    program, source = tmp_path / "team", Path(__file__).with_name("team_check.cpp")
    flags = *cpu_build.FLAGS, *cpu_build.TARGETS["avx2"], *variants.VARIANTS["thread"].flags, f"-I{cpu_build.SOURCES}"
    subprocess.run(["g++", *flags, source, "-o", program], check=True)
    clean, racing = (subprocess.run([program, *more], capture_output=True, text=True) for more in ([], ["race"]))
    if "unexpected memory mapping" in clean.stderr:
        pytest.skip("this ThreadSanitizer needs vm.mmap_rnd_bits=28")
    assert (clean.stderr, clean.stdout.split()) == ("", [str(37 * 80)] * 6)
    assert "data race" in racing.stderr


def test_the_sanitizers_builds_still_fit_the_team():
    changed = variants.sharing_everything((cpu_build.SOURCES / "cpu/runtime/team.h").read_bytes())
    assert b"kFewWhenApart = 0" in changed and b"kFewWhenGathered = 0" in changed
