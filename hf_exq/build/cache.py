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
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from hf_exq.build.toolchain import BuildError
from hf_exq.disk.locks import locked_folder
from hf_exq.disk.publishing import publish
from hf_exq.disk.scratch import scratch_folder
from hf_exq.log import logger

STEP_MARK = "finished step "  # sets ninja's progress lines apart from the compiler's

_PACKAGE = Path(__file__).parents[1]
SOURCES = (_PACKAGE if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent) / "csrc"  # A clone may lack symlinks.
CHECKSUM_BYTES = hashlib.sha256().digest_size

Sources = dict[str, bytes]


class Recipe(NamedTuple):
    ninja: Path
    ninja_file: str  # makes kernels.so from csrc/
    summary: str  # "for sm_90 with nvcc 13.0"
    failure: str  # what to say before a failing compiler's own words


def read_sources(folder: Path) -> Sources:
    """Reads the CUDA sources and the ABI's headers, which are all in this folder but cpu/."""
    found = [*folder.glob("[!.]*"), *(path for path in folder.glob("[!.]*/[!.]*") if path.parent.name != "cpu")]
    return read_files(folder, found)


def read_files(folder: Path, found: Iterable[Path]) -> Sources:
    paths = sorted(path for path in found if path.suffix in (".cu", ".cuh", ".cpp", ".h", ".toml"))
    if not paths:
        raise BuildError(f"The kernels' sources are missing from {folder}. Reinstall from a complete clone.")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def digest(*contents: object) -> str:
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]


def ninja_command(*words: object) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def is_whole(path: Path) -> bool:
    """Checks the checksum that ends a library, which the loader ignores. Loading a truncated one is a bus error."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-CHECKSUM_BYTES]).digest() == content[-CHECKSUM_BYTES:]


@contextlib.contextmanager
def _naming_the_folders(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(
            f"Cannot build the {kind} kernels into {path.parent}: {error}. "
            "HF_EXQ_CACHE and TMPDIR choose the folders, which must be writable and have room."
        ) from error


def check_buildable(path: Path, kind: str, find_recipe: Callable[[], Recipe]) -> Recipe:
    """Returns the recipe, or raises whatever would stop a build of `path` from starting. It writes nothing."""
    try:
        recipe = find_recipe()
        with _naming_the_folders(path, kind):
            tempfile.TemporaryFile(dir=next(filter(os.path.lexists, path.parents))).close()
    except BuildError as error:
        if os.path.exists(path):
            raise BuildError(f"{path} is damaged or cannot be read. {error}") from error
        raise
    return recipe


def build_once(path: Path, kind: str, sources: Sources, find_recipe: Callable[[], Recipe]) -> Path:
    """Builds `path` unless it is there, and returns it. A cached library needs no compiler and no writable cache."""
    if not is_whole(path):
        waiting = f"waiting for another build of the {kind} kernels"
        # Without locks, two first uses both build, and either result is whole.
        with _naming_the_folders(path, kind), locked_folder(path.parent, lambda: _report(waiting)):
            if not is_whole(path):
                _build(path, kind, sources, check_buildable(path, kind, find_recipe))
    return path


def _report(message: str) -> None:
    print(f"hf-exq: {message}", file=sys.stderr, flush=True)


def _build(destination: Path, kind: str, sources: Sources, recipe: Recipe) -> None:
    if destination.exists():
        _report(f"{destination} is damaged or cannot be read, and will be replaced")
    _report(f"building the {kind} kernels {recipe.summary}, once")
    with scratch_folder() as scratch:
        # Compile the very bytes that were hashed, whatever happens to the originals meanwhile.
        for source, content in sources.items():
            (scratch / "csrc" / source).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "csrc" / source).write_bytes(content)
        (scratch / "build.ninja").write_text(recipe.ninja_file, encoding="utf-8")
        _run_ninja(recipe, scratch)
        _publish(scratch / "kernels.so", destination)


def _publish(library: Path, destination: Path) -> None:
    """Copies the library into the cache with its checksum. It gets its name only once it is whole and on disk."""
    with scratch_folder(destination.parent) as folder:
        staged = shutil.copy(library, folder)
        with open(staged, "ab") as file:
            file.write(hashlib.sha256(library.read_bytes()).digest())
        publish(Path(staged), destination)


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
            ninja.terminate()  # Ninja stops the compilers in turn.
            raise
    words = "".join(compiler_output).strip()
    if ninja.returncode:
        raise BuildError(f"{recipe.failure} The compiler said:\n{words}")
    if words:
        logger.info("hf-exq: the compiler said:\n%s", words)
