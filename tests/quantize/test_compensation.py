import random

import pytest
import torch

from hf_exq.quantize import compensation
from hf_exq.quantize.compensation import Moments, compensate, correction, factorize
from hf_exq.quantize.rounding import round_to_nearest
from tests.kernels import kernels  # noqa: F401


def correlated(tokens, width):
    return (torch.randn(tokens, 8) @ torch.randn(8, width) + torch.randn(tokens, width)) * torch.randn(width).exp()


def factors_of(x, band=None):
    moments = Moments(x.shape[1], x.device, band)
    for part in x.split(300):
        moments.add(part)
    return factorize(moments)


def output_error(packed, weight, x):
    return (x @ (packed.dequantize() - weight).T).norm()


@pytest.mark.parametrize("seed", range(10))
def test_unseen_outputs_are_closer_than_with_rounding(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width, bits, group_size = rng.randint(40, 420), rng.choice([4, 8]), rng.choice([-1, 32, 48, 128, 1000])
    x = correlated(3000, width).to(device)
    weights = [torch.randn(rows, width).to(device) * 10 ** rng.uniform(-2, 1) for rows in (17, 40)]
    rounded = [round_to_nearest(weight, bits, group_size) for weight in weights]
    results = compensate(weights, rounded, factors_of(x[:2500], rng.choice([None, 64, 100])))
    for weight, plain, packed in zip(weights, rounded, results, strict=True):
        assert output_error(packed, weight, x[2500:]) < 0.8 * output_error(plain, weight, x[2500:])
        assert torch.equal(packed.group_map, plain.group_map) and packed.scales.dtype == torch.float16
        assert packed.zeros.min() >= 1 and max(packed.codes.max().item(), packed.zeros.max().item()) < 2**bits


def test_codes_are_those_of_the_textbook_algorithm():
    """Optimal brain surgery in fp64: round one input, update the rest through the inverse Hessian, and drop it."""
    torch.manual_seed(0)
    weight, factors = torch.randn(12, 150), factors_of(correlated(900, 150))
    grid, order = compensate([weight], [round_to_nearest(weight, 4, 32)], factors)[0], factors.order[0]
    inverse = torch.linalg.inv(factors.upper[0].double() @ factors.upper[0].double().T)
    left, expected = weight[:, order].double(), torch.empty_like(grid.codes)
    for step, column in enumerate(order):
        scale, zero = (each[:, column // 32].double() for each in (grid.scales, grid.zeros))
        expected[:, column] = code = ((left[:, step] / scale).round() + zero).clamp(0, 15)
        left -= torch.outer((left[:, step] - (code - zero) * scale) / inverse[step, step], inverse[step])
        inverse -= torch.outer(inverse[step], inverse[step]) / inverse[step, step]
    assert torch.equal(grid.codes, expected)


def test_the_factors_give_back_the_correlations():
    torch.manual_seed(0)
    x = correlated(700, 400)
    order, upper, _ = factors_of(x)
    damping = upper[0] @ upper[0].T - x[:, order[0]].T @ x[:, order[0]]
    sizes = x[:, order[0]].norm(dim=0)
    assert (damping.triu(1) / torch.outer(sizes, sizes)).abs().max() < 1e-4 and (damping.diagonal() > 0).all()
    assert (sizes.diff() <= 1e-4 * sizes[1:]).all()


def test_a_correction_recovers_a_linear_gap():
    torch.manual_seed(0)
    x, change = correlated(20_000, 40), torch.randn(9, 40)
    gap = x @ change.T
    assert (x @ correction(gap.T @ x, factors_of(x)).T - gap).norm() < 0.05 * gap.norm()


SINGULAR = {
    "no tokens": lambda x: x[:0], "one token": lambda x: x[:1], "all zero": torch.zeros_like,
    "dead inputs": lambda x: x * (torch.arange(96) % 3 == 0), "twin inputs": lambda x: x[:, :2].repeat(1, 48),
    "one huge token": lambda x: torch.cat([x, 1e6 * x[:1] * (torch.arange(96) < 5)]),
}  # fmt: skip


@pytest.mark.parametrize("spoil", SINGULAR.values(), ids=SINGULAR)
@pytest.mark.parametrize("band", [None, 1, 64])
def test_singular_statistics_leave_every_weight_near_its_value(spoil, band):
    torch.manual_seed(0)
    weight = torch.randn(30, 96)
    weight[0], weight[1] = 0, weight[1].abs()
    plain = round_to_nearest(weight, 4, 32)
    dense = compensate([weight], [plain], factors_of(spoil(torch.randn(600, 96)), band))[0].dequantize()
    assert (dense - weight).norm() < 1.6 * (plain.dequantize() - weight).norm() and not dense[0].any()


def test_chunks_give_the_same_weight(monkeypatch):
    torch.manual_seed(0)
    weights, factors = [torch.randn(21, 96), torch.randn(16, 96)], factors_of(correlated(600, 96))
    rounded = [round_to_nearest(weight, 4, 32) for weight in weights]
    whole = compensate(weights, rounded, factors)
    monkeypatch.setattr(compensation, "_CHUNK_ELEMENTS", 10_000)
    for chunked, expected in zip(compensate(weights, rounded, factors), whole, strict=True):
        torch.testing.assert_close(chunked.dequantize(), expected.dequantize(), atol=5e-3, rtol=0)


def test_a_target_that_is_not_finite_is_refused():
    weight = torch.ones(4, 32)
    grid = round_to_nearest(weight, 4, 32)
    weight[1, 2] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        compensate([weight], [grid], factors_of(torch.eye(32)))


@pytest.mark.parametrize(
    ("width", "band", "bits", "symmetric"), [(200, None, 4, True), (330, 100, 4, False), (40, None, 8, False)]
)
def test_the_kernel_chooses_the_codes_that_torch_does(kernels, monkeypatch, launches, width, band, bits, symmetric):  # noqa: F811
    torch.manual_seed(width)
    x, weight = correlated(900, width).to(kernels.device), torch.randn(70, width).to(kernels.device)
    arguments = [weight], [round_to_nearest(weight, bits, 32, symmetric)], factors_of(x, band)
    [actual] = compensate(*arguments)
    assert launches["exq_choose_codes"]
    monkeypatch.setattr(compensation, "_on_kernel", compensation._on_torch)
    [expected] = compensate(*arguments)
    assert (actual.codes != expected.codes).any(1).sum() <= 3  # After a near tie, the rest of a row differs too.
    assert output_error(actual, weight, x).item() == pytest.approx(output_error(expected, weight, x).item(), rel=0.01)
