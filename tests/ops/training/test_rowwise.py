"""The row-wise kernels of training, at real models' widths, against autograd in fp64."""

import pytest
import torch

from hf_exq.ops.experts.matmul import Gating, combine
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.rowwise import SILU, TANH_GELU, Activation, Norm
from hf_exq.ops.training import routing, rowwise
from hf_exq.ops.training.loss import LogitRule, cross_entropy
from tests.kernels import LIMITS, error, randn

ROWS = 5


@pytest.fixture
def random(kernels, dtype):
    return lambda *shape, seed: randn(*shape, seed=seed, device=kernels.device, dtype=dtype)


def pulled_back(function, inputs, grad):
    """Returns the function's result, and then each input's gradient."""
    leaves = [each.double().requires_grad_() for each in inputs]
    return (out := function(*leaves)), *torch.autograd.grad(out, leaves, grad.double())


@pytest.mark.parametrize("width", [4096, 8, 2880, 8200, 16384])
def test_a_norms_gradient_in_place_among_other_columns(kernels, dtype, random, width):
    x, wide, addend = random(ROWS, width, seed=0), random(ROWS, width + 8, seed=1), random(ROWS, width + 8, seed=2)
    norm, before, grad = Norm(random(width, seed=3), 0.1, offset=1), wide.clone(), wide[:, :width]
    _, expected, weight_grad = pulled_back(
        lambda x, weight: 0.5 * torch.rms_norm(x, [width], 1 + weight, norm.eps), [x, norm.weight], grad
    )
    assert error(0.5 * rowwise.norm_weight_gradient(x, grad, norm.eps), weight_grad) < 1e-5
    rowwise.norm_backward(Queue(kernels), x, grad, norm, grad, addend[:, :width], 0.5)
    assert error(grad, expected + addend[:, :width]) < LIMITS[dtype]
    assert torch.equal(wide[:, width:], before[:, width:])


GATES = {
    "SiLU": (Gating(SILU), lambda gate, up: torch.nn.functional.silu(gate) * up),
    "GELU": (Gating(TANH_GELU), lambda gate, up: torch.nn.functional.gelu(gate, approximate="tanh") * up),
    "clamped": (
        Gating(Activation(1.702), 2.01, 1.0),
        lambda gate, up: (low := gate.clamp(max=2.01)) * (1.702 * low).sigmoid() * (up.clamp(-2.01, 2.01) + 1),
    ),
}


@pytest.mark.parametrize("width", [14336, 1032])
@pytest.mark.parametrize("name", GATES)
def test_a_gate_and_its_gradients(kernels, dtype, random, name, width):
    (gating, reference), grad = GATES[name], random(ROWS, width, seed=0)
    gates, ups = (3 * random(ROWS, 2 * width, seed=1)).chunk(2, dim=1)
    gates[0, :4] = gates.new_tensor([-300, -60, 60, 300])  # The exponential overflows here.
    expected = pulled_back(reference, [gates, ups], grad)
    inner = rowwise.gate(Queue(kernels), gates, ups, gating)
    assert torch.equal(rowwise.gate_backward(Queue(kernels), gates, ups, grad, gating), inner)
    assert max(map(error, (inner, gates, ups), expected)) < 1.5 * LIMITS[dtype]


@pytest.mark.parametrize(("width", "k", "tokens"), [(2048, 8, ROWS), (2880, 4, ROWS), (8, 1, ROWS), (8, 3, 300)])
def test_a_mixtures_sorted_rows_their_weighted_sum_and_its_gradients(kernels, dtype, random, width, k, tokens):
    queue, weights = Queue(kernels), random(tokens, k, seed=1).float()
    results, grad = random(tokens * k, width, seed=0), random(tokens, width, seed=2)
    choices = random(tokens, 11, seed=3).topk(k).indices.int()
    order, _, places, batches, groups = routing.sort_choices(queue, choices, 12)
    assert torch.equal(order, choices.flatten().argsort(stable=True).int())
    assert torch.equal(groups.ends, choices.flatten().bincount(minlength=12).cumsum(0).int())

    expected = pulled_back(lambda rows, weights: (rows[places] * weights[..., None]).sum(1), [results, weights], grad)
    out = combine(queue, results, batches, weights, places=places)
    weight_grads = routing.combine_backward(queue, results, order, weights, grad)
    assert max(map(error, (out, results, weight_grads), expected)) < 1.5 * LIMITS[dtype]


@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(8.0, 3.0)], ids=["plain", "capped"])
@pytest.mark.parametrize("vocabulary", [50257, 128256, 3])
def test_cross_entropy_and_its_gradient(kernels, dtype, random, vocabulary, rule):
    logits = 4 * random(ROWS, vocabulary, seed=0)
    logits[1] -= 200  # Every exponential would vanish here, and overflow in the next row.
    logits[2] += 200
    labels = torch.tensor([0, 1, vocabulary - 1, vocabulary // 2, int(logits[4].argmax())], device=kernels.device)
    losses = torch.empty(ROWS, device=kernels.device)
    expected, grads = pulled_back(
        lambda x: torch.nn.functional.cross_entropy(rule.apply(x), labels, reduction="none"),
        [logits],
        torch.full_like(losses, 1024),
    )
    cross_entropy(Queue(kernels), unchanged := logits.clone(), labels, rule, losses, 0)
    assert torch.equal(unchanged, logits) and error(losses, expected) < 1e-5
    cross_entropy(Queue(kernels), logits, labels, rule, losses, 1024)
    assert error(logits, grads) < LIMITS[dtype]
