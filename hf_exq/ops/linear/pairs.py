"""One launch for a decode step's linears in two of GGUF's types, as Q4_K_M and Q5_K_M have them."""

from collections.abc import Sequence

import torch

from hf_exq.formats.encodings import Encoding
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import narrow_shape
from hf_exq.ops.linear.matmul import Parts, describe_weights, point_at
from hf_exq.ops.rowwise import Norm

MOST_ROWS = 8
SECOND = Encoding.Q6_K  # the type that llama.cpp gives the linears that it spares


def is_pair(x: torch.Tensor, runs: Sequence[Parts]) -> bool:
    """Whether `matmul_pair` takes these runs of alike parts."""
    if len(runs) != 2 or len(x) > MOST_ROWS or x.stride(0) % 8 or x.data_ptr() % 16:
        return False
    layouts = [run.layouts[0] for run in runs]
    return (
        sum(each.encoding == SECOND for each in layouts) == 1
        and all(each.traits.is_block and each.columns == x.shape[1] for each in layouts)
        and not any(part.weight.order is not None or part.adapters.terms for run in runs for part in run)
    )


def matmul_pair(
    queue: Queue, x: torch.Tensor, runs: Sequence[Parts], outs: Sequence[torch.Tensor], norm: Norm | None
) -> None:
    """Writes each run's outputs for norm(x). A norm needs `can_stage_norm`."""
    (rows, inputs), halves = x.shape, []
    ordered = sorted(zip(runs, outs, strict=True), key=lambda each: each[0].layouts[0].encoding == SECOND)
    tiles, first = sum(layout.tiles for run in runs for layout in run.layouts), ordered[0][0].layouts[0]
    shape, _ = narrow_shape(queue.library.limits, rows, tiles, first, False, 2 * inputs * (norm is not None), False)
    for run, out in ordered:
        weights = describe_weights(run.layouts)
        half = abi.Matmul(
            x=x.data_ptr(), x_stride=x.stride(0), out=out.data_ptr(), out_stride=out.stride(0), rows=rows,
            inputs=inputs, dtype=abi.DTYPE_CODES[x.dtype], weights=weights,
            **shape._replace(blocks=weights.tiles)._asdict(),
        )  # fmt: skip
        point_at(half.weights, run)
        if norm is not None:
            norm.add_to(half)
        halves.append(half)
    queue.run(first.kernel("exq_matmul_pair"), abi.MatmulPair(*halves))
