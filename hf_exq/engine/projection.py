"""Linears that read the same input, run as one matmul where their formats allow."""

from typing import NamedTuple

import torch

from hf_exq.engine.step import Step
from hf_exq.ops import lora, rowwise
from hf_exq.ops.graph import Graph
from hf_exq.ops.matmul import Part, matmul
from hf_exq.ops.rowwise import Norm


class Projection(NamedTuple):
    parts: tuple[Part, ...]
    first_linear: int  # the first part's number among the model's linears
    together: bool

    def run(
        self,
        step: Step,
        x: torch.Tensor,
        norm: Norm | None = None,
        gated: bool = False,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        queue, parts = step.queue, self.parts
        widths = [part.weight.layout.out_features for part in parts]
        out = queue.empty((len(x), widths[0] if gated else sum(widths)), x.dtype)
        adapters = step.adapters[self.first_linear : self.first_linear + len(parts)]
        adapts_later = False
        if any(each.terms for each in adapters):
            adapts_later = not isinstance(queue, Graph)
            parts = tuple([part._replace(adapters=each) for part, each in zip(parts, adapters, strict=True)])
        if self.together and not adapts_later:
            matmul(queue, x, parts, out, norm, gated, residual, step.mix)
            return out

        product = queue.empty((len(x), sum(widths)), x.dtype) if gated else out
        columns, multiplied = product.split(widths, dim=1), parts
        if adapts_later:
            x, norm = x if norm is None else rowwise.rms_norm(queue, x, norm), None
            multiplied = tuple(Part(part.weight) for part in parts)
        if self.together:
            matmul(queue, x, multiplied, product)
        else:
            for part, own_columns in zip(multiplied, columns, strict=True):
                matmul(queue, x, [part], own_columns, norm, mix=step.mix)
        if adapts_later:
            for part, own_columns in zip(parts, columns, strict=True):
                lora.finish(own_columns, x, part.adapters, step.adapter_runs, part.bias)
        if gated:
            rowwise.gate(queue, product, out)
        return out if residual is None else out.add_(residual)
