"""Builds csrc/ into one shared library for each target, and keeps it in a cache.

A target is machine code for one architecture ("sm_90"), or PTX ("compute_80"), which the driver
compiles for that or any later card. The library links neither torch nor Python.
"""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hf_exq.log import logger, warn_once
from hf_exq.ops.toolchain import (
    BuildError,
    Nvcc,
    Toolchain,
    dotted,
    driver_runs,
    find_toolchain,
)

SOURCES = Path(__file__).parent.parent / "csrc"
OLDEST_ARCHITECTURE = 75
COMPILE_FLAGS = ("-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden")
LINK_FLAGS = ("-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL,--no-undefined")
STEP_MARK = "finished step "  # sets ninja's progress lines apart from the compiler's


class Target(NamedTuple):
    ptx: bool
    architecture: int
    suffix: str  # "a" ties the code to this one architecture

    @classmethod
    def parse(cls, name: str) -> "Target":
        match = re.fullmatch(r"(sm|compute)_([1-9][0-9]{1,2})(a?)", name)
        if not match or int(match[2]) < OLDEST_ARCHITECTURE:
            raise BuildError(
                f"{name!r} is not a build target. Name an architecture from sm_{OLDEST_ARCHITECTURE} on, "
                "such as sm_86, or compute_86 for its PTX."
            )
        return cls(match[1] == "compute", int(match[2]), match[3])

    def runs_on(self, card: int) -> bool:
        if self.suffix:
            return card == self.architecture
        return card >= self.architecture and (self.ptx or card // 10 == self.architecture // 10)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hf-exq")
    return Path(os.environ.get("HF_EXQ_CACHE") or default).expanduser().absolute()


def target_for(capability: tuple[int, int]) -> str:
    """The target to build for a card of this compute capability."""
    card = 10 * capability[0] + capability[1]
    if card < OLDEST_ARCHITECTURE:
        raise BuildError(
            f"This GPU is sm_{card}, and the kernels need the tensor cores of sm_{OLDEST_ARCHITECTURE} (Turing) or "
            "later. Use a newer card, or hide this one with CUDA_VISIBLE_DEVICES to run on the CPU."
        )
    if chosen := os.environ.get("HF_EXQ_ARCH"):
        if not Target.parse(chosen).runs_on(card):
            raise BuildError(f"HF_EXQ_ARCH={chosen} does not run on this GPU, which is sm_{card}. Unset it.")
        return chosen

    native = f"sm_{card}"
    try:
        known = find_toolchain().nvcc.architectures
        available = [native] if card in known else [f"compute_{n}" for n in known if n >= OLDEST_ARCHITECTURE]
    except BuildError:
        available = list(built_libraries())
    usable = [name for name in available if Target.parse(name).runs_on(card)]
    if native in usable or not usable:
        return native
    nearest = max(usable, key=lambda name: (Target.parse(name).architecture, not Target.parse(name).ptx))
    warn_once(f"no compiler here knows {native}, so this GPU runs the {nearest} kernels, which may be slower.")
    return nearest


def built_libraries() -> dict[str, Path]:
    """For each target, the cached library of today's sources from the newest compiler that the driver allows."""
    found = []
    for path in cache_folder().glob(f"{_digest(_read_sources())}-*.so"):
        if name := re.fullmatch(r"\w+-(\w+)-cuda(\d+)\.(\d+)\.so", path.name):
            found.append(((int(name[2]), int(name[3])), name[1], path))
    return {target: path for release, target, path in sorted(found) if driver_runs(release, Target.parse(target).ptx)}


def library_path(target: str) -> Path:
    """The library for a target, built now unless the cache has it. Needs no GPU."""
    sources = _read_sources()
    path = _location(sources, target)
    if os.path.exists(path):
        return path
    try:
        with _locked(path.parent):
            if not path.exists():
                _build(sources, target, find_toolchain(), path)
    except OSError as error:
        raise BuildError(
            f"Cannot build the CUDA kernels into {path.parent}: {error}. "
            "HF_EXQ_CACHE and TMPDIR choose the folders, which must be writable and have room."
        ) from error
    return path


def planned_path(target: str) -> Path:
    """What `library_path` would return, without building it."""
    return _location(_read_sources(), target)


def _location(sources: dict[str, bytes], target: str) -> Path:
    parsed = Target.parse(target)
    try:
        nvcc = find_toolchain().nvcc
    except BuildError:
        if built := built_libraries().get(target):
            return built
        raise
    _check_compiler(nvcc, parsed)
    return cache_folder() / f"{_digest(sources)}-{target}-cuda{dotted(nvcc.release)}.so"


def _check_compiler(nvcc: Nvcc, target: Target) -> None:
    if target.architecture not in nvcc.architectures:
        known = ", ".join(f"sm_{n}" for n in sorted(nvcc.architectures) if n >= OLDEST_ARCHITECTURE)
        raise BuildError(f"{nvcc.path} does not know sm_{target.architecture}. It builds {known}.")
    if not driver_runs(nvcc.release, target.ptx):
        raise BuildError(
            f"The NVIDIA driver is too old for the PTX of {nvcc.path}, which is CUDA {dotted(nvcc.release)}. "
            "Update the driver, or set CUDA_HOME to a toolkit no newer than the driver."
        )


def _read_sources() -> dict[str, bytes]:
    paths = sorted(path for path in SOURCES.glob("**/[!.]*") if path.suffix in (".cu", ".cuh", ".h"))
    if not paths:
        raise BuildError(f"The kernels' sources are missing from {SOURCES}. Reinstall from a complete clone.")
    return {path.relative_to(SOURCES).as_posix(): path.read_bytes() for path in paths}


def _digest(sources: dict[str, bytes]) -> str:
    """Covers no path, host compiler or torch version: a cache can move to another machine, and outlives upgrades."""
    implicit_flags = [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
    return hashlib.sha256(repr((sources, COMPILE_FLAGS, LINK_FLAGS, implicit_flags)).encode()).hexdigest()[:16]


def _report(message: str) -> None:
    print(f"hf-exq: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, against threads and processes alike, so there is no lock file to go stale."""
    import fcntl  # Windows lacks it, and still imports this module

    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Where a file system has no locks, two first uses both build, and either result is whole.
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _report("waiting for another build of the CUDA kernels")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a fork shares the descriptor
        os.close(descriptor)


def _build(sources: dict[str, bytes], target: str, toolchain: Toolchain, destination: Path) -> None:
    tempfile.TemporaryFile(dir=destination.parent).close()  # an unwritable cache fails now, not after the build
    _report(f"building the CUDA kernels for {target} with nvcc {dotted(toolchain.nvcc.release)}, once")
    with tempfile.TemporaryDirectory(prefix="hf-exq-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        # Compile the very bytes that were hashed, whatever happens to the originals meanwhile.
        for source, content in sources.items():
            (scratch / "csrc" / source).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "csrc" / source).write_bytes(content)
        units = [source for source in sources if source.endswith(".cu")]
        (scratch / "build.ninja").write_text(_ninja_file(units, target, toolchain), encoding="utf-8")
        _run_ninja(toolchain, scratch)
        _publish(scratch / "kernels.so", destination)


def _publish(library: Path, destination: Path) -> None:
    """The copy takes the destination's name only when it is whole and on disk."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination.parent) as folder:
        staged = shutil.copy(library, folder)
        with open(staged, "rb") as file:
            os.fsync(file.fileno())
        os.replace(staged, destination)


def _ninja_file(units: list[str], target: str, toolchain: Toolchain) -> str:
    def command(*arguments: str) -> str:
        common = [str(toolchain.nvcc.path), f"-ccbin={toolchain.host_compiler}"]
        common.append(f"-gencode=arch={target.replace('sm_', 'compute_')},code={target}")
        return shlex.join([*common, *arguments]).replace("$", "$$")

    # The wheels keep their libraries in lib/, where nvcc does not look.
    libraries = toolchain.nvcc.path.parent.parent / "lib"
    lines = [
        "rule compile",
        f"  command = {command(*COMPILE_FLAGS, '-Icsrc')} -c $in -o $out",
        "  description = compiled $in",
        "rule link",
        f"  command = {command(*LINK_FLAGS, f'-L{libraries}')} $in -o $out",
        "  description = linked the library",
        *(f"build {unit}.o: compile csrc/{unit}" for unit in units),
        f"build kernels.so: link {' '.join(f'{unit}.o' for unit in units)}",
    ]
    return "\n".join(lines) + "\n"


def _run_ninja(toolchain: Toolchain, scratch: Path) -> None:
    started, compiler_output = time.monotonic(), []
    with subprocess.Popen(
        [toolchain.ninja],
        cwd=scratch,
        env={**os.environ, "NINJA_STATUS": f"{STEP_MARK}[%f/%t] ", "TMPDIR": "."},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as ninja:
        try:
            for line in ninja.stdout or ():
                if line.startswith(STEP_MARK):
                    _report(f"{line.removeprefix(STEP_MARK).strip()} ({time.monotonic() - started:.0f} s)")
                else:
                    compiler_output.append(line)
        except BaseException:
            ninja.terminate()  # it stops the compilers in turn
            raise
    words = "".join(compiler_output).strip()
    if ninja.returncode:
        raise BuildError(
            f"The CUDA kernels failed to build with {toolchain.nvcc.path} and {toolchain.host_compiler}. "
            f"CUDA_HOME and CXX choose other compilers. The compiler said:\n{words}"
        )
    if words:
        logger.info("hf-exq: the compiler said:\n%s", words)
