"""Jobs on the adapters of a folder get the logits of PEFT's own loading, on the dense fp32 model."""

import copy
import json
import shutil
import threading

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from hf_exq.nn.lora import in_use
from hf_exq.scheduler.adapters import loader, resident, slots
from hf_exq.scheduler.dispatcher import Inbox
from hf_exq.scheduler.jobs import End, Sampling
from hf_exq.serve.adapters.folders import find_adapter
from hf_exq.serve.adapters.store import FolderStore
from tests.adapters.cases import add, randomize
from tests.engine.model.architectures.models import also_emulated, text_model, vision_model, with_images
from tests.models import dense_model, dense_twin
from tests.scheduler.running import LIMIT, assert_right, dispatcher, error_of, job, run, words
from tests.scheduler.test_images import error_with_images, image_job

pytestmark = pytest.mark.usefixtures("small_steps", "no_waiting")
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


class Folder:
    """Saves adapters that were made on the model's twin, and checks the jobs that name them."""

    def __init__(self, root, model):
        self.root, self.model, self.twin, self._twins = root.resolve(), model, dense_twin(model), {}
        model.config.quantization_config.speculate = False

    def save(self, name, seed=0, dtype=torch.float32, saving=None, **settings):
        tuned = add(copy.deepcopy(self.twin), **settings)
        randomize(tuned, "default", seed)
        tuned.to(dtype).save_pretrained(self.root / name, **{"save_embedding_layers": False} | (saving or {}))
        return self.note(name)

    def note(self, name):
        adapter = find_adapter(self.root, name)
        self._twins[adapter] = PeftModel.from_pretrained(copy.deepcopy(self.twin), adapter.folder)
        return adapter

    def serving(self, model=None, *adapters, **limits):
        model = model or self.model
        return dispatcher(model, *adapters, store=FolderStore(model), **limits)

    def assert_right(self, jobs, results):
        for each in jobs:
            assert_right(self._twins[each.adapter] if each.adapter else self.twin, [each], results)
            assert not each.adapter or error_of(self.twin, each, results[each.id]) > 4 * LIMIT


@pytest.fixture
def folder(kernels, tmp_path):
    return Folder(tmp_path, text_model(kernels, "llama"))


def edit_config(adapter, **changes):
    path = adapter.folder / CONFIG
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(adapter, edit):
    tensors = {name: each.clone() for name, each in load_file(adapter.folder / WEIGHTS).items()}
    edit(tensors, next(name for name in tensors if "lora_B" in name))
    save_file(tensors, adapter.folder / WEIGHTS)


