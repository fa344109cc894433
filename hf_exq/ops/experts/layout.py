"""One projection of all a mixture's experts, as a `KernelWeight` with one more dimension: a stack.

Its records are [experts, tiles, words], its order [experts, 2, columns], and its layout is that of one expert.
"""

from collections.abc import Iterator, Sequence

import torch

from hf_exq.formats.packed import consecutive_groups
from hf_exq.ops.launch import lending
from hf_exq.ops.layout import DTYPES, TILE, TRAILER_BYTES, KernelWeight, Layout, from_kernel, to_kernel
from hf_exq.ops.linear.op import dequantize

RUN_WEIGHTS = 1 << 25  # Weights packed at once: enough to hide the launches, in little memory.
_MOST_TILES = 1 << 15  # the most tiles that one launch dequantizes


def placeholder(experts: int, one: KernelWeight) -> KernelWeight:
    """Returns a stack of experts like `one`, without storage."""
    records = torch.empty((experts, *one.layout.shape), dtype=torch.int32, device="meta")
    return KernelWeight(
        records, None if one.order is None else records.new_empty(experts, *one.order.shape), one.layout
    )


def expert_of(stack: KernelWeight, expert: int) -> KernelWeight:
    return KernelWeight(stack.records[expert], None if stack.order is None else stack.order[expert], stack.layout)


def run_length(layout: Layout) -> int:
    """How many experts to treat as one matrix, with their outputs one after another. They must fill whole tiles."""
    return 1 if layout.out_features % TILE else max(1, RUN_WEIGHTS // (layout.in_features * layout.out_features))


def runs(stack: KernelWeight) -> Iterator[tuple[slice, KernelWeight]]:
    """Yields the stack as matrices of whole experts, each with its range of experts. `join` is the inverse."""
    length = run_length(stack.layout) if stack.order is None else 1
    for first in range(0, len(stack.records), length):
        records = stack.records[first : first + length]
        layout = stack.layout._replace(out_features=len(records) * stack.layout.out_features)
        order = None if stack.order is None else stack.order[first]
        yield slice(first, first + len(records)), KernelWeight(records.flatten(0, 1), order, layout)


def join(matrices: Sequence[KernelWeight], out_features: int) -> KernelWeight:
    """Makes a stack from matrices of whole experts. If only some need zero points or wide scales, all get them."""
    layouts = {each.layout._replace(out_features=out_features) for each in matrices}
    scale_types = {layout.scale_type for layout in layouts}
    widest = {
        "scale_type": scale_types.pop() if len(scale_types) == 1 else DTYPES.index(torch.float32),
        "has_zeros": max(layout.has_zeros for layout in layouts),
    }
    layout, *others = {layout._replace(**widest) for layout in layouts}
    if others:
        raise ValueError("its experts differ in the sizes of their groups")
    if layout.traits.has_table:
        tables = torch.stack([each.records[0, -TRAILER_BYTES // 4 :] for each in matrices])
        if (tables != tables[0]).any():
            raise ValueError("its experts differ in what their codes stand for")
    is_reordered = any(each.order is not None for each in matrices)
    records, orders = [], []
    for matrix in matrices:
        if (wide := matrix.layout._replace(**widest)) != matrix.layout:
            matrix = to_kernel(from_kernel(matrix), wide)
        records.append(matrix.records.view(-1, *layout.shape))
        if is_reordered:
            order = _inputs_in_order(layout).to(matrix.records.device) if matrix.order is None else matrix.order
            orders.append(order.expand(len(records[-1]), -1, -1))
    return KernelWeight(torch.cat(records), torch.cat(orders) if orders else None, layout)


def _inputs_in_order(layout: Layout) -> torch.Tensor:
    columns = torch.arange(layout.columns, dtype=torch.int32, device="cpu")
    groups = consecutive_groups(layout.columns, layout.group_size, "cpu").clamp(max=layout.groups - 1)
    return torch.stack([columns.where(columns < layout.in_features, -1), groups])


def dequantize_stack(stack: KernelWeight, dtype: torch.dtype) -> torch.Tensor:
    """Returns the dense [experts, out, in] weights."""
    records, order, layout = stack
    width = layout.in_features if order is None else layout.columns
    if not torch.compiler.is_compiling():  # The parts, their join and a reordered copy can all exist at once.
        lending.make_room(records.device, 3 * len(records) * layout.out_features * width * dtype.itemsize)
    parts = [
        dequantize(KernelWeight(tiles, None, layout._replace(in_features=width, out_features=TILE * len(tiles))), dtype)
        for tiles in records.flatten(0, 1).split(_MOST_TILES)
    ]
    dense = (parts[0] if len(parts) == 1 else torch.cat(parts)).view(len(records), -1, width)[:, : layout.out_features]
    if order is None:
        return dense
    columns = order[:, :1].argsort()[..., -layout.in_features :]
    return dense.gather(2, columns.expand(-1, layout.out_features, -1))
