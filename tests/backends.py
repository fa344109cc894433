"""Chooses which tests of the `kernels` fixture run on the CPU backend, and which on the far slower emulator.

Every such test also runs on a GPU, where there is one.
"""

from pathlib import Path

TESTS = Path(__file__).parent
CPU, EMULATED, BOTH = {"cpu"}, {"emulated"}, {"cpu", "emulated"}

# By folder or file under tests/. The longest match counts. The marks `cuda_sources` and `both_backends` overrule it.
BACKENDS = {
    "": CPU,  # the engine's logic
    "ops": BOTH,
    "engine/step": BOTH,
    # What only the CUDA backend does.
    "build": EMULATED,
    "capture": EMULATED,
    "placement": EMULATED,
    "quantize": EMULATED,
    "training": EMULATED,
    "ops/training": EMULATED,
    "ops/linear/test_gradient.py": EMULATED,
}


def has_its_backend(item):
    backend = item.callspec.params.get("kernels") if hasattr(item, "callspec") else None
    if backend not in BOTH or item.get_closest_marker("both_backends"):
        return True
    if backend == "emulated" and _lists_its_own(item):
        return True
    if item.get_closest_marker("cuda_sources"):
        return backend == "emulated"
    place = max((each for each in BACKENDS if item.path.is_relative_to(TESTS / each)), key=len)
    return backend in BACKENDS[place]


def _lists_its_own(item):
    return any(mark.args[0] == "kernels" for mark in item.iter_markers("parametrize"))
