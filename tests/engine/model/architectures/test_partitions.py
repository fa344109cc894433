"""A model that a device map spreads over GPUs stays on the engine. Here one device stands for them all."""

import copy

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, attach_align_device_hook_on_blocks
from transformers import GenerationConfig

from hf_exq import QuantizedKVCache
from hf_exq.engine.calls.forward import CACHE
from hf_exq.engine.model import decoder, outer
from tests.adapters.cases import add
from tests.engine.model.architectures.models import also_emulated, text_model
from tests.engine.model.architectures.test_mixtures import STACKS
from tests.engine.models import prompts, slow_path_lines, stock_path, traced
from tests.models import relative_error

CASES = ["llama", "gemma3", "qwen3_5", "qwen3_moe", "qwen4_exp"]


@pytest.fixture
def spread(kernels, monkeypatch):
    """Returns a function that spreads a model: layers from a given one on, and the last norm, seem to be elsewhere."""
    homes, real = {}, decoder._kernels_of
    monkeypatch.setattr(decoder, "_kernels_of", lambda module: homes.get(module) or real(module))
    # A head with a hook runs on torch's matmul, so the whole model's must too.
    monkeypatch.setattr(outer, "_apply_head", lambda head, hidden: head(hidden))

    def split(model, start=1):
        model, other = copy.deepcopy(model), copy.copy(kernels)
        body, norm = model.model, "norm" if hasattr(model.model, "norm") else "hyper_connection_mixer"
        homes.update(dict.fromkeys(body.layers[start:], other))
        homes[getattr(body, norm)] = copy.copy(kernels) if norm == "norm" else other
        names = [
            "",
            "lm_head",
            f"model.{norm}",
            "model.embed_tokens",
            *(f"model.layers.{at}" for at in range(len(body.layers))),
        ]
        devices, offloaded = dict.fromkeys(names, kernels.device), dict.fromkeys(names, False)
        attach_align_device_hook_on_blocks(model, devices, offloaded, skip_keys=model._skip_keys_device_placement)
        return model

    return split


def logits_of(output):
    return torch.stack(output.logits)


@pytest.mark.parametrize("case", also_emulated(CASES, "qwen3_5"))
@pytest.mark.usefixtures("small_steps", "fused_throughout")
def test_it_gives_the_same_bits_with_a_graph_for_each_partition(kernels, spread, built, case):
    whole = text_model(kernels, case)
    models, graphs = (whole, spread(whole)), []
    for lengths in ([40, 3], [5]):
        outputs = []
        for model in models:
            outputs.append(logits_of(traced(model, prompts(model, lengths), 3)))
            graphs.append(len(built) - sum(graphs))
        assert torch.equal(*outputs)
    assert 0 < 2 * sum(graphs[::2]) == sum(graphs[1::2])


@pytest.mark.parametrize("case", ["gemma3", "qwen3_5"])
def test_its_cache_goes_to_the_stock_code_and_back(kernels, spread, case):
    whole, outputs = text_model(kernels, case), []
    for model in (whole, spread(whole)):
        ids = prompts(model, [14])["input_ids"]
        with torch.no_grad():
            first = model(ids[:, :10], output_hidden_states=True)
            cache = {CACHE: getattr(first, CACHE)}
            with stock_path(model):
                second = model(ids[:, 10:12], **cache)
            outputs.append([*first.hidden_states, second.logits, model(ids[:, 12:], **cache).logits])
    assert all(map(torch.equal, *outputs))


@pytest.mark.usefixtures("fused_throughout")
def test_adapters_quantized_caches_beams_and_batches(kernels, spread):
    whole, outputs = text_model(kernels, "llama"), []
    for base in (spread(whole), whole):
        inputs, settings = prompts(base, [6]), GenerationConfig(max_new_tokens=3, eos_token_id=-1, pad_token_id=0)
        jobs = base.generate_batch([[5, 6, 7], [8]], settings)
        outputs.append([torch.tensor([each.generated_tokens for each in jobs.values()])])
        outputs[-1].append(base.generate(**inputs, num_beams=2, max_new_tokens=3))
        outputs[-1].append(logits_of(traced(add(base), inputs, 3, **{CACHE: QuantizedKVCache(base.config, 8)})))
    assert all(map(torch.equal, *outputs))


@pytest.mark.usefixtures("fused_throughout")
def test_each_partition_has_copies_of_its_own_experts_adapters(kernels, spread):
    whole = text_model(kernels, "qwen3_moe")
    models = [add(each, target_modules=["o_proj"], target_parameters=STACKS) for each in (spread(whole), whole)]
    assert torch.equal(*(logits_of(traced(model, prompts(whole, [9]), 3)) for model in models))


def test_per_layer_inputs_follow_but_shared_keys_must_stay_in_their_partition(kernels, spread, caplog):
    whole = text_model(kernels, "gemma4 small", num_kv_shared_layers=0)
    assert torch.equal(*(logits_of(traced(each, prompts(whole, [5]), 2)) for each in (whole, spread(whole))))
    assert not slow_path_lines(caplog)
    whole = text_model(kernels, "gemma4 small")
    models = whole, spread(whole, len(whole.model.layers) - 1)
    assert relative_error(*(logits_of(traced(each, prompts(whole, [5]), 1)) for each in models)) < 0.02
    assert "of its type and device" in slow_path_lines(caplog)[0]


def test_any_other_hook_of_accelerate_is_not_skipped(kernels, spread, caplog):
    class Doubling(AlignDevicesHook):
        def post_forward(self, module, output):
            return 2 * output

    model = spread(text_model(kernels, "llama"))
    before = logits_of(traced(model, prompts(model, [5]), 1))
    add_hook_to_module(model.model.norm, Doubling())
    assert relative_error(logits_of(traced(model, prompts(model, [5]), 1)), 2 * before) < 0.01
    assert slow_path_lines(caplog)
