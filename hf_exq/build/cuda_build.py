"""Builds the CUDA sources of csrc/ into one shared library for each target.

A target is machine code for one architecture ("sm_90"), or PTX ("compute_80"), which the driver
compiles for that or any later card. The library links neither torch nor Python.
"""

import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

from hf_exq.build import cache, toolchain
from hf_exq.build.cache import (
    Recipe,
    Sources,
    build_once,
    cache_folder,
    check_buildable,
    digest,
    is_whole,
    ninja_command,
    read_sources,
)
from hf_exq.build.toolchain import (
    GRAPH_OVERLAP,
    PIPELINED_WGMMA,
    BuildError,
    Nvcc,
    Release,
    Toolchain,
    dotted,
    driver_runs,
    find_toolchain,
)
from hf_exq.log import warn_once

SOURCES = cache.SOURCES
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


def built_libraries() -> dict[str, Path]:
    """For each target, the cached library of today's sources from the newest compiler that the driver allows."""
    return {target: path for target, path in _cached_files() if is_whole(path)}


def _describe(path: Path) -> tuple[Release, str] | None:
    """The compiler's release and the target, from a library's name."""
    name = re.fullmatch(r"\w+-(\w+)-cuda(\d+)\.(\d+)\.so", path.name)
    return ((int(name[2]), int(name[3])), name[1]) if name else None


def _cached_files() -> list[tuple[str, Path]]:
    paths = glob.glob(f"{_digest(read_sources(SOURCES))}-*.so", root_dir=cache_folder())
    found = sorted((*build, cache_folder() / name) for name in paths if (build := _describe(Path(name))))
    return [(target, path) for release, target, path in found if driver_runs(release, Target.parse(target).ptx)]


def slowdowns(library: Path) -> list[str]:
    """What this library loses to an old compiler or driver, each with its remedy."""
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


def library_path(target: str) -> Path:
    """The library for a target, built now unless the cache has it. Needs no GPU."""
    sources = read_sources(SOURCES)
    path = build_once(_location(sources, target), "CUDA", sources, lambda: _recipe(sources, target, find_toolchain()))
    for slowdown in slowdowns(path):
        warn_once(slowdown)
    return path


def planned_path(target: str) -> Path:
    """What `library_path` would return. Raises if that is neither built nor can be."""
    sources = read_sources(SOURCES)
    if not is_whole(path := _location(sources, target)):
        check_buildable(path, "CUDA", lambda: _recipe(sources, target, find_toolchain()))
    return path


def _location(sources: Sources, target: str) -> Path:
    parsed = Target.parse(target)
    try:
        nvcc = find_toolchain().nvcc
    except BuildError:
        if built := built_libraries().get(target) or dict(_cached_files()).get(target):  # a damaged one gets named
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


def _digest(sources: Sources) -> str:
    """Covers no path, host compiler or torch version: a cache can move to another machine, and outlives upgrades."""
    implicit_flags = [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
    return digest(sources, COMPILE_FLAGS, LINK_FLAGS, implicit_flags)


def _recipe(sources: Sources, target: str, tools: Toolchain) -> Recipe:
    has_wgmma = Target.parse(target).has_wgmma
    if target == "sm_90":
        target = "sm_90a"  # it runs on the same cards, and has wgmma
    unused = "matmul/tiled.cu" if has_wgmma else "matmul/hopper.cu"
    units = [source for source in sources if source.endswith(".cu") and source != unused]
    units.sort(key=lambda unit: not unit.startswith("matmul"))  # they take longest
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
