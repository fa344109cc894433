"""CUDA may read an upload's source at any time until its stream has passed the copy."""

import types
import weakref

import pytest

from hf_exq.ops.launch.uploads import GROUP_UPLOADS


class Source(bytes):
    """Unlike plain bytes, it can hold a witness that dies with it."""


@pytest.mark.cuda_sources
def test_a_source_lives_until_the_device_has_passed_it_and_no_longer(kernels, monkeypatch):
    device = types.SimpleNamespace(is_done=False)
    event = types.SimpleNamespace(record=lambda stream: None, query=lambda: device.is_done)
    monkeypatch.setattr(kernels, "new_event", lambda: event)
    monkeypatch.setattr(kernels, "_uploads", {})

    def upload(number):
        source = Source([number % 256] * 8)
        source.witness = set()
        assert kernels.upload(source).tolist() == list(source)
        return weakref.ref(source.witness)

    early = [upload(number) for number in range(3 * GROUP_UPLOADS + 1)]
    assert all(each() is not None for each in early)
    device.is_done = True
    late = [upload(number) for number in range(2 * GROUP_UPLOADS)]
    assert all(each() is None for each in early) and late[-1]() is not None
