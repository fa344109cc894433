"""State kept between calls is never wrong, is bounded, and goes with the model."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import LogitsProcessorList

import hf_exq
from hf_exq.engine.runtime import runner, state
from hf_exq.engine.runtime.state import engine_of
from hf_exq.engine.step import pages
from tests.engine.models import LIMITS, fused_model, prompts, teacher_forced, traced, use_act_order, worst_error
from tests.kernels import error
from tests.models import dense_twin


@pytest.fixture
def model(kernels):
    return fused_model(kernels, num_hidden_layers=1)


@pytest.fixture
def no_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def run(model, lengths=(5,), seed=0, **options):
    return torch.stack(traced(model, prompts(model, lengths, seed), 4, **options).logits)


def kept_runner(model):
    return weakref.ref(*engine_of(model.model).idle)


def test_lengths_share_a_graph_and_graphs_are_bounded(kernels, model, built, monkeypatch):
    monkeypatch.setattr(type(kernels), "decode_buckets", (1, 2, 12))
    monkeypatch.setattr(type(kernels), "prompt_buckets", (8, 16, 32))
    monkeypatch.setattr(runner, "MAX_GRAPHS", 3)
    for lengths in ([3], [7], [9], [2, 3], [1], [2] * 9, [3] * 10, [9]):
        run(model, lengths)
    assert built == [8, 1, 16, 2, 32, 12, 16, 1]


def test_the_model_is_described_once(model, monkeypatch):
    expected = run(model)
    monkeypatch.setattr(state, "watch_body", None)
    assert torch.equal(run(model), expected)


def test_a_page_table_that_outgrows_its_buffer(model, small_steps, monkeypatch):
    expected = run(model, [60, 3])
    hf_exq.release_memory(model)
    monkeypatch.setattr(runner, "FIRST_BATCH_BYTES", 64)
    run(model, [1])
    assert torch.equal(run(model, [60, 3]), expected)


def test_four_threads(model):
    calls = [([3 + seed] * (1 + seed % 3), seed) for seed in range(8)]
    expected = [run(model, *call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda call: run(model, *call), calls))
    assert all(map(torch.equal, actual, expected))


def test_a_processor_may_generate_with_the_same_model(model):
    expected = run(model)

    def nested(ids, scores):
        run(model, [7], seed=1)
        return scores

    assert torch.equal(run(model, logits_processor=LogitsProcessorList([nested])), expected)


def test_an_interrupt_leaves_no_wrong_state(model):
    expected = run(model)

    def interrupt(ids, scores):
        if ids.shape[1] == 11:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        run(model, [9], seed=1, logits_processor=LogitsProcessorList([interrupt]))
    assert torch.equal(run(model), expected)


def test_running_out_of_memory_leaves_no_wrong_state(model, monkeypatch):
    expected = run(model)

    def fail(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(pages, "_Slab", fail)
        run(model, [400])
    assert torch.equal(run(model), expected)


def test_inference_mode_may_come_and_go(model):
    with torch.inference_mode():
        expected = run(model)
    assert torch.equal(run(model), expected)


@pytest.mark.parametrize("change", ["in place", "replaced", "new data", "eps", "module", "hook", "cast", "copied"])
def test_changed_weights_take_effect(kernels, model, change):
    run(model)
    norm = model.model.layers[0].post_attention_layernorm
    if change == "in place":
        norm.weight.data.neg_()
    elif change == "replaced":
        norm.weight = torch.nn.Parameter(-norm.weight.data)
    elif change == "new data":
        old, norm.weight.data = norm.weight.data, -norm.weight.data  # noqa: F841  it stays alive
    elif change == "eps":
        norm.variance_epsilon = model.config.rms_norm_eps = 0.5
        for other in (model.model.norm, model.model.layers[0].input_layernorm):
            other.variance_epsilon = 0.5
    elif change == "module":
        mlp = model.model.layers[0].mlp
        mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj
    elif change == "hook":
        calls = []
        norm.register_forward_hook(lambda *_: calls.append(1))
        run(model)
        assert len(calls) == 4
    elif change == "cast":
        model.to(torch.bfloat16 if torch.bfloat16 in kernels.dtypes else torch.float16)
    else:
        model = copy.deepcopy(model)
        model.model.norm.weight.data.neg_()
    inputs = prompts(model, [5])
    output = traced(model, inputs, 4)
    assert worst_error(output, teacher_forced(dense_twin(model), inputs, output)) <= LIMITS[model.dtype]


def test_a_layer_that_was_removed_after_a_call(kernels, fused_calls):
    model = fused_model(kernels)
    run(model)
    removed = model.model.layers.pop(1)  # noqa: F841  it stays alive
    model.config.num_hidden_layers = 1
    inputs = prompts(model, [5])
    output = traced(model, inputs, 4)
    assert worst_error(output, teacher_forced(dense_twin(model), inputs, output)) <= LIMITS[model.dtype]
    assert len(fused_calls) == 2


@torch.no_grad()
def test_a_change_between_two_forwards_shows_and_leaves_the_cache_whole(model):
    results = []
    for each in (dense_twin(model), model):
        ids = prompts(each, [9])["input_ids"]
        cache = each(ids[:, :7]).past_key_values
        each.model.layers[0].self_attn.scaling *= 3
        results.append(torch.cat([each(token, past_key_values=cache).logits for token in ids[:, 7:].split(1, 1)]))
        assert cache.get_seq_length() == 9
    assert error(results[1], results[0]) <= LIMITS[model.dtype]


def test_orders_that_stop_being_shared_in_place(kernels, model):
    other = fused_model(kernels, num_hidden_layers=1)
    use_act_order(model, shared=True), use_act_order(other, shared=False)
    run(model)
    with torch.no_grad():
        for parameter, new in zip(model.parameters(), other.parameters(), strict=True):
            parameter.copy_(new)
    assert torch.equal(run(model), run(other))


def test_release_memory(model, no_collection):
    expected = run(model)
    kept = kept_runner(model)
    hf_exq.release_memory(model)
    assert kept() is None
    assert torch.equal(run(model), expected)


def test_deleting_the_model_frees_all_at_once(kernels, request):
    model = fused_model(kernels)
    request.getfixturevalue("no_collection")
    run(model)
    kept = kept_runner(model), weakref.ref(model.model.layers[1].mlp.up_proj.qweight.untyped_storage())
    del model
    assert [reference() for reference in kept] == [None, None]


def test_a_replaced_layer_is_freed_at_once(model, no_collection):
    run(model)
    mlp = model.model.layers[0].mlp
    old = weakref.ref(mlp.up_proj.qweight.untyped_storage())
    mlp.up_proj = mlp.up_proj.to_dense()
    assert old() is None


def test_a_model_that_has_run_can_be_pickled(model):
    expected = run(model)
    assert torch.equal(run(pickle.loads(pickle.dumps(model))), expected)


def test_moving_the_model_frees_the_gpu(gpu, no_collection):
    model = fused_model(gpu)
    expected = run(model).cpu()
    model.to("cpu")
    before = torch.cuda.memory_allocated()
    assert torch.equal(run(model.to("cuda")).cpu(), expected)
    kept = kept_runner(model)
    model.to("cpu")
    assert (kept(), torch.cuda.memory_allocated()) == (None, before)


def test_calls_on_a_side_stream(gpu):
    model = fused_model(gpu)
    expected = run(model)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(run(model), expected)
