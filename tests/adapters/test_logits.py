"""Adapters on a quantized base, against PEFT on its dense twin."""

import pytest
import torch

from hf_exq import ExqConfig
from tests.adapters.cases import CASES, CHANGES, MIXED_ROWS, two_adapters
from tests.models import dense_twin, load, logits, quant_layers, relative_error, token_ids

LIMITS = {"cpu": 1e-4, "cuda": 0.01}


@pytest.fixture(params=[False, True], ids=["layer by layer", "on the engine"])
def base(request, base_folder, device):
    dtype = torch.float32 if device == "cpu" else torch.float16
    return load(base_folder, options=ExqConfig(fast_decode=request.param), dtype=dtype, device_map=device)


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_adapter(base, device, case):
    twin, plain = dense_twin(base), logits(base)
    records = {layer: layer.qweight.clone() for layer in quant_layers(base).values()}
    expected = logits(CASES[case](twin))
    assert relative_error(expected[..., : plain.shape[-1]], plain) > 0.05
    assert relative_error(logits(CASES[case](base)), expected) < LIMITS[device]
    assert all(torch.equal(layer.qweight, before) for layer, before in records.items())


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_call(base, device, change):
    twin, model = two_adapters(dense_twin(base)), two_adapters(base)
    before = logits(model)
    CHANGES[change](twin), CHANGES[change](model)
    assert relative_error(logits(twin), before) > 0.05
    assert relative_error(logits(model), logits(twin)) < LIMITS[device]


def test_disable_adapter_gives_the_base_and_then_the_adapter_again(base):
    plain = logits(base)
    model = two_adapters(base)
    adapted = logits(model)
    with model.disable_adapter():
        assert torch.equal(logits(model), plain)
    assert torch.equal(logits(model), adapted)


def test_each_row_gets_its_own_adapter(base, device):
    twin, model = two_adapters(dense_twin(base)), two_adapters(base)
    ids = token_ids(model, rows=len(MIXED_ROWS))
    expected = logits(twin, ids, adapter_names=MIXED_ROWS)
    assert relative_error(logits(twin, ids), expected) > 0.05
    assert relative_error(logits(model, ids, adapter_names=MIXED_ROWS), expected) < LIMITS[device]
