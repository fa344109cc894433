import copy
import pickle

import pytest
import torch
from torch import nn

from hf_exq.nn.linear import QuantLinear
from tests.weights import random_weight


def layer_and_weight(device="cpu"):
    packed = random_weight(160, 40, 32, act_order=True, device=device)
    return QuantLinear.from_packed(packed, torch.linspace(-1, 1, 40, device=device)), packed.dequantize()


def test_forward_and_gradient_match_the_dense_weight(device):
    layer, weight = layer_and_weight(device)
    x = torch.randn(2, 3, 160, device=device, requires_grad=True)
    actual, expected = layer(x), x @ weight.T + layer.bias
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_from_linear_rounds_and_leaves_the_original():
    dense = nn.Linear(256, 24, dtype=torch.bfloat16)
    layer = QuantLinear.from_linear(dense, group_size=64)
    assert (layer.in_features, layer.out_features, layer.layout.groups) == (256, 24, 4)
    assert layer.dequantize().dtype == torch.bfloat16
    assert (layer.dequantize(torch.float32) - dense.weight).abs().max() < dense.weight.abs().max() / 14
    assert torch.equal(layer.bias, dense.bias) and layer.bias.data_ptr() != dense.bias.data_ptr()


def test_casting_changes_the_dtype_but_not_the_scales():
    layer, weight = layer_and_weight()
    layer.to(torch.bfloat16)
    assert layer.weight.dtype == layer.bias.dtype == next(layer.parameters()).dtype == torch.bfloat16
    assert torch.equal(layer.float().dequantize(), weight)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_are_equal_and_independent(clone):
    layer, weight = layer_and_weight()
    other = clone(layer)
    layer.qweight.zero_()
    assert torch.equal(other.weight, weight)
    assert not any(parameter.requires_grad for parameter in other.parameters())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_weight_reads_as_the_dense_weight(mode):
    layer, weight = layer_and_weight()
    x = torch.randn(3, 160)
    with mode():
        assert torch.equal(layer.weight.data.clone(), weight)
        assert torch.equal(layer.weight.T[5:9].contiguous(), weight.T[5:9])
        assert torch.equal(layer.weight.double().add_(1), weight.double() + 1)
        assert torch.equal(torch.cat(layer.weight.chunk(2)), weight)
        assert torch.equal(copy.deepcopy(layer.weight), weight)
        assert layer.weight[0].tolist() == weight[0].tolist()
        torch.testing.assert_close(nn.functional.linear(x, layer.weight), x @ weight.T)
    assert set(layer.state_dict()) == {"qweight", "order", "bias", "_extra_state"}


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.weight.data.copy_(torch.ones(40, 160)),
        lambda layer: layer.weight.detach().T[0].zero_(),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: torch.ones(40, 160, out=layer.weight),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
        lambda layer: setattr(layer.weight, "data", torch.ones(40, 160)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(40, 160))),
        lambda layer: layer.reset_parameters(),
    ],
)
def test_a_write_to_the_weight_raises(write):
    with pytest.raises(RuntimeError, match="read-only"):
        write(layer_and_weight()[0])


def test_compiles_where_a_model_reads_the_weights_dtype():
    layer, _ = layer_and_weight()
    x = torch.randn(3, 160, dtype=torch.float64)
    compiled = torch.compile(lambda x: layer(x.to(layer.weight.dtype)), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x.float()))
