"""Each row's settings on the device, against transformers' processors and OpenAI's formula."""

import collections

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_exq.scheduler.jobs import End, Sampling
from hf_exq.scheduler.sampler import Draw, RowSampler
from tests.engine.models import fused_model
from tests.kernels import randn
from tests.models import dense_twin
from tests.scheduler.running import VOCABULARY, Forcing, dispatcher, job, run, tokens_of, words


def draw(kernels, logits, samplings):
    jobs = [job([1], sampling=each, best_count=None) for each in samplings]
    rows = [RowSampler(kernels, each, each.prompt, logits.shape[1]) for each in jobs]
    return Draw(kernels, logits.to(kernels.device, copy=True), rows).wait()


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"top_k": 5, "top_p": 0.8}, [TopKLogitsWarper(5), TopPLogitsWarper(0.8)]),
        ({}, []),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
    ],
)
def test_draws_follow_the_filtered_distribution(kernels, settings, warpers):
    count, logits = 20000 if kernels.device.type == "cuda" else 150, randn(1, 12)
    samplings = [Sampling(temperature=0.8, seed=seed, **settings) for seed in range(count)]
    drawn = torch.tensor([token for token, _, _ in draw(kernels, logits.repeat(count, 1), samplings)])
    for warper in (TemperatureLogitsWarper(0.8), *warpers):
        logits = warper(None, logits)
    odds, counts = logits.softmax(-1)[0], drawn.bincount(minlength=12)
    assert ((counts - count * odds).abs() <= 4 * (count * odds * (1 - odds)).sqrt()).all()


def test_a_wide_vocabulary_takes_any_top_k_and_a_bad_row_fails_alone(kernels):
    logits = randn(4, 5003)
    logits[1, 7], logits[2, 9] = torch.nan, torch.inf
    samplings = [Sampling(temperature=1e3, top_k=1500), Sampling(), Sampling(temperature=1), Sampling()]
    tokens, failed, _ = zip(*draw(kernels, logits, samplings), strict=True)
    assert failed == (0, 1, 1, 0)
    assert tokens[0] in logits[0].topk(1500).indices[1:] and tokens[3] == logits[3].argmax()


@pytest.mark.parametrize("is_fused", [True, False])
def test_the_bias_and_the_penalties_count_the_right_tokens(kernels, is_fused):
    model, bias = fused_model(kernels), {5: 2.5, 6: 2.5, 7: 2.0}
    sampling = Sampling(tuple(bias.items()), repetition_penalty=1.1, frequency_penalty=0.3, presence_penalty=-0.4)
    own = job([5, 5, *words(6)], 16, sampling=sampling)
    with dispatcher(model if is_fused else dense_twin(model)) as running:
        updates = run(running, [job(words(3), 8), own])[own.id]
    answer = tokens_of(updates)
    assert max(collections.Counter(answer).values()) > 2
    with torch.no_grad():
        text = torch.tensor([[*own.prompt, *answer]], device=model.device)
        logits = dense_twin(model)(input_ids=text).logits[0, 7:-1]
    for step, (token, scores) in enumerate(zip(answer, logits, strict=True)):
        scores[list(bias)] += scores.new_tensor(list(bias.values()))
        scores = RepetitionPenaltyLogitsProcessor(1.1)(text[:, : 8 + step], scores[None])[0]
        for earlier, count in collections.Counter(answer[:step]).items():
            scores[earlier] -= 0.3 * count - 0.4
        assert scores.max() - scores[token] < 0.02


@pytest.mark.parametrize("is_fused", [False, True])
def test_each_filter_can_leave_only_the_likeliest_token(kernels, is_fused):
    model, hot = fused_model(kernels), Sampling(temperature=50, seed=1)
    settings = [Sampling(), hot, hot._replace(top_k=1), hot._replace(top_p=1e-3), hot._replace(min_p=1.0)]
    jobs = [job(words(4), 6, sampling=each) for each in settings]
    with dispatcher(model if is_fused else dense_twin(model)) as running:
        results = run(running, jobs)
    greedy, free, *filtered = (tokens_of(results[each.id]) for each in jobs)
    assert filtered == [greedy] * 3 and free != greedy


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_seed_gives_the_same_tokens_in_any_company(kernels, is_fused):
    model, state = fused_model(kernels), torch.get_rng_state()
    jobs = [job(words(4), 6, sampling=Sampling(temperature=2, seed=seed)) for seed in (1, 2, 1)]
    with dispatcher(model if is_fused else dense_twin(model)) as running:
        state = torch.get_rng_state()
        results = run(running, jobs[:1]) | run(running, jobs[1:2], jobs[2:])
    alone, other, again = (tokens_of(results[each.id]) for each in jobs)
    assert alone == again != other and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("is_fused", [True, False])
def test_an_end_token_ends_a_job_once_it_may(kernels, is_fused):
    model, ending = fused_model(kernels), {"sampling": Sampling(((9, 50.0),)), "end_tokens": frozenset([9])}
    ruled_out = Sampling(tuple((token, -torch.inf) for token in range(VOCABULARY)))
    jobs = [job([3], 9, **ending), job([3], 9, min_tokens=2, **ending), job([3], sampling=ruled_out)]
    with dispatcher(model if is_fused else dense_twin(model)) as running:
        results = run(running, jobs)
    ends = [[update.end for update in results[each.id]] for each in jobs]
    assert ends == [[End.END_TOKEN], [None, None, End.END_TOKEN], [End.FAILED]]


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_constraint_may_leave_tokens_free_and_min_tokens_then_holds(kernels, is_fused):
    model, ending = fused_model(kernels), {"sampling": Sampling(((9, 50.0), (8, 25.0))), "end_tokens": frozenset([9])}
    own = job([3], 9, min_tokens=4, constraint=Forcing([None, 5, None, 6]), **ending)
    with dispatcher(model if is_fused else dense_twin(model)) as running:
        assert tokens_of(run(running, [own])[own.id]) == [8, 5, 8, 6, 9]
