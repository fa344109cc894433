"""The experts' matmuls for training, forwards and backwards, on rows that are sorted by expert.

The outputs of a parameter's stacks lie side by side. An update's factor has a matrix for each expert.
"""

from typing import Any

import torch

from hf_exq.ops.experts.layout import dequantize_stack
from hf_exq.ops.experts.matmul import Stacks, describe_input, on_device, project
from hf_exq.ops.experts.op import Groups, dense_grouped_linear
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import expert_shape
from hf_exq.ops.layout import TILE
from hf_exq.ops.linear.gradient import transposed_layout
from hf_exq.ops.linear.matmul import Part, describe_weights, point_at
from hf_exq.ops.linear.update import Update


def _suits_hopper(parameter: Stacks, batches: Any) -> bool:
    layout = parameter.stacks[0].weight.layout
    is_plain = all(stack.weight.order is None and stack.weight.layout == layout for stack in parameter.stacks)
    return batches.kernel == "hopper" and is_plain and not (layout.in_features | layout.out_features) % TILE


def _expanded(update: Update, groups: Groups) -> torch.Tensor:
    return dense_grouped_linear(update.low, update.factor.view(-1, *update.factor.shape[-2:]), groups)


def product(queue: Queue, x: torch.Tensor, parameter: Stacks, groups: Groups, update: Update | None) -> torch.Tensor:
    """Multiplies each row by its expert's weights, and adds the bias and the update, but not the parameter's terms."""
    batches: Any = groups.batches
    singles = [Stacks((stack,), parameter.bias) for stack in parameter.stacks]
    if not _suits_hopper(parameter, batches):
        outs = [project(queue, x, single, batches) for single in singles]
        out = outs[0] if len(outs) == 1 else torch.cat(outs, dim=1)
        return out if update is None else out.add_(_expanded(update, groups))
    width = parameter.stacks[0].weight.layout.out_features
    out = queue.empty((len(x), len(singles) * width), x.dtype)
    for first, single in zip(range(0, out.shape[1], width), singles, strict=True):
        own = update and update._replace(matrix=update.matrix.columns(first, width))
        project(queue, x, single, batches, out[:, first : first + width], upcoming=single, follows=True, update=own)
    return out


def input_gradient(
    queue: Queue, grad: torch.Tensor, parameter: Stacks, groups: Groups, update: Update | None
) -> torch.Tensor:
    """Returns the contiguous gradient of `product`'s input, plus the update."""
    batches: Any = groups.batches
    limits, layouts = queue.library.limits, tuple([stack.weight.layout for stack in parameter.stacks])
    stacks = on_device(queue, parameter.stacks, batches)
    if not _suits_hopper(parameter, batches) or (layout := transposed_layout(limits, layouts)) is None:
        total = update and _expanded(update, groups)
        for stack, own in zip(stacks, grad.chunk(len(layouts), dim=1), strict=True):
            more = dense_grouped_linear(own, dequantize_stack(stack.weight, grad.dtype), groups)
            total = more if total is None else total.add_(more)
        return total.contiguous()  # type: ignore[union-attr]
    parts = [Part(stack.weight) for stack in stacks]
    out, choices = queue.empty((len(grad), layout.out_features), grad.dtype), batches.struct
    shape = expert_shape(limits, choices.batch_rows, choices.batch_count, layout, False)
    matmul = abi.ExpertMatmul(
        input=describe_input(grad),
        choices=choices,
        weights=describe_weights((layout,)),
        out=out.data_ptr(),
        out_stride=layout.out_features,
        outputs=layout.out_features,
        sorts=True,
        update=update.described() if update else (),
        **{name: getattr(shape, name) for name in ("blocks", "grid", "warps", "depth", "shared_bytes")},
    )
    arguments = abi.TransposedExperts(matmul, describe_weights(layouts))
    point_at(arguments.stored, parts)
    queue.run("exq_experts_transposed", arguments)
    return out
