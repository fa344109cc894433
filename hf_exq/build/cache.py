"""The cache of built libraries. Each is built once, under a lock, and appears whole or not at all."""

import contextlib
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from hf_exq.build.toolchain import BuildError
from hf_exq.log import logger

STEP_MARK = "finished step "  # sets ninja's progress lines apart from the compiler's

Sources = dict[str, bytes]


class Recipe(NamedTuple):
    ninja: Path
    ninja_file: str  # makes kernels.so from csrc/
    summary: str  # "for sm_90 with nvcc 13.0"
    failure: str  # what to say before a failing compiler's own words


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hf-exq")
    return Path(os.environ.get("HF_EXQ_CACHE") or default).expanduser().absolute()


def read_sources(folder: Path) -> Sources:
    """The files of this folder and of the folders in it, but for the CPU's, which make a library of their own."""
    found = [*folder.glob("[!.]*"), *(path for path in folder.glob("[!.]*/[!.]*") if path.parent.name != "cpu")]
    paths = sorted(path for path in found if path.suffix in (".cu", ".cuh", ".cpp", ".h"))
    if not paths:
        raise BuildError(f"The kernels' sources are missing from {folder}. Reinstall from a complete clone.")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def digest(*contents: object) -> str:
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]


def ninja_command(*words: object) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def build_once(path: Path, kind: str, sources: Sources, find_recipe: Callable[[], Recipe]) -> Path:
    """Returns `path`. A library that is already there needs no compiler, and no write to the cache."""
    if os.path.exists(path):
        return path
    try:
        with _locked(path.parent, kind):
            if not path.exists():
                _build(path, kind, sources, find_recipe())
    except OSError as error:
        raise BuildError(
            f"Cannot build the {kind} kernels into {path.parent}: {error}. "
            "HF_EXQ_CACHE and TMPDIR choose the folders, which must be writable and have room."
        ) from error
    return path


def _report(message: str) -> None:
    print(f"hf-exq: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _locked(folder: Path, kind: str) -> Iterator[None]:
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
                _report(f"waiting for another build of the {kind} kernels")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a fork shares the descriptor
        os.close(descriptor)


def _build(destination: Path, kind: str, sources: Sources, recipe: Recipe) -> None:
    tempfile.TemporaryFile(dir=destination.parent).close()  # an unwritable cache fails now, not after the build
    _report(f"building the {kind} kernels {recipe.summary}, once")
    with tempfile.TemporaryDirectory(prefix="hf-exq-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        # Compile the very bytes that were hashed, whatever happens to the originals meanwhile.
        for source, content in sources.items():
            (scratch / "csrc" / source).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "csrc" / source).write_bytes(content)
        (scratch / "build.ninja").write_text(recipe.ninja_file, encoding="utf-8")
        _run_ninja(recipe, scratch)
        _publish(scratch / "kernels.so", destination)


def _publish(library: Path, destination: Path) -> None:
    """The copy takes the destination's name only when it is whole and on disk."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination.parent) as folder:
        staged = shutil.copy(library, folder)
        with open(staged, "rb") as file:
            os.fsync(file.fileno())
        os.replace(staged, destination)


def _run_ninja(recipe: Recipe, scratch: Path) -> None:
    started, compiler_output = time.monotonic(), []
    with subprocess.Popen(
        [recipe.ninja],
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
        raise BuildError(f"{recipe.failure} The compiler said:\n{words}")
    if words:
        logger.info("hf-exq: the compiler said:\n%s", words)
