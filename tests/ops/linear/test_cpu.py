"""The linear op on the CPU: on each instruction set, and on the reference path."""

import dataclasses
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_exq.build import cpu_build
from hf_exq.build.toolchain import BuildError
from hf_exq.ops.launch import container, cpu
from hf_exq.ops.layout import DTYPES, to_kernel
from hf_exq.ops.linear import reference
from hf_exq.ops.linear.embedding import embedding
from hf_exq.ops.linear.op import dequantize, linear
from tests.kernels import error, randn
from tests.ops.linear.products import VIEWS, check, weight_of_any_format
from tests.weights import BLOCKS, random_blocks, random_weight

ROWS = [1, 2, 3, 4, 5, 6, 7, 11, 13, 22, 95, 96, 97, 201, 385]  # around each size of block


@pytest.fixture(scope="module")
def host_targets():
    try:
        host = cpu_build.host_target()
        cpu_build.planned_path(host)
    except BuildError as reason:
        pytest.skip(str(reason))
    return {host, "avx2"} if host == "avx512" else {host}


@pytest.fixture(scope="module", params=[*cpu_build.TARGETS, "reference"])
def library(request):
    if request.param == "reference":
        return None
    if request.param not in request.getfixturevalue("host_targets"):
        pytest.skip(f"this processor has no {request.param}")
    return cpu.CpuLibrary(request.param)


@pytest.fixture
def each_path(library, monkeypatch):
    monkeypatch.setattr(cpu, "find", lambda: library)


@pytest.fixture
def set_threads(host_targets):
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("seed", range(60))
def test_any_shape_and_format(each_path, seed):
    rng = random.Random(seed)
    inputs, outputs = rng.choice([1, 8, 100, 128, 480, 576, 1031]), rng.choice([1, 8, 17, 31, 48, 97])
    weight, dtype = weight_of_any_format(rng, inputs, outputs, seed=seed), rng.choice(DTYPES)
    bias = randn(outputs, dtype=dtype) if rng.random() < 0.5 else None
    if outputs == 1:
        dtype, bias = torch.float32, None  # the limits are for a mean of rounding errors, not for a single one
    check(randn(ROWS[seed % len(ROWS)], inputs, seed=seed, dtype=dtype), weight, bias)


@pytest.mark.parametrize("rows", [1, 4, 100])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("scale_dtype", DTYPES)
def test_the_identity_gives_each_weight_exactly(each_path, rows, bits, scale_dtype):
    weight = random_weight(100, 45, 32, bits=bits, act_order=True, scale_dtype=scale_dtype)
    packed = to_kernel(weight)
    assert torch.equal(torch.cat([linear(x, packed) for x in torch.eye(100).split(rows)]), weight.dequantize().T)


@pytest.mark.parametrize("kind", BLOCKS)
def test_blocks_give_each_weight_exactly_and_sum_their_offsets(each_path, kind):
    inputs = 256 if BLOCKS[kind].traits.has_super_scales else 160
    weight = random_blocks(kind, inputs, 45)
    for each in (weight, weight.with_inputs(torch.arange(inputs).roll(7))):
        packed, dense = to_kernel(each), each.dequantize()
        assert torch.equal(linear(torch.eye(inputs), packed), dense.T)
        assert torch.equal(embedding(torch.arange(45), packed, torch.float32), dense)
        assert torch.equal(dequantize(packed, torch.float16), dense.half())
        for rows in (1, 2, 3, 4, 99):
            x = randn(rows, inputs) + 1
            assert error(linear(x, packed), x.double() @ dense.double().T) < 2e-6


@pytest.mark.parametrize("seed", range(12))
def test_an_embedding_of_any_shape_and_format(each_path, seed):
    rng = random.Random(seed)
    inputs, tokens, dtype = rng.choice([8, 100, 128, 576]), rng.choice([1, 31, 97]), rng.choice(DTYPES)
    weight, ids = weight_of_any_format(rng, inputs, tokens, seed=seed), torch.randint(tokens, (3, 20))
    assert torch.equal(embedding(ids.T.int(), to_kernel(weight), dtype), weight.dequantize().to(dtype)[ids.T])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_values_are_read_and_rounded_as_torch_does(each_path, dtype):
    every_value = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    is_in_range = every_value.isfinite() & ((every_value == 0) | (every_value.float().abs() > 1e-30))
    every_value = every_value[is_in_range][:, None]
    weight = random_weight(1, 2, symmetric=True)
    weight = dataclasses.replace(weight, codes=weight.codes.fill_(11), scales=torch.tensor([[0.5], [0.125]]))
    expected = (every_value.float() * torch.tensor([1.5, 0.375])).to(dtype)
    packed, is_near_one = to_kernel(weight), (every_value.abs() >= 1) & (every_value.abs() < 2)
    assert torch.equal(linear(every_value, packed), expected)
    by_fours = [linear(each[:, None], packed) for each in every_value[is_near_one].split(4)]  # the narrow kernel
    assert torch.equal(torch.cat(by_fours), expected[is_near_one[:, 0]])


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(("inputs", "outputs"), [(96, 8002), (28672, 8)])
def test_wide_layers(each_path, rows, inputs, outputs):
    check(randn(rows, inputs), random_weight(inputs, outputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", VIEWS.values(), ids=list(VIEWS))
def test_strided_inputs(each_path, view, dtype):
    check(view(randn(6, 264, dtype=dtype)), random_weight(128, 40), randn(81)[1::2])


@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 128)])
def test_no_rows(each_path, shape):
    assert linear(torch.zeros(shape), to_kernel(random_weight(128, 40))).shape == (*shape[:-1], 40)


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("act_order", [False, True])
def test_a_nan_or_an_infinity_acts_as_on_a_dense_weight(each_path, rows, act_order):
    weight, x = random_weight(104, 40, 48 if act_order else 64, act_order=act_order), randn(rows, 104)
    x[1, 0], x[2, 103] = torch.nan, torch.inf
    torch.testing.assert_close(linear(x, to_kernel(weight)), x @ weight.dequantize().T, equal_nan=True)


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_row_that_is_not_finite_gives_no_finite_output(each_path, rows, dtype):
    x = randn(rows, 104, dtype=dtype)
    x[1, 0], x[2, 103] = torch.nan, torch.inf
    is_finite = linear(x, to_kernel(random_weight(104, 40))).isfinite()
    assert torch.equal(is_finite, x.isfinite().all(1, keepdim=True).expand(-1, 40))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_integer_products_add_less_error_than_rounding_the_outputs_does(each_path, seed, dtype):
    rng = random.Random(seed)
    weight, x = weight_of_any_format(rng, 576, 97, seed=seed), randn(rng.choice([2, 30]), 576, seed=seed)
    x[:, rng.sample(range(576), 3)] *= rng.choice([1, 30, 1000])  # outlier channels
    exact = (x := x.to(dtype)).double() @ weight.dequantize().double().T
    assert error(linear(x, to_kernel(weight)), exact) < 2**0.5 * error(exact.to(dtype), exact)


