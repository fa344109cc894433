"""Builds the libraries that csrc/cpu/libraries.toml lists. They link neither torch, Python, OpenMP nor each other."""

import os
import platform
import re
import tomllib
from pathlib import Path

from hf_exq.build import cache
from hf_exq.build.cache import (
    Recipe,
    Sources,
    build_once,
    check_buildable,
    digest,
    is_whole,
    ninja_command,
    read_files,
)
from hf_exq.build.manifest import exported_functions
from hf_exq.build.toolchain import BuildError, find_cpu_toolchain
from hf_exq.disk.cache import cache_folder

SOURCES = cache.SOURCES
CORE = "core"
# Without contraction, every compiler and instruction set rounds where the source does.
FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-ffp-contract=off", "-pthread")
_X86 = ("-mavx2", "-mfma", "-mf16c")
TARGETS = {
    "avx2": ("-DEXQ_LANES=8", *_X86),
    "avx512": ("-DEXQ_LANES=16", *_X86, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"),
    "neon": ("-DEXQ_LANES=4",),
}


class CpuSources:
    """The sources, read once, so that a library that is built later fits the core even after an upgrade."""

    def __init__(self) -> None:
        self._files = read_files(SOURCES, [*SOURCES.glob("cpu/**/[!.]*"), *SOURCES.glob("**/exq*.h")])
        listed = tomllib.loads(self._files["cpu/libraries.toml"].decode())
        self.units = {name: [f"cpu/{unit}" for unit in units] for name, units in listed["libraries"].items()}
        self.served_by = {name: function for function, names in listed["serves"].items() for name in names}
        self.homes = {
            function: name
            for name, units in self.units.items()
            for unit in units
            for function in exported_functions(self._files[unit])
        }

    def of(self, library: str) -> Sources:
        """Returns a library's units, and all that they include."""
        found, pending = {}, list(self.units[library])
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = self._files[name]
                pending += re.findall(r'^#include "(.+)"', found[name].decode(), re.MULTILINE)
        return found


def host_target() -> str:
    """The best instruction set that torch's own operators may use. ATEN_CPU_CAPABILITY can lower it on x86."""
    import torch  # Imported late, because the command imports this module just to print its help.

    if _is_arm():
        return "neon"
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in ("AVX2", "AVX512"):
        raise BuildError("The CPU kernels need AVX2, which this processor lacks or ATEN_CPU_CAPABILITY turns off.")
    return "avx512" if capability == "AVX512" and torch.cpu._is_vnni_supported() else "avx2"


def built_targets() -> list[str]:
    files = CpuSources().of(CORE)
    return [target for target in TARGETS if is_whole(_location(files, target, CORE))]


def library_path(target: str, library: str = CORE, sources: CpuSources | None = None) -> Path:
    """Returns a library for a target, building it unless the cache has it. This processor need not run it."""
    sources = sources or CpuSources()
    files, units = sources.of(library), sources.units[library]
    return build_once(_location(files, target, library), _kind(library), files, lambda: _recipe(target, units))


def planned_path(target: str, library: str = CORE) -> Path:
    """Returns what `library_path` would, without building. Raises if the library is missing and cannot be built."""
    sources = CpuSources()
    if not is_whole(path := _location(sources.of(library), target, library)):
        check_buildable(path, _kind(library), lambda: _recipe(target, sources.units[library]))
    return path


def _is_arm() -> bool:
    system, machine = platform.system(), platform.machine()
    if system not in ("Linux", "Darwin") or machine not in ("x86_64", "aarch64", "arm64"):
        raise BuildError(f"The CPU kernels need Linux or macOS on x86_64 or 64-bit Arm, not {system} on {machine}.")
    return machine != "x86_64"


def _kind(library: str) -> str:
    return "CPU" if library == CORE else f"{library.replace('_', ' ')} CPU"


def _location(files: Sources, target: str, library: str) -> Path:
    return cache_folder() / f"{digest(files, FLAGS, TARGETS[target], platform.system())}-{library}-{target}.so"


def _recipe(target: str, units: list[str]) -> Recipe:
    if _is_arm() != (target == "neon") and "CXX" not in os.environ:
        raise BuildError(f"{target} is not for {platform.machine()}. Set CXX to a cross compiler.")
    compiler, ninja = find_cpu_toolchain()
    lines = [
        "rule compile",
        f"  command = {ninja_command(compiler, *FLAGS, *TARGETS[target], '-Icsrc')} -c $in -o $out",
        "  description = compiled $in",
        "rule link",
        f"  command = {ninja_command(compiler, '-shared', '-pthread')} $in -o $out",
        "  description = linked the library",
        *(f"build {unit}.o: compile csrc/{unit}" for unit in units),
        f"build kernels.so: link {' '.join(f'{unit}.o' for unit in units)}",
    ]
    failure = f"The CPU kernels failed to build with {compiler}. CXX chooses another compiler."
    return Recipe(ninja, "\n".join(lines) + "\n", f"for {target} with {compiler.name}", failure)
