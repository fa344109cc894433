"""Sorts a mixture's choices for training, and takes gradients back from its weighted sum to the router's logits."""

from typing import NamedTuple

import torch

from hf_exq.ops.experts.matmul import Choices
from hf_exq.ops.experts.op import Groups
from hf_exq.ops.experts.routing import RouterLogits, Rule, describe_route
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue


class Sorted(NamedTuple):
    """ExqSortChoices explains the fields."""

    order: torch.Tensor
    tokens: torch.Tensor
    places: torch.Tensor  # [tokens, k]
    batches: Choices
    groups: Groups


def sort_choices(queue: Queue, choices: torch.Tensor, count: int) -> Sorted:
    """`choices` is int32 [tokens, k], and `count` is the number of experts."""
    rows = choices.numel()
    order, tokens, experts, places, ends = queue.empty((4 * rows + count,), torch.int32).split([rows] * 4 + [count])
    addresses = [each.data_ptr() for each in (choices, order, tokens, experts, places, ends)]
    queue.run("exq_sort_choices", abi.SortChoices(*addresses, rows, choices.shape[1], count))
    batches = Choices(queue, experts[:, None], count)
    return Sorted(order, tokens, places.view_as(choices), batches, Groups(experts, ends, ends, None, batches))


def combine_backward(
    queue: Queue, results: torch.Tensor, order: torch.Tensor, weights: torch.Tensor, grad: torch.Tensor
) -> torch.Tensor:
    """Replaces the sorted `results` by their gradient, and returns that of the fp32 `weights`."""
    weight_grads = torch.empty_like(weights)
    addresses = [each.data_ptr() for each in (grad, results, order, weights, weight_grads)]
    sizes = results.stride(0), len(results), weights.shape[1], results.shape[1]
    queue.run("exq_combine_backward", abi.CombineBackward(*addresses, *sizes, abi.DTYPE_CODES[results.dtype]))
    return weight_grads


def route_backward(
    queue: Queue,
    logits: torch.Tensor,
    rule: Rule,
    dtype: torch.dtype,
    routed: tuple[torch.Tensor, ...],
    grad: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the gradients of the logits and of any trained `expert_scales`. `routed` is what `route` returned."""
    logit_grads, scales = queue.empty(logits.shape, dtype), rule.expert_scales
    shares = torch.zeros_like(logit_grads, dtype=torch.float32) if scales is not None and scales.requires_grad else None
    route = describe_route(RouterLogits(logits), rule, dtype, *routed)
    queue.run("exq_route_backward", abi.RouteBackward(route, *map(abi.address, (grad, logit_grads, shares))))
    return logit_grads, None if shares is None else shares.sum(0)
