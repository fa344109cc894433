"""Report versions, cards and compilers, or how a model will run; optionally build the kernels now."""

import argparse
import datetime
import os
import platform
from collections.abc import Collection
from pathlib import Path

from hf_exq.build import cpu_build, cuda_build, toolchain
from hf_exq.build.cache import is_whole, read_sources
from hf_exq.build.cards import Card, usable_cards, why_unused
from hf_exq.disk.cache import LIMIT_VARIABLE, WeightCache, cache_folder

PACKAGES = ("torch", "transformers", "peft", "accelerate", "safetensors")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task = parser.add_mutually_exclusive_group()
    task.add_argument(
        "model", nargs="?", metavar="MODEL", help="only say how this model, or this adapter's base, will run"
    )
    task.add_argument(
        "--build",
        nargs="*",
        metavar="ARCH",
        help="only build the kernels: for this machine or, with no GPU needed, for the likes of sm_86, avx2 and neon",
    )
    parser.add_argument(
        "--gguf", nargs="+", default=[], metavar="TYPE", help="with --build, also for types such as Q4_K, or for all"
    )


def run(arguments: argparse.Namespace) -> int:
    """Prints the report. The status is 1 if torch does not import, or if it sees a GPU whose kernels cannot run."""
    if arguments.build is not None:
        _build(arguments.build, arguments.gguf)
        return 0
    if arguments.model is not None:
        from hf_exq.cli.commands.model_report import report

        for label, text in report(arguments.model, arguments.dtype):
            _show(label, text)
        return 0
    _show("hf-exq", f"{toolchain.installed_version('hf-exq') or 'not installed'}, in {Path(__file__).parents[2]}")
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in PACKAGES:
        _show(package, toolchain.installed_version(package) or "not installed")
    driver = toolchain.driver_release()
    _show("Driver", f"runs CUDA {toolchain.dotted(driver)}" if driver else "no NVIDIA driver")
    _show_compilers()
    built = sorted([*cpu_build.built_targets(), *cuda_build.built_libraries()])
    _show("Cache", f"{cache_folder()}, built: {', '.join(built) or 'nothing yet'}")
    _show_kept_weights()
    try:
        import torch
    except (ImportError, OSError) as error:
        _show("Will run", f"nothing, as torch does not import ({error}). Install it again.")
        return 1
    _show("CPU", f"threads: {torch.get_num_threads()}")
    _show_cpu_kernels()
    cards = usable_cards()
    if not cards:
        _show("GPU", f"present but unused: {reason}" if (reason := why_unused()) else "none")
    runnable = [_show_card(card) for card in cards]
    return 0 if all(runnable) else 1


def _show(label: str, text: str) -> None:
    print(f"{label:<13}{text}", flush=True)


def _show_kept_weights() -> None:
    cache = WeightCache()
    _show(
        "Weights",
        f"{cache.folder}, up to {cache.limit / 2**30:g} GiB" if cache.limit else f"not kept, by {LIMIT_VARIABLE}",
    )
    for folder, model, size, last_use in reversed(cache.entries()):
        used = f"of {model!a}, last used on {datetime.date.fromtimestamp(last_use)}" if model else "damaged"
        _show("Kept", f"{folder.name}: {size / 2**20:,.0f} MiB, {used}")


def _show_compilers() -> None:
    try:
        found = toolchain.find_toolchain()
    except toolchain.BuildError as error:
        _show("Compiler", f"missing. {error}")
        return
    _show("Compiler", f"nvcc {toolchain.dotted(found.nvcc.release)}, {found.nvcc.path}")
    _show("C++", str(found.host_compiler))
    _show("ninja", str(found.ninja))


def _state(library: Path) -> str:
    folder = next(filter(os.path.exists, library.parents))
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise toolchain.BuildError(f"{folder} is mounted noexec, so no library loads from it. Set HF_EXQ_CACHE.")
    if is_whole(library):
        return "already built"
    return "damaged, and to be built again on first use" if os.path.exists(library) else "to be built on first use"


def _show_cpu_kernels() -> None:
    try:
        target = cpu_build.host_target()
        _show("Will run", f"the CPU kernels for {target}, {_state(cpu_build.planned_path(target))}")
    except toolchain.BuildError as error:
        _show("Will run", f"the slow PyTorch reference path. {error}")


def _cuda_libraries(gguf_types: Collection[str] = ()) -> list[str]:
    return cuda_build.library_names(read_sources(cuda_build.SOURCES), gguf_types)


def _show_card(card: Card) -> bool:
    label, capability = card
    _show("GPU", f"{label}, sm_{capability[0]}{capability[1]}")
    try:
        target = cuda_build.target_for(capability)
        state = _state(library := cuda_build.planned_path(target))
    except toolchain.BuildError as error:
        _show("Will run", f"nothing on this GPU. {error}")
        return False
    _show("Will run", f"the CUDA kernels for {target}, {state}")
    for name in _cuda_libraries()[1:]:
        try:
            state = _state(cuda_build.planned_path(target, name))
        except toolchain.BuildError as error:
            state = f"unavailable. {error}"
        _show("If needed", f"the {name} library, {state}")
    for slowdown in cuda_build.slowdowns(library):
        _show("Note", slowdown)
    return True


def _build(targets: list[str], gguf_types: list[str]) -> None:
    libraries = _cuda_libraries(gguf_types)[1:]
    targets = (
        targets or [cuda_build.target_for(capability) for _, capability in usable_cards()] or [cpu_build.host_target()]
    )
    builders = {target: cpu_build if target in cpu_build.TARGETS else cuda_build for target in targets}
    for target, builder in builders.items():
        builder.planned_path(target)  # This refuses a bad name before any slow build starts.
    for target, builder in builders.items():
        print(builder.library_path(target), flush=True)
        for name in libraries if builder is cuda_build else list(cpu_build.CpuSources().units)[1:]:
            print(builder.library_path(target, name), flush=True)
