import pytest

from hf_exq.engine import loop
from tests.kernels import dtype, gpu, kernels  # noqa: F401


@pytest.fixture
def fused_calls(monkeypatch):
    """Grows by one with each call that takes the fused loop."""
    calls, real = [], loop.generate
    monkeypatch.setattr(loop, "generate", lambda *arguments: calls.append(1) or real(*arguments))
    return calls
