"""Mixtures whose pinned experts have a cache, against the same models whole on the device."""

import gc
import threading
import weakref

import pytest
import torch

from hf_exq import ExqConfig, release_memory
from hf_exq.cli.commands import model_report
from hf_exq.engine.runtime.state import engine_of
from hf_exq.engine.step.pages import _Pool
from hf_exq.ops.experts.cache import caches_of
from hf_exq.ops.launch import lending, pinned
from hf_exq.ops.launch.queue import Queue
from hf_exq.placement import budget, pinning
from hf_exq.placement.caching import expert_cache_statistics
from hf_exq.scheduler.memory import default_budget
from tests.adapters.cases import add
from tests.engine.models import prompts, slow_path_lines
from tests.kernels import gpu, kernels, on_both_matmuls  # noqa: F401
from tests.models import dense_model, load, logits
from tests.placement.test_pinning import SIZES, folders, generated, small_gpu  # noqa: F401
from tests.placement.test_placement import planned


@pytest.fixture
def pair(small_gpu, monkeypatch):  # noqa: F811
    """The cached model, with half of its experts' bytes for the cache on any device, and the whole one."""
    model, whole = small_gpu("qwen3_moe")
    (cache,) = caches_of(model.parameters())
    half = sum(each.nbytes for name, each in model.named_parameters() if "_stack" in name) // 2
    cache.room = lambda: half + cache.terms.margin
    cache.terms = cache.terms._replace(wide_bytes=0, token_bytes=0)
    monkeypatch.setattr(Queue, "make_room", lambda queue, size: None)  # A graph's scratch is larger than this model.
    return model, whole


def new_hits(model, whole):
    before = expert_cache_statistics(model).hits
    assert torch.equal(generated(model, [2]), generated(whole, [2]))
    return expert_cache_statistics(model).hits - before


