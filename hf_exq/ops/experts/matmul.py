"""Runs a mixture's experts. Each token makes k choices, and intermediate results have a row for each choice."""

import math
from typing import Any, NamedTuple

import torch

from hf_exq.ops import rowwise
from hf_exq.ops.experts import cache
from hf_exq.ops.experts.lora import Copies, ExpertTerm, describe_terms
from hf_exq.ops.launch import abi, pinned
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import expert_batch_rows, expert_kernel, expert_shape
from hf_exq.ops.layout import TILE, KernelWeight
from hf_exq.ops.linear.matmul import describe_weights
from hf_exq.ops.linear.update import Update
from hf_exq.ops.rowwise import Activation

MAX_EXPERTS = abi.CONSTANTS["MAX_EXPERTS"]


class Gating(NamedTuple):
    """activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)"""

    activation: Activation
    limit: float = math.inf
    up_offset: float = 0.0


class Stack(NamedTuple):
    weight: KernelWeight
    first: int = 0  # where its outputs are among those of the bias and the terms
    step: int = 1


class Stacks(NamedTuple):
    """One of transformers' two expert parameters: down_proj and up_proj are one stack, and gate_up_proj is two."""

    stacks: tuple[Stack, ...]
    bias: torch.Tensor | None = None  # [experts, outputs], contiguous and in the activations' dtype
    terms: tuple[ExpertTerm, ...] = ()
    gating: Gating | None = None  # The outputs of a single stack are their own gates.


