"""Gives autograd a node for each block. The trained parameters are its inputs, so hooks and DDP see their gradients."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hf_exq.engine.model.parts import Attention, StreamMix
from hf_exq.ops.launch.queue import Queue
from hf_exq.training.batch import Batch
from hf_exq.training.layers import Layer
from hf_exq.training.memory import Held, Memory
from hf_exq.training.parts.blocks import feed, mix
from hf_exq.training.parts.linears import normalise
from hf_exq.training.parts.streams import last_mix
from hf_exq.training.step import Backward, Step

Tensors = tuple[torch.Tensor | None, ...]


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return (
        torch.autocast(device.type, enabled=False) if torch._C._is_any_autocast_enabled() else contextlib.nullcontext()
    )


def require_first_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "The fused training step has no second derivatives, so it cannot take create_graph=True. "
            "Load the model with ExqConfig(fast_decode=False)."
        )


class BlockRun:
    """One block's part in one step."""

    def __init__(
        self, queue: Queue, layer: Layer, batch: Batch, seed: Any, memory: Memory, held: Held, below: Held | None
    ) -> None:
        """`below` belongs to the block before, whose backward comes next."""
        self._new_step: Callable[[], Step] = lambda: Step(queue, layer, seed, batch)
        self._block, self._memory, self._held, self._below = layer.part, memory, held, below
        mixer = layer.part.mixer
        self._gives_kv = isinstance(mixer, Attention) and mixer.is_shared

    def _start(self, extra: Any, kv: Any) -> Step:
        step = self._new_step()
        step.extra, step.kv = extra, kv
        return step

    def _chunks(self, step: Step, tokens: int) -> Iterator[slice]:
        for first in range(0, tokens, chunk := self._held.chunk):
            step.rows = slice(first, first + chunk)
            yield step.rows

    def forward(self, hidden: torch.Tensor, extra: Any, kv: Any) -> Tensors:
        """Returns the hidden states, any keys and values for later blocks, and any router's logits."""
        return self._memory.retrying(lambda: self._forward(self._start(extra, kv), hidden), self._held)

    def _forward(self, step: Step, hidden: torch.Tensor) -> Tensors:
        block, held = self._block, self._held
        if held.keeps:
            hidden, mix_backward = mix(step, block, hidden)
            out, feed_backward = feed(step, block, hidden)
            held.kept = step, mix_backward, feed_backward
        else:
            hidden = mix(step, block, hidden)[0]
            out = _joined(hidden, self._chunks(step, len(hidden)), lambda rows: feed(step, block, hidden[rows])[0])
        # What is kept must not hold an output itself, or the graph would refer to itself.
        kv = step.kv.detach() if self._gives_kv else None
        return out, kv, torch.cat(step.router_logits) if step.router_logits else None

    def backward(self, extra: Any, kv: Any, grad: torch.Tensor, kv_grad: Any, router_grad: Any) -> Tensors:
        """Returns the gradients of the forward's arguments, and then those of the trained parameters."""
        if self._below is not None:
            self._memory.prefetch(self._below)
        return self._memory.retrying(lambda: self._backward(extra, kv, grad, kv_grad, router_grad), self._held)

    def _backward(self, extra: Any, kv: Any, grad: torch.Tensor, kv_grad: Any, router_grad: Any) -> Tensors:
        block, held = self._block, self._held
        kept, held.kept, held.keeps = held.kept, None, False
        step = kept[0] if kept else self._start(extra, kv)
        step.start_backward(kv_grad, router_grad)
        if kept:
            mix_backward, middle_grad = kept[1], kept[2](grad)
        else:
            hidden, mix_backward = mix(step, block, held.checkpoint.read())
            chunks = self._chunks(step, len(hidden))
            middle_grad = _joined(grad, chunks, lambda rows: feed(step, block, hidden[rows], False)[1](grad[rows]))
        kept = hidden = None  # type: ignore[assignment]
        hidden_grad = mix_backward(middle_grad)
        extra_grad = torch.cat(step.extra_grads) if step.extra_grads else None
        return hidden_grad, extra_grad, None if kv is None else step.kv_grad, *step.gradients()


def _joined(like: torch.Tensor, chunks: Iterator[slice], compute: Callable[[slice], torch.Tensor]) -> torch.Tensor:
    """Computes a tensor's rows chunk by chunk."""
    out = None
    for rows in chunks:
        if rows.stop - rows.start >= len(like):
            return compute(rows)
        out = torch.empty_like(like) if out is None else out
        out[rows] = compute(rows)
    return out  # type: ignore[return-value]


class BlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensors:
        ctx.run, hidden, extra, kv, *trained = inputs
        ctx.save_for_backward(extra, kv, *trained)  # Autograd then notices if one is changed before the backward.
        ctx.set_materialize_grads(False)
        ctx.like = hidden.shape, hidden.dtype, hidden.device
        return ctx.run.forward(hidden, extra, kv)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        require_first_order()
        (extra, kv, *_), (shape, dtype, device) = ctx.saved_tensors, ctx.like
        grad = torch.zeros(shape, dtype=dtype, device=device) if grads[0] is None else grads[0].contiguous()
        with without_autocast(device):
            found = ctx.run.backward(extra, kv, grad, *grads[1:])
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.run
        return None, *found


def _last_norm(step: Step, hidden: torch.Tensor) -> tuple[torch.Tensor, Backward]:
    part = step.layer.part
    return last_mix(step, part, hidden) if isinstance(part, StreamMix) else normalise(step, part, hidden)


class NormFunction(torch.autograd.Function):
    """The last norm, or the streams' last mix. It keeps only its input."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        ctx.step, ctx.memory, hidden, *trained = inputs
        ctx.save_for_backward(hidden, *trained)
        return ctx.memory.retrying(lambda: _last_norm(ctx.step, hidden)[0])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        require_first_order()
        step, hidden = ctx.step, ctx.saved_tensors[0]

        def attempt() -> Tensors:
            step.start_backward()
            return _last_norm(step, hidden)[1](grads[0].contiguous()), *step.gradients()

        with without_autocast(hidden.device):
            return None, None, *ctx.memory.retrying(attempt)
