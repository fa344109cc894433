"""Whatever else is running, a job gets the logits that the dense fp32 model gives its text alone."""

import gc
import itertools
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_exq import QuantizedKVCache
from hf_exq.engine.step.pages import Page
from hf_exq.ops.launch import cpu
from hf_exq.scheduler import scheduler
from hf_exq.scheduler.dispatcher import Inbox
from hf_exq.scheduler.jobs import End, Job, Sampling, SchedulerLimits
from hf_exq.scheduler.model import EngineModel
from tests.engine.model.architectures.models import also_emulated, text_model, vision_model
from tests.engine.models import fused_model, traced
from tests.kernels import error
from tests.models import dense_twin, quantized_model
from tests.scheduler.running import (
    LIMIT,
    assert_right,
    centred,
    dispatcher,
    job,
    logits_for,
    reported_logits,
    run,
    tokens_of,
    words,
)

pytestmark = pytest.mark.usefixtures("small_steps")


def live_pages_and_jobs():
    gc.collect()
    kinds = list(map(type, gc.get_objects()))
    return kinds.count(Page), kinds.count(Job)


CASES = ["llama", "qwen3_5", "lfm2", "gemma4 small", "granite", "qwen3_moe", "qwen4_exp", "vision"]


@pytest.mark.parametrize("case", also_emulated(CASES, "qwen3_5", "qwen3_moe"))
def test_jobs_that_arrive_at_any_time_share_steps(kernels, steps, caplog, case):
    model = vision_model(kernels, "qwen2_5_vl") if case == "vision" else text_model(kernels, case)
    jobs = [job(words(length, length), tokens) for length, tokens in [(3, 6), (37, 2), (1, 4), (9, 1)]]
    with dispatcher(model, step_tokens=20) as running:
        steps.clear()
        results = run(running, jobs[:1], jobs[1:3], [], jobs[3:])
    assert not caplog.messages
    assert max(map(sum, steps)) <= 20 and any(1 in step and max(step) > 1 for step in steps)
    assert_right(dense_twin(model), jobs, results)


@pytest.mark.parametrize("case", ["llama", "mistral", "qwen3_5", "lfm2", "qwen4_exp", "nemotron_h"])
def test_a_conversations_next_turn_reuses_the_last(kernels, steps, case):
    model, first = text_model(kernels, case), job(words(40))
    with dispatcher(model) as running:
        results = run(running, [first])
        following = job([*first.prompt, *tokens_of(results[first.id]), *words(5, 1)])
        rewritten = job([*first.prompt[:-3], *words(6, 2)])  # as by a template that drops an opening <think>
        steps.clear()
        results = run(running, [following, rewritten])
    reused = [results[each.id][0].reused for each in (following, rewritten)]
    assert reused == [43, 37 if case == "llama" else 40 - scheduler.TURN_MARGIN]
    assert sum(map(sum, steps)) == 49 + 43 - sum(reused) + 2 * 3
    assert_right(dense_twin(model), [following, rewritten], results)


@pytest.mark.parametrize("case", ["llama", "mistral", "qwen3_5", "lfm2"])
def test_a_prompt_cannot_be_guessed_token_by_token_or_from_another_scope(kernels, steps, case):
    model, secret, owners = text_model(kernels, case), words(70), (b"alice %d" % each for each in itertools.count())
    with dispatcher(model, reuse_step=SchedulerLimits().reuse_step) as running:

        def seen(known, scope):
            """Yields what a client can learn from each of two tries. The first may leave a delta net's snapshot."""
            for _ in range(2):
                guess = job([*secret[:known], *[1] * (44 - known)], 1, cache_scope=scope)
                steps.clear()
                [update] = run(running, [guess])[guess.id]
                yield update.reused, sum(map(sum, steps))
            assert_right(dense_twin(model), [guess], {guess.id: [update]})

        def after_secret(known, scope=None):
            owner = next(owners)  # a new scope, so that earlier guesses are not reused
            run(running, [job(secret, 1, cache_scope=owner)])
            return list(seen(known, scope or owner))

        assert after_secret(35) == after_secret(36) == [(32, 12)] * 2
        assert after_secret(30) == after_secret(31) == after_secret(36, b"bob")


