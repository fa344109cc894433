"""Tests a recurrent state over many steps, from turn to turn, and when a sequence is cut back."""

import copy
import pickle
import weakref

import pytest
import torch
from transformers import DynamicCache, StaticCache

from hf_exq.engine.calls.forward import CACHE
from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.states import PagedStates, states_after
from hf_exq.engine.step.batch import Batch, Segment
from hf_exq.engine.step.pages import PageFormat, Sequence
from hf_exq.ops import convolution, delta
from hf_exq.ops.attention.paged import UNQUANTIZED, KvShape
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.recurrence import StateShape, Window
from hf_exq.ops.rowwise import Norm
from tests.engine.model.architectures.models import LIMITS, in_every_dtype, text_model
from tests.engine.models import prompts, slow_path_lines, stock_path, teacher_forced, traced, worst_error
from tests.kernels import LIMITS as KERNEL_LIMITS
from tests.kernels import error, randn
from tests.models import dense_twin

goes_back = pytest.mark.skipif(
    not hasattr(DynamicCache, "get_recurrent_states_to_keep"), reason="this transformers cannot crop a recurrent state"
)


def reference_delta_rule(projected, rates, rule):
    """Returns the outputs and the final state matrices, computed in fp64."""
    functional, (key_heads, heads), size = torch.nn.functional, rule.heads, delta.HEAD_SIZE
    inputs, gates = projected.double().split([rule.heads.channels, heads * size], dim=1)
    mixed = functional.conv1d(functional.pad(inputs.T, (3, 0)), rule.taps.double(), groups=rule.heads.channels).T
    queries, keys, values = functional.silu(mixed).unflatten(1, (-1, size)).split([key_heads, key_heads, heads], dim=1)
    queries, keys = (
        (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(heads // key_heads, dim=1)
        for each in (queries, keys)
    )
    betas, times = rates.double().chunk(2, dim=1)
    decays = (-rule.decay_log.double().exp() * functional.softplus(times + rule.decay_bias.double())).exp()
    state, outputs = inputs.new_zeros(heads, size, size), []
    for query, key, value, beta, decay in zip(queries, keys, values, betas.sigmoid(), decays, strict=True):
        state = state * decay[:, None, None]
        state = state + key[:, :, None] * (beta[:, None] * (value - (key[:, None] @ state)[:, 0]))[:, None]
        outputs.append((query[:, None] @ state)[:, 0] * size**-0.5)
    normed = functional.rms_norm(torch.stack(outputs), [size], rule.norm.weight.double(), rule.norm.eps)
    return normed.flatten(1) * functional.silu(gates), state


@in_every_dtype
@pytest.mark.parametrize(
    "counts",
    [
        pytest.param([1] * 2000, id="2000 steps"),
        pytest.param([1, 2, 17, 1, 1, 3, 33, 16], id="mixed", marks=pytest.mark.both_backends),
    ],
)
def test_the_kernels_do_not_drift_from_the_definition(kernels, dtype, counts):
    heads, tokens, like = delta.DeltaHeads(1, 2), sum(counts), {"dtype": dtype, "device": kernels.device}
    decay_log = torch.tensor([-9.0, -2.0], device=kernels.device)  # the first head forgets next to nothing
    norm = Norm(1 + randn(128, seed=1, **like) / 3, 1e-6)
    rule = delta.DeltaRule(heads, randn(heads.channels, 1, 4, **like) / 2, decay_log, randn(2, seed=2, **like), norm)
    projected, rates = randn(tokens, heads.channels + 256, seed=3, **like), 2 * randn(tokens, 4, seed=4, **like)
    format = PageFormat.of(dtype, UNQUANTIZED, (kernels, [heads.state, heads.state, KvShape(1, 16)]))

    sequence, outputs = Sequence(), []
    for own, own_rates in zip(projected.split(counts), rates.split(counts), strict=True):
        sequence = sequence.trimmed(format, (0,)).grown(format, len(own))
        batch = Batch([Segment(sequence, range(len(own)), 0, sequence.length)], format)
        offsets = batch.offsets(len(own), 0)
        data = kernels.upload(batch.pack(offsets))
        states = offsets.states_at(data.data_ptr())
        outputs.append(delta.run(Queue(kernels), own, own_rates, rule, states, format.layers[1].offset, len(own) == 1))
    expected, matrices = reference_delta_rule(projected, rates, rule)
    assert max(map(error, torch.cat(outputs).split(50), expected.split(50))) <= KERNEL_LIMITS[dtype]
    last_inputs, actual = states_after(History(format, [sequence]), 1, tokens)
    assert error(actual[0], matrices) <= 1e-5
    assert torch.equal(last_inputs[0], projected[-4:, : heads.channels].T)


# In so long a text, rounding would change some token's choice of experts. So a model has none, or chooses all.
LONG_TEXTS = {
    "qwen3_5": {},
    "lfm2": {},
    "nemotron_h": {"num_experts_per_tok": 8, "topk_group": 4, "chunk_size": 64},
    "granitemoehybrid": {"num_local_experts": 0, "mamba_chunk_size": 64},
    "qwen4_exp": {"num_experts_per_tok": 6, "indexer_budget": 2048},
}


@pytest.mark.parametrize("case", LONG_TEXTS)
def test_a_whole_model_does_not_drift(gpu, case):
    model = text_model(gpu, case, max_position_embeddings=4096, **LONG_TEXTS[case])
    inputs = prompts(model, [30, 7])
    output = traced(model, inputs, 2000, do_sample=True, top_k=0)
    assert worst_error(output, teacher_forced(dense_twin(model), inputs, output)) <= 2 * LIMITS[model.dtype]


@pytest.fixture(params=["qwen3_5", "lfm2", "nemotron_h"])
def model(request, kernels):
    return text_model(kernels, request.param)


@pytest.mark.parametrize(
    "copied", [lambda cache: cache, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]
)
@pytest.mark.usefixtures("fused_throughout")
def test_a_turn_goes_on_from_a_returned_cache(model, steps, copied):
    inputs = prompts(model, [6, 3])
    first = traced(model, inputs, 3)
    ids = torch.cat([first.sequences, prompts(model, [4, 4], seed=1)["input_ids"]], dim=1)
    turn = {"input_ids": ids, "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 7), value=1)}
    second = traced(model, turn, 2, **{CACHE: copied(first[CACHE])})
    assert steps[-2:] == [[5, 5], [1, 1]]
    assert worst_error(second, teacher_forced(dense_twin(model), turn, second)) <= LIMITS[model.dtype]


@torch.no_grad()
def test_copies_of_a_cache_go_their_own_ways(model):
    ids, twin = prompts(model, [9, 9])["input_ids"], dense_twin(model)
    cache = model(ids[:1, :5])[CACHE]
    for own, rest in ((copy.deepcopy(cache), ids[:1, 5:]), (cache, ids[1:, 5:])):
        expected = twin(torch.cat([ids[:1, :5], rest], dim=1)).logits[:, 5:]
        assert error(model(rest, **{CACHE: own}).logits, expected) <= LIMITS[model.dtype]


def test_only_the_newest_state_is_held(model):
    cache = traced(model, prompts(model, [4]), 4)[CACHE]
    ((length, (state,)),) = cache.layers[0].history.sequences[0].states
    state = weakref.ref(state)
    del cache
    assert (length, state()) == (7, None)


@goes_back
@pytest.mark.parametrize("unpaged", [False, True])
@pytest.mark.parametrize("back", [0, 1, 3, 5])
@pytest.mark.usefixtures("fused_throughout")
@torch.no_grad()
def test_a_recording_cache_goes_back(model, back, unpaged):
    ids, cache = prompts(model, [14])["input_ids"], DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    for chunk in ids[:, :11].split([9, 1, 1], dim=1):
        model(chunk, **{CACHE: cache})
    if unpaged:
        assert cache.layers[0].conv_states[0].shape[2] == getattr(model.config, "conv_L_cache", 4) + 5
    cache.crop(-back)
    assert isinstance(cache.layers[0], PagedStates) != unpaged
    expected = dense_twin(model)(torch.cat([ids[:, : 11 - back], ids[:, 11:]], dim=1)).logits[:, -3:]
    assert error(model(ids[:, 11:], **{CACHE: cache}).logits, expected) <= LIMITS[model.dtype]


@torch.no_grad()
def test_a_cache_that_did_not_record_refuses_to_go_back(model):
    cache = model(prompts(model, [5])["input_ids"])[CACHE]
    with pytest.raises(RuntimeError, match="does not track past states"):
        cache.crop(-1)
    assert cache.get_seq_length() == 5


@goes_back
def test_transformers_own_assisted_loop_takes_the_state_back(kernels, model, steps):
    ids, draft = prompts(model, [6])["input_ids"], dense_twin(text_model(kernels, "llama"))
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    with stock_path(model):
        expected = model.generate(ids, max_new_tokens=8)
    assert model.generate(ids, max_new_tokens=8, assistant_model=draft).tolist() == expected.tolist()
    assert steps.count([4]) > 1  # the draft is another model, so its drafts were wrong


def test_a_callers_static_cache_is_left_to_transformers(model, caplog):
    inputs = prompts(model, [5])
    output = traced(model, inputs, 2, **{CACHE: StaticCache(model.config, 8)})
    assert worst_error(output, teacher_forced(dense_twin(model), inputs, output)) <= LIMITS[model.dtype]
    assert "StaticCache" in slow_path_lines(caplog)[0]


def test_other_sizes_are_left_to_transformers(kernels, caplog):
    model = text_model(kernels, "qwen3_5", linear_key_head_dim=32)
    inputs = prompts(model, [5])
    output = traced(model, inputs, 2)
    assert worst_error(output, teacher_forced(dense_twin(model), inputs, output)) <= LIMITS[model.dtype]
    assert "heads of 128" in slow_path_lines(caplog)[0]


@pytest.mark.parametrize("settings", [{"conv_bias": True}, {"conv_L_cache": 5}])
def test_other_convolutions_are_left_to_transformers(kernels, caplog, settings):
    model = text_model(kernels, "lfm2", **settings)
    inputs = prompts(model, [5])
    output = traced(model, inputs, 2)
    assert worst_error(output, teacher_forced(dense_twin(model), inputs, output)) <= LIMITS[model.dtype]
    assert "a short convolution has a bias, or more than 4 taps" in caplog.text


@in_every_dtype
@pytest.mark.both_backends
@pytest.mark.parametrize("count", [1, 3, 4])
def test_the_short_convolution_in_steps_of_any_length(kernels, dtype, count):
    counts, like = [1, 2, 1, 1, 40, 3, 1], {"dtype": dtype, "device": kernels.device}
    projected, taps = randn(sum(counts), 3 * 520, **like), randn(520, 1, count, seed=1, **like)
    shape = StateShape((Window(520, count),))
    format, sequence, outputs = (
        PageFormat.of(dtype, UNQUANTIZED, (kernels, [shape, shape, KvShape(1, 16)])),
        Sequence(),
        [],
    )
    for own in projected.split(counts):
        sequence = sequence.trimmed(format, (0,)).grown(format, len(own))
        batch = Batch([Segment(sequence, range(len(own)), 0, sequence.length)], format)
        data = kernels.upload(batch.pack(offsets := batch.offsets(len(own) + 2, 0)))
        states = offsets.states_at(data.data_ptr())
        outputs.append(convolution.run(Queue(kernels), own, taps, states, format.layers[1].offset))
    gates, output_gates, values = projected.chunk(3, dim=1)
    padded = torch.nn.functional.pad((gates * values).T.double(), (count - 1, 0))
    expected = output_gates * torch.nn.functional.conv1d(padded, taps.double(), groups=520).T
    assert error(torch.cat(outputs), expected) <= KERNEL_LIMITS[dtype]
    assert torch.equal(states_after(History(format, [sequence]), 1, sum(counts))[0][0], (gates * values)[-count:].T)