@pytest.mark.parametrize("case", also_emulated(["llama", "phi3", "qwen3_5", "gemma4"], "llama"))
def test_adapters_of_every_plain_kind_share_steps_with_the_model(kernels, tmp_path, steps, caplog, case):
    folder = Folder(tmp_path, text_model(kernels, case))
    every, patterns = (
        {"target_modules": "all-linear"},
        {"rank_pattern": {"down_proj": 20}, "alpha_pattern": {"o_proj": 30}},
    )
    adapters = [
        folder.save("all", r=16, dtype=torch.bfloat16, saving={"save_embedding_layers": True}, **every),
        folder.save("patterns", 1, r=4, use_rslora=True, target_modules=["o_proj", "down_proj"], **patterns),
        folder.save("bias", 2, lora_bias=True, dtype=torch.float16, saving={"safe_serialization": False}, **every),
        folder.save("one layer", 3, layers_to_transform=[1], lora_alpha=24, lora_dropout=0.5),
    ]
    jobs = [
        job(words(3 + 4 * index, index), 6 - index // 2, adapter=each) for index, each in enumerate([None, *adapters])
    ]
    caplog.clear()
    with folder.serving() as running:
        run(running, [job([5], 1, adapter=each) for each in adapters])
        results = run(running, jobs)
    assert not caplog.messages and [1] * 5 in steps and not hasattr(folder.model, "peft_config")
    folder.assert_right(jobs, results)


@pytest.mark.both_backends
def test_a_load_takes_turns_with_steps_and_builds_no_graph(folder, built, monkeypatch):
    monkeypatch.setattr(loader, "UPLOAD_BYTES", 8192)
    first, second = folder.save("first", r=16), folder.save("second", 1)
    may_read, real, order = threading.Event(), FolderStore.read, []
    other, late = job(words(3), 24, adapter=first), job(words(3, 1), 2, adapter=second)

    def read(*arguments):
        assert threading.current_thread() is not threading.main_thread() and may_read.wait(60)
        return real(*arguments)

    with folder.serving() as running:
        built.clear()
        run(running, [job(words(3), 1, adapter=first)])
        monkeypatch.setattr(FolderStore, "read", read)
        inboxes, results = [Inbox([other, late])], {other.id: [], late.id: []}

        def exchange(updates, is_idle):
            for update in updates:
                results[update.job].append(update)
                order.append(update.job)
            if len(order) == 3:
                assert running.load.waiting == 1
                may_read.set()
                running._loader._reading.result()
            return inboxes.pop() if inboxes else Inbox(is_last=True)

        running.run(exchange)
    assert 3 + 5 < order.index(late.id) < 22 and not built
    folder.assert_right([other, late], results)


def test_a_new_version_takes_over_and_the_old_one_ends_its_answers_and_leaves_nothing(folder):
    old = folder.save("tuned")
    with folder.serving() as running:
        first, again = job(words(20), adapter=old), job(words(20), 2, adapter=old)
        results = run(running, [first]) | run(running, [again])
        new, size = folder.save("tuned", 1), running._scheduler.adapters.bytes
        slow, fresh = job(words(20), 30, adapter=old), job(words(20), 2, adapter=new)
        results |= run(running, [slow, fresh])
        scheduler = running._scheduler
        assert list(scheduler.adapters.sizes) == [new] and scheduler.adapters.bytes == size
        assert {entry.adapter for entry in scheduler.prefixes._entries.values()} == {new}
        stale = job(words(20), 2, adapter=old)  # Its files are gone, so it gets the new ones.
        results |= run(running, [stale])
    assert [results[each.id][0].reused for each in (again, slow, fresh, stale)] == [19, 19, 0, 19]
    assert (slow.adapter, stale.adapter) == (old, new)
    folder.assert_right([first, again, slow, fresh, stale], results)


@pytest.mark.parametrize("short_of", ["memory", "slots"])
def test_more_adapters_than_fit_take_turns(folder, monkeypatch, short_of):
    adapters, stats = [folder.save(f"a{seed}", seed) for seed in range(5)], []
    size = sum(each.nbytes for each in load_file(adapters[0].folder / WEIGHTS).values())
    budget = int(2.5 * size / resident.SHARE) if short_of == "memory" else 1 << 28
    for module in (resident, slots) if short_of == "slots" else ():
        monkeypatch.setattr(module, "STORED_SLOTS", 2)
    jobs = [job(words(5, index), 3, adapter=adapters[index % 5]) for index in range(8)]
    with folder.serving(kv_bytes=budget) as running:
        results = run(running, jobs[:5], *[[]] * 8, jobs[5:], stats=stats)
        assert running._scheduler.adapters.bytes == 2 * size and max(each.kv_bytes for each in stats) <= budget
        if short_of == "memory":  # A long prompt needs the adapters' memory too.
            run(running, [job(words(running._scheduler._longest - 2), 1, best_count=None)])
            assert running._scheduler.adapters.bytes < 2 * size
    folder.assert_right(jobs, results)


def test_an_adapter_that_is_too_large_or_does_not_fit_the_device_leaves_no_trace(folder, monkeypatch):
    small, large = folder.save("small"), folder.save("large", r=128)
    jobs = [job([3], adapter=each) for each in (large, small, small)]
    with folder.serving(kv_bytes=1 << 20) as running:
        with monkeypatch.context() as patch:
            patch.setattr(slots.AdapterSlots, "fill", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError("Full")))
            results = run(running, jobs[:2])
        assert running.load.kv_bytes == 0
        results |= run(running, jobs[2:])
    assert "--kv-memory" in results[jobs[0].id][0].error and results[jobs[1].id][0].end is End.FAILED
    folder.assert_right(jobs[2:], results)


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


DAMAGE = {
    "bad/adapter_model.safetensors is truncated": lambda own: cut(own.folder / WEIGHTS),
    "bad/adapter_config.json is not valid JSON": lambda own: cut(own.folder / CONFIG),
    "has no adapter_model.safetensors": lambda own: (own.folder / WEIGHTS).unlink(),
    "has a NaN": lambda own: edit_weights(own, lambda tensors, name: tensors[name][0].fill_(torch.nan)),
    "too large for torch.float16": lambda own: edit_weights(own, lambda tensors, name: tensors[name].fill_(-1e5)),
    "which its weights lack": lambda own: edit_weights(own, dict.pop),
    "has no tensors": lambda own: edit_weights(own, lambda tensors, name: tensors.clear()),
    "has the shape": lambda own: edit_config(own, r=4),
    "has no place for": lambda own: edit_config(own, target_modules=["q_proj"]),
    "the rank 0": lambda own: edit_config(own, r=0),
    "own weights as it loads": lambda own: edit_config(own, init_lora_weights="pissa"),
    "replaces the model's model.embed_tokens.weight": lambda own: edit_weights(
        own, lambda tensors, _: tensors.update({"base_model.model.model.embed_tokens.weight": torch.ones(96, 64)})
    ),
    "does not fit": lambda own: add(dense_model(num_hidden_layers=5, head_dim=64)).save_pretrained(own.folder),
    "was removed": lambda own: shutil.rmtree(own.folder),
}


