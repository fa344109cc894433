"""Several jobs speculate in one step, and each gets the tokens that it would get without drafts."""

import dataclasses
import functools
from array import array

import pytest
import torch

from hf_exq.engine.runtime.runner import Runner
from hf_exq.engine.speculation import draft_models
from hf_exq.engine.speculation.drafters import Costs, PromptLookup
from hf_exq.engine.step.pages import Sequence
from hf_exq.scheduler import drafting
from hf_exq.scheduler.dispatcher import Inbox
from hf_exq.scheduler.jobs import End, Sampling
from hf_exq.scheduler.model import EngineModel
from tests.engine.model.architectures.models import also_emulated, text_model, vision_model, with_images
from tests.engine.speculation.test_switches import prediction_logits, save_with_prediction_layer
from tests.models import dense_twin, load, relative_error
from tests.scheduler.running import LIMIT, Forcing, assert_right, dispatcher, job, run, tokens_of, words
from tests.scheduler.test_images import error_with_images, image_job
from tests.scheduler.test_results import ADAPTERS, with_adapters

pytestmark = pytest.mark.usefixtures("small_steps", "cheap_drafts")


@pytest.fixture
def checks(monkeypatch):
    """Lists the drafts of each job in each step that had any."""
    seen, real = [], drafting.Check.start

    def start(model, runner, kv, counts, sampler):
        seen.append(list(counts.values()))
        return real(model, runner, kv, counts, sampler)

    monkeypatch.setattr(drafting.Check, "start", start)
    return seen


def answers(model, jobs, speculate=False, **options):
    """Runs copies of the jobs, by default without drafts, and returns their tokens."""
    model.config.quantization_config.speculate = speculate
    copies = [dataclasses.replace(each, answer=array("i")) for each in jobs]
    for each in copies:
        each.constraint = each.constraint and Forcing(each.constraint.tokens)
    with dispatcher(model, **options) as running:
        results = run(running, copies)
    model.config.quantization_config.speculate = True
    return [tokens_of(results[each.id]) for each in jobs]


def drafts_from(monkeypatch, jobs, tokens, wrong_every=5):
    """Makes prompt lookup draft from these answers, with a mistake now and then."""
    texts = {each.prompt[0]: [*each.prompt, *own, *[0] * 8] for each, own in zip(jobs, tokens, strict=True)}
    texts[0] = [0] * 16  # for the dispatcher's own first job

    def following(self, skipped, count):
        places = range(len(self.tokens), len(self.tokens) + count)
        return [texts[self.tokens[0]][at] ^ (at % wrong_every == 0) for at in places]

    monkeypatch.setattr(PromptLookup, "_following", following)
    monkeypatch.setattr(PromptLookup, "chances", lambda self, has_unseen: [0.9] * 7)


def varied_jobs():
    warm = functools.partial(Sampling, temperature=1.5)
    settings = [
        {},
        {"sampling": warm(seed=1, top_k=20, top_p=0.9), "min_tokens": 6, "end_tokens": frozenset(range(80, 96))},
        {"sampling": warm(seed=2, presence_penalty=1.5, frequency_penalty=0.5, repetition_penalty=1.2)},
        {"sampling": warm(seed=3), "constraint": Forcing([None] * 4 + [7, 8] + [None] * 5 + [9])},
    ]
    return [job([10 + index, *words(4 + 5 * index, index)], 18, **each) for index, each in enumerate(settings)]


@pytest.mark.parametrize("case", also_emulated(["qwen3_5", "lfm2", "llama", "mistral"], "qwen3_5"))
def test_four_jobs_with_any_settings_draw_the_same_tokens_in_far_fewer_steps(kernels, checks, monkeypatch, case):
    model, jobs, stats = text_model(kernels, case), varied_jobs(), []
    drafts_from(monkeypatch, jobs, plain := answers(model, jobs))
    with dispatcher(model) as running:
        checks.clear()
        results = run(running, jobs, stats=stats)
        following = job([*jobs[0].prompt, *plain[0], 3], 1)
        results |= run(running, [following])
    assert [tokens_of(results[each.id]) for each in jobs] == plain and len(stats) < 14
    assert [7, 7, 7, 7] in checks and max(sum(each) + len(each) for each in checks) == 32
    assert results[following.id][0].reused == len(following.prompt) - 2
    jobs[1].max_tokens = len(plain[1])
    assert_right(dense_twin(model), [*jobs, following], results)