def test_an_agents_turn_takes_two_steps_whether_or_not_its_reasoning_is_dropped(kernels, steps, monkeypatch):
    monkeypatch.setattr(scheduler, "ATTENTION_PARITY", 4)  # The context counts as long.
    model, first = text_model(kernels, "qwen3_5"), job([*words(50), 91], 3)
    with dispatcher(model, step_tokens=60, reuse_step=8) as running:
        answer = tokens_of(run(running, [first])[first.id])
        turns = [job([*first.prompt, *answer, *words(34, 1)], 1), job([*first.prompt[:-1], *words(34, 2)], 1)]
        steps.clear()
        results = run(running, turns[:1]) | run(running, turns[1:])
    assert steps == [[72 - 53], [88 - 72], [64 - 32], [84 - 64]]
    assert_right(dense_twin(model), turns, results)


def test_choices_compute_their_prompt_once(kernels, steps, monkeypatch):
    monkeypatch.setattr(scheduler, "WORTH_SHARING", 8)
    model = fused_model(kernels)
    jobs = [job(words(21), sampling=Sampling(temperature=1, seed=seed)) for seed in range(3)]
    with dispatcher(model) as running:
        results = run(running, jobs)
    assert [results[each.id][0].reused for each in jobs] == [0, 20, 20]
    assert len({tuple(tokens_of(results[each.id])) for each in jobs}) == 3
    assert_right(dense_twin(model), jobs, results)


@pytest.mark.parametrize("case", ["llama", "qwen3_5"])
def test_with_too_few_pages_and_clients_that_leave_all_others_are_answered(kernels, case):
    model, choose, before = text_model(kernels, case), random.Random(0), live_pages_and_jobs()
    jobs = [job(words(choose.randint(13, 15), seed % 3), choose.randint(23, 26)) for seed in range(6)]
    format, stats = EngineModel(model).format, []
    budget = 5 * sum(format.page_bytes) + 4 * format.state_bytes
    with dispatcher(model, kv_bytes=budget) as running:
        results = run(running, jobs, [], [], Inbox(cancelled=[jobs[0].id, jobs[5].id]), stats=stats)
        assert stats[-1].preemptions and max(each.kv_bytes for each in stats) <= budget
        assert len(results[jobs[0].id]) < 5 and not results[jobs[5].id]
        assert_right(dense_twin(model), jobs[1:5], results)
        del jobs
        running._scheduler.prefixes.clear()  # they hold pages by design, and no job can make them all go
        assert running.load.kv_bytes == 0 and live_pages_and_jobs() == before


def test_a_prompt_beyond_the_memory_is_refused_and_an_answer_ends_with_it(kernels):
    model = fused_model(kernels)
    budget = 3 * sum(EngineModel(model).format.page_bytes)
    too_long, cut = job(words(32)), job(words(29), 50)
    with dispatcher(model, kv_bytes=budget) as running:
        results = run(running, [too_long, cut])
    assert [(each.end, "holds 32" in each.error) for each in results[too_long.id]] == [(End.REFUSED, True)]
    assert [each.end for each in results[cut.id]] == [None, None, End.LENGTH]


