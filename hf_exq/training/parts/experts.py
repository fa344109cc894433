"""A mixture's routed experts. Between their projections there is a row for each choice, sorted by expert."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

from hf_exq.ops.experts import routing
from hf_exq.ops.experts.lora import ExpertTerm
from hf_exq.ops.experts.matmul import GatedExperts, Stack, Stacks
from hf_exq.ops.experts.op import Groups, dense_grouped_linear, grouped_outer
from hf_exq.ops.experts.routing import Rule
from hf_exq.ops.layout import ceil_div
from hf_exq.ops.linear.matmul import Update
from hf_exq.ops.training.experts import input_gradient, product
from hf_exq.ops.training.rowwise import combine, combine_backward, gate, gate_backward
from hf_exq.training.step import Step


def by_expert(term: ExpertTerm, inputs: int, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views tensors that are laid out like the term's as [experts, rank, inputs] and [experts, outputs, rank]."""
    return (
        a.as_strided((term.experts, term.rank, inputs), term.a_strides),
        b.as_strided((term.experts, term.outputs, term.rank), term.b_strides),
    )


def _own_outputs(stack: Stack, x: torch.Tensor) -> torch.Tensor:
    """Returns the stack's share of the second dimension of a bias or of a B."""
    return x[:, stack.first : stack.first + stack.step * stack.weight.layout.out_features : stack.step]


class _Product:
    """One use of one of the experts' two parameters, with its adapters. Its stacks' outputs lie side by side."""

    def __init__(self, step: Step, parameter: Stacks, groups: Groups) -> None:
        self._step, self._parameter, self._groups = step, parameter, groups
        records, _, (self._inputs, self._width, *_) = parameter.stacks[0].weight
        self._experts, self._ranks = len(records), [0, *itertools.accumulate(term.rank for term in parameter.terms)]

    def _by_term(self, a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[ExpertTerm, torch.Tensor, torch.Tensor]]:
        """Yields each term with its share of two tensors that are laid out like the packed factors."""
        for term, first, end in zip(self._parameter.terms, self._ranks, self._ranks[1:], strict=False):
            yield term, a[:, first:end], b[..., first:end]

    def _by_stack(self, own: torch.Tensor, theirs: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs outputs in our order with the same ones in that of transformers, along the second dimension."""
        stacks = self._parameter.stacks
        if all(stack.step == 1 and stack.first == index * self._width for index, stack in enumerate(stacks)):
            return [(own, theirs)]
        return [(each, _own_outputs(stack, theirs)) for stack, each in zip(stacks, own.split(self._width, 1), strict=True)]

    def _pack(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns all terms' A, scaled, as [experts, ranks, inputs], and their B as [experts, outputs, ranks]."""
        ranks, outputs = 8 * ceil_div(self._ranks[-1], 8), len(self._parameter.stacks) * self._width
        new = like.new_empty if ranks == self._ranks[-1] else like.new_zeros
        packed = new(self._experts, ranks, self._inputs), new(self._experts, outputs, ranks)
        for term, packed_a, packed_b in self._by_term(*packed):
            a, b = by_expert(term, self._inputs, term.a, term.b)
            torch.mul(a, term.scale, out=packed_a)
            for own, theirs in self._by_stack(packed_b, b):
                own.copy_(theirs)
        return packed

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        update = None
        if self._parameter.terms:
            self._a, self._b = self._pack(x)
            self._low = dense_grouped_linear(x, self._a.mT, self._groups)
            update = Update(self._low, self._b)
        return product(self._step.queue, x, self._parameter, self._groups, update)

    def input_gradient(self, grad: torch.Tensor) -> torch.Tensor:
        update = None
        if self._parameter.terms:
            self._low_grad = dense_grouped_linear(grad, self._b, self._groups)
            update = Update(self._low_grad, self._a)
        return input_gradient(self._step.queue, grad, self._parameter, self._groups, update)

    def weight_gradients(self, read_input: Callable[[], torch.Tensor], grad: torch.Tensor) -> None:
        """It must follow `input_gradient`."""
        (_, bias, terms, _), groups, step = self._parameter, self._groups, self._step
        if any(term.a.requires_grad or term.b.requires_grad for term in terms):
            packed = grouped_outer(self._low_grad, read_input(), groups), grouped_outer(grad, self._low, groups)
            for term, packed_a, packed_b in self._by_term(*packed):
                owners = [torch.empty_like(each, dtype=torch.float32) for each in (term.a, term.b)]
                a_grad, b_grad = by_expert(term, self._inputs, *owners)
                a_grad.copy_(packed_a)
                for own, theirs in self._by_stack(packed_b, b_grad):
                    theirs.copy_(own)
                step.add_gradient(term.a, owners[0] if term.scale == 1 else owners[0].mul_(term.scale))
                step.add_gradient(term.b, owners[1])
        if bias is not None and bias.requires_grad:
            bias_grad = torch.zeros_like(bias, dtype=torch.float32)
            for own, theirs in self._by_stack(grad, bias_grad):
                theirs.index_add_(0, groups.experts, own.float())
            step.add_gradient(bias, bias_grad)


def _weights(rule: Rule, choices: torch.Tensor, logits: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """Returns the weights that the router's kernel gives to those choices."""
    logits = logits.float() * rule.logit_scale
    if rule.sigmoid:
        weights = logits.gather(1, choices).sigmoid()
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if rule.normalises else weights
    else:
        weights = logits.gather(1, choices).softmax(1) if rule.normalises else logits.softmax(1).gather(1, choices)
    return weights * (rule.weight_scale if scales is None else rule.weight_scale * scales.float()[choices])


def routed(
    step: Step, experts: GatedExperts, rule: Rule, x: torch.Tensor, logits: torch.Tensor
) -> tuple[torch.Tensor, Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]]:
    """Returns each token's weighted sum of its experts. The backward gives the gradients of x and of the logits."""
    queue, rows, gating = step.queue, step.rows, experts.gate_up.gating
    assert gating is not None
    step.router_logits.append(logits)
    choices, weights = routing.route(queue, routing.RouterLogits(logits), rule, x.dtype)
    groups, order = Groups.sort(choices.flatten(), logits.shape[1])
    places, tokens = order.argsort().view(choices.shape), order // rule.k
    first, second = _Product(step, experts.gate_up, groups), _Product(step, experts.down, groups)
    both = first.forward(x.index_select(0, tokens))
    gates, ups = both.chunk(2, dim=1)
    results = second.forward(gate(queue, gates, ups, gating))

    def backward(grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        weight_grads = combine_backward(queue, results, order, weights, grad)
        inner = gate_backward(queue, gates, ups, second.input_gradient(results), gating)
        second.weight_gradients(lambda: inner, results)
        x_grad = combine(first.input_gradient(both), places)
        first.weight_gradients(lambda: x.index_select(0, tokens), both)
        weigh = partial(_weights, rule, choices.long())
        [logits_grad] = step.pull_back(weigh, [logits], [rule.expert_scales], weight_grads)
        return x_grad, logits_grad if step.router_grad is None else logits_grad.add_(step.router_grad[rows])

    return combine(results, places, weights), backward