def test_jobs_take_fewer_drafts_if_their_states_would_not_fit(kernels, checks, monkeypatch):
    model, jobs = text_model(kernels, "qwen3_5"), varied_jobs()
    drafts_from(monkeypatch, jobs, plain := answers(model, jobs))
    format = EngineModel(model).format
    with dispatcher(model, kv_bytes=12 * sum(format.page_bytes) + 20 * format.state_bytes) as running:
        checks.clear()
        results = run(running, jobs)
    assert [tokens_of(results[each.id]) for each in jobs] == plain
    assert [3, 3, 3, 3] in checks and [7, 7, 7, 7] not in checks


def test_jobs_with_adapters_speculate_together(kernels, checks, monkeypatch):
    model, _ = with_adapters(text_model(kernels, "llama"))
    jobs = [job([10 + index, 5], 10, adapter=name) for index, name in enumerate(["wide", None, "narrow"])]
    drafts_from(monkeypatch, jobs, plain := answers(model, jobs, adapters=ADAPTERS))
    assert answers(model, jobs, speculate=True, adapters=ADAPTERS) == plain and 3 in map(len, checks)


def test_a_job_with_images_speculates_at_its_own_positions(kernels, checks, monkeypatch):
    model = vision_model(kernels, "qwen3_5")
    jobs = [image_job(with_images(model, [13], [[-11]]), 8)]
    drafts_from(monkeypatch, jobs, answers(model, jobs))
    with dispatcher(model) as running:
        results = run(running, jobs)
    assert checks and error_with_images(dense_twin(model), jobs[0], results) < LIMIT


def test_a_wrong_draft_costs_no_copy_of_a_page(kernels, checks, monkeypatch):
    model, jobs, pages, real = text_model(kernels, "llama"), [job([10, 5], 10)], [], Sequence.grown
    drafts_from(monkeypatch, jobs, answers(model, jobs), wrong_every=2)
    with dispatcher(model) as running:
        monkeypatch.setattr(Sequence, "grown", lambda *a, **k: (own := real(*a, **k), pages.append(own.pages[0]))[0])
        run(running, jobs)
    assert len(checks) > 3 and len(set(pages)) == 1


@pytest.mark.parametrize("case", ["llama", "qwen3_5", "mistral"])
def test_a_draft_model_drafts_for_all_jobs_at_once(kernels, checks, monkeypatch, case):
    monkeypatch.setattr("hf_exq.engine.speculation.drafters.MOST_ROWS", 16)  # Three jobs cannot share these evenly.
    model, stats = text_model(kernels, case), []
    jobs = [job(words(length, length), tokens) for length, tokens in [(3, 16), (30, 9), (9, 14)]]
    with dispatcher(model, draft=model) as running:
        checks.clear()
        results = run(running, jobs, stats=stats)
    # The model drafts for itself, so nearly every draft holds.
    assert any(len(set(each)) > 1 and len(each) == 3 for each in checks) and len(stats) <= 9
    assert_right(dense_twin(model), jobs, results)


def test_jobs_may_come_leave_and_be_preempted_while_others_speculate(kernels, checks, monkeypatch):
    monkeypatch.setattr("hf_exq.scheduler.scheduler.MOST_DRAFTING", 3)
    model, stats = text_model(kernels, "qwen3_5"), []
    jobs = [job([10 + index, *words(8, index)], 22) for index in range(5)]
    drafts_from(monkeypatch, jobs, plain := answers(model, jobs))
    format = EngineModel(model).format
    with dispatcher(model, kv_bytes=8 * sum(format.page_bytes) + 16 * format.state_bytes) as running:

        def arrivals():
            yield from (jobs[:2], [], [], Inbox(cancelled=[jobs[0].id]), jobs[2:3], [])
            while not running._scheduler._check:
                assert running.load.running
                yield []
            running._scheduler._preempt()  # as when an adapter needs the memory
            yield from ([], jobs[3:])

        inboxes, results = arrivals(), {each.id: [] for each in jobs}

        def exchange(updates, is_idle):
            stats.append(running.load)
            for update in updates:
                results[update.job].append(update)
            inbox = next(inboxes, Inbox(is_last=True))
            return inbox if isinstance(inbox, Inbox) else Inbox(inbox)

        running.run(exchange)
    assert [tokens_of(results[each.id]) for each in jobs[1:]] == plain[1:] and max(map(len, checks)) <= 3


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("Full"), RuntimeError("a bug")])
def test_a_check_that_fails_loses_no_token(kernels, monkeypatch, error):
    model, jobs, real, errors = text_model(kernels, "llama"), varied_jobs()[::2], Runner.step, [error]
    drafts_from(monkeypatch, jobs, plain := answers(model, jobs))

    def step(self, model, segments, *arguments):
        if segments[0].past > 12 and len(segments[0].positions) > 1 and errors:
            raise errors.pop()
        return real(self, model, segments, *arguments)

    monkeypatch.setattr(Runner, "step", step)
    assert answers(model, jobs, speculate=True) == plain and not errors