@pytest.mark.parametrize("bits", [8, 4])
@torch.no_grad()
def test_a_quantized_cache_takes_less_memory(kernels, bits):
    model, jobs = fused_model(kernels), [job(words(20)), job(words(5))]
    with dispatcher(model) as plain, dispatcher(model, kv_bits=bits) as running:
        results = run(running, jobs)
        run(plain, [job(each.prompt) for each in jobs])
        assert running.load.kv_bytes < plain.load.kv_bytes * (bits + 1.5) / 16
    twin, actual, rounded, exact = dense_twin(model), [], [], []
    for each in jobs:
        updates, cache = results[each.id], QuantizedKVCache(model.config, bits)
        chunks = [list(each.prompt), *([token] for token in tokens_of(updates)[:-1])]
        steps = [twin(torch.tensor([ids], device=twin.device), past_key_values=cache).logits[0, -1] for ids in chunks]
        rounded.append(centred(torch.stack(steps).cpu()))
        actual.append(reported_logits(each, updates))
        exact.append(logits_for(twin, each, updates)[:, -len(updates) :])
    actual, rounded, exact = map(torch.cat, (actual, rounded, exact))
    # The twin rounds its cache too, but now and then to the next code.
    assert error(actual, rounded) <= LIMIT / 2 + error(rounded, exact) / 2


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_prompt_is_scored_in_full_even_if_it_is_cached(kernels, is_fused):
    model, scored = fused_model(kernels), job(words(45), 1, scores_prompt=True, best_count=2)
    with dispatcher(model if is_fused else dense_twin(model), step_tokens=20) as running:
        run(running, [job(scored.prompt)])
        [update] = run(running, [job(words(3), 5)], [scored])[scored.id]
    ids = torch.tensor(scored.prompt.tolist(), device=model.device)
    expected = dense_twin(model)(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
    chosen = expected.gather(1, ids[1:, None]).flatten().tolist()
    assert [each.chosen for each in update.prompt_scores] == pytest.approx(chosen, abs=0.02)
    assert [each.best[0][1] for each in update.prompt_scores] == pytest.approx(expected.amax(1).tolist(), abs=0.02)


ADAPTERS = {
    "wide": {"target_modules": "all-linear", "r": 16},
    "narrow": {"target_modules": ["q_proj", "down_proj"], "r": 4},
    "dora": {"target_modules": ["v_proj"], "use_dora": True},
    "ends": {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head"]},
}


def with_adapters(model, state=None):
    torch.manual_seed(0)
    configs = {name: LoraConfig(init_lora_weights=False, **each) for name, each in ADAPTERS.items()}
    model = get_peft_model(model, configs.pop("wide"), "wide")
    for name, config in configs.items():
        model.add_adapter(name, config)
    own = {name: each for name, each in model.named_parameters() if ADAPTERS.keys() & name.split(".")}
    for name, parameter in own.items():
        parameter.data.copy_(state[name] if state else parameter * (0.3 if "lora_" in name else -1))
    return model.eval(), own


def test_each_job_has_its_own_adapter_and_shares_no_prefix_with_another(kernels, steps, caplog):
    base = fused_model(kernels)
    twin = dense_twin(base)
    model, state = with_adapters(base)
    twin, _ = with_adapters(twin, state)
    names = [None, *ADAPTERS]
    jobs = [job(words(20), 5 if name in ("dora", "ends") else 14, adapter=name) for name in names]
    again = [job(words(20), adapter=name) for name in names[:3]]
    with dispatcher(model, ADAPTERS) as running:
        results = run(running, *([each] for each in reversed(jobs))) | run(running, again)
    assert [results[each.id][0].reused for each in jobs + again] == [0] * 5 + [19] * 3
    assert [1, 1, 1] in steps and len({results[each.id][0].score.chosen for each in jobs}) == 5
    assert [name for name in ADAPTERS if f"requests for {name!r} are answered one at" in caplog.text] == names[3:]
    for each in jobs + again:
        twin.base_model.set_adapter(each.adapter or "none")
        assert_right(twin, [each], results)


def test_without_kernels_each_job_goes_through_generate(monkeypatch, caplog, launches):
    monkeypatch.setattr(cpu, "find", lambda: None)
    model, jobs = quantized_model(), [job(words(20)), job(words(5))]
    with dispatcher(model) as running:
        results = run(running, jobs)
    assert "one at a time" in caplog.text and "kernels do not run on cpu" in caplog.text and not launches
    assert_right(dense_twin(model), jobs, results)


def test_past_ropes_steady_length_a_job_goes_through_generate(kernels, caplog):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = fused_model(kernels, max_position_embeddings=24, rope_parameters=rope)
    long, short = job(words(40), 1), job(words(8), 9)
    with dispatcher(model) as running:
        results = run(running, [short], [long])
    assert "they pass 24 tokens" in caplog.text
    assert_right(dense_twin(model), [short, long], results)


def test_a_job_is_scheduled_until_it_reaches_ropes_steady_length(kernels, steps):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, jobs = fused_model(kernels, max_position_embeddings=24, rope_parameters=rope), [job(words(20), 8)]
    jobs.append(job(words(6, 1), 3))
    with dispatcher(model) as running:
        steps.clear()
        updates = run(running, jobs)[jobs[0].id]
    assert steps[:2] == [[20, 6], [1, 1]] and [each.end for each in updates] == [None] * 7 + [End.LENGTH]
    ids = torch.tensor([jobs[0].prompt.tolist()], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    expected = torch.cat(traced(dense_twin(model), inputs, 8, eos_token_id=None).logits).log_softmax(1).amax(1)
    assert [each.score.chosen for each in updates] == pytest.approx(expected.tolist(), abs=0.01)
