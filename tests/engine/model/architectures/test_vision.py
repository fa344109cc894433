"""The language model inside each vision model, against stock transformers in fp32."""

import pytest
import torch
from transformers import DynamicCache

from hf_exq.engine.calls.forward import CACHE
from tests.adapters.cases import add
from tests.engine.model.architectures.models import (
    IMAGE,
    LIMITS,
    also_emulated,
    stock_logits,
    vision_model,
    with_images,
)
from tests.engine.model.architectures.table import QWEN4_MIXTURE, VISION_MODELS
from tests.engine.models import prompts, slow_path_lines, traced, worst_error
from tests.kernels import error
from tests.models import dense_twin

NO_PLACEHOLDERS = {"suppress_tokens": [91, 92, 93]}  # some stock models raise on them


def generation_error(model, twin, inputs, tokens=3, **options):
    output = traced(model, inputs, tokens, **NO_PLACEHOLDERS, **options)
    return worst_error(output, stock_logits(twin, inputs, output))


def in_fp32(inputs):
    return {name: each.float() if each.is_floating_point() else each for name, each in inputs.items()}


@pytest.mark.parametrize("model_type", also_emulated(VISION_MODELS, "qwen2_5_vl", "qwen3_5", "gemma4", QWEN4_MIXTURE))
@pytest.mark.usefixtures("small_steps", "fused_throughout")
def test_images_in_a_graph_and_across_the_edge_of_a_chunk(kernels, fused_calls, steps, model_type):
    model = vision_model(kernels, model_type)
    twin = dense_twin(model)
    for inputs in (with_images(model, [13], [[-11]]), with_images(model, [41, 14], [[-38, -13], [-12]])):
        assert generation_error(model, twin, inputs) <= LIMITS[model.dtype]
    assert steps[:3] == [[13], [1], [1]] and steps[-2:] == [[1, 1]] * 2
    assert generation_error(model, twin, prompts(model, [4, 6])) <= LIMITS[model.dtype]
    assert len(fused_calls) == 3


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", "gemma4"])
@pytest.mark.usefixtures("small_steps", "fused_throughout")
def test_images_in_fp32(kernels, model_type):
    model = vision_model(kernels, model_type, torch.float32)
    inputs = with_images(model, [41, 14], [[-38, -13], [-12]])
    assert generation_error(model, dense_twin(model), inputs) <= LIMITS[torch.float32]


@pytest.mark.parametrize("model_type", VISION_MODELS)
@pytest.mark.usefixtures("fused_throughout")
@torch.no_grad()
def test_a_forward_and_a_users_own_next_step(kernels, steps, model_type):
    model = vision_model(kernels, model_type)
    inputs, logits = with_images(model, [14], [[-12]]), []
    del inputs["attention_mask"]
    for each, own in ((model, inputs), (dense_twin(model), in_fp32(inputs))):
        first = each(**own, use_cache=True)
        second = each(input_ids=own["input_ids"][:, -1:], use_cache=True, **{CACHE: first[CACHE]})
        logits.append(torch.cat([first.logits, second.logits], dim=1))
    assert error(*logits) <= LIMITS[model.dtype] and steps == [[14], [1]]


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_5", "gemma3"])
@pytest.mark.usefixtures("fused_throughout")
def test_a_second_turn_an_adapter_and_a_static_cache(kernels, fused_calls, model_type):
    base = vision_model(kernels, model_type)
    targets = r".*language_model.*\.(q_proj|in_proj_qkv|down_proj)"
    twin, model = (add(each, target_modules=targets, strength=0.05) for each in (dense_twin(base), base))
    inputs = with_images(model, [13], [[-11]])
    assert generation_error(model, twin, inputs, cache_implementation="dynamic") <= LIMITS[model.dtype]
    model.generate(**inputs, max_new_tokens=2, cache_implementation="static", **NO_PLACEHOLDERS)

    first, own_cache = traced(model, inputs, 2, **NO_PLACEHOLDERS), DynamicCache(config=twin.config)
    stock_logits(twin, inputs, first, **{CACHE: own_cache})
    ids = torch.cat([first.sequences, inputs["input_ids"][:, -2:]], dim=1)
    turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    second = traced(model, turn, 2, **NO_PLACEHOLDERS, **{CACHE: first[CACHE]})
    assert worst_error(second, stock_logits(twin, turn, second, **{CACHE: own_cache})) <= LIMITS[model.dtype]
    assert len(fused_calls) == 4


@pytest.mark.usefixtures("fused_throughout")
def test_gemma4_reads_a_generated_placeholder_as_padding(kernels):
    model = vision_model(kernels, "gemma4")
    inputs = prompts(model, [4])
    output = traced(model, inputs, 2, prefix_allowed_tokens_fn=lambda *_: [IMAGE])
    assert worst_error(output, stock_logits(dense_twin(model), inputs, output)) <= LIMITS[model.dtype]


def test_an_image_longer_than_the_window_takes_the_stock_prompt_and_the_fused_steps(kernels, steps, caplog):
    model = vision_model(kernels, "gemma4_unified", sliding_window=5)
    assert generation_error(model, dense_twin(model), with_images(model, [13], [[-11]])) <= LIMITS[model.dtype]
    assert steps == [[1], [1]] and "longer than the window" in slow_path_lines(caplog)[0]


@pytest.mark.parametrize("hooked", ["model", "model.language_model.layers.0.mlp"])
def test_hooks_are_called_at_every_step(kernels, fused_calls, caplog, hooked):
    model, calls = vision_model(kernels, "gemma3"), []
    twin = dense_twin(model)
    model.get_submodule(hooked).register_forward_hook(lambda *_: calls.append(1))
    assert generation_error(model, twin, with_images(model, [13], [[-11]])) <= LIMITS[model.dtype]
    assert (len(calls), fused_calls) == (3, []) and "forward hook" in slow_path_lines(caplog)[0]


def test_a_prompt_that_ends_within_an_image_keeps_its_axes(kernels, caplog):
    model = vision_model(kernels, "qwen2_5_vl")
    inputs = with_images(model, [13], [[-10]])
    inputs |= {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask", "mm_token_type_ids")}
    assert generation_error(model, dense_twin(model), inputs) <= LIMITS[model.dtype]
    assert "ends within an image" in slow_path_lines(caplog)[0]
