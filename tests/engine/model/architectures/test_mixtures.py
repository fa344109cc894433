"""Tests what only mixtures of experts have: routers, and adapters on experts."""

import contextlib

import pytest
import torch
from transformers import GenerationConfig

from hf_exq import ExqConfig, QuantLinear
from tests.adapters.cases import CHANGES, add
from tests.engine.model.architectures.models import LIMITS, text_model
from tests.engine.model.architectures.test_text import check
from tests.engine.models import prompts, slow_path_lines, stock_path, traced
from tests.kernels import error, randn
from tests.models import dense_twin

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def adapted(base, *names, parameters=STACKS, **settings):
    """Returns the dense twin with PEFT's own layers, and the model, both with the same adapter."""
    models = dense_twin(base), base
    for name in names or ["default"]:
        models = [
            add(each, name, target_modules=["o_proj"], target_parameters=parameters, **settings) for each in models
        ]
    return models


@pytest.mark.parametrize("case", ["qwen3_moe", "gpt_oss", "glm4_moe", "gemma4 mixture"])
@pytest.mark.usefixtures("fused_throughout")
def test_adapters_on_experts_and_routers(kernels, fused_calls, case):
    routers = {"gpt_oss": ["router.weight"], "gemma4 mixture": []}.get(case, ["gate.weight"])
    twin, model = adapted(text_model(kernels, case), parameters=STACKS + routers, r=3, strength=0.04)
    check(model, twin, [19, 4], 3)
    assert fused_calls


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("case", ["qwen3_moe", "gpt_oss"])
@pytest.mark.usefixtures("fused_throughout")
def test_adapters_in_fp32(kernels, fused_calls, case):
    routers = ["router.weight" if case == "gpt_oss" else "gate.weight"]
    twin, model = adapted(text_model(kernels, case, torch.float32), parameters=STACKS + routers, r=3, strength=0.04)
    check(model, twin, [19, 4], 3)
    assert fused_calls


@pytest.mark.parametrize("change", ["set_adapter", "several active", "disable", "write through .data", "set_scale"])
@pytest.mark.usefixtures("fused_throughout")
def test_a_change_of_adapters_shows_in_the_next_call(kernels, change):
    twin, model = adapted(text_model(kernels, "mixtral"), "default", "other", strength=0.05)
    check(model, twin, [3], 2)
    for each in (twin, model):
        CHANGES[change](each)
    check(model, twin, [3], 2)


@pytest.mark.usefixtures("fused_throughout")
def test_without_room_for_copies_the_same_graphs_give_the_same_bits(kernels, built, monkeypatch, caplog):
    _, model = adapted(text_model(kernels, "qwen3_moe"))
    inputs = prompts(model, [9])
    expected, graphs = traced(model, inputs, 3).logits, len(built)
    assert "read in place" not in caplog.text
    monkeypatch.setattr(kernels, "free_bytes", lambda: 1000)
    assert all(map(torch.equal, traced(model, inputs, 3).logits, expected)) and len(built) == graphs
    assert "read in place" in caplog.text


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.usefixtures("fused_throughout")
@torch.no_grad()
def test_a_short_forward_does_not_read_the_copies_of_the_call_before(kernels, fails):
    def process(ids, scores):
        if fails and ids.shape[1] > 3:
            raise KeyboardInterrupt
        return scores

    twin, model = adapted(text_model(kernels, "mixtral"), strength=0.05)
    inputs = prompts(model, [3])
    with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext():
        model.generate(**inputs, max_new_tokens=3, eos_token_id=None, logits_processor=[process])
    for each in (twin, model):
        CHANGES["write through .data"](each)
    assert error(model(**inputs).logits, twin(**inputs).logits) <= LIMITS[model.dtype]


