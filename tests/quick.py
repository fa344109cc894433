"""What `-m "not slow"` leaves out besides the tests that are marked: most cases of each parametrized test.

Also what only `--exhaustive` runs.
"""

import collections
import math

import pytest

# How many cases of a test stay, for each device or kind of kernels. Elsewhere it is one.
CASES = {"build": math.inf, "corpus": math.inf, "formats": math.inf, "nn": math.inf, "ops": 2, "quantize": 3}

# Each takes a second or more. `pytest -m "not slow" --durations 20` finds new ones.
SLOW = (
    "test_a_gpu_keeps_room_to_calibrate_or_the_load_is_refused",
    "test_a_host_that_is_too_small_does_not_undo_the_plan_for_the_gpu",
    "test_compiles_to_one_graph",
    "test_it_applies_an_adapter",
    "test_loading_and_running_stay_under_max_memory",
    "test_the_plan_allows_for_the_cuda_allocators_whole_blocks",
    "test_the_plan_has_the_exact_sizes_of_producers_checkpoints",
)


# Sweeps that take minutes on the emulator. Every third case runs by default, and every case on a GPU.
SWEEPS = (
    "test_a_renamed_name",
    "test_a_stop_at_each_step",
    "test_each_kind_of_adapter",
    "test_switching_any_feature_off_is_noticed",
)


def thin_sweeps(items):
    seen = collections.Counter()
    for item in items:
        if item.originalname in SWEEPS and "cuda" not in item.name:
            if seen[item.originalname] % 3:
                item.add_marker(pytest.mark.skip(reason="runs with --exhaustive"))
            seen[item.originalname] += 1


def mark_slow(items):
    kept = collections.Counter()
    for item in items:
        if item.originalname in SLOW:
            item.add_marker(pytest.mark.slow)
        elif hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            key = (
                item.path,
                item.originalname,
                *(str(item.callspec.params.get(name)) for name in ("device", "kernels")),
            )
            kept[key] += 1
            if kept[key] > CASES.get(item.path.parent.name, 1):
                item.add_marker(pytest.mark.slow)
