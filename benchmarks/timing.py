"""Clocks."""

import statistics
import time
from collections.abc import Callable

import torch
import transformers


def seconds(call: Callable[[], object]) -> float:
    """Wall clock, until the GPU is done."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def replay_microseconds(call: Callable[[], object], replays: int = 15) -> float:
    """The median time of `call` as a CUDA graph, which leaves the host out."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    time.sleep(0.1)  # capturing frees memory, and that, like heavy work, slows what follows
    times = []
    for _ in range(replays):
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before.record()
        graph.replay()
        after.record()
        after.synchronize()
        times.append(1e3 * before.elapsed_time(after))
    return statistics.median(times)


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}"
