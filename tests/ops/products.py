"""Cases for the linear op, and its check against a dense fp64 product."""

import torch

from hf_exq.ops.layout import DTYPES, to_kernel
from hf_exq.ops.linear import linear
from tests.kernels import LIMITS, error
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


def check(x, weight, bias=None):
    packed = to_kernel(weight)
    expected = x.double() @ weight.dequantize().double().T + (0 if bias is None else bias.double())
    actual = linear(x, packed, bias)
    assert (actual.shape, actual.dtype) == (expected.shape, x.dtype)
    assert error(actual, expected) <= LIMITS[x.dtype]
    assert torch.equal(linear(x, packed, bias), actual)
    if bias is None:
        assert torch.equal(linear(-x, packed), -actual)
