"""GGUF's types of blocks on every kernel, against dense fp64 products."""

import random

import pytest
import torch
from torch.nn.functional import rms_norm

from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import to_kernel
from hf_exq.ops.linear.embedding import embedding
from hf_exq.ops.linear.lora import Adapters
from hf_exq.ops.linear.matmul import Part, Parts, embed, matmul
from hf_exq.ops.linear.op import dequantize, linear
from hf_exq.ops.linear.pairs import is_pair, matmul_pair
from hf_exq.ops.rowwise import Norm
from tests.emulator import EmulatedLibrary
from tests.kernels import LIMITS, error, on_both_matmuls, randn
from tests.ops.linear.products import check, expected_output, random_term
from tests.weights import random_blocks, random_floats, random_weight


def sized(kind, inputs, outputs, kernels, seed=0):
    """Types without super scales also end within a stage."""
    return random_blocks(kind, inputs - 32 * (kind[-1] in "01l"), outputs, seed=seed, device=kernels.device)


@on_both_matmuls
@pytest.mark.parametrize("rows", [20, 70])
def test_many_rows(kernels, dtype, gguf_type, rows):
    weight = sized(gguf_type, 384, 72, kernels, rows)
    x = randn(rows, weight.codes.shape[1], dtype=dtype, device=kernels.device)
    check(x, weight, x[0, :72].clone())


@pytest.mark.parametrize(("rows", "inputs"), [(1, 4352), (13, 4352), (16, 256)])
def test_few_rows(kernels, dtype, gguf_type, rows, inputs, monkeypatch):
    monkeypatch.setattr(kernels, "limits", kernels.limits._replace(multiprocessors=1))  # so that warps take many steps
    x = randn(rows, inputs, dtype=dtype, device=kernels.device)
    check(x, random_blocks(gguf_type, inputs, 41, seed=rows, device=kernels.device), x[0, :41].clone())


@on_both_matmuls
def test_every_weight_is_right_on_its_own(kernels, dtype, gguf_type):
    """A product's error would hide a small weight. Each may be off by three roundings at its group's size."""
    weight = random_blocks(gguf_type, 128, 32, device=kernels.device)
    dense, eye = weight.dequantize(), torch.eye(128, dtype=dtype, device=kernels.device)
    largest = dense.abs().unflatten(1, (-1, weight.group_size)).amax(2).repeat_interleave(weight.group_size, 1)
    for rows in (slice(None), slice(3, None, 16)):
        off = linear(eye[rows], to_kernel(weight)).float().T - dense[:, rows]
        assert (off.abs() <= 1.5 * torch.finfo(dtype).eps * largest[:, rows] + 2**-24).all()


def test_dequantizing_rounds_once(kernels, dtype, gguf_type):
    weight = sized(gguf_type, 640, 41, kernels)
    for each in (dtype, torch.float32):
        assert torch.equal(dequantize(to_kernel(weight), each), weight.dequantize().to(each))


def test_rows_are_looked_up_in_any_format(kernels, dtype, gguf_type):
    device = kernels.device
    others = (
        random_weight(336, 70, 32, bits=8, act_order=True, device=device),
        random_floats("mxfp4", 96, 70, device=device),
    )
    ids = torch.tensor([[69, 0, 33], [33, 14, 63]], device=device)
    for weight in (sized(gguf_type, 640, 70, kernels), *others):
        packed = to_kernel(weight)
        for each in (dtype, torch.float32):
            assert torch.equal(embedding(ids, packed, each), weight.dequantize().to(each)[ids])
        assert embed(Queue(kernels), packed, ids.new_tensor([-1, 70]), dtype).isnan().all()
        assert embedding(ids[:0], packed, dtype).shape == (0, 3, weight.codes.shape[1])


@pytest.mark.parametrize("rows", [1, 3, 12])
def test_a_norm_adapters_and_several_parts_in_a_graph(kernels, dtype, gguf_type, rows):
    if isinstance(kernels, EmulatedLibrary) and gguf_type != "q4_k":
        pytest.skip("the emulator builds the general matmul for one type")
    rng, options = random.Random(rows), {"dtype": dtype, "device": kernels.device}
    weights = [sized(gguf_type, 512, outputs, kernels, outputs) for outputs in (64, 32)]
    inputs = weights[0].codes.shape[1]
    x, gains, out = randn(rows, inputs, **options), 1 + randn(inputs, **options) / 8, torch.empty(rows, 96, **options)
    terms = [random_term(rng, inputs, len(each.codes), kernels.device, biased=0) for each in weights]
    adapters = [Adapters((each._replace(a=each.a.float(), b=each.b.float()),)) for each in terms]
    parts = [Part(to_kernel(weight), None, own) for weight, own in zip(weights, adapters, strict=True)]
    graph = Graph(kernels)
    with graph.building():
        matmul(graph, x, parts, out, Norm(gains, 1e-5))
    graph.replay()
    normed = rms_norm(x.double(), (inputs,), gains.double(), 1e-5)
    expected = torch.cat([expected_output(normed, *each) for each in zip(weights, (0, 0), adapters, strict=True)], 1)
    assert error(out, expected) <= 2 * LIMITS[dtype]


@pytest.mark.parametrize(("rows", "kinds"), [(1, (0, 1)), (5, (1, 0))])
@pytest.mark.cuda_sources
def test_two_types_in_one_launch(kernels, dtype, gguf_type, rows, kinds):
    options, names = {"dtype": dtype, "device": kernels.device}, (gguf_type, "q6_k")
    sizes = zip(kinds, ((96, 40), (33,)), strict=True)
    weights = [[random_blocks(names[at], 1280, n, seed=n, device=kernels.device) for n in own] for at, own in sizes]
    x, gains, bias = randn(rows, 1280, **options), 1 + randn(1280, seed=1, **options) / 8, randn(96, **options)
    runs = [Parts(Part(to_kernel(each), bias[: len(each.codes)]) for each in own) for own in weights]
    assert is_pair(x, runs) == (gguf_type != "q6_k") and not is_pair(x.repeat(9, 1), runs)
    if gguf_type != "q4_k" and (gguf_type == "q6_k" or isinstance(kernels, EmulatedLibrary)):
        return
    out, norm = torch.empty(rows, 169, **options), Norm(gains, 1e-5) if rows == 1 else None
    matmul_pair(Queue(kernels), x, runs, out.split([136, 33], dim=1), norm)
    normed = rms_norm(x.double(), (1280,), gains.double(), 1e-5) if norm else x.double()
    expected = [normed @ each.dequantize().double().T + bias[: len(each.codes)] for own in weights for each in own]
    assert error(out, torch.cat(expected, 1)) <= 2 * LIMITS[dtype]
