"""Cases for the matmul, and the dense fp64 products to check it against."""

import torch

from hf_exq.ops.layout import DTYPES, STAGE, to_kernel
from hf_exq.ops.linear.lora import Term
from hf_exq.ops.linear.op import linear
from hf_exq.ops.linear.update import Matrix, Update
from tests.kernels import LIMITS, error, randn
from tests.weights import random_weight

# Inputs of width 128, from a matrix of 264 columns and an even number of rows.
VIEWS = {
    "odd offset": lambda big: big[:, 1:129],
    "slice": lambda big: big[:, 8:136],
    "every other": lambda big: big[:, :256:2],
    "flat offset": lambda big: big.flatten()[3 : 3 + 128 * len(big)].view(-1, 128),
    "transposed": lambda big: big[:, :128].T.contiguous().T,
    "expanded": lambda big: big[:1, :128].expand(len(big), -1),
    "3d": lambda big: big[:, :128].unflatten(0, (2, -1)).transpose(0, 1),
    "1d": lambda big: big[0, :128],
}


def weight_of_any_format(rng, inputs, outputs, **options):
    return random_weight(
        inputs,
        outputs,
        rng.choice([-1, 16, 32, 48, 64, 64, 128, 128, 256]),
        bits=rng.choice([4, 4, 8]),
        symmetric=rng.random() < 0.5,
        act_order=rng.random() < 0.3,
        scale_dtype=rng.choice(DTYPES),
        **options,
    )


def random_term(rng, inputs, outputs, device, ranks=(1, 4, 7, 16, 70), biased=0.3):
    rank, options = rng.choice(ranks), {"dtype": rng.choice(DTYPES), "device": device}
    a, b = randn(rank, inputs, seed=rank, **options) / inputs**0.5, randn(outputs, rank, **options) / rank**0.5
    return Term(a, b, randn(outputs, **options) if rng.random() < biased else None, rng.uniform(0.5, 2))


def update_of(low, factor):
    return Update(low, factor, Matrix(0, factor.shape, factor.stride()))


def expected_output(x, weight, bias, adapters, runs=None):
    """Without `runs`, all terms apply to all rows."""
    y = x @ (weight if torch.is_tensor(weight) else weight.dequantize()).double().T
    for slot, rows in [(slot, range(len(x))) for slot in range(len(adapters.terms))] if runs is None else runs:
        if adapters.terms and adapters.terms[slot] is not None:
            a, b, term_bias, scale = adapters.terms[slot]
            y[rows] += scale * (
                x[rows] @ a.double().T @ b.double().T + (0 if term_bias is None else term_bias.double())
            )
    return y * (1 if adapters.output_scale is None else adapters.output_scale) + bias


def hopper_shared_bytes(shape, stage_bytes):
    """What that kernel needs: its ring, each warpgroup's outputs unless they are partial sums, and the barriers."""
    ring = shape.depth * (2 * shape.block_rows * STAGE + shape.warps // 2 * stage_bytes)
    return ring + (shape.splits == 1) * shape.warps // 4 * shape.block_rows * 2 * 72 + 128


def check(x, weight, bias=None):
    packed = to_kernel(weight)
    expected = x.double() @ weight.dequantize().double().T + (0 if bias is None else bias.double())
    actual = linear(x, packed, bias)
    assert (actual.shape, actual.dtype) == (expected.shape, x.dtype)
    assert error(actual, expected) <= LIMITS[x.dtype]
    assert torch.equal(linear(x, packed, bias), actual)
    if bias is None:
        assert torch.equal(linear(-x, packed), -actual)