@pytest.fixture
def with_layer(kernels, tmp_path):
    own = save_with_prediction_layer(tmp_path, "qwen3_5")
    return load(tmp_path, dtype=torch.float16, device_map=kernels.device), own


def test_the_prediction_layer_drafts_by_default_and_by_its_formula(kernels, with_layer, tmp_path, monkeypatch):
    (model, own), seen, real = with_layer, [], draft_models.PredictionLayerDrafter.draft.__func__
    monkeypatch.setattr(drafting, "HIDDEN_REACH", 15)
    monkeypatch.setattr(draft_models.PredictionLayerDrafter, "chances", lambda self, _: [0.9] * 2 * bool(self._hidden))
    jobs = [job(words(length, length), tokens) for length, tokens in [(3, 13), (38, 7), (9, 7)]]

    def draft(cls, drafters, unseen, counts):
        outputs = []
        with drafters[0]._model.logits.register_forward_hook(lambda *each: outputs.append(each[2][0].clone())):
            drafts = real(cls, drafters, unseen, counts)
        ranked = sorted(zip(drafters, counts, strict=True), key=lambda each: -each[1])
        for row, (each, count) in enumerate(ranked):
            assert each._drafted.tolist() == [logits[row].argmax().item() for logits in outputs[:count]]
            seen.append((each.tokens[:], each._sequences[0].length, outputs[0][row]))
        return drafts

    with dispatcher(model, step_tokens=12) as running:
        monkeypatch.setattr(draft_models.PredictionLayerDrafter, "draft", classmethod(draft))
        results = run(running, jobs)
    assert_right(dense_twin(model), jobs, results)
    assert {tokens[0] for tokens, _, _ in seen} == {each.prompt[0] for each in jobs}
    logits_after = prediction_logits(kernels, model, own, tmp_path)
    for tokens, read, logits in seen:
        assert read == len(tokens) - 1 or (len(tokens) > 38 and 15 <= read < len(tokens) - 10)
        assert relative_error(logits, logits_after(tokens, read)[-1]) < 0.01


def test_the_prediction_layer_starts_anew_after_a_crowd_and_can_be_turned_off(with_layer, checks, monkeypatch):
    for module in ("scheduler", "drafting"):
        monkeypatch.setattr(f"hf_exq.scheduler.{module}.MOST_DRAFTING", 2)
    model, jobs = with_layer[0], [job(words(3, seed), tokens) for seed, tokens in enumerate((12, 3, 3))]
    plain = answers(model, jobs)
    assert not checks and answers(model, jobs, speculate=True) == plain and checks


def test_a_prediction_layer_that_does_not_fit_leaves_the_server_to_prompt_lookup(with_layer, caplog):
    with_layer[0].hf_quantizer.prediction_tensors["mtp.fc.weight"] = torch.zeros(3, 3)
    with dispatcher(with_layer[0]) as running:
        assert run(running, [own := job([3])])[own.id][-1].end is End.LENGTH
    assert "prediction layer cannot be used" in caplog.text


def test_drafts_go_to_the_likeliest_jobs_and_only_if_the_whole_step_gains():
    costs = Costs(draft=0.03, round=0.06)
    assert costs.best_counts([[0.8] * 7] * 4, [99] * 4) == [5] * 4  # 4, 5 and 6 drafts rate 1.56, 1.58 and 1.57.
    assert costs.best_counts([[0.95] * 7] * 8, [99] * 8) == [3] * 8  # These fill the step's rows.
    assert costs.best_counts([[0.95] * 7, [0.1] * 7, [], [0.95] * 7], [99, 99, 99, 2]) == [7, 0, 0, 2]
    assert costs.best_counts([[0.8] * 7, *[[]] * 7], [99] * 8) == [0] * 8


def test_a_lookup_that_lags_far_behind_still_finds_a_repeat(kernels):
    lookup, text = PromptLookup(kernels, Costs(), [1]), array("i", [1, *range(55_000, 55_400), *range(55_290, 55_320)])
    lookup.catch_up(text)
    assert lookup.tokens == text.tolist() and lookup.draft([lookup], None, [2]).tolist() == [55_320, 55_321]