@pytest.mark.parametrize("kind", [None, *BLOCKS])
def test_a_16_bit_row_gives_the_same_bits_in_any_batch(host_targets, kind):
    packed = to_kernel(random_blocks(kind, 512, 45) if kind else random_weight(512, 45, 64))
    whole = linear(x := randn(29, 512, dtype=torch.float16), packed)
    for rows in (1, 2, 3, 4, 7):
        assert torch.equal(torch.cat([linear(each, packed) for each in x.split(rows)]), whole)


def test_the_kernels_run_silently(host_targets, monkeypatch, caplog):
    monkeypatch.delattr(reference, "linear")
    packed = to_kernel(random_weight(128, 40))
    for dtype in DTYPES:
        linear(randn(2, 128, dtype=dtype), packed)
    assert not caplog.messages


def test_fp64_inputs_stay_exact_and_say_that_they_are_slow(caplog):
    weight, x = random_weight(128, 40), randn(2, 128, dtype=torch.float64)
    assert error(linear(x, to_kernel(weight)), x @ weight.dequantize().double().T) <= 1e-14
    assert "torch.float64 inputs" in caplog.text


@pytest.mark.parametrize("rows", [1, 5, 200])
@pytest.mark.parametrize("flushed", [False, True])
def test_the_number_of_threads_changes_no_bit(set_threads, rows, flushed):
    packed, x = to_kernel(random_weight(576, 1000, 64)), randn(rows, 576)
    x[-1] *= 1e-37  # products are subnormal
    results = []
    set_threads(3)
    linear(x, packed)  # new threads would inherit the mode below
    torch.set_flush_denormal(flushed)
    try:
        for threads in (3, 2, 1):
            set_threads(threads)
            results.append(linear(x, packed))
    finally:
        torch.set_flush_denormal(False)
    assert all(torch.equal(result, results[0]) for result in results)


def test_the_team_is_torchs_own_and_of_its_size(set_threads):
    packed, x, large = to_kernel(random_weight(576, 1000, 64)), randn(1, 576), torch.ones(1 << 18)

    def new_threads(call):
        before = set(os.listdir("/proc/self/task"))
        call()
        return len(set(os.listdir("/proc/self/task")) - before)

    def in_a_thread_without_a_team():
        return new_threads(lambda: linear(x, packed)), new_threads(large.exp)

    for threads in (1, 3):
        set_threads(threads)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(in_a_thread_without_a_team).result() == (threads - 1, 0)


def test_a_containers_quota_limits_the_team(set_threads, monkeypatch, caplog):
    monkeypatch.setattr(container, "core_quota", lambda: 2)
    for threads, expected in ((1, 1), (2, 2), (6, 2)):
        set_threads(threads)
        assert cpu.find().thread_count() == expected
    assert len(caplog.messages) == 1 and "2 of torch's 6 threads" in caplog.text


def test_python_threads_share_a_weight(set_threads):
    set_threads(2)
    packed, start = to_kernel(random_weight(576, 400, 64, act_order=True)), threading.Barrier(4)
    inputs = [randn(rows, 576, seed=rows) for rows in (1, 2, 9, 70)]

    def repeat(x):
        start.wait()
        return [linear(x, packed) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, list(pool.map(repeat, inputs)), strict=True):
            assert torch.equal(torch.stack(results), linear(x, packed).expand(10, -1, -1))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(set_threads, caplog):
    set_threads(2)
    packed, x = to_kernel(random_weight(576, 1000, 64)), randn(1, 576)
    expected = linear(x, packed).tolist()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            os._exit(linear(x, packed).tolist() != expected or "was forked" not in caplog.text)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