def test_it_yields_to_a_long_step_and_to_pages_and_grows_back(pair, monkeypatch):
    monkeypatch.setattr(lending, "SMALL_STEPS", 1)
    (model, whole), (cache,) = pair, caches_of(pair[0].parameters())
    assert expert_cache_statistics(model) == expert_cache_statistics(whole) == (0, 0, 0, 0)
    assert new_hits(model, whole)
    full = cache.held
    cache.terms = cache.terms._replace(token_bytes=full // 40)
    ids = prompts(model, [20])["input_ids"]
    assert torch.equal(*(each(ids, logits_to_keep=1).logits for each in (model.eval(), whole)))
    assert 0 < cache.held < 0.6 * full
    cache.terms = cache.terms._replace(token_bytes=0)
    assert new_hits(model, whole) and new_hits(model, whole) and cache.held == full
    _Pool(cache.kernels.device, full // 2).take(0)
    assert 0 < cache.held <= cache.room() - full // 2 < full
    release_memory(model)
    assert expert_cache_statistics(model).held_bytes == 0


def test_it_follows_the_weights_and_dies_with_them(pair):
    model, whole = pair
    assert new_hits(model, whole)
    with torch.inference_mode():
        state = {
            name: each.roll(1, 0) if "_stack.qweight" in name else each for name, each in whole.state_dict().items()
        }
        for each in pair:
            each.load_state_dict(state)
    assert new_hits(model, whole)
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model, whole = (add(each, target_modules=[], target_parameters=stacks) for each in pair)
    assert new_hits(model, whole)
    model, whole = model.merge_and_unload(), whole.merge_and_unload()
    new_hits(model, whole)
    assert new_hits(model, whole)

    cache = weakref.ref(*caches_of(model.parameters()))
    for each in (model, whole):
        each._apply(torch.clone)  # as a move to another device does
    assert new_hits(model, whole) == 0 and gc.collect() >= 0 and cache() is None


def test_its_limit_is_not_another_models(pair):
    model, whole = pair
    assert new_hits(model, whole)
    (cache,) = caches_of(model.parameters())
    own, other = (default_budget(engine_of(each).describe(each.model)[0]) for each in pair)
    assert 0 < own <= cache.room() // 2 and other > 100 * cache.room()


@on_both_matmuls
def test_training_reads_it(pair):
    models, ids = [add(each, target_modules="all-linear") for each in pair], prompts(pair[0], [20])["input_ids"]
    (cache,) = caches_of(pair[0].parameters())
    cache.start_step = lambda need: cache.resize(cache.room())
    cache.make_room = lambda need: None
    for model in models * 2:
        model(ids, labels=ids).loss.backward()
    gradients = [[each.grad for each in model.parameters() if each.grad is not None] for model in models]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    assert gradients[0] and expert_cache_statistics(models[0]).hits


def test_a_captured_model_reads_it(small_gpu, caplog):  # noqa: F811
    model, whole = small_gpu("olmoe")
    (cache,) = caches_of(model.parameters())
    cache.room = lambda: 1 << 20
    ids = prompts(model, [3])["input_ids"]
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    outputs = [torch.stack(each.generate(ids, eos_token_id=None, **options).logits) for each in (model, whole)]
    assert torch.equal(*outputs) and expert_cache_statistics(model).hits and not slow_path_lines(caplog)
    assert "without a CUDA graph" not in caplog.text
    assert [step._borrowers for step in engine_of(model).captures.idle.values()] == [{cache}]


def test_threads_share_it_within_the_limit(gpu, tmp_path):  # noqa: F811
    sizes = {"hidden_size": 512, "num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    dense_model("qwen3_moe", **SIZES | sizes).half().save_pretrained(tmp_path)
    options, limit = {"options": ExqConfig(calibration=None), "dtype": torch.float16}, 80 << 20
    whole = load(tmp_path, device_map="cuda", **options)
    whole.save_pretrained(tmp_path / "packed")
    lengths = [[5], [300], [3, 40], [9]]
    expected, found = [generated(whole, each) for each in lengths], {}
    release_memory(whole)
    before = torch.cuda.memory_allocated()
    model = load(tmp_path / "packed", device_map="auto", max_memory={0: limit, "cpu": "1GB"}, **options)
    torch.cuda.reset_peak_memory_stats()
    assert all(torch.equal(generated(model, each), own) for each, own in zip(lengths, expected, strict=True))
    assert torch.cuda.max_memory_allocated() - before <= limit and expert_cache_statistics(model).hits
    assert torch.equal(logits(model), logits(whole))

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            found[index] = all(generated(model, lengths[index]).equal(expected[index]) for _ in range(10))

    threads = [threading.Thread(target=work, args=(index,)) for index in range(len(lengths))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(found.values()) == [True] * len(lengths)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A packed mixture of 12 layers, its size, and that of one layer's experts."""
    dense, packed = tmp_path_factory.mktemp("dense"), tmp_path_factory.mktemp("packed")
    sizes = {"num_hidden_layers": 12, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    dense_model("qwen3_moe", **SIZES | sizes).half().save_pretrained(dense)
    (model := load(dense, options=ExqConfig(calibration=None))).save_pretrained(packed)
    experts = sum(each.nbytes for each in model.model.layers[0].mlp.experts.parameters())
    return packed, model.get_memory_footprint(), experts


def test_more_mixtures_leave_than_must_if_the_host_has_room(deep, monkeypatch):
    folder, size, experts = deep
    monkeypatch.setattr(pinned, "reserve", lambda device, size: size)

    def stacks(share, host="1GB"):
        plan = planned(folder, True, max_memory={0: int(share * size), "cpu": host})[0]
        return sum(name.endswith("_stack") for name in plan.pinned), plan.cache_limit

    assert stacks(0.5) == (36, size // 2)
    assert stacks(0.9, int(7.5 * experts))[0] == 21
    monkeypatch.setattr(pinning, "_can_cache", lambda budget: False)
    count, limit = stacks(0.9)
    assert count < 21 and limit is None


def test_a_system_that_pins_less_gets_what_must_leave(deep, monkeypatch):
    folder, size, _ = deep
    calls = iter(range(1000))

    def reserve(device, size):
        if next(calls) == 30:
            raise RuntimeError("out of memory")
        return size

    monkeypatch.setattr(pinned, "reserve", reserve)
    plan = planned(folder, True, max_memory={0: int(0.9 * size), "cpu": "1GB"})[0]
    assert 3 < len(plan.pinned) < 30 and plan.cache_limit


@pytest.mark.parametrize("host", [1 << 30, 1 << 16])
def test_the_doctor_says_what_a_load_does(deep, monkeypatch, host):
    folder, size, _ = deep
    limits = {0: size // 2, "cpu": host}
    monkeypatch.setattr(pinned, "reserve", lambda device, size: size)
    plan = planned(folder, True, max_memory=limits)[0]
    monkeypatch.setattr(budget, "get_max_memory", lambda given: limits)
    monkeypatch.setattr(model_report, "_size", str)
    said = dict(model_report.report(str(folder), "auto"))
    if not plan.pinned:
        assert "because the host has no room" in said["On disk"]
        return
    on_host = sum(plan.pinned.values())
    assert said["In RAM"].startswith(f"{on_host} of") and "the experts of 12 of 12 layers" in said["In RAM"]
    assert said["On GPU 0"].startswith(f"{size - on_host} of")
    assert "experts last used" in said["Also there"]
