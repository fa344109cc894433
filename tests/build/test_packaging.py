"""A clone from Git for Windows has a small text file in place of each symlink."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
import hf_exq.patching
from hf_exq.build import cpu_build, cuda_build
manifests = cuda_build.SOURCES / "libraries.toml", cpu_build.SOURCES / "cpu/libraries.toml"
print(hf_exq.patching.__file__, *manifests, sep="\\n")
"""


@pytest.fixture(params=["symlinks", "text files"])
def clone(request, tmp_path):
    clone = tmp_path / "clone"
    for name in ("hf_exq", "csrc", "patches"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__", "csrc", "patches"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    for name in ("csrc", "patches"):
        link = clone / "hf_exq" / name
        (link.symlink_to if request.param == "symlinks" else link.write_text)(f"../{name}")
    return clone


def files_used(folder):
    done = subprocess.run([sys.executable, "-S", "-E", "-c", USE], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [Path(line) for line in done.stdout.splitlines() if os.path.isfile(line)]


def test_the_package_runs_in_place(clone):
    assert [file.is_relative_to(clone) for file in files_used(clone)] == [True] * 3


def test_the_wheel_is_whole(clone, tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(clone))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    assert [file.is_relative_to(site / "hf_exq") for file in files_used(site)] == [True] * 3
