"""Each way to attend within packed sequences, against autograd in fp64. Only a GPU runs the real FlashAttention."""

import numpy as np
import pytest
import torch

from hf_exq.ops.attention import long_runs
from hf_exq.ops.attention.paged import Heads
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.training import attention
from hf_exq.ops.training.hopper_attention import Hopper
from tests.kernels import LIMITS, error, on_hopper, randn
from tests.ops.training.test_rowwise import pulled_back


def spans_of(lengths, window):
    """Returns the first key that each token sees, and the end of those."""
    bounds = np.cumsum([0, *lengths])
    ends = np.arange(bounds[-1]) + 1
    return np.stack([np.maximum(bounds[:-1].repeat(lengths), ends - (window or len(ends))), ends])


def check(method, heads, lengths, dtype, device, query_step=1, chosen=True):
    counts, options = [query_step * heads.query_heads, heads.kv_heads, heads.kv_heads], {"device": device}
    queries, *kv = randn(sum(lengths), sum(counts), heads.size, dtype=dtype, **options).split(counts, dim=1)
    qkv = queries[:, ::query_step], *kv
    grad = randn(*qkv[0].shape, seed=1, dtype=dtype, **options)
    spans, columns = torch.tensor(spans_of(lengths, heads.window), **options), torch.arange(len(grad), **options)
    visible = (spans[0, :, None] <= columns) & (columns < spans[1, :, None]) & chosen

    def reference(*tensors):
        by_head = (each.transpose(0, 1) for each in tensors)
        return torch.nn.functional.scaled_dot_product_attention(*by_head, visible, enable_gqa=True).transpose(0, 1)

    out, totals, state = method.forward(heads, qkv)
    grads = [each.sum(0) if each.ndim == 4 else each for each in method.backward(heads, qkv, out, totals, state, grad)]
    expected, *expected_grads = pulled_back(reference, qkv, grad)
    assert error(out, expected) < LIMITS[dtype]
    assert error(torch.cat(grads, dim=1), torch.cat(expected_grads, dim=1)) < 2 * LIMITS[dtype]
    keys = qkv[1].double().repeat_interleave(heads.group, dim=1)
    scores = torch.einsum("qhd,khd->hqk", qkv[0].double(), keys) * heads.score_scale
    assert error(totals, scores.masked_fill(~visible, -torch.inf).logsumexp(2)) < 1e-4
    return grads


@pytest.mark.parametrize("method", ["flash", "blocks"])
@pytest.mark.parametrize(
    ("lengths", "size", "window"),
    [([300, 1, 129], 128, None), ([270, 64], 64, 100), ([140], 256, None), ([1, 1, 1], 128, None), ([70, 3], 96, 1)],
)
def test_strided_heads_in_packed_sequences(kernels, dtype, monkeypatch, method, lengths, size, window):
    if method == "flash" and not long_runs.is_available(Queue(kernels)):
        pytest.skip("FlashAttention does not run on this card")
    monkeypatch.setattr(attention, "BLOCK_QUERIES", 96)
    flash, spans = attention.Flash.of(kernels, np.cumsum([0, *lengths])), spans_of(lengths, window)
    own = flash if method == "flash" else attention.Blocks(kernels, *spans, torch.tensor(spans, device=kernels.device))
    check(own, Heads(4, 2, size, size**-0.5, window), lengths, dtype, kernels.device)


@pytest.mark.parametrize(("lengths", "count", "group"), [([150, 7, 41], 5, 4), ([110], 2, 3), ([9, 3000], 512, 4)])
def test_each_query_sees_its_chosen_groups_and_the_unfinished_one(kernels, dtype, monkeypatch, lengths, count, group):
    if sum(lengths) > 1000 and kernels.device.type == "cpu":
        pytest.skip("so many tokens need a GPU")
    monkeypatch.setattr(attention, "BLOCK_QUERIES", 61)
    spans, draw, device = spans_of(lengths, None), np.random.default_rng(0), kernels.device
    groups, chosen = np.full((sum(lengths), count), 1 << 30, np.int32), np.ones((sum(lengths),) * 2, bool)
    for token, (first, end) in enumerate(spans.T):
        if (whole := (end - first) // group) > count:
            groups[token] = np.sort(draw.choice(whole, count, replace=False))
            chosen[token, first:end] = np.isin(np.arange(end - first) // group, [*groups[token], whole])
    choice = attention.Choice(torch.tensor(groups, device=device), group)
    method = attention.Blocks(kernels, *spans, torch.tensor(spans, device=device), choice)
    check(method, Heads(4, 2, 32, 32**-0.5, None), lengths, dtype, device, chosen=torch.tensor(chosen, device=device))


@on_hopper
@pytest.mark.parametrize(
    ("lengths", "size", "window", "query_heads", "kv_heads", "query_step"),
    [
        ([300, 1, 129], 128, None, 4, 2, 1),
        ([530], 128, None, 6, 1, 2),
        ([530, 64], 64, 130, 4, 2, 1),
        ([400], 128, 129, 1, 1, 1),
        ([400], 64, 257, 2, 2, 1),
        ([1], 128, None, 4, 2, 1),
        ([70, 3, 128, 256], 64, 1, 3, 1, 1),
    ],
)
def test_hoppers_own_kernels(kernels, dtype, lengths, size, window, query_heads, kv_heads, query_step):
    heads = Heads(query_heads, kv_heads, size, size**-0.5, window)
    if not Hopper.takes(kernels, heads):
        pytest.skip("these kernels need sm_90a")
    check(Hopper(kernels, np.cumsum([0, *lengths])), heads, lengths, dtype, kernels.device, query_step)


@pytest.mark.parametrize("seed", range(4))
def test_many_rounds_of_random_sequences_give_the_same_bits_twice(gpu, seed):
    draw = np.random.default_rng(seed)
    lengths, size = draw.integers(1, 900, 7).tolist(), (64, 128)[seed % 2]
    heads = Heads(24, 6, size, size**-0.5, (None, int(draw.integers(1, 600)))[seed // 2])
    if not Hopper.takes(gpu, heads):
        pytest.skip("these kernels need sm_90a")
    first, second = (
        check(Hopper(gpu, np.cumsum([0, *lengths])), heads, lengths, torch.bfloat16, gpu.device) for _ in range(2)
    )
    assert all(map(torch.equal, first, second))