def test_a_damaged_adapter_is_refused_with_the_cause_and_works_once_it_is_whole(folder):
    good = folder.save("good")
    with folder.serving() as running:
        for message, damage in DAMAGE.items():
            shutil.copytree(good.folder, folder.root / "bad", dirs_exist_ok=True)
            damage(bad := find_adapter(folder.root, "bad"))
            refused, other = job([3], adapter=bad), job([4], 2, adapter=good)
            results = run(running, [refused, other])
            [update] = results[refused.id]
            assert update.end is End.REFUSED and message in update.error and "/tmp" not in update.error
            folder.assert_right([other], results)
        mended = job([3], adapter=folder.save("bad", 1))
        folder.assert_right([mended], run(running, [mended]))


def test_a_save_that_lands_during_the_copy_is_read_again(folder, monkeypatch):
    asked, real, saved = folder.save("tuned"), shutil.copyfile, []

    def copy_and_save(source, target):
        real(source, target)
        if not saved:
            saved.append(folder.save("tuned", 1, lora_alpha=20))

    own = job(words(4), adapter=asked)
    with folder.serving() as running:
        monkeypatch.setattr(shutil, "copyfile", copy_and_save)
        results = run(running, [own])
    assert own.adapter == saved[0]
    folder.assert_right([own], results)


def test_a_job_that_waits_for_its_adapter_can_be_cancelled(folder):
    left, kept = job([3], adapter=folder.save("one")), job([3], adapter=folder.save("two", 1))
    with folder.serving() as running:
        results = run(running, Inbox([left, kept], [left.id]))
        assert list(running._scheduler.adapters.sizes) == [kept.adapter] and left.id not in results


@pytest.mark.parametrize("how", ["on the engine", "beside a named adapter", "off the engine"])
def test_what_rows_cannot_choose_goes_through_peft_and_leaves_the_others_alone(folder, caplog, how):
    dora = folder.save("dora", use_dora=True, dtype=torch.bfloat16, saving={"save_embedding_layers": True})
    plain, head = folder.save("plain", 2), folder.model.lm_head.weight.clone()
    ends = folder.save("ends", 1, target_modules=["embed_tokens", "o_proj"], modules_to_save=["lm_head", "norm"])
    edit_config(wrong := folder.save("wrong", use_dora=True), r=3)
    model, named = copy.deepcopy(folder.twin) if how == "off the engine" else folder.model, ()
    if how == "beside a named adapter":
        model, named = PeftModel.from_pretrained(model, plain.folder, "named"), ["named"]
    through_generate, refused = Sampling(no_repeat_ngram_size=30), job([3], adapter=wrong)
    jobs = [job(words(4), 3, adapter=each) for each in (ends, dora, ends, plain)]
    jobs += [job(words(4), 3, adapter=each, sampling=through_generate) for each in (plain, None)]
    beside, after = job(words(5), 25), [job(words(6), 2), job(words(6), 2, sampling=through_generate)]
    with folder.serving(model, named) as running:
        results = run(running, [beside, *jobs]) | run(running, [refused]) | run(running, after)
        if named:
            own = job(words(4), adapter="named")
            assert_right(folder._twins[plain], [own], run(running, [own]))
    assert results[refused.id][0].end is End.REFUSED and "shape" in results[refused.id][0].error
    assert torch.equal(in_use(model.lm_head).weight.to(head), head)
    assert how == "off the engine" or "'dora' are answered one at a time" in caplog.text
    folder.assert_right([beside, *jobs, *after], results)


def test_an_adapter_of_the_language_model_alone_fits_the_vision_model(kernels, tmp_path, caplog):
    folder = Folder(tmp_path, vision_model(kernels, "qwen3_5"))
    whole = folder.save("whole", target_modules=["in_proj_qkv", "down_proj"])
    shutil.copytree(whole.folder, tmp_path / "text")
    renamed = {name.replace(".language_model", ""): each for name, each in load_file(whole.folder / WEIGHTS).items()}
    save_file(renamed, tmp_path / "text" / WEIGHTS)
    own = job(words(4), adapter=find_adapter(folder.root, "text"))
    with folder.serving() as running:
        assert_right(folder._twins[whole], [own], run(running, [own]))
    assert "one at a time" not in caplog.text


def test_an_adapter_of_the_tower_is_scheduled_for_text_and_applied_to_images(kernels, tmp_path, caplog):
    folder = Folder(tmp_path, vision_model(kernels, "qwen2_5_vl"))
    adapter, inputs = folder.save("all", target_modules="all-linear"), with_images(folder.model, [13], [[-11]])
    text, tuned, plain = job(words(4), adapter=adapter), image_job(inputs, 6, adapter=adapter), image_job(inputs)
    with folder.serving() as running:
        results = run(running, [text])
        assert "one at a time" not in caplog.text
        results |= run(running, [tuned], [], [plain])
    folder.assert_right([text], results)
    assert error_with_images(folder._twins[adapter], tuned, results) < LIMIT
    assert error_with_images(folder.twin, plain, results) < LIMIT
