"""The sampling kernel draws the very tokens that transformers' warpers and torch.multinomial draw."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.sample import Filters, argmax, sample, sample_rows
from tests.kernels import randn


def draw(kernels, scores, filters, seed):
    failed = torch.zeros(1, dtype=torch.int32, device=kernels.device)
    torch.manual_seed(seed)
    return sample(Queue(kernels), scores, filters, failed).tolist(), bool(failed)


def probabilities(scores, filters):
    top_k, top_p, min_p = filters
    kept = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    kept = TopPLogitsWarper(top_p)(None, kept) if top_p < 1 else kept
    return MinPLogitsWarper(min_p)(None, kept).softmax(1)


@pytest.mark.parametrize("vocabulary", [50, 5003, 128256])
@pytest.mark.parametrize(
    "filters",
    [
        (1,),
        (50,),
        (50, 0.9),
        (5, 0.5),
        (1024, 0.8),
        (20, 0.0),
        (),
        (0, 0.9),
        (0, 0.05),
        (0, 0.0),
        (0, 1, 0.05),
        (40, 0.7, 0.3),
    ],
    ids=str,
)
def test_same_tokens_as_transformers(kernels, vocabulary, filters):
    filters = Filters(*filters)
    for seed in range(20 if kernels.device.type == "cuda" else 1):
        scores = (2 * randn(4, vocabulary + 1, seed=seed, device=kernels.device))[:, :vocabulary]
        scores[1, 7:] = -torch.inf
        if filters.top_p == 1 or (kernels.device.type == "cuda" and vocabulary > 5000):  # where torch's sort is stable
            scores[2] = scores[2].bfloat16()
            scores[3] = scores[3].round().clamp(max=1)
        torch.manual_seed(seed)
        expected = torch.multinomial(probabilities(scores, filters), 1).flatten().tolist()
        actual, failed = draw(kernels, scores, filters, seed)
        assert (actual, failed) == (expected, False)


@pytest.mark.parametrize(("where", "value"), [(3, torch.nan), (3, torch.inf), (slice(None), -torch.inf)])
@pytest.mark.parametrize("top_k", [0, 5])
def test_scores_without_a_distribution_are_reported(kernels, top_k, where, value):
    scores = randn(2, 100, device=kernels.device)
    scores[1, where] = value
    assert draw(kernels, scores, Filters(top_k, 0.9), 0)[1]


@pytest.mark.parametrize("vocabulary", [9, 40_001])
def test_argmax_breaks_ties_as_torch_does(kernels, vocabulary):
    scores = randn(5, vocabulary + 1, device=kernels.device)[:, 1:]
    scores[1] = scores[1].round().clamp(max=1)
    scores[2] = -torch.inf
    scores[3, [4, 7]] = torch.nan
    scores[4] = -scores[4].abs()
    scores[4, 2], scores[4, 5] = -0.0, 0.0
    assert argmax(Queue(kernels), scores).tolist() == scores.argmax(1).tolist()


def test_top_k_of_sorted_scores(kernels):
    rising = torch.linspace(0, 3, 3001, device=kernels.device)
    scores, filters = torch.stack([rising, rising.flip(0)]), Filters(70)
    torch.manual_seed(0)
    expected = torch.multinomial(probabilities(scores, filters), 1).flatten().tolist()
    assert draw(kernels, scores, filters, 0) == (expected, False)


def split_mix(seed, indices):
    bits = seed + (np.array(indices, np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


def own_noise(seed, draws, vocabulary):
    bits = split_mix(split_mix(split_mix(np.uint64(seed), 0), draws), range(vocabulary))
    return torch.from_numpy(-np.log1p(-((bits >> np.uint64(32)) + 0.5) / 2**32))


def test_rows_with_their_own_settings_get_the_same_tokens_on_every_backend(kernels):
    filters = [Filters(*each) for each in [(), (40,), (2000, 0.9), (0, 0.5), (0, 1, 0.1), (), ()]]
    temperatures, rows, vocabulary = [1, 0.7, 1.5, 1, 2, 0, 1], len(filters), 5003
    scores, bias = 2 * randn(rows, vocabulary), randn(vocabulary, seed=1)
    seen, allowed = (2 * randn(rows, vocabulary, seed=2)).int().abs(), randn(5024, seed=3) > 0
    scores[-1] = -torch.inf

    adjusted = scores + bias
    adjusted = adjusted.where(seen == 0, torch.where(adjusted < 0, adjusted * 1.3, adjusted / 1.3))
    adjusted = (adjusted - (seen > 1) * (0.2 * (seen // 2) + 0.4)).where(allowed[:vocabulary], -torch.inf)
    expected = []
    for row, temperature in enumerate(temperatures[:-1]):
        odds = probabilities(adjusted[row, None] / (temperature or 1), filters[row])
        expected.append(int((odds / own_noise(2**63 + row, 3, vocabulary) if temperature else odds).argmax()))

    bias, counts = bias.to(kernels.device), seen.to(kernels.device, copy=True)
    mask = kernels.upload(np.packbits(allowed.numpy(), bitorder="little").tobytes())
    settings = [
        abi.RowSettings(
            *map(abi.address, (bias, counts[row], mask)),
            *(2**63 + row, 1.3, 0.2, 0.4, temperatures[row], top_k, 1 - top_p, min_p, 3),
        )
        for row, (top_k, top_p, min_p) in enumerate(filters)
    ]
    tokens, failed = sample_rows(Queue(kernels), scores.to(kernels.device), b"".join(settings), True).tolist()
    assert (tokens, failed) == ([*expected, 0], [0] * (rows - 1) + [1])
    seen[range(rows - 1), expected] += 2
    assert torch.equal(counts.cpu(), seen)
