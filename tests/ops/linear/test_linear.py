"""The linear op on the kernels, against a dense fp64 product."""

import dataclasses
import pickle
import random

import pytest
import torch

from hf_exq.ops.layout import DTYPES, to_kernel
from hf_exq.ops.linear import matmul
from hf_exq.ops.linear.op import dequantize, linear
from tests.kernels import error, on_both_matmuls, randn
from tests.ops.linear.products import VIEWS, check, weight_of_any_format
from tests.weights import random_weight


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@on_both_matmuls
@pytest.mark.parametrize("seed", range(48))
def test_any_shape_and_format(kernels, seed):
    rng = random.Random(seed)
    rows = [1, 3, 8, 9, 16, 17, 32, 33, 64, 65, 130, 800][seed % 12]
    inputs, outputs = rng.choice([8, 100, 128, 480, 576, 1031, 2304]), rng.choice([8, 31, 48, 256, 290])
    weight = weight_of_any_format(rng, inputs, outputs, seed=seed, device=kernels.device)
    options = {"dtype": rng.choice(kernels.dtypes), "device": kernels.device}
    bias = randn(outputs, **options) if rng.random() < 0.5 else None
    check(randn(rows, inputs, seed=seed, **options), weight, bias)


@on_both_matmuls
@pytest.mark.parametrize("rows", [1, 17])
@pytest.mark.parametrize(("inputs", "outputs"), [(4304, 48), (96, 32002), (14336, 8)])
def test_wide_layers(kernels, rows, inputs, outputs):
    weight = random_weight(inputs, outputs, device=kernels.device)
    check(randn(rows, inputs, dtype=torch.float16, device=kernels.device), weight)


@pytest.mark.parametrize("shared_kib", [64, 99, 163])
@pytest.mark.parametrize("rows", [2, 12, 30, 64])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 128), (8, 32)])
def test_launch_shapes_of_cards_with_less_shared_memory(kernels, monkeypatch, shared_kib, rows, bits, group_size):
    if shared_kib << 10 > kernels.limits.shared_bytes:
        pytest.skip("this card has less")
    if kernels.limits.hopper:
        pytest.skip("such cards run other kernels, which HF_EXQ_ARCH=compute_80 selects")
    monkeypatch.setattr(kernels, "limits", kernels.limits._replace(shared_bytes=shared_kib << 10, architecture=80))
    weight = random_weight(1536, 288, group_size, bits=bits, scale_dtype=torch.float32, device=kernels.device)
    check(randn(rows, 1536, dtype=torch.float16, device=kernels.device), weight)


@on_both_matmuls
@pytest.mark.parametrize("rows", [2, 16, 18, 800])
@pytest.mark.parametrize("view", VIEWS.values(), ids=list(VIEWS))
def test_strided_inputs(kernels, rows, view):
    options = {"dtype": torch.float16, "device": kernels.device}
    check(view(randn(rows, 264, **options)), random_weight(128, 40, device=kernels.device), randn(81, **options)[1::2])


@on_both_matmuls
def test_a_repeated_call_notices_what_changed(kernels):
    options = {"dtype": torch.float16, "device": kernels.device}
    weights = [random_weight(128, 40, 32, act_order=True, seed=seed, device=kernels.device) for seed in (0, 1)]
    packed, flat, bias = to_kernel(weights[0]), randn(3000, **options), randn(40, **options)
    x = flat[:256].view(2, 128)
    for inputs, given_bias in [
        (x, None), (x, bias), (x, -bias), (x, bias.float()), (x, None), (flat[1:257].view(2, 128), None), (x, None),
        (flat[:512].view(2, 256)[:, :128], None), (x, None), (x[None], None), (flat[:2560].view(20, 128), bias),
    ]:  # fmt: skip
        expected = inputs.float() @ weights[0].dequantize().T + (0 if given_bias is None else given_bias)
        for _ in range(2):
            assert error(linear(inputs, packed, given_bias), expected) <= 1e-3
    other = to_kernel(weights[1])
    linear(x, packed)
    packed.records.data, packed.order.data = other.records, other.order
    assert error(linear(x, packed), x.float() @ weights[1].dequantize().T) <= 1e-3


def test_a_pickled_weight_does_not_bring_its_last_call(kernels):
    """In another process it may happen to get its old address."""
    packed = to_kernel(random_weight(128, 40, device=kernels.device))
    x = randn(20, 128, dtype=torch.float16, device=kernels.device)
    expected = linear(x, packed)
    restored = pickle.loads(pickle.dumps(packed))
    assert packed.records._exq_last_call and restored.records._exq_last_call is None
    assert torch.equal(linear(x, restored), expected)


