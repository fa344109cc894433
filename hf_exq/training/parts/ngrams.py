"""Qwen4's n-gram layer. Its forward is inference's, and autograd finds its backward, a chunk of tokens at a time."""

import functools

import torch
from torch.nn.functional import pad, silu

from hf_exq.engine.model.parts import NgramLayer
from hf_exq.ops import mapped, ngrams
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.ngrams import NgramGate
from hf_exq.ops.training.delta import Segments
from hf_exq.training.parts.linears import project
from hf_exq.training.step import Backward, Step

CHUNK_VALUES = 1 << 23  # the most values of the streams that the backward takes at once
SCRATCH_BYTES = 16 * 4 * CHUNK_VALUES  # Autograd holds about that many fp32 tensors.
LEAST_SCORE = 1e-6


def embed_ngrams(
    queue: Queue, part: NgramLayer, ids: torch.Tensor, segments: Segments, dtype: torch.dtype
) -> torch.Tensor:
    """Returns each token's rows of the frozen table, side by side. Each row of `ids` starts with an int64's bytes."""
    rows = ngrams.find_rows(queue, ids, part.hashes, segments.states, 0)
    return mapped.lookup(queue, part.table, rows.view(-1), dtype).view(len(ids), -1)


def _added(gate: NgramGate, lasts: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
    """Returns what `ngrams.add` adds, in fp32. Tokens with equal `lasts` are of one sequence."""
    hidden, projected, *norms, filters = (each.float() for each in tensors)
    (rows, size), taps = hidden.shape, filters[:, 0].T.contiguous()
    width = projected.shape[1] - size

    def normed(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.rms_norm(x.unflatten(1, (-1, width)), [width], eps=gate.key_norm.eps) * (
            1 + weight.view(-1, width)
        )

    keys, value = projected.split([size, width], dim=1)
    scores = (normed(keys, norms[0]) * normed(hidden, norms[1])).sum(2, keepdim=True) * width**-0.5
    gated = ((scores.abs().clamp(min=LEAST_SCORE).sqrt() * scores.sign()).sigmoid() * value[:, None]).flatten(1)
    inputs = normed(gated, norms[2]).flatten(1)
    total = inputs * taps[-1]
    for tap, back in zip(taps.flip(0)[1:], range(gate.dilation, rows, gate.dilation), strict=False):
        is_read = lasts[back:] == lasts[:-back]
        total = total.addcmul(pad(inputs[:-back] * is_read[:, None], (0, 0, back, 0)), tap)
    return gated + silu(total)


def add_ngrams(step: Step, part: NgramLayer, hidden: torch.Tensor) -> tuple[torch.Tensor, Backward]:
    """`step.extra` is what `embed_ngrams` gave."""
    gate, segments = part.gate, step.batch.segments
    projected, inputs_backward = project(step, part.inputs, step.extra)
    parameters = gate.key_norm.weight, gate.query_norm.weight, gate.output_norm.weight, gate.filters

    def backward(grad: torch.Tensor) -> torch.Tensor:
        total, projected_grad = grad.clone(), torch.zeros_like(projected)
        chunk, reach = max(1, CHUNK_VALUES // hidden.shape[1]), (gate.filters.shape[2] - 1) * gate.dilation
        for first in range(0, len(hidden), chunk):
            before = min(first, reach)  # The convolution also reads these earlier tokens.
            rows, own = slice(first - before, first + chunk), pad(grad[first : first + chunk], (0, 0, before, 0))
            added = functools.partial(_added, gate, segments.lasts[rows])
            found = step.pull_back(added, [hidden[rows], projected[rows]], parameters, own.float())
            total[rows].add_(found[0])
            projected_grad[rows].add_(found[1])
        inputs_backward(projected_grad)
        return total

    return ngrams.add(step.queue, hidden, projected, gate, segments.states, 0), backward
