"""The scheduler's default sizes, which differ between a GPU and a CPU."""

import pytest

from hf_exq.scheduler.jobs import SchedulerLimits
from tests.engine.models import fused_model
from tests.models import dense_twin
from tests.scheduler.running import assert_right, dispatcher, job, run, words

on_the_cpu = pytest.mark.parametrize("kernels", ["cpu"], indirect=True)


def sizes(is_cpu, **given):
    limits = SchedulerLimits(**given).with_defaults(is_cpu)
    return limits.batch_size, limits.step_tokens, limits.tokens_beside_answers


def test_sizes_that_were_given_stay_and_leave_room_for_prompts():
    assert sizes(False) == (256, 2048, 2048)
    assert sizes(True) == (64, 256, 64)
    assert sizes(True, batch_size=512) == (512, 704, 64)
    assert sizes(True, batch_size=8, step_tokens=4096) == (8, 4096, 4096)


@on_the_cpu
def test_a_long_prompt_takes_short_steps_only_while_an_answer_waits_for_them(kernels, steps):
    model, short, long = fused_model(kernels), job(words(3), 3), job(words(480, 1), 1)
    with dispatcher(model) as running:
        steps.clear()
        results = run(running, [short], [long])
    assert steps == [[3], [1, 64], [1, 63], [250], [103]]
    assert_right(dense_twin(model), [short, long], results)


@on_the_cpu
def test_a_cpu_answers_64_sequences_at_once(kernels, steps):
    jobs = [job(words(2, seed), 6, best_count=None) for seed in range(70)]
    with dispatcher(fused_model(kernels)) as running:
        results = run(running, jobs)
    assert max(map(len, steps)) == 64 and [len(results[each.id]) for each in jobs] == [6] * 70