@pytest.mark.usefixtures("fused_throughout")
def test_adapters_on_experts_in_a_batch_of_jobs(kernels):
    _, model = adapted(text_model(kernels, "qwen3_moe"), strength=0.05)
    settings = GenerationConfig(max_new_tokens=4, eos_token_id=-1, pad_token_id=0)
    for _ in range(2):
        (job,) = model.generate_batch([[5, 6, 7]], settings).values()
        ids = model.generate(torch.tensor([[5, 6, 7]], device=kernels.device), generation_config=settings)
        assert job.generated_tokens == ids[0, 3:].tolist()
        CHANGES["write through .data"](model)


@pytest.mark.parametrize("case", ["qwen2_moe", "gemma4 mixture"])
@pytest.mark.usefixtures("fused_throughout")
def test_gates_that_a_checkpoint_has_packed(kernels, case):
    model = text_model(kernels, case)
    names = [name for name, _ in model.named_modules() if name.endswith(("shared_expert_gate", "router.proj"))]
    for name in names:
        assert type(model.get_submodule(name)) is torch.nn.Linear
        model.set_submodule(name, QuantLinear.from_linear(model.get_submodule(name), 32))
    check(model, dense_twin(model), [5, 2], 2)


@pytest.mark.usefixtures("fused_throughout")
def test_a_changed_router_shows_in_the_next_call(kernels):
    model = text_model(kernels, "glm4_moe")
    twin = dense_twin(model)
    check(model, twin, [3], 2)
    for each in (model, twin):
        router = each.model.layers[1].mlp.gate
        router.top_k, router.e_score_correction_bias = 3, -router.e_score_correction_bias
    check(model, twin, [3], 2)


@torch.no_grad()
def test_router_logits_come_from_transformers(kernels, caplog):
    model = text_model(kernels, "qwen3_moe")
    inputs = prompts(model, [6], seed=3)  # No choice of an expert is then close to a tie.
    actual, expected = (each(**inputs, output_router_logits=True) for each in (model, dense_twin(model)))
    assert error(torch.cat(actual.router_logits), torch.cat(expected.router_logits)) <= LIMITS[model.dtype]
    assert "output_router_logits" in slow_path_lines(caplog)[0]


@pytest.mark.parametrize("case", ["qwen3_5_moe", "gpt_oss"])
@pytest.mark.usefixtures("fused_throughout")
@torch.no_grad()
def test_the_stock_layers_call_the_same_kernels(kernels, case):
    twin, model = adapted(text_model(kernels, case))
    inputs = prompts(model, [7])
    with stock_path(model):
        assert error(model(**inputs).logits, twin(**inputs).logits) <= LIMITS[model.dtype]


@pytest.mark.parametrize("case", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"], indirect=True)
def test_gradients_where_some_indices_are_no_experts(kernels, case, tokens, dtype):
    model, results = text_model(kernels, case, dtype), []
    ours, stock = (each.model.layers[-1].mlp.experts for each in (model, dense_twin(model)))
    x, direction = (randn(tokens, ours.form.hidden, seed=seed, device=kernels.device) for seed in range(2))
    weights = randn(tokens, 3, device=kernels.device)
    choices = randn(tokens, ours.form.experts, device=kernels.device).topk(3).indices
    is_none = (torch.arange(3 * tokens, device=kernels.device) % 4 == 1).view(-1, 3)
    others = choices.new_tensor([ours.form.experts, -7, 1 << 20]).where(is_none, choices)
    for experts, indices, kept, own in ((ours, others, 1, dtype), (stock, choices, ~is_none, torch.float32)):
        inputs = x.to(dtype).to(own, copy=True).requires_grad_(), weights.clone().requires_grad_()
        out = experts(inputs[0], indices, inputs[1] * kept)
        results.append([out, *torch.autograd.grad((out * direction).sum(), inputs)])
    assert max(map(error, *results)) <= 2 * LIMITS[model.dtype]  # a rounding can cross the edge of a clamp


def test_dense_experts_are_left_to_transformers(kernels, caplog):
    model = text_model(kernels, "mixtral", options=ExqConfig(modules_to_not_convert=["experts"], calibration=None))
    check(model, dense_twin(model), [3], 2)
    assert "experts are dense" in slow_path_lines(caplog)[0]
