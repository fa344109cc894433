import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from hf_exq.build import cards, cpu_build, toolchain
from hf_exq.cli import main
from tests.build.compilers import steps


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(*capabilities, torch_cuda="13.0"):
        cards = [SimpleNamespace(name="A card", total_memory=2**33, major=a, minor=b) for a, b in capabilities]
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", cards.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)

    return plug_in


def test_versions_are_reported(plug_in, capsys):
    plug_in()
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert f"transformers {transformers.__version__}\n" in report


def test_the_report_follows_the_build(nvcc, plug_in, capsys):
    plug_in((8, 6))
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "A card, 8 GiB, sm_86" in report and f"nvcc 13.0, {nvcc}" in report
    assert "for sm_86, to be built on first use" in report
    assert not steps(nvcc)

    assert main(["doctor", "--build"]) == 0
    nvcc.unlink()
    assert main(["doctor"]) == 0
    assert "for sm_86, already built" in capsys.readouterr().out


def test_without_a_gpu_the_report_follows_the_cpu_build(cxx, plug_in, capsys):
    plug_in()
    assert main(["doctor"]) == 0
    assert "the CPU kernels for avx2, to be built on first use" in capsys.readouterr().out
    assert not steps(cxx)

    assert main(["doctor", "--build"]) == 0
    cxx.unlink()
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "the CPU kernels for avx2, already built" in report and "built: avx2\n" in report


def test_a_cpu_without_a_compiler_still_runs_and_gets_the_remedy(cxx, plug_in, capsys):
    plug_in()
    cxx.unlink()
    assert main(["doctor"]) == 0
    assert "reference path. Building the CPU kernels needs a C++ compiler. Run: " in capsys.readouterr().out


def test_cpu_targets_build_beside_a_gpus_whatever_this_processor_has(nvcc, cxx, capsys):
    assert main(["doctor", "--build", "avx512", "sm_80"]) == 0
    built = [str(cpu_build.planned_path("avx512", name)) for name in ("core", "more")]
    assert capsys.readouterr().out.splitlines()[:2] == built
    assert "-mavx512f" in steps(cxx)[0] and steps(nvcc)


def test_a_card_without_a_compiler_fails_with_the_remedy(bare_machine, plug_in, capsys):
    plug_in((8, 6))
    assert main(["doctor"]) == 1
    assert "install 'cuda-toolkit[" in capsys.readouterr().out


def test_every_card_is_reported_after_one_that_is_too_old(nvcc, plug_in, capsys):
    plug_in((6, 1), (12, 0))
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "This GPU is sm_61" in report and "the CUDA kernels for sm_120" in report


@pytest.mark.parametrize(
    ("torch_cuda", "reason"), [(None, "built without CUDA"), ("13.0", "needs CUDA 13.0"), ("12.6", "nvidia-smi")]
)
def test_a_card_that_torch_cannot_use_is_explained(nvcc, plug_in, monkeypatch, capsys, torch_cuda, reason):
    monkeypatch.setattr(toolchain, "driver_release", lambda: (12, 8))
    plug_in(torch_cuda=torch_cuda)
    main(["doctor"])
    report = capsys.readouterr().out
    assert "present but unused" in report and reason in report
    assert (cards.CUDA_12_TORCH in report) == (torch_cuda != "12.6")


def test_the_readme_has_the_same_command_for_a_cuda_12_torch():
    assert cards.CUDA_12_TORCH.split(maxsplit=1)[1] in (Path(__file__).parents[2] / "README.md").read_text()


@pytest.mark.parametrize(
    ("vendor", "kind", "shown"), [("10de", "0302", True), ("10de", "0403", False), ("8086", "0300", False)]
)
def test_a_card_without_a_driver_is_found_on_the_bus(nvcc, plug_in, capsys, vendor, kind, shown):
    (device := cards.PCI_DEVICES / "0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text(f"0x{vendor}\n")
    (device / "class").write_text(f"0x{kind}00\n")
    plug_in()
    main(["doctor"])
    assert ("unused: no NVIDIA driver" if shown else "GPU          none\n") in capsys.readouterr().out


@pytest.mark.parametrize("obstacle", ["a file", "read-only", "noexec"])
def test_a_cache_that_cannot_be_used_promises_no_build(nvcc, cxx, cache, plug_in, monkeypatch, capsys, obstacle):
    def refuse(**options):  # root could write to any folder
        raise PermissionError(13, "Permission denied")

    if obstacle == "a file":
        cache.touch()
    elif obstacle == "read-only":
        monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    else:
        monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC))
    plug_in((8, 6))
    assert main(["doctor"]) == 1
    cpu, gpu = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Will run"))
    assert "reference path" in cpu and "nothing on this GPU" in gpu and "HF_EXQ_CACHE" in cpu and "HF_EXQ_CACHE" in gpu


def test_a_damaged_library_does_not_count_as_built(nvcc, cxx, cache, plug_in, capsys):
    plug_in((8, 6))
    assert main(["doctor", "--build", "avx2", "sm_86"]) == 0
    for library in cache.iterdir():
        os.truncate(library, 5)
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert report.count("damaged, and to be built again") == 2 and "built: nothing yet" in report


def test_named_architectures_build_without_a_gpu(nvcc, cache, plug_in, capsys):
    plug_in()
    assert main(["doctor", "--build", "sm_75", "sm_120"]) == 0
    printed = capsys.readouterr().out.splitlines()
    assert len(printed) == 2 and set(printed) == set(map(str, cache.iterdir()))


def test_a_bad_request_builds_nothing(nvcc, capsys):
    assert main(["doctor", "--build", "sm_80", "8.6"]) == 1
    assert "'8.6' is not" in capsys.readouterr().err
    assert not steps(nvcc)


def test_a_failed_build_keeps_the_compilers_lines(nvcc, capsys):
    nvcc.write_text(nvcc.read_text().replace('echo "$@" >>', 'echo one; echo two; exit 1; echo "$@" >>'))
    assert main(["doctor", "--build", "sm_80"]) == 1
    assert "\none\ntwo\n" in capsys.readouterr().err
