"""Report versions, cards, compilers and the path that will run; optionally build the kernels now."""

import argparse
import platform
from pathlib import Path

from hf_exq.build import cpu_build, cuda_build, toolchain

PACKAGES = ("torch", "transformers", "peft", "accelerate", "safetensors")
Card = tuple[str, tuple[int, int]]  # a label and the compute capability


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--build",
        nargs="*",
        metavar="ARCH",
        help="only build the kernels: for this machine or, with no GPU needed, for the likes of sm_86, avx2 and avx512",
    )


def run(arguments: argparse.Namespace) -> int:
    """Fails if there is a GPU whose kernels cannot run."""
    if arguments.build is not None:
        _build(arguments.build)
        return 0
    _show("hf-exq", f"{toolchain.installed_version('hf-exq') or 'not installed'}, in {Path(__file__).parents[1]}")
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in PACKAGES:
        _show(package, toolchain.installed_version(package) or "not installed")
    driver = toolchain.driver_release()
    _show("Driver", f"runs CUDA {toolchain.dotted(driver)}" if driver else "no NVIDIA driver")
    _show_compilers()
    built = sorted([*cpu_build.built_targets(), *cuda_build.built_libraries()])
    _show("Cache", f"{cuda_build.cache_folder()}, built: {', '.join(built) or 'nothing yet'}")
    _show_cpu()
    cards = _cards()
    if not cards:
        _show("GPU", _why_no_card(driver))
    runnable = [_show_card(card) for card in cards]
    return 0 if all(runnable) else 1


def _show(label: str, text: str) -> None:
    print(f"{label:<13}{text}", flush=True)


def _cards() -> list[Card]:
    import torch

    if torch.version.cuda is None or not torch.cuda.is_available():
        return []
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [(f"{card.name}, {card.total_memory / 2**30:.0f} GiB", (card.major, card.minor)) for card in cards]


def _why_no_card(driver: toolchain.Release | None) -> str:
    import torch

    if driver is None:
        return "none"
    if torch.version.cuda is None:
        return "unusable: this torch was built without CUDA. Install a CUDA build of torch."
    if int(torch.version.cuda.split(".")[0]) > driver[0]:
        return (
            f"unusable: this torch needs CUDA {torch.version.cuda}. Update the driver, or install a torch built for it."
        )
    return "none that torch can see. Check nvidia-smi and CUDA_VISIBLE_DEVICES."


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
    return "already built" if library.exists() else "to be built on first use"


def _show_cpu() -> None:
    import torch

    _show("CPU", f"threads: {torch.get_num_threads()}")
    try:
        target = cpu_build.host_target()
        _show("Will run", f"the CPU kernels for {target}, {_state(cpu_build.planned_path(target))}")
    except toolchain.BuildError as error:
        _show("Will run", f"the slow PyTorch reference path. {error}")


def _show_card(card: Card) -> bool:
    label, capability = card
    _show("GPU", f"{label}, sm_{capability[0]}{capability[1]}")
    try:
        target = cuda_build.target_for(capability)
        state = _state(cuda_build.planned_path(target))
    except toolchain.BuildError as error:
        _show("Will run", f"nothing on this GPU. {error}")
        return False
    _show("Will run", f"the CUDA kernels for {target}, {state}")
    return True


def _build(targets: list[str]) -> None:
    targets = targets or [cuda_build.target_for(capability) for _, capability in _cards()] or [cpu_build.host_target()]
    builders = {target: cpu_build if target in cpu_build.TARGETS else cuda_build for target in targets}
    for target, builder in builders.items():
        builder.planned_path(target)  # refuses a bad name before the others take their time
    for target, builder in builders.items():
        print(builder.library_path(target), flush=True)