@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 128)])
def test_no_rows(kernels, shape):
    packed = to_kernel(random_weight(128, 40, device=kernels.device))
    assert linear(torch.zeros(shape, dtype=torch.float16, device=kernels.device), packed).shape == (*shape[:-1], 40)


@pytest.mark.cuda_sources
def test_fp32_inputs_stay_exact_and_say_that_they_are_slow(kernels, caplog):
    weight = random_weight(480, 48, act_order=True, device=kernels.device)
    check(randn(5, 480, device=kernels.device) * 1e6, weight, randn(48, device=kernels.device))
    assert sum("torch.float32 inputs" in message for message in caplog.messages) == 1


@on_both_matmuls
@pytest.mark.parametrize("rows", [1, 12, 40, 800])
def test_large_activations_whose_sums_cancel_stay_finite(kernels, dtype, rows):
    weight = random_weight(4096, 32, symmetric=True, device=kernels.device)
    weight = dataclasses.replace(weight, codes=weight.codes.fill_(15), scales=weight.scales.fill_(0.25))
    x = torch.full((rows, 4096), 2e4, dtype=dtype, device=kernels.device)
    x[:, 2048:] *= -1
    x[:, 0] /= 2
    check(x, weight)


@on_both_matmuls
@pytest.mark.parametrize("rows", [2, 12, 20, 800])
def test_a_nan_stays_in_its_row(kernels, rows):
    x = randn(rows, 104, dtype=torch.float16, device=kernels.device)
    x[1, 0] = torch.nan
    out = linear(x, to_kernel(random_weight(104, 40, device=kernels.device)))
    assert out.isnan().any(1).tolist() == [row == 1 for row in range(rows)]


def test_a_large_weight_is_dequantized_in_slices(kernels, monkeypatch):
    monkeypatch.setattr(matmul, "DENSE_SLICE_BYTES", 1)
    monkeypatch.setattr(kernels, "limits", kernels.limits._replace(multiprocessors=5))
    options = {"dtype": torch.float16, "device": kernels.device}
    for bias in (None, randn(602, **options)):
        check(randn(800, 128, **options), random_weight(128, 602, device=kernels.device), bias)


@pytest.mark.parametrize("out_dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize(("bits", "group_size", "act_order"), [(4, 128, False), (4, 48, True), (8, 64, True)])
def test_dequantize_is_exact(kernels, out_dtype, bits, group_size, act_order):
    weight = random_weight(484, 45, group_size, bits=bits, act_order=act_order, device=kernels.device)
    assert torch.equal(dequantize(to_kernel(weight), out_dtype), weight.dequantize().to(out_dtype))


def test_gradients_match_the_dense_layer(kernels):
    weight = random_weight(128, 48, act_order=True, device=kernels.device)
    options = {"dtype": torch.float16, "device": kernels.device}
    x, bias, grad = randn(2, 3, 128, **options), randn(48, **options), randn(2, 3, 48, seed=1, **options)
    with torch.enable_grad():
        linear(x.requires_grad_(), to_kernel(weight), bias.requires_grad_()).backward(grad)
    assert error(x.grad, grad.float() @ weight.dequantize()) <= 1e-3
    assert error(bias.grad, grad.float().sum((0, 1))) <= 1e-3


def test_the_output_may_be_changed_in_place_in_training(device):
    weight, x = random_weight(128, 48, device=device), randn(2, 3, 128, device=device).requires_grad_()
    with torch.enable_grad():
        linear(x, to_kernel(weight), randn(48, device=device)).mul_(2).sum().backward()
    assert error(x.grad, 2 * weight.dequantize().sum(0).expand_as(x)) <= 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w: (x[:, :64], w, None), "last dimension must be 128"),
        (lambda x, w: (x.long(), w, None), "Cast it"),
        (lambda x, w: (x, w, x[0, :3]), r"It needs \(48,\)"),
        (lambda x, w: (x, w._replace(records=w.records[:1]), None), "replaced, cast or moved"),
        (lambda x, w: (x, w._replace(records=w.records.float()), None), "replaced, cast or moved"),
        (lambda x, w: (x, w._replace(order=w.order[:, :5]), None), "replaced, cast or moved"),
    ],
)
def test_bad_arguments_are_refused(kernels, change, message):
    packed = to_kernel(random_weight(128, 48, 32, act_order=True, device=kernels.device))
    with pytest.raises(ValueError, match=message):
        linear(*change(randn(2, 128, dtype=torch.float16, device=kernels.device), packed))
