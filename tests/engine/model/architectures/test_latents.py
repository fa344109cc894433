"""Latent attention in whole models, against stock transformers in fp32: caches, adapters, drafts and prefixes."""

import pytest
import torch
from transformers import DynamicCache

from hf_exq import ExqConfig, QuantizedKVCache
from hf_exq.engine.calls.forward import CACHE
from tests.adapters.cases import add
from tests.engine.model.architectures.models import LIMITS, stock_logits, text_model
from tests.engine.model.architectures.test_text import check, in_turns
from tests.engine.models import prompts, slow_path_lines, traced, worst_error
from tests.engine.speculation import forcing
from tests.kernels import error
from tests.models import dense_twin
from tests.scheduler.running import assert_right, dispatcher, job, run, tokens_of, words

LINEARS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
DENSE_MLPS = {"first_k_dense_replace": 2}  # PEFT cannot choose adapters by row in a mixture.


@pytest.mark.parametrize("case", ["deepseek_v2", "deepseek_v3", "glm4_moe_lite"])
@pytest.mark.usefixtures("small_steps", "fused_throughout")
@torch.no_grad()
def test_forwards_take_turns_with_the_stock_code_on_one_cache(kernels, steps, case):
    model = text_model(kernels, case)
    ids = prompts(model, [26, 26])["input_ids"]
    cache, expected = (DynamicCache(config=model.config) for _ in range(2))
    logits = in_turns(model, ids, cache)
    assert steps == [[2, 2], [1, 1], [13, 13], [1, 1]]
    assert error(logits, dense_twin(model)(ids, **{CACHE: expected}).logits) <= LIMITS[model.dtype]
    cache.crop(-3)
    for own, stock in zip(cache.layers, expected.layers, strict=True):
        assert error(own.keys, stock.keys[:, :, :-3]) <= LIMITS[model.dtype]
        assert error(own.values, stock.values[:, :, :-3]) <= LIMITS[model.dtype]


@pytest.mark.both_backends  # Only a whole model has a mix of adapters on the expansion.
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"], indirect=True)
@pytest.mark.usefixtures("small_steps", "fused_throughout")
def test_adapters_on_all_linears(kernels, dtype):
    base = text_model(kernels, "deepseek_v3", dtype, **DENSE_MLPS)
    twin, model = (add(each, target_modules="all-linear", r=20, strength=0.05) for each in (dense_twin(base), base))
    check(model, twin, [19], 2)
    for each in (twin, model):
        add(each, "other", target_modules=LINEARS, r=3, strength=0.05, lora_bias=True)
    for lengths in ([2, 3, 2], [45, 3, 14]):
        check(model, twin, lengths, 2, adapter_names=["other", "__base__", "default"])


@pytest.mark.usefixtures("fused_throughout")
def test_a_write_to_a_dense_expansion_shows_in_the_next_call(kernels):
    options = ExqConfig(modules_to_not_convert=["kv_b_proj"], calibration=None)
    base = text_model(kernels, "glm4_moe_lite", options=options)
    check(base, dense_twin(base), [5], 2)
    base.model.layers[0].self_attn.kv_b_proj.weight.data.neg_()
    check(base, dense_twin(base), [5], 2)


@pytest.mark.usefixtures("small_steps", "fused_throughout")
def test_dora(kernels):
    base = text_model(kernels, "glm4_moe_lite", num_hidden_layers=1)
    twin, model = (add(each, target_modules=LINEARS, use_dora=True) for each in (dense_twin(base), base))
    check(model, twin, [20, 5], 2)


@pytest.mark.usefixtures("fused_throughout")
def test_drafts(kernels, steps):
    model = text_model(kernels, "glm4_moe_lite")
    forcing.assert_right(forcing.forced(model, prompt_lookup_num_tokens=4), dense_twin(model))
    assert [5] in steps and len(steps) < len(forcing.ANSWER)


def test_the_scheduler_reuses_a_prefix(kernels, steps):
    model = text_model(kernels, "deepseek_v2")
    first = job(words(37), 3)
    with dispatcher(model) as server:
        results = run(server, [first])
        later = [job([*first.prompt, *tokens_of(results[first.id]), 5], 3), job([*first.prompt[:35], 91, 92], 3)]
        steps.clear()
        results |= run(server, later)
    assert_right(dense_twin(model), [first, *later], results)
    assert max(map(max, steps)) == 2


@pytest.mark.parametrize("kind", ["quantized", "static"])
def test_other_caches_take_the_slower_path(kernels, fused_calls, caplog, kind):
    model = text_model(kernels, "deepseek_v3")
    inputs = prompts(model, [6])
    cache = {CACHE: QuantizedKVCache(model.config, 8)} if kind == "quantized" else {"cache_implementation": "static"}
    output = traced(model, inputs, 3, disable_compile=True, **cache)
    assert worst_error(output, stock_logits(dense_twin(model), inputs, output)) <= 3 * LIMITS[model.dtype]
    assert not fused_calls and kind in slow_path_lines(caplog)[0].lower()


@pytest.mark.parametrize("setting", [{"kv_lora_rank": 48}, {"qk_nope_head_dim": 224}], ids=str)
def test_other_sizes_take_the_slower_path(kernels, fused_calls, caplog, setting):
    model = text_model(kernels, "deepseek_v3", num_hidden_layers=1, **setting)
    check(model, dense_twin(model), [3], 2)
    assert not fused_calls and next(iter(setting)) in slow_path_lines(caplog)[0]
