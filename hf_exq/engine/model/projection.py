"""Runs a projection for inference, with its adapters, as one matmul where the formats allow."""

from typing import Any

import torch

from hf_exq.engine.model.parts import Projection
from hf_exq.engine.step.context import Step
from hf_exq.ops import rowwise
from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.layout import KernelWeight
from hf_exq.ops.linear import lora
from hf_exq.ops.linear.matmul import Part, alike_runs, can_stage_norm, matmul
from hf_exq.ops.linear.pairs import is_pair, matmul_pair
from hf_exq.ops.rowwise import SILU, Activation, Norm


def project(
    step: Step,
    projection: Projection,
    x: torch.Tensor,
    norm: Norm | None = None,
    gate: Activation | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """With a `gate`, returns gate(first part) * second part. A single fused part is split into those halves."""
    queue, parts = step.queue, projection.parts
    adapters = step.adapters[projection.first_linear : projection.first_linear + len(parts)]
    adapts_later = False
    if any(each.terms for each in adapters):
        adapts_later = not isinstance(queue, Graph)
        parts = tuple([part._replace(adapters=each) for part, each in zip(parts, adapters, strict=True)])
    if gate and len(parts) == 1:
        parts = _half(parts[0], 0), _half(parts[0], 1)
    widths = [part.weight.layout.out_features for part in parts]
    out = queue.empty((len(x), widths[0] if gate else sum(widths)), x.dtype) if out is None else out
    if projection.together and not adapts_later:
        matmul(queue, x, parts, out, norm, gate is not None, residual, step.mix, gate or SILU)
        return out

    product = queue.empty((len(x), sum(widths)), x.dtype) if gate else out
    columns, multiplied = product.split(widths, dim=1), parts
    if norm is not None and (adapts_later or not can_stage_norm(x)):
        x, norm = rowwise.rms_norm(queue, x, norm), None
    if adapts_later:
        multiplied = tuple(Part(part.weight) for part in parts)
    runs = alike_runs(multiplied, projection.together)
    places = product.split([sum(run.widths) for run in runs], dim=1)
    if not queue.library.limits.is_cpu and is_pair(x, runs):
        matmul_pair(queue, x, runs, places, norm)
    else:
        for run, own_columns in zip(runs, places, strict=True):
            matmul(queue, x, run, own_columns, norm, mix=step.mix)
    if adapts_later:
        for part, own_columns in zip(parts, columns, strict=True):
            lora.finish(own_columns, x, part.adapters, step.adapter_runs, part.bias)
    if gate:
        rowwise.gate(queue, columns[0], columns[1], out, gate)
    return out if residual is None else out.add_(residual)


def _half(part: Part, which: int) -> Part:
    """Returns half of a part's outputs, which must be whole tiles. A description cannot hold these views weakly."""

    def of(tensor: Any) -> Any:
        return None if tensor is None else tensor.detach().chunk(2)[which]

    (records, order, layout), bias, (terms, output_scale, tables) = part
    terms = tuple([term and term._replace(b=of(term.b), bias=of(term.bias)) for term in terms])
    weight = KernelWeight(of(records), order, layout._replace(out_features=layout.out_features // 2))
    return Part(weight, of(bias), lora.Adapters(terms, of(output_scale), tables[which:]))
