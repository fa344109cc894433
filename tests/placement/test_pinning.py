"""Models that are too large for their GPU, with weights in pinned host memory."""

import copy
import gc
import weakref

import pytest
import torch

from hf_exq import ExqConfig
from hf_exq.engine.generation import loop
from hf_exq.ops.launch import pinned
from hf_exq.ops.launch.backend import Library
from hf_exq.patches.loading import device_maps
from hf_exq.placement import pinning
from hf_exq.plugin.quantizer import ExqQuantizer
from tests.adapters.cases import add
from tests.engine.models import prompts, slow_path_lines, traced
from tests.kernels import kernels, on_both_matmuls  # noqa: F401
from tests.models import dense_model, load, logits
from tests.placement.test_placement import ignore_devices, planned

SIZES = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 4, "tie_word_embeddings": False}
MODELS = {
    "llama": {"intermediate_size": 256},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}
CAPTURED = {"olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128, "num_attention_heads": 4}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each model its dense and its packed checkpoint, and a limit that a part of it must leave."""
    made = {}
    for kind, settings in (MODELS | CAPTURED).items():
        dense, packed = tmp_path_factory.mktemp("dense"), tmp_path_factory.mktemp("packed")
        dense_model(kind, **SIZES, **settings).save_pretrained(dense)
        (model := load(dense, dtype=torch.float16)).save_pretrained(packed)
        made[kind] = {"dense": dense, "packed": packed, "limit": 3 * model.get_memory_footprint() // 4}
    return made


@pytest.fixture
def small_gpu(kernels, folders, monkeypatch):  # noqa: F811
    """Loads a model that does not fit, and the same one whole. On the emulator, the CPU plays the GPU."""
    if kernels.device.type == "cpu":
        real_map, real_reserve = device_maps.pin_in_place_of_offloading, pinned.reserve

        def emulated_map(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr(torch.cuda, "is_available", lambda: True)
                return real_map(*arguments) | {"": kernels.device}

        monkeypatch.setattr(ExqQuantizer, "validate_environment", ignore_devices)
        monkeypatch.setattr(pinned, "reserve", lambda device, size: real_reserve(kernels.device, size))
        monkeypatch.setattr(device_maps, "pin_in_place_of_offloading", emulated_map)

    def both(kind, source="packed"):
        folder, limits = folders[kind][source], {0: folders[kind]["limit"], "cpu": "1GB"}
        places = {"device_map": "auto", "max_memory": limits}, {"device_map": kernels.device}
        return [load(folder, dtype=torch.float16, options=ExqConfig(calibration=None), **each) for each in places]

    return both


def pinned_names(model):
    return {name.rpartition(".")[0] for name, each in model.named_parameters() if pinned.holds(each)}


def generated(model, lengths):
    return torch.stack(traced(model, prompts(model, lengths), 3).logits)


@on_both_matmuls
@pytest.mark.parametrize("kind", MODELS)
def test_it_stays_on_the_engine_and_gives_the_same_bits(small_gpu, monkeypatch, caplog, kind):
    model, whole = small_gpu(kind)
    assert "model.embed_tokens" in pinned_names(model) and len(pinned_names(model)) > 3 and not pinned_names(whole)
    assert "pinned host memory" in caplog.text and model.hf_device_map == {"": 0}
    calls, real = [], loop.generate
    monkeypatch.setattr(loop, "generate", lambda *arguments: (real(*arguments), calls.append(1))[0])
    for lengths in ([5], [40, 3]):
        assert torch.equal(generated(model, lengths), generated(whole, lengths))
    assert len(calls) == 4 and not slow_path_lines(caplog)


@pytest.mark.parametrize("kind", MODELS)
def test_many_rows_fetch_each_weight_once_and_few_none(small_gpu, monkeypatch, kind):
    monkeypatch.setattr(pinning, "_can_cache", lambda budget: False)
    model, kernels_run, real = small_gpu(kind, "dense")[0], [], Library.call
    monkeypatch.setattr(Library, "call", lambda *arguments: kernels_run.append(arguments[1]) or real(*arguments))
    generated(model, [4])
    assert "exq_fetch" not in kernels_run
    generated(model, [40])
    assert kernels_run.count("exq_fetch") == len(pinned_names(model)) - 1


@pytest.mark.parametrize("kind", MODELS)
def test_training_merging_and_saving_leave_the_weights_there(small_gpu, tmp_path, kind):
    bases = small_gpu(kind)
    names, models = pinned_names(bases[0]), [add(each, target_modules="all-linear") for each in bases]
    ids = prompts(bases[0], [20])["input_ids"]
    for model in models * 2:  # a layer's second call repeats its first
        model(ids, labels=ids).loss.backward()
    gradients = [[each.grad for each in model.parameters() if each.grad is not None] for model in models]
    assert gradients[0]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    merged = [model.merge_and_unload() for model in models]
    assert pinned_names(merged[0]) == names and torch.equal(*map(logits, merged))
    merged[0].save_pretrained(tmp_path)
    # The loaded model is copied too, as on a CPU it has the file's own tensors, which the engine may find unaligned.
    for other in (load(tmp_path, dtype=torch.float16, device_map=ids.device), merged[0]):
        assert torch.equal(logits(copy.deepcopy(other)), logits(merged[1]))


def test_the_memory_is_freed_with_the_model(small_gpu, monkeypatch):
    alive, real = weakref.WeakSet(), pinned._Allocation.__init__
    monkeypatch.setattr(pinned._Allocation, "__init__", lambda *arguments: alive.add(arguments[0]) or real(*arguments))
    model = small_gpu("llama")[0]
    generated(model, [20])
    gc.collect()
    assert len(alive) == len(pinned_names(model))
    del model
    gc.collect()
    assert not alive


def test_routed_experts_leave_before_any_other_layer(folders, monkeypatch):
    monkeypatch.setattr(pinned, "reserve", lambda device, size: size)
    folder = folders["qwen3_moe"]
    plan, device_map, _ = planned(folder["packed"], True, max_memory={0: folder["limit"], "cpu": "1GB"})
    assert device_map == {"": 0, "model.embed_tokens": "cpu"}
    assert {name.endswith("_stack") for name in plan.pinned.keys() - device_map.keys()} == {True}
    assert 1 < len(plan.pinned) <= 1 + 3 * SIZES["num_hidden_layers"]


@pytest.mark.parametrize(
    ("limits", "reason"),
    [({}, "not supported here"), ({"cpu": 1000}, "host has no room"), ({0: 30_000}, "GPU has no room")],
)
def test_where_nothing_can_be_pinned_accelerate_offloads(folders, monkeypatch, caplog, limits, reason):
    def refuse(device, size):
        raise RuntimeError("not supported here")

    monkeypatch.setattr(pinned, "reserve", refuse)
    limits = {0: folders["llama"]["limit"], "cpu": "1GB"} | limits
    plan, device_map, _ = planned(folders["llama"]["packed"], True, max_memory=limits)
    stock_plan, stock_map, _ = planned(folders["llama"]["packed"], max_memory=limits)
    assert not plan.pinned and (device_map, plan.packed_on_host) == (stock_map, stock_plan.packed_on_host)
    assert reason in caplog.text
