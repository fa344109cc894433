"""A mixture's router on the kernels."""

from typing import Any, NamedTuple

import torch

from hf_exq.ops import rowwise
from hf_exq.ops.experts.lora import ExpertTerm, describe_terms
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import dense_shape
from hf_exq.ops.layout import STAGE, ceil_div
from hf_exq.ops.linear.matmul import can_stage_norm
from hf_exq.ops.rowwise import Norm


class Scorer(NamedTuple):
    """A router's linear. Its tensors are contiguous and aligned, and in the activations' dtype or fp32."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    terms: tuple[ExpertTerm, ...] = ()


class Rule(NamedTuple):
    """How logits become choices. ExqRoute explains each field."""

    k: int
    normalises: bool = True
    sigmoid: bool = False
    groups: int = 1
    kept_groups: int = 1
    logit_scale: float = 1.0
    weight_scale: float = 1.0
    preferences: torch.Tensor | None = None
    expert_scales: torch.Tensor | None = None


class RouterLogits(NamedTuple):
    logits: torch.Tensor  # without the adapters, whose second factors `route` applies
    terms: tuple[Any, ...] = ()
    lows: tuple[torch.Tensor, ...] = ()  # the scratch that the terms point to


def _dtype_code(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else abi.DTYPE_CODES[tensor.dtype]


def score(
    queue: Queue, x: torch.Tensor, scorer: Scorer, gate: torch.Tensor | None, norm: Norm | None = None
) -> tuple[torch.Tensor, RouterLogits, torch.Tensor]:
    """Returns norm(x), its fp32 logits for the experts, and the logits of a shared expert's `gate` if any."""
    weight, bias, terms = scorer
    if norm is not None and not can_stage_norm(x):
        x, norm = rowwise.rms_norm(queue, x, norm), None
    described, lows = describe_terms(queue, terms, len(x), x.dtype)
    normed = x if norm is None else queue.empty(x.shape, x.dtype)
    out = queue.empty((len(x), len(weight) + 1), torch.float32)
    block_outputs, warps = dense_shape(queue.library.limits, len(x), len(weight), ceil_div(x.shape[1], STAGE))
    tensors = {"x": x, "normed": normed, "weight": weight, "bias": bias, "gate": gate, "out": out}
    arguments = abi.Score(
        **{name: abi.address(tensor) for name, tensor in tensors.items()},
        x_stride=x.stride(0),
        rows=len(x),
        inputs=x.shape[1],
        experts=len(weight),
        block_outputs=block_outputs,
        warps=warps,
        dtype=_dtype_code(x),
        weight_dtype=_dtype_code(weight),
        bias_dtype=_dtype_code(bias),
        terms=described,
    )
    if norm is not None:
        norm.add_to(arguments)
    queue.run("exq_score", arguments)
    return normed, RouterLogits(out[:, :-1], described, lows), out[:, -1]


def describe_route(
    scores: RouterLogits, rule: Rule, dtype: torch.dtype, experts: torch.Tensor, weights: torch.Tensor
) -> Any:
    logits = scores.logits
    tensors = {"logits": logits, "preferences": rule.preferences, "expert_scales": rule.expert_scales}
    return abi.Route(
        **rule._asdict() | {name: abi.address(tensor) for name, tensor in tensors.items()},
        **{f"{name}_dtype": _dtype_code(tensor) for name, tensor in tensors.items()},
        terms=scores.terms,
        choices=experts.data_ptr(),
        weights=weights.data_ptr(),
        logits_stride=logits.stride(0),
        rows=logits.shape[0],
        experts=logits.shape[1],
        dtype=abi.DTYPE_CODES[dtype],
    )


def route(
    queue: Queue, scores: RouterLogits, rule: Rule, dtype: torch.dtype, slots: tuple[int | None, int] = (None, 0)
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each token's experts and their weights.

    `slots` is the address and stride of each row's cache slot. A padding row has slot -1, and chooses no expert.
    """
    experts, weights = (queue.empty((len(scores.logits), rule.k), each) for each in (torch.int32, torch.float32))
    arguments = describe_route(scores, rule, dtype, experts, weights)
    arguments.slots, arguments.slots_stride = slots
    queue.run("exq_route", arguments)
    return experts, weights
