"""The CPU backend leaves a thread out while another process has its core."""

import subprocess
from pathlib import Path

import pytest
import torch

from hf_exq.build import cpu_build
from hf_exq.build.toolchain import find_cpu_toolchain
from hf_exq.ops.launch import cpu

pytestmark = pytest.mark.skipif(cpu.find() is None, reason="needs the CPU kernels")


def test_the_team_shrinks_by_one_and_grows_again(tmp_path):
    flags = *cpu_build.FLAGS, *cpu_build.TARGETS[cpu_build.host_target()], f"-I{cpu_build.SOURCES}"
    source = Path(__file__).with_name("crowding_check.cpp")
    subprocess.run([find_cpu_toolchain()[0], *flags, source, "-o", tmp_path / "check"], check=True)
    sizes = list(map(int, subprocess.check_output(tmp_path / "check").split()))
    assert set(sizes[:100]) == set(sizes[1310:]) == {4} and set(sizes) == {3, 4}
    assert sizes[100:1100].count(3) > 900


def test_torchs_operators_between_steps_then_take_one_thread(monkeypatch):
    kernels, before = cpu.find(), torch.get_num_threads()
    monkeypatch.setattr(kernels.functions, "exq_is_crowded", lambda: True)
    torch.set_num_threads(3)
    try:
        with kernels.between_steps():
            inside = torch.get_num_threads()
        assert (inside, torch.get_num_threads()) == (1, 3)
    finally:
        torch.set_num_threads(before)
