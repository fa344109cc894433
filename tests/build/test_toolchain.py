import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from hf_exq.build import toolchain
from hf_exq.build.toolchain import BuildError, find_toolchain
from tests.build.compilers import install_wheels, write_nvcc, write_program

WHEELS = {
    "nvidia-cuda-nvcc": "13.0.88",
    "nvidia-nvvm": "13.0.88",
    "nvidia-cuda-crt": "13.0.88",
    "nvidia-cuda-runtime": "13.0.96",
    "nvidia-cuda-cccl": "13.0.85",
}


def advice():
    with pytest.raises(BuildError) as error:
        find_toolchain()
    return str(error.value).split("Run: ")


def test_search_order(nvcc, tmp_path, monkeypatch):
    in_home = write_nvcc(tmp_path / "home/bin/nvcc")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    in_wheel = install_wheels(tmp_path / "site", WHEELS)
    in_default = write_nvcc(toolchain.DEFAULT_CUDA_HOME / "bin/nvcc")
    for expected in (in_home, in_wheel, nvcc, in_default):
        assert find_toolchain().nvcc.path == expected
        expected.unlink()


@pytest.mark.parametrize("change", [{"nvidia-nvvm": "13.2.51"}, {"nvidia-cuda-cccl": None}, {"nvidia-cuda-crt": None}])
def test_a_partial_or_mixed_set_of_wheels_is_passed_over(nvcc, tmp_path, change):
    install_wheels(tmp_path / "site", {name: version for name, version in (WHEELS | change).items() if version})
    assert find_toolchain().nvcc.path == nvcc


@pytest.mark.parametrize(("release", "reason"), [("11.8", "older than 12.0"), ("14.0", "too new for the NVIDIA")])
def test_an_unusable_nvcc_is_passed_over_and_named(nvcc, tmp_path, monkeypatch, release, reason):
    monkeypatch.setattr(toolchain, "driver_release", lambda: (13, 0))
    unusable = write_nvcc(tmp_path / "home/bin/nvcc", release)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    assert find_toolchain().nvcc.path == nvcc
    nvcc.unlink()
    assert f"{unusable} is CUDA {release}, {reason}" in advice()[0]


def test_a_link_to_nvcc_is_followed(nvcc, tmp_path):
    real = write_nvcc(tmp_path / "toolkit/bin/nvcc")
    nvcc.unlink()
    nvcc.symlink_to(real)
    assert find_toolchain().nvcc.path == real


def test_cxx_chooses_the_host_compiler(nvcc, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "g++-12", "")))
    assert find_toolchain().host_compiler == tmp_path / "g++-12"


def test_ninja_is_found_off_the_path(nvcc):
    pytest.importorskip("ninja")
    (nvcc.parent / "ninja").unlink(missing_ok=True)
    assert find_toolchain().ninja.is_file()


def test_one_command_installs_all_that_is_missing(bare_machine):
    problem, command = advice()
    assert "nvcc and a C++ compiler" in problem
    wheels, host = map(shlex.split, command.split(" && "))
    assert sys.executable in wheels
    assert host[-1] == "g++"
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert wheels[-1] == project["optional-dependencies"]["cuda"][0].split(">=")[0] + "==13.0.*"


def test_the_command_keeps_the_toolkit_release_that_torch_pinned(bare_machine, tmp_path):
    install_wheels(tmp_path / "site", {"cuda-toolkit": "13.2.1"})
    assert "]==13.2.1'" in advice()[1]


def test_the_command_suits_a_cuda_12_driver(bare_machine, monkeypatch):
    monkeypatch.setattr(toolchain, "driver_release", lambda: (12, 8))
    assert "cuda-nvcc cuda-version=12.8" in advice()[1]
