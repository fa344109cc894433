"""Where a GPU shares the host's memory, CUDA counts the page cache as used."""

import types

import psutil
import pytest
import torch

from hf_exq.ops.launch import memory
from hf_exq.placement import budget

GB = 1 << 30


@pytest.mark.parametrize(("is_integrated", "expected"), [(0, 3 * GB), (1, 101 * GB)])
def test_the_page_cache_counts_as_free_only_on_a_gpu_that_shares_it(monkeypatch, is_integrated, expected):
    card = types.SimpleNamespace(is_integrated=is_integrated)
    held = {f"{name}_bytes": {"all": {"current": size * GB}} for name, size in (("reserved", 5), ("allocated", 4))}
    fakes = {"mem_get_info": (2 * GB, 128 * GB), "memory_stats_as_nested_dict": held}
    for name, value in (fakes | {"get_device_properties": card, "is_available": True}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=100 * GB))
    assert memory.free_bytes(0) == expected
    limits = budget._shared_limits()
    assert 80 * GB < limits[0] < sum(limits.values()) < 100 * GB if is_integrated else limits is None
