"""The build runs here on tiny throw-away sources, and mostly on a scripted nvcc, so that it takes no time."""

import importlib.metadata
import platform
import shutil

import pytest
import torch

from hf_exq.build import cards, cpu_build, cuda_build, toolchain
from tests.build.compilers import write_manifest, write_nvcc, write_program


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in ("HF_EXQ_ARCH", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_EXQ_CACHE", str(tmp_path / "the $cache"))
    return tmp_path / "the $cache"


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    folder = tmp_path / "José's sources"
    folder.mkdir()
    (folder / "first.cu").write_text("first\n")
    (folder / "second.cu").write_text("second\n")
    write_manifest(folder, core='["first.cu", "second.cu"]')
    (folder / "common.cuh").write_text("// shared\n")
    (folder / "cpu").mkdir()
    (folder / "cpu/libraries.toml").write_text('[libraries]\ncore = ["matmul.cpp"]\nmore = ["more.cpp"]\n[serves]\n')
    (folder / "cpu/matmul.cpp").write_text('#include "cpu/vector.h"\n')
    (folder / "cpu/more.cpp").write_text("more\n")
    (folder / "cpu/vector.h").write_text("// vectors\n")
    monkeypatch.setattr(cuda_build, "SOURCES", folder)
    monkeypatch.setattr(cpu_build, "SOURCES", folder)
    return folder


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """No driver, toolkit or compiler. Returns the only folder on PATH."""
    folder = tmp_path / "my $bin"
    folder.mkdir()
    if system_ninja := shutil.which("ninja"):
        (folder / "ninja").symlink_to(system_ninja)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(toolchain, "DEFAULT_CUDA_HOME", tmp_path / "nowhere")
    monkeypatch.setattr(toolchain, "driver_release", lambda: None)
    monkeypatch.setattr(cards, "PCI_DEVICES", tmp_path / "pci")
    site = tmp_path / "site"

    def distribution(name):
        for found in importlib.metadata.distributions(name=name, path=[str(site)]):
            return found
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "distribution", distribution)
    return folder


@pytest.fixture
def nvcc(bare_machine):
    write_program(bare_machine / "g++", "")
    return write_nvcc(bare_machine / "nvcc")


@pytest.fixture
def cxx(bare_machine, monkeypatch):
    """A scripted g++, on a processor with AVX2."""
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    return write_nvcc(bare_machine / "g++")
