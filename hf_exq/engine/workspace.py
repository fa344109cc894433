"""What persists between calls: KV storage and the graphs of the step."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hf_exq.engine.decoder import Decoder
from hf_exq.engine.kv import KVStorage
from hf_exq.nn.linear import QuantLinear
from hf_exq.ops.attention import Positions, attend
from hf_exq.ops.queue import Graph
from hf_exq.ops.rowwise import rms_norm

MAX_GRAPHS = 16  # one for each batch size, kind of cache and choice of adapters

# Keyed by a packed weight's storage, so moving or deleting a model frees its workspace with no hook on the model.
_idle = WeakIdKeyDictionary()


class Step:
    """The graph of all layers for one batch size, from `embedded` to `normed`. It serves every context length."""

    def __init__(self, decoder: Decoder, storage: KVStorage, cache_bits: int, rows: int) -> None:
        self.graph = graph = Graph(decoder.kernels)
        like = decoder.norm.weight
        self.embedded = hidden = graph.empty("embedded", (rows, len(like)), like.dtype)
        self.positions = positions = Positions(
            graph.empty("cursors", (rows, 3), torch.int32),
            graph.empty("frequencies", (decoder.layers[0].heads.size // 2,), torch.float32),
            decoder.rotary.attention_scaling,
        )
        for layer, cache in zip(decoder.layers, storage.table, strict=True):
            mlp = [part.weight.records for part in layer.gate_up.parts]
            attention = functools.partial(
                attend, graph, heads=layer.heads, cache=cache, positions=positions, bits=cache_bits, upcoming=mlp
            )
            hidden = layer.run(graph, hidden, attention)
        self.normed = rms_norm(graph, hidden, decoder.norm)


class Workspace:
    def __init__(self, decoder: Decoder) -> None:
        self.signature: Any = None  # of the decoder that has borrowed it
        self.stream = decoder.kernels.new_stream()
        with torch.inference_mode(False):  # a later call may be outside it
            self.storage = KVStorage(len(decoder.layers), decoder.kernels.device)
        self._steps: dict[tuple[int, int, Any], Step] = {}  # the most recently used last

    def step(self, decoder: Decoder, cache_bits: int, rows: int) -> Step:
        key = (rows, cache_bits, self.signature)
        with torch.inference_mode(False):
            known = self._steps.pop(key, None)
            step = self._steps[key] = known or Step(decoder, self.storage, cache_bits, rows)
        if len(self._steps) > MAX_GRAPHS:
            del self._steps[next(iter(self._steps))]
        return step


@contextlib.contextmanager
def borrow(decoder: Decoder) -> Iterator[Workspace]:
    """The model's workspace, or a new one if another call has it, so calls never wait for or disturb each other."""
    key = decoder.layers[0].qkv.parts[0].weight.records.untyped_storage()
    workspace = _idle.pop(key, None)
    if workspace is None or len(workspace.storage.table) != len(decoder.layers):
        workspace = Workspace(decoder)
    workspace.signature, pinned = decoder.pin()
    try:
        yield workspace
    except BaseException:
        _drain(workspace, decoder)
        workspace.storage.release()  # the traceback may keep the workspace alive, and memory may be what failed
        raise
    _drain(workspace, decoder)
    _idle[key] = workspace
    del pinned


def _drain(workspace: Workspace, decoder: Decoder) -> None:
    workspace.stream.synchronize()
    decoder.kernels.current_stream().synchronize()


def release_memory(model: torch.nn.Module) -> None:
    """Free the KV storage and CUDA graphs that `generate()` keeps between calls. The next call makes them again."""
    for module in model.modules():
        if isinstance(module, QuantLinear):
            _idle.pop(module.qweight.untyped_storage(), None)
