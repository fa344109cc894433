"""LoRA on the engine, against PEFT on the dense fp32 model."""

import copy

import pytest
import torch

from hf_exq import ExqConfig
from hf_exq.nn.linear import QuantLinear
from tests.adapters.cases import CASES, CHANGES, MIXED_ROWS, add, two_adapters
from tests.engine.model.architectures.models import also_emulated
from tests.engine.models import (
    LIMITS,
    fused_model,
    prompts,
    random_model,
    slow_path_lines,
    teacher_forced,
    traced,
    use_act_order,
    worst_error,
)
from tests.models import dense_twin

NOT_FUSED = {"LoRA then DoRA", "DoRA then LoRA", "aLoRA", "block-diagonal"}


def check(model, twin, lengths=(6,), **options):
    inputs = prompts(model, lengths)
    output = traced(model, inputs, 3, suppress_tokens=[17], **options)  # PEFT looks for aLoRA's only in the prompt
    assert worst_error(output, teacher_forced(twin, inputs, output, **options)) <= LIMITS[model.dtype]


@pytest.mark.parametrize("case", also_emulated(CASES, "DoRA", "LoRA bias", "k_proj alone", "two active"))
def test_each_kind_of_adapter(kernels, fused_calls, caplog, case):
    base = fused_model(kernels, mlp_bias=True, intermediate_size=544)
    twin, model = CASES[case](dense_twin(base)), CASES[case](base)
    check(model, twin)
    for rows in (2, 9, 17):
        check(model, twin, [2] * rows)
    assert (bool(fused_calls), bool(slow_path_lines(caplog))) == (case not in NOT_FUSED, case in NOT_FUSED)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dora", [False, True], ids=["LoRA", "DoRA"])
def test_a_change_shows_after_the_graph_was_built(kernels, fused_calls, change, dora):
    if dora and change not in ("optimizer step", "write through .data", "set_scale"):
        pytest.skip("DoRA's norms are at stake only where values change")
    base = fused_model(kernels, num_hidden_layers=1)
    twin, model = (two_adapters(each, first={"use_dora": dora}) for each in (dense_twin(base), base))
    check(model, twin)
    CHANGES[change](twin), CHANGES[change](model)
    check(model.eval(), twin.eval())
    assert len(fused_calls) == 2


@pytest.mark.parametrize("repeats", also_emulated([1, 3, 20], 3))
def test_each_row_has_its_own_adapter(kernels, fused_calls, repeats):
    base = fused_model(kernels, num_hidden_layers=1)
    twin, model = (two_adapters(each, second={"lora_bias": True}) for each in (dense_twin(base), base))
    for names in (MIXED_ROWS * repeats, sorted(MIXED_ROWS * repeats)):
        check(model, twin, [2, 1, 2, 2] * repeats, adapter_names=names)
    assert len(fused_calls) == 2


def test_a_new_mix_builds_no_graph(kernels, built):
    base = fused_model(kernels, num_hidden_layers=1)
    twin, model = (add(two_adapters(each), "third", r=5) for each in (dense_twin(base), base))
    for names in (["default"] * 3, ["other", "third", "__base__"], ["__base__"] * 3, ["third", "default", "third"]):
        check(model, twin, [3, 2, 3], adapter_names=names)
    assert built == [8, 3]


@pytest.mark.parametrize("change", ["hot-swap", "set_scale", "add_adapter", "another under the same name"])
def test_a_change_to_an_adapter_that_no_row_used(kernels, change):
    base = fused_model(kernels, num_hidden_layers=1)
    twin, model = (two_adapters(each) for each in (dense_twin(base), base))
    check(model, twin, [3, 2], adapter_names=["other", "__base__"])
    CHANGES[change](twin), CHANGES[change](model)
    check(model.eval(), twin.eval(), [3, 2], adapter_names=["other", "default"])


@pytest.mark.parametrize("options", [{}, {"adapter_names": MIXED_ROWS}], ids=["active", "named"])
def test_long_prompts(kernels, small_steps, options):
    base = fused_model(kernels, num_hidden_layers=1)
    twin, model = (two_adapters(each, second={"lora_bias": True}) for each in (dense_twin(base), base))
    check(model, twin, [40, 7, 13, 3], **options)


@pytest.mark.both_backends
def test_on_dense_linears(kernels, small_steps, caplog):
    base = fused_model(kernels, options=ExqConfig(modules_to_not_convert=["v_proj", "mlp"], calibration=None))
    twin, model = add(dense_twin(base)), add(copy.deepcopy(base))  # A copy aligns the file's tensors.
    check(model, twin, [20, 3])
    assert not slow_path_lines(caplog)


@pytest.mark.both_backends
@pytest.mark.parametrize("shared_order", [True, False])
@pytest.mark.parametrize("upcast", [True, False])
def test_on_an_act_order_base(kernels, dtype, fused_calls, shared_order, upcast):
    base = fused_model(kernels, "qwen2", dtype, num_hidden_layers=1)
    use_act_order(base, shared_order)
    twin, model = add(dense_twin(base)), add(base, upcast=upcast)
    check(model, twin, [5] if upcast else [5, 2])
    assert fused_calls


@pytest.mark.parametrize("model_type", ["llama", "gemma2"], ids=["fused layers", "PEFT's layers"])
def test_dora_norms_are_computed_once(kernels, monkeypatch, model_type):
    model = add(fused_model(kernels, model_type, num_hidden_layers=1), use_dora=True)
    expected = model.generate(**prompts(model, [4]), max_new_tokens=3)
    monkeypatch.setattr(QuantLinear, "dequantize", None)
    assert torch.equal(model.generate(**prompts(model, [4]), max_new_tokens=3), expected)


@pytest.mark.parametrize("lengths", [[5], [3] * 9, [3] * 17])
def test_llama_2_70b_widths(gpu, fused_calls, lengths):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    base = random_model(**sizes, head_dim=128, num_hidden_layers=1)
    with torch.device("cuda"):
        twin = dense_twin(base)
    twin, model = (add(each, r=64, strength=0.01) for each in (twin, base))
    check(model, twin, lengths)
    assert fused_calls
