"""A model with no description decodes on graphs, and gives the same results as without them."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache

import hf_exq
from hf_exq.capture import cache as capture_cache
from hf_exq.capture import decoding, rules
from tests.capture.models import LIMIT, SETTINGS, generate_and_check, refusals, undescribed
from tests.engine.models import prompts, stock_path, teacher_forced, traced, worst_error
from tests.kernels import error
from tests.models import dense_twin


@pytest.mark.parametrize("model_type", SETTINGS)
def test_every_step_of_a_padded_batch_has_the_dense_models_logits(kernels, graphs, caplog, model_type):
    generate_and_check(undescribed(kernels, model_type), (3, 7), 14)
    assert not refusals(caplog)
    assert graphs["recorded"] + graphs["replayed"] == 13 and graphs["recorded"] <= 2


def test_a_long_call_grows_its_cache_and_leaves_behind_what_has_left_the_window(kernels, graphs, monkeypatch):
    monkeypatch.setattr(capture_cache, "GRANULE", 4)
    output = generate_and_check(undescribed(kernels, "cohere2"), (14,), 28)
    sliding, full = (layer.keys.shape[2] for layer in output.past_key_values.layers)
    assert (sliding, full) == (4, 41) and graphs["recorded"] >= 3


def test_a_high_limit_on_the_length_reserves_nothing():
    assert capture_cache.capacity_for(100, 1_000_000) == 768
    for length in (1, 255, 256, 5000, 100_000):
        assert length < capture_cache.capacity_for(length, 1) <= 1.25 * length + 256


def test_trusted_steps_run_no_python_and_a_later_call_checks_one(kernels, graphs, monkeypatch):
    model, calls = undescribed(kernels), []
    twin, real = dense_twin(model), type(model.model).forward

    def forward(self, *arguments, **options):
        calls.append(self)
        return real(self, *arguments, **options)

    monkeypatch.setattr(rules, "require_stock", lambda *_, **__: None)  # it would refuse the counting forward
    monkeypatch.setattr(type(model.model), "forward", forward)
    generate_and_check(model, (5,), 10, twin)
    assert calls.count(model.model) == 1 + 3 + 2  # the prompt, three runs to capture a step, and two checks
    calls.clear()
    with torch.inference_mode():
        generate_and_check(model, (2,), 10, twin)
    assert calls.count(model.model) == 1 + 1 and graphs["recorded"] == 1


@pytest.mark.parametrize("model_type", ["cohere2", "bamba"])
def test_a_returned_cache_is_the_callers_own_and_a_chat_continues_from_it(kernels, graphs, model_type):
    model = undescribed(kernels, model_type)
    with torch.inference_mode():
        first = generate_and_check(model, (6, 6))
    cache = first.past_key_values
    assert type(cache) is DynamicCache and cache.get_seq_length() == 11
    traced(model, prompts(model, (6, 6), seed=1), 6)  # on the same static cache
    assert graphs["recorded"] == 1

    ids = torch.cat([first.sequences, prompts(model, (2, 2), seed=2)["input_ids"]], dim=1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    turn = traced(model, inputs, 5, past_key_values=copy.deepcopy(cache))
    assert worst_error(turn, teacher_forced(dense_twin(model), inputs, turn)) < LIMIT


def test_a_cache_that_was_passed_in_is_right_at_every_step_and_after_an_interrupt(kernels, graphs):
    model = undescribed(kernels)
    inputs, caches = prompts(model, (4,)), [DynamicCache(config=model.config) for _ in range(2)]

    def interrupted(cache):
        def processor(ids, scores):
            assert cache.get_seq_length() == ids.shape[1]
            if ids.shape[1] == 10:
                raise KeyboardInterrupt
            return scores.scatter(1, ids[:, -4:-3], 1e4)

        with pytest.raises(KeyboardInterrupt):
            model.generate(**inputs, max_new_tokens=12, past_key_values=cache, logits_processor=[processor])

    interrupted(caches[0])
    traced(model, prompts(model, (4,), seed=1), 12)
    with stock_path(model):
        interrupted(caches[1])
    assert graphs["recorded"] == 1
    for ours, stock in zip(*(cache.layers for cache in caches), strict=True):
        assert error(ours.keys, stock.keys) < LIMIT and error(ours.values, stock.values) < LIMIT


@pytest.mark.parametrize("model_type", ["cohere2", "bamba"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True}], ids=["beams", "sampling"])
def test_other_ways_to_decode_choose_the_stock_loops_tokens(kernels, graphs, model_type, options):
    model = undescribed(kernels, model_type, torch.float32)  # in fp32, no near tie changes a token

    def generate():
        torch.manual_seed(0)
        return model.generate(**prompts(model, (6,)), max_new_tokens=8, **options).tolist()

    ours = generate()
    with stock_path(model):
        assert generate() == ours and graphs["replayed"] == 6


def test_a_change_to_an_adapter_shows_in_the_next_call(kernels, graphs, caplog):
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    base = undescribed(kernels)
    twin, model = dense_twin(base), get_peft_model(base, config).eval()
    adapted = generate_and_check(model, reference=model)
    assert error(adapted.logits[0], generate_and_check(twin, reference=twin).logits[0]) > 10 * LIMIT
    layer = base.model.layers[0].mlp.down_proj
    layer.lora_B["default"].weight.data.mul_(3)
    generate_and_check(model, reference=model)
    assert graphs["recorded"] == 1  # the graph reads PEFT's own tensors
    layer.scaling["default"] *= -1
    generate_and_check(model, reference=model)
    with model.disable_adapter():
        generate_and_check(model, reference=twin)
    assert graphs["recorded"] == 3 and not refusals(caplog)


@pytest.mark.parametrize("change", ["weight", "buffer", "attribute", "function"])
def test_a_change_to_the_model_shows_in_the_next_call(kernels, graphs, monkeypatch, caplog, change):
    model = undescribed(kernels)
    before, body = generate_and_check(model, (8,)), model.model
    if change == "weight":
        body.norm.weight.data = -body.norm.weight.data
    elif change == "buffer":
        body.rotary_emb.inv_freq = 3 * body.rotary_emb.inv_freq
    elif change == "attribute":
        model.logit_scale *= 2
    else:
        monkeypatch.setattr(f"{type(model).__module__}.rotate_half", torch.zeros_like)
    after = generate_and_check(model, (8,), reference=model)
    assert error(after.logits[-1], before.logits[-1]) > 5 * LIMIT
    assert graphs["recorded"] == 2 and not refusals(caplog)


def test_threads_share_no_static_cache(kernels, graphs, caplog):
    model = undescribed(kernels)
    twin = dense_twin(model)
    generate_and_check(model, reference=twin)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda length: generate_and_check(model, (length,), 8, twin), (2, 4, 6)))
    assert not refusals(caplog)


@pytest.mark.parametrize("how", ["release_memory", "del", "too large"])
def test_static_caches_are_freed(kernels, graphs, monkeypatch, how):
    mirrors, real = [], capture_cache.StaticMirror.lend
    monkeypatch.setattr(
        capture_cache.StaticMirror, "lend", lambda self, *more: (mirrors.append(weakref.ref(self)), real(self, *more))
    )
    monkeypatch.setattr(decoding, "KEPT_BYTES", 1000 if how == "too large" else 1 << 20)
    model = undescribed(kernels)
    if how == "del":
        gc.collect()  # frees the garbage from loading
    gc.disable()
    try:
        generate_and_check(model)
        assert (mirrors[0]() is None) == (how == "too large")
        if how == "del":
            weights = weakref.ref(model.model.layers)
            del model
            assert weights() is None
        else:
            hf_exq.release_memory(model)
        assert mirrors[0]() is None
    finally:
        gc.enable()
