"""Whatever stands in a capture's way, the call gives the right result, and the log says why it was slow."""

import functools
import itertools
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_exq import QuantizedKVCache
from hf_exq.capture import cuda, step
from tests.capture.models import LIMIT, generate_and_check, refusals, undescribed
from tests.engine.models import prompts, stock_path, traced
from tests.kernels import error


def replace_rope(model, monkeypatch, change):
    """`change` gets the queries and the cosines of each layer's RoPE."""
    name = f"{type(model).__module__}.apply_rotary_pos_emb"
    real = sys.modules[type(model).__module__].apply_rotary_pos_emb
    monkeypatch.setattr(name, lambda q, k, cos, *more, **options: real(change(q, cos), k, cos, *more, **options))


@pytest.mark.parametrize("model_type", ["cohere", "bamba"])
def test_a_python_value_that_was_baked_into_the_graph_is_caught_however_slight(
    kernels, graphs, monkeypatch, caplog, model_type
):
    model, state = undescribed(kernels, model_type), {"length": 0}
    replace_rope(model, monkeypatch, lambda queries, _: queries * (1 + state["length"] % 2 / 256))

    def processor(ids, scores):
        state["length"] = ids.shape[1]
        return scores

    generate_and_check(model, logits_processor=[processor])
    assert refusals(caplog) == ["a replayed step gave other logits than the same step in Python."]
    assert graphs["replayed"] == step.TRIES


def test_kernels_that_do_not_repeat_themselves_are_no_reason_to_give_up(kernels, graphs, monkeypatch, caplog):
    model, calls = undescribed(kernels), torch.zeros((), device=kernels.device)
    replace_rope(model, monkeypatch, lambda queries, _: (queries * (1 + calls.add_(1).sin() / 1024)).to(queries.dtype))
    generate_and_check(model)
    assert not refusals(caplog) and graphs["replayed"] > step.TRIES


def test_a_model_that_reads_unused_slots_is_caught_even_if_zeros_there_pass(kernels, graphs, monkeypatch, caplog):
    model = undescribed(kernels)
    monkeypatch.setattr(f"{type(model).__module__}.create_causal_mask", lambda **_: None)
    generate_and_check(model)
    monkeypatch.setitem(step.TOLERANCES, torch.float16, 10)
    generate_and_check(model)
    assert refusals(caplog) == [
        "a static cache changes the logits by more than 3.0%.",
        "a replayed step gave other logits than the same step in Python.",
    ]


def test_a_window_that_only_the_cache_enforces_is_caught_once_it_is_reached(kernels, graphs, monkeypatch, caplog):
    model = undescribed(kernels, "starcoder2", torch.float32)
    source = sys.modules[type(model).__module__]
    with monkeypatch.context() as patch:
        patch.setattr(source, "create_sliding_window_causal_mask", source.create_causal_mask)
        output = traced(model, prompts(model, (6,)), 12)
        with stock_path(model):
            expected = traced(model, prompts(model, (6,)), 12)
    assert max(map(error, output.logits, expected.logits)) < LIMIT
    assert graphs["replayed"] >= 5 and len(refusals(caplog)) == 1


def test_a_forward_that_reads_on_the_host_is_tried_twice_and_breaks_nothing(kernels, graphs, monkeypatch, caplog):
    model = undescribed(kernels)
    replace_rope(model, monkeypatch, lambda queries, cos: queries if cos.isfinite().all() else None)
    for _ in range(3):
        generate_and_check(model, do_sample=True)
    assert graphs == {"recorded": 2} and [line[:20] for line in refusals(caplog)] == ["the capture failed ("]


@pytest.mark.parametrize("failing", range(3), ids=["record", "checked replay", "trusted replay"])
def test_running_out_of_memory_loses_nothing_and_is_not_held_against_the_model(
    kernels, graphs, monkeypatch, caplog, failing
):
    model, real = undescribed(kernels, "bamba"), cuda.Recorder.record

    def record(self, work):
        def count():
            if next(calls) == (0, 1, 3)[failing]:
                raise torch.OutOfMemoryError

        calls = itertools.count()
        count()
        replay = real(self, work)
        return lambda: (count(), replay())

    with monkeypatch.context() as patch:
        patch.setattr(cuda.Recorder, "record", record)
        generate_and_check(model, tokens=7), generate_and_check(model, tokens=7)
    graphs.clear()
    generate_and_check(model)
    assert graphs["replayed"] == 4 and refusals(caplog) == ["a static cache does not fit in the device's memory."]


def add_dora(model):
    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], use_dora=True)).eval()


def turn_dropout_on(model):
    model.train().model.layers[0].self_attn.attention_dropout = 1e-9


OBSTACLES = {
    "has a forward hook": lambda model: model.lm_head.register_forward_hook(lambda *_: None) and None,
    "the forward of a CohereLayerNorm was replaced": lambda model: setattr(
        model.model.norm, "forward", functools.partial(model.model.norm.forward)
    ),
    "does not declare CohereForCausalLM fit": lambda model: setattr(model, "_can_compile_fullgraph", False),
    "dynamic RoPE": lambda model: setattr(model.model.rotary_emb, "rope_type", "dynamic"),
    "dropout is on": turn_dropout_on,
    "a DoRA adapter": add_dora,
    "hidden states were asked for": lambda model: {"output_hidden_states": True},
    "use_cache is False": lambda model: {"use_cache": False},
    "the cache is a StaticCache": lambda model: {"cache_implementation": "static", "disable_compile": True},
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_a_replay_would_skip_is_refused(kernels, graphs, caplog, reason):
    model = undescribed(kernels)
    generate_and_check(model, tokens=4, reference=model, **OBSTACLES[reason](model) or {})
    (line,) = refusals(caplog)
    assert reason in line and not graphs


def test_a_quantized_cache_stays_quantized(kernels, graphs, caplog):
    model = undescribed(kernels, head_dim=64)
    cache = QuantizedKVCache(model.config, bits=8)
    model.generate(**prompts(model, (3,)), max_new_tokens=4, past_key_values=cache)
    assert refusals(caplog) == ["the cache is a QuantizedKVCache."] and cache.layers[0].keys.dtype == torch.uint8


def test_a_call_that_is_too_short_to_gain_captures_nothing(kernels, graphs, caplog):
    generate_and_check(undescribed(kernels), tokens=3)
    assert not graphs and not refusals(caplog)
