import collections

import pytest

from hf_exq.ops.library import Library
from tests.kernels import gpu, kernels  # noqa: F401


@pytest.fixture
def launches(monkeypatch):
    """How often each of the library's functions has been called, from any thread."""
    counts, real = collections.Counter(), Library.call

    def call(self, name, *arguments):
        counts[name] += 1
        return real(self, name, *arguments)

    monkeypatch.setattr(Library, "call", call)
    return counts
