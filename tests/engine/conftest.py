import pytest

from hf_exq.engine.calls.layers import paged
from hf_exq.engine.generation import loop
from hf_exq.engine.runtime import runner
from hf_exq.engine.step import pages
from hf_exq.ops.attention import long_runs
from hf_exq.ops.launch.cuda import CudaLibrary
from tests.kernels import dtype, gpu, kernels  # noqa: F401


@pytest.fixture(autouse=True)
def caches_stay_paged(monkeypatch):
    """Keeps caches in the engine's pages, even after another test has compiled a model."""
    monkeypatch.setattr(paged, "_stays_paged", True)


@pytest.fixture
def fused_calls(monkeypatch):
    """Grows by one with each call that takes the fused loop."""
    calls, real = [], loop.generate
    monkeypatch.setattr(loop, "generate", lambda *arguments: (real(*arguments), calls.append(1))[0])
    return calls


@pytest.fixture
def steps(monkeypatch):
    """Lists, for each step of the engine, how many new tokens each of its sequences had."""
    seen, real = [], runner.Runner.step

    def step(self, model, segments, *arguments, **options):
        seen.append([len(segment.positions) for segment in segments])
        return real(self, model, segments, *arguments, **options)

    monkeypatch.setattr(runner.Runner, "step", step)
    return seen


@pytest.fixture
def built(monkeypatch):
    """Lists the token count of each graph that is built."""
    sizes, real = [], runner.Runner._build
    monkeypatch.setattr(runner.Runner, "_build", lambda *arguments: sizes.append(arguments[2]) or real(*arguments))
    return sizes


@pytest.fixture
def small_steps(monkeypatch):
    """Shrinks pages, graphs and chunks, so that short prompts cross their edges and reach torch's attention."""
    monkeypatch.setattr(pages, "PAGE_TOKENS", 16)
    monkeypatch.setattr(CudaLibrary, "prompt_buckets", (8, 16))
    monkeypatch.setattr(long_runs, "CHUNK_TOKENS", 32)
    monkeypatch.setattr(long_runs, "PAST_BLOCKS", (128, 32))
    monkeypatch.setattr(long_runs, "FEWEST_TOKENS", 12)
