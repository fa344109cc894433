"""An input's gradient through dequantized weights that have an adapter merged in, against fp64."""

import random

import pytest
import torch

from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import to_kernel
from hf_exq.ops.linear import gradient, matmul
from hf_exq.ops.linear.update import Matrix, Update
from tests.kernels import LIMITS, error, randn
from tests.weights import BLOCKS, FLOATS, random_blocks, random_floats, random_weight


@pytest.mark.parametrize("kind", [4, 8, *FLOATS, *BLOCKS])
def test_merged_weights_in_slices(kernels, dtype, monkeypatch, kind):
    rng, options = random.Random(kind), {"dtype": dtype, "device": kernels.device}
    monkeypatch.setattr(gradient, "_prepare", lambda *_: None)
    monkeypatch.setattr(matmul, "DENSE_SLICE_BYTES", 1)
    inputs, widths, ranks = (
        rng.choice([192, 640]),
        [rng.choice([36, 64]), rng.choice([244, 260])],
        rng.choice([8, 24, 40]),
    )
    if kind in FLOATS:
        weights = [random_floats(kind, inputs, width, seed=0, device=kernels.device) for width in widths]
    elif kind in BLOCKS:
        inputs = 640
        weights = [random_blocks(kind, inputs, width, device=kernels.device) for width in widths]
    else:
        weights = [random_weight(inputs, width, 64, bits=kind, seed=width, device=kernels.device) for width in widths]
    dense, outputs = torch.cat([each.dequantize() for each in weights]).double(), sum(widths)
    stride = outputs + -outputs % 8
    packed = (dense.std() ** 0.5 / 2 * randn(ranks * (inputs + stride), **options)).to(dtype)
    low = torch.full((5, ranks), torch.nan, **options)  # A merge does not read it.
    a, b = (
        Update(low, packed, each)
        for each in (Matrix(0, (ranks, inputs), (inputs, 1)), Matrix(ranks * inputs, (ranks, outputs), (stride, 1)))
    )
    b.factor[:16, widths[0] :] = 0
    grad, parts = randn(5, outputs, seed=1, **options), [matmul.Part(to_kernel(each)) for each in weights]
    actual = gradient.input_gradient(Queue(kernels), grad, parts, None, a, b.matrix)
    assert error(actual, grad.double() @ (dense + b.factor.double().T @ a.factor.double())) < LIMITS[dtype]
