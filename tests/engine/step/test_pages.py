"""Random operations on the pages, against a plain dense cache."""

import random
import weakref

import pytest
import torch

from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.keys import keys_and_values
from hf_exq.engine.step import pages
from tests.engine.step.attending import AttentionChecker, make_heads

WINDOW = 21


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("seed", range(6))
def test_grow_truncate_fork_trim_and_free(kernels, monkeypatch, seed):
    slabs, real_slab = weakref.WeakSet(), pages._Slab
    monkeypatch.setattr(pages, "_Slab", lambda pool: slabs.add(slab := real_slab(pool)) or slab)
    rng, layers = random.Random(seed), [make_heads(2, 1, 64, window) for window in (None, WINDOW, None)]
    checker = AttentionChecker(kernels, torch.float16, [16, 8, 4][seed % 3], layers)
    alive = [(checker.filled(rng.randrange(40), rng.randrange(3)), 0)]  # each with its window's first slot

    def operate():
        index = rng.randrange(len(alive))
        (twins, start), operation = alive[index], rng.choice(["step"] * 4 + ["fork", "truncate"] * 2 + ["trim", "free"])
        sequence = twins.sequence
        if operation == "step":
            chosen = rng.sample(range(len(alive)), rng.randint(1, min(3, len(alive))))
            counts = [1] * len(chosen) if rng.random() < 0.5 else [rng.choice([1, 2, 7, 16, 19]) for _ in chosen]
            for at, grown in zip(chosen, checker.step([alive[at][0] for at in chosen], counts), strict=True):
                alive[at] = grown, alive[at][1]
        elif operation == "fork":
            alive.append((twins, start))
        elif operation == "truncate":
            length = rng.randint(start and start + WINDOW - 1, sequence.length)
            dense = tuple(each[:, :, :length] for each in twins.dense)
            alive[index] = twins._replace(sequence=sequence.truncated(checker.format, length), dense=dense), start
        elif operation == "trim":
            start = max(start, sequence.length + 1 - WINDOW)
            alive[index] = twins._replace(sequence=sequence.trimmed(checker.format, (0, start))), start
        elif len(alive) > 1:
            del alive[index]

    def check():
        for (sequence, dense, first), start in alive:
            for layer, heads in enumerate(layers):
                first_held = min(sequence.length, max(first, start if heads.window else 0))
                held = torch.stack(keys_and_values(History(checker.format, [sequence]), layer, first_held))[:, 0]
                assert torch.allclose(checker.unpacked(held), dense[layer][:, :, first_held:], rtol=0, atol=1e-5)
            windows_pages = sum(page is not None for page in sequence.pages[1::2])
            assert windows_pages == -(-sequence.length // 16) - start // 16

    for _ in range(60):
        operate()
        check()
    assert slabs
    alive.clear()
    assert not slabs


def test_forks_share_all_but_their_last_page(kernels):
    checker = AttentionChecker(kernels, torch.float16, 16, [make_heads(2, 1, 64)])
    prompt = checker.filled(3 * pages.PAGE_TOKENS + 5).sequence
    forks = [prompt.grown(checker.format, 1) for _ in range(4)]
    assert len({page for fork in forks for page in fork.pages}) == 3 + 4
    assert forks[0].pages == prompt.pages