class Choices:
    """Each choice's expert, and the batches in which the matmuls take them."""

    def __init__(self, queue: Queue, experts: torch.Tensor, count: int, are_settled: bool = False) -> None:
        """`experts` is contiguous int32 [tokens, k]. If they `are_settled`, a matmul may read them before it waits."""
        (self.tokens, self.k), choices = experts.shape, experts.numel()
        rows = expert_batch_rows(queue.library.limits, len(experts), choices, count)
        batches = min(choices, (choices + (rows - 1) * count) // rows)
        self.struct = abi.Choices(experts.data_ptr(), None, None, choices, count, rows, batches)
        self.kernel = expert_kernel(rows)
        self.needs_sorted_rows = self.kernel == "hopper"
        self.are_settled = are_settled and rows == 1 and not pinned.allocations
        self._tensors = [experts]
        if rows > 1:
            self._tensors += [queue.empty(shape, torch.int32) for shape in ((choices,), (batches, 3))]
            self.struct.sorted, self.struct.batches = (each.data_ptr() for each in self._tensors[1:])
            queue.run("exq_batch_choices", self.struct)


def describe_input(x: torch.Tensor, fan: int = 1) -> Any:
    return abi.ExpertInput(x.data_ptr(), x.stride(0), x.shape[1], fan, abi.DTYPE_CODES[x.dtype])


def _columns(queue: Queue, x: torch.Tensor, weight: KernelWeight, choices: Any, sorts: bool) -> torch.Tensor:
    """Returns aligned rows of x in each expert's column order. With `sorts`, each expert's rows lie together."""
    if weight.order is None:
        x = rowwise.aligned(queue, x)
        if not sorts:
            return x
    out = queue.empty((choices.count, x.shape[1] if weight.order is None else weight.layout.columns), x.dtype)
    given, pointers = describe_input(x, choices.count // len(x)), map(abi.address, (weight.order, out))
    queue.run("exq_expert_gather", abi.ExpertGather(given, choices, *pointers, out.shape[1], sorts))
    return out


def _passes_sorted(choices: Choices, upcoming: Stacks) -> bool:
    return choices.needs_sorted_rows and upcoming.stacks[0].weight.order is None


def on_device(queue: Queue, stacks: tuple[Stack, ...], choices: Choices) -> tuple[Stack, ...]:
    """Returns the stacks as a matmul should read them. Pinned ones are copied, unless they are read only once."""
    if not pinned.allocations:
        return stacks
    weights = [stack.weight for stack in stacks]
    if (copies := cache.staged(queue, weights, choices.struct, choices.tokens)) is None:
        if choices.kernel == "narrow":
            return stacks
        copies = [pinned.fetched(queue, each) for each in weights]
    return tuple([stack._replace(weight=copy) for stack, copy in zip(stacks, copies, strict=True)])


def project(
    queue: Queue,
    x: torch.Tensor,
    parameter: Stacks,
    choices: Choices,
    out: torch.Tensor | None = None,
    upcoming: Stacks | None = None,
    follows: bool = False,
    update: Update | None = None,
    places: cache.Places | None = None,
) -> torch.Tensor:
    """Multiplies each choice's row by its expert's weight.

    x has adjacent columns, and a row for each token or for each choice. `out` is as wide as whole tiles. If the result
    is only for an `upcoming` projection, which then `follows`, its rows may stay sorted by expert. Only
    Hopper's matmul takes a strided `out`, and an `update` of sorted rows.
    """
    stacks, bias, terms, gating = parameter
    layout, struct = stacks[0].weight.layout, choices.struct
    is_sorted = follows and _passes_sorted(choices, parameter)
    offsets = places.offsets if places else {}
    if places is None and (stacks := on_device(queue, stacks, choices)) is not parameter.stacks:
        follows = (
            follows and choices.kernel != "narrow"
        )  # It would read the copy early, where L1 may hold an older one.
    described, lows = describe_terms(queue, terms, struct.count, x.dtype)
    if terms:
        x = rowwise.aligned(queue, x)
        given = describe_input(x, struct.count // len(x))
        given.inputs = layout.in_features
        for term in described:
            knows_choices = follows and choices.kernel == "narrow"
            queue.run("exq_expert_shrink", abi.ExpertShrink(given, struct, term, knows_choices, is_sorted))
    out = queue.empty((struct.count, layout.tiles * TILE), x.dtype) if out is None else out
    together = all(stack.weight.layout == layout and stack.weight.order is None for stack in stacks)
    for turn, own in enumerate([stacks] if together else [(stack,) for stack in stacks]):
        layout, gated = own[0].weight.layout, len(own) == 2
        columns = _columns(queue, x, own[0].weight, struct, choices.needs_sorted_rows and not is_sorted)
        shape = expert_shape(queue.library.limits, struct.batch_rows, struct.batch_count, layout, gated)
        arguments = abi.ExpertMatmul(
            input=describe_input(columns, struct.count // len(columns)),
            choices=struct,
            weights=describe_weights((layout,)),
            parts=tuple([(at := each.weight.records.data_ptr(), *each[1:], offsets.get(at, 0)) for each in own]),
            places=places and places.slots.data_ptr(),
            terms=described,
            bias=abi.address(bias),
            bias_stride=0 if bias is None else bias.shape[1],
            gates=out.data_ptr() if turn else None,
            out=out.data_ptr(),
            out_stride=out.stride(0),
            update=update.described() if update else (),
            outputs=layout.out_features,
            gated=gated,
            gates_itself=gating is not None and len(stacks) == 1,
            sorts=upcoming is not None and _passes_sorted(choices, upcoming),
            follows=follows or bool(terms) or choices.are_settled,
            is_input_ready=bool(terms) and not follows and columns is x,
            blocks=shape.blocks,
            grid=shape.grid,
            warps=shape.warps,
            depth=shape.depth,
            shared_bytes=shape.shared_bytes,
            gating=gating or (),
        )
        queue.run(layout.kernel(f"exq_experts_{choices.kernel}{'_adapted' if terms else ''}"), arguments)
    del lows
    return out[:, : layout.out_features]


class GatedExperts(NamedTuple):
    """A layer's gated experts. The hidden size is a multiple of 8."""

    gate_up: Stacks
    down: Stacks

    def reading(self, copies: Copies | None) -> "GatedExperts":
        if copies is None:
            return self
        return GatedExperts(*(each._replace(terms=tuple(map(copies.attach, each.terms))) for each in self))

    def products(self, queue: Queue, x: torch.Tensor, choices: Choices) -> torch.Tensor:
        weights = [stack.weight for parameter in self for stack in parameter.stacks]
        with cache.in_place(queue, weights, choices.struct, choices.tokens) as places:
            inner = project(queue, x, self.gate_up, choices, upcoming=self.down, places=places)
            return project(queue, inner, self.down, choices, follows=True, places=places)

    def run(
        self,
        queue: Queue,
        x: torch.Tensor,
        experts: torch.Tensor,
        weights: torch.Tensor,
        shared: torch.Tensor | None = None,
        shared_gate: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
        are_settled: bool = False,
    ) -> torch.Tensor:
        """Returns residual + each token's experts, weighted by fp32 `weights`, + sigmoid(shared_gate) * shared."""
        choices = Choices(queue, experts, len(self.down.stacks[0].weight.records), are_settled)
        results = self.products(queue, x, choices)
        return combine(queue, results, choices, weights, shared, shared_gate, residual)


def combine(
    queue: Queue,
    results: torch.Tensor,
    choices: Choices,
    weights: torch.Tensor | None,
    shared: torch.Tensor | None = None,
    shared_gate: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    places: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns what ExqCombine describes. `places` is [tokens, k]."""
    k = choices.k if places is None else places.shape[1]
    out = queue.empty((len(results) // k, results.shape[1]), results.dtype)
    arguments = abi.Combine(
        choices.struct,
        *map(abi.address, (weights, results, shared, shared_gate, residual, out)),
        results_stride=results.stride(0),
        k=k,
        width=out.shape[1],
        dtype=abi.DTYPE_CODES[results.dtype],
        places=abi.address(places),
    )
    if shared_gate is not None:
        arguments.shared_gate_stride = shared_gate.stride(0)
        arguments.shared_gate_dtype = abi.DTYPE_CODES[shared_gate.dtype]
    queue.run("exq_combine", arguments)
    return out
