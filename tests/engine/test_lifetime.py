"""State kept between calls is never wrong, is bounded, and goes with the model."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import LogitsProcessorList

import hf_exq
from hf_exq.engine import workspace
from hf_exq.engine.kv import KVStorage
from tests.engine.models import LIMITS, fused_model, prompts, teacher_forced, traced, worst_error
from tests.models import dense_twin


@pytest.fixture
def model(kernels):
    return fused_model(kernels, num_hidden_layers=1)


@pytest.fixture
def built(monkeypatch):
    """The batch size of each graph built."""
    sizes, real = [], workspace.Step
    monkeypatch.setattr(workspace, "Step", lambda *arguments: sizes.append(arguments[-1]) or real(*arguments))
    return sizes


@pytest.fixture
def no_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def run(model, lengths=(5,), seed=0, **options):
    return torch.stack(traced(model, prompts(model, lengths, seed), 4, **options).logits)


def kept_workspace(model):
    return weakref.ref(workspace._idle[model.model.layers[0].self_attn.q_proj.qweight.untyped_storage()])


def test_prompt_lengths_share_a_graph_and_graphs_are_bounded(model, built, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_GRAPHS", 2)
    for lengths in ([3], [300], [9], [2, 2], [1], [2, 2, 2], [4], [3, 3]):
        run(model, lengths)
    assert built == [1, 2, 3, 2]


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
        patch.setattr(KVStorage, "_allocate", fail)
        run(model, [400])
    assert torch.equal(run(model), expected)


def test_inference_mode_may_come_and_go(model):
    with torch.inference_mode():
        expected = run(model)
    assert torch.equal(run(model), expected)


@pytest.mark.parametrize("change", ["in place", "replaced", "cast", "copied"])
def test_changed_weights_take_effect(kernels, model, change):
    run(model)
    norm = model.model.layers[0].post_attention_layernorm
    if change == "in place":
        norm.weight.data.neg_()
    elif change == "replaced":
        norm.weight = torch.nn.Parameter(-norm.weight.data)
    elif change == "cast":
        model.to(kernels.dtypes[-1])
    else:
        model = copy.deepcopy(model)
        model.model.norm.weight.data.neg_()
    inputs = prompts(model, [5])
    output = traced(model, inputs, 4)
    assert worst_error(output, teacher_forced(dense_twin(model), inputs, output)) <= LIMITS[model.dtype]


def test_release_memory(model, no_collection):
    expected = run(model)
    kept = kept_workspace(model)
    hf_exq.release_memory(model)
    assert kept() is None
    assert torch.equal(run(model), expected)


def test_deleting_the_model_frees_its_workspace(kernels):
    model = fused_model(kernels)
    run(model)
    kept = kept_workspace(model)
    del model
    gc.collect()
    assert kept() is None


def test_moving_the_model_frees_the_gpu(gpu, no_collection):
    model = fused_model(gpu)
    expected = run(model).cpu()
    model.to("cpu")
    before = torch.cuda.memory_allocated()
    assert torch.equal(run(model.to("cuda")).cpu(), expected)
    kept = kept_workspace(model)
    model.to("cpu")
    assert (kept(), torch.cuda.memory_allocated()) == (None, before)


def test_calls_on_a_side_stream(gpu):
    model = fused_model(gpu)
    expected = run(model)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(run(model), expected)
