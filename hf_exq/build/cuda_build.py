"""Builds the CUDA libraries that csrc/libraries.toml lists, for one target at a time.

A target is machine code for one architecture ("sm_90"), or PTX ("compute_80"), which the driver
compiles for that or any later card. The libraries link neither torch, Python nor each other.
"""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from hf_exq.build import cache, toolchain
from hf_exq.build.cache import (
    Recipe,
    Sources,
    build_once,
    check_buildable,
    digest,
    is_whole,
    ninja_command,
    read_sources,
)
from hf_exq.build.manifest import Manifest
from hf_exq.build.toolchain import (
    GRAPH_OVERLAP,
    PIPELINED_WGMMA,
    BuildError,
    Nvcc,
    Release,
    dotted,
    driver_runs,
    find_toolchain,
)
from hf_exq.disk.cache import cache_folder
from hf_exq.log import warn_once

SOURCES = cache.SOURCES
CORE = "core"
OLDEST_ARCHITECTURE = 75
COMPILE_FLAGS = ("-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden")
LINK_FLAGS = ("-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL,--no-undefined")


class Target(NamedTuple):
    ptx: bool
    architecture: int
    suffix: str  # "a" ties the code to this one architecture

    @classmethod
    def parse(cls, name: str) -> "Target":
        match = re.fullmatch(r"(sm|compute)_([1-9][0-9]{1,2})(a?)", name)
        if not match or int(match[2]) < OLDEST_ARCHITECTURE:
            raise BuildError(
                f"{name!r} is not a build target for a GPU. Name an architecture from sm_{OLDEST_ARCHITECTURE} on, "
                "such as sm_86, or compute_86 for its PTX."
            )
        return cls(match[1] == "compute", int(match[2]), match[3])

    @property
    def has_wgmma(self) -> bool:
        return self.architecture == 90 and (self.suffix == "a" or not self.ptx)

    def runs_on(self, card: int) -> bool:
        if self.suffix:
            return card == self.architecture
        return card >= self.architecture and (self.ptx or card // 10 == self.architecture // 10)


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


def library_names(sources: Sources, gguf_types: Collection[str] = ()) -> list[str]:
    """Returns the names of the libraries, the core first. Of GGUF's types, only the given ones count, or "all"."""
    manifest = Manifest(sources)
    known = list(dict.fromkeys(manifest.gguf_types.values()))
    wanted = set(known if "all" in gguf_types else map(str.upper, gguf_types))
    if unknown := wanted - set(known):
        raise BuildError(f"No library is for {min(unknown)!r}. Name any of {', '.join(known)}, or all.")
    return [name for name in manifest.libraries if manifest.gguf_types.get(name) in (None, *wanted)]


def built_libraries(library: str = CORE) -> dict[str, Path]:
    """Maps each target to its cached library for the current sources, from the newest nvcc that the driver allows."""
    return {target: path for target, path in _cached_files(read_sources(SOURCES), library) if is_whole(path)}


def _describe(path: Path) -> tuple[Release, str] | None:
    """Parses the compiler's release and the target from a library's file name."""
    name = re.fullmatch(r"\w+-\w+-(\w+)-cuda(\d+)\.(\d+)\.so", path.name)
    return ((int(name[2]), int(name[3])), name[1]) if name else None


def _cached_files(sources: Sources, library: str) -> list[tuple[str, Path]]:
    paths = glob.glob(f"{_digest(sources)}-{library}-*.so", root_dir=cache_folder())
    found = sorted((*build, cache_folder() / name) for name in paths if (build := _describe(Path(name))))
    return [(target, path) for release, target, path in found if driver_runs(release, Target.parse(target).ptx)]


def slowdowns(library: Path) -> list[str]:
    """Lists the speed that this library loses to an old compiler or driver, each loss with its remedy."""
    if not (build := _describe(library)) or (target := Target.parse(build[1])).architecture < 90:
        return []
    release, driver, found = build[0], toolchain.driver_release(), []
    newer = f"Set CUDA_HOME to a toolkit of {dotted(GRAPH_OVERLAP)} or later."
    if release < PIPELINED_WGMMA and target.has_wgmma:
        found.append(f"nvcc {dotted(release)} serializes wgmma, so prompts and large batches are slower. {newer}")
    no_overlap = "cannot overlap the kernels of a decode step, which is then slower."
    if release < GRAPH_OVERLAP:
        found.append(f"nvcc {dotted(release)} {no_overlap} {newer}")
    if driver and driver < GRAPH_OVERLAP:
        found.append(f"a driver for CUDA {dotted(driver)} {no_overlap} Update it to {dotted(GRAPH_OVERLAP)} or later.")
    return found


def library_path(target: str, library: str = CORE, sources: Sources | None = None) -> Path:
    """Returns a library for a target, building it unless the cache has it. This needs no GPU."""
    sources = sources or read_sources(SOURCES)
    path = _location(sources, target, library)
    build_once(
        path, _kind(library), sources | Manifest(sources).unit_sources(), lambda: _recipe(sources, target, library)
    )
    for slowdown in slowdowns(path):
        warn_once(slowdown)
    return path


def planned_path(target: str, library: str = CORE) -> Path:
    """Returns what `library_path` would, without building. Raises if the library is missing and cannot be built."""
    sources = read_sources(SOURCES)
    if not is_whole(path := _location(sources, target, library)):
        check_buildable(path, _kind(library), lambda: _recipe(sources, target, library))
    return path


def _kind(library: str) -> str:
    return "CUDA" if library == CORE else f"{library.replace('_', ' ')} CUDA"


def _location(sources: Sources, target: str, library: str) -> Path:
    parsed = Target.parse(target)
    try:
        nvcc = find_toolchain().nvcc
    except BuildError as error:
        cached = [path for name, path in _cached_files(sources, library) if name == target]
        if found := list(filter(is_whole, cached)) or cached:  # A damaged one is returned, to be reported.
            return found[-1]
        if library == CORE:
            raise
        kind = Manifest(sources).gguf_types.get(library)
        command = f"hf-exq doctor --build {target}{f' --gguf {kind}' if kind else ''}"
        raise BuildError(
            f"{cache_folder()} lacks the {_kind(library)} kernels for {target}, which only some models need. "
            f"`{command}` makes a complete cache, on any machine with a compiler. {error}"
        ) from error
    _check_compiler(nvcc, parsed)
    return cache_folder() / f"{_digest(sources)}-{library}-{target}-cuda{dotted(nvcc.release)}.so"


def _check_compiler(nvcc: Nvcc, target: Target) -> None:
    if target.architecture not in nvcc.architectures:
        known = ", ".join(f"sm_{n}" for n in sorted(nvcc.architectures) if n >= OLDEST_ARCHITECTURE)
        raise BuildError(f"{nvcc.path} does not know sm_{target.architecture}. It builds {known}.")
    if not driver_runs(nvcc.release, target.ptx):
        raise BuildError(
            f"The NVIDIA driver is too old for the PTX of {nvcc.path}, which is CUDA {dotted(nvcc.release)}. "
            "Update the driver, or set CUDA_HOME to a toolkit no newer than the driver."
        )


def _digest(sources: Sources) -> str:
    """Hashes the sources and flags. No path, host compiler or torch version counts, so a cache can be moved."""
    implicit_flags = [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
    return digest(sources, Manifest(sources).unit_sources(), COMPILE_FLAGS, LINK_FLAGS, implicit_flags)


def _recipe(sources: Sources, target: str, library: str) -> Recipe:
    tools = find_toolchain()
    has_wgmma = Target.parse(target).has_wgmma
    units = [unit.path for unit in Manifest(sources).libraries[library] if unit.wgmma in (None, has_wgmma)]
    if target == "sm_90":
        target = "sm_90a"  # It runs on the same cards, and has wgmma.
    code = f"-gencode=arch={target.replace('sm_', 'compute_')},code={target}"
    nvcc = (tools.nvcc.path, f"-ccbin={tools.host_compiler}", code)
    # The wheels keep their libraries in lib/, where nvcc does not look.
    libraries = tools.nvcc.path.parent.parent / "lib"
    lines = [
        "rule compile",
        f"  command = {ninja_command(*nvcc, *COMPILE_FLAGS, '-Icsrc')} -c $in -o $out",
        "  description = compiled $in",
        "rule link",
        f"  command = {ninja_command(*nvcc, *LINK_FLAGS, f'-L{libraries}')} $in -o $out",
        "  description = linked the library",
        *(f"build {unit}.o: compile csrc/{unit}" for unit in units),
        f"build kernels.so: link {' '.join(f'{unit}.o' for unit in units)}",
    ]
    return Recipe(
        tools.ninja,
        "\n".join(lines) + "\n",
        f"for {target} with nvcc {dotted(tools.nvcc.release)}",
        f"The CUDA kernels failed to build with {tools.nvcc.path} and {tools.host_compiler}. "
        "CUDA_HOME and CXX choose other compilers.",
    )
