"""RoPE and the attention step, against transformers' rotation and a softmax in fp64."""

import pytest
import torch
from torch.nn.functional import rms_norm
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from hf_exq.ops import kv_record
from hf_exq.ops.attention import UNQUANTIZED, Heads, Positions, attend, rope
from hf_exq.ops.queue import Queue
from tests.kernels import LIMITS, error, randn


def make_heads(query_heads, kv_heads, size, window, normed, **options):
    norms = [1 + randn(size, seed=seed, **options) / 4 if normed else None for seed in (1, 2)]
    return Heads(query_heads, kv_heads, size, size**-0.5, window, *norms, 0.1)


def rotated(qkv, heads, cos, sin):
    """Queries, keys and values as [rows, heads, size], in fp64."""
    q, k, v = qkv.double().unflatten(1, (-1, heads.size)).split([heads.query_heads, *[heads.kv_heads] * 2], dim=1)
    if heads.query_norm is not None:
        q = rms_norm(q, [heads.size], heads.query_norm.double(), heads.norm_eps)
        k = rms_norm(k, [heads.size], heads.key_norm.double(), heads.norm_eps)
    return *apply_rotary_pos_emb(q, k, cos.double(), sin.double()), v


@pytest.mark.parametrize(("size", "normed"), [(64, True), (128, False), (80, True), (16, False)])
def test_rope(kernels, dtype, size, normed):
    options = {"dtype": dtype, "device": kernels.device}
    heads = make_heads(9, 3, size, None, normed, **options)
    qkv, angles = randn(10, 15 * size, **options), randn(5, size // 2, **options).repeat(1, 2)
    expected = rotated(qkv, heads, angles.cos().repeat(2, 1), angles.sin().repeat(2, 1))
    rope(Queue(kernels), qkv, heads, angles.cos(), angles.sin())
    assert error(qkv, torch.cat(expected, dim=1).flatten(1)) <= LIMITS[dtype]


def check_attention(kernels, dtype, bits, query_heads, kv_heads, size, index, firsts, window, capacity):
    options, rows = {"dtype": dtype, "device": kernels.device}, len(firsts)
    heads = make_heads(query_heads, kv_heads, size, window, normed=kv_heads % 2, **options)
    qkv = 2 * randn(rows, (query_heads + 2 * kv_heads) * size, **options)
    frequencies = (1e4 ** -torch.linspace(0, 1, size // 2)).to(kernels.device)
    cursors = torch.tensor([[index, first, index - first] for first in firsts], device=kernels.device).int()
    angles = (cursors[:, 2:] * frequencies).repeat(1, 2)
    queries, *new = rotated(qkv, heads, 1.1 * angles.cos(), 1.1 * angles.sin())
    new = torch.stack(new)

    def read(stored):
        return stored if bits == UNQUANTIZED else kv_record.unpack(stored, bits)

    past = randn(2, rows, kv_heads, index, size, seed=3, **options)
    past = past if bits == UNQUANTIZED else kv_record.pack(past, bits)
    cache = past.new_empty(2, rows, kv_heads, capacity, past.shape[-1])
    cache.view(torch.uint8).fill_(255)  # NaNs
    expected = []
    for row, first in enumerate(firsts):
        seen = torch.arange(max(first, index + 1 - (window or index + 1)), index)
        cache[:, row, :, seen % capacity] = past[:, row, :, seen]
        context = torch.cat([read(past[:, row, :, seen]), new[:, row, :, None]], dim=2)
        keys, values = context.repeat_interleave(query_heads // kv_heads, dim=1)
        weights = torch.einsum("hd,htd->ht", queries[row], keys).mul(heads.score_scale).softmax(1)
        expected.append(torch.einsum("ht,htd->hd", weights, values).flatten())

    table = torch.tensor([cache[0].data_ptr(), cache[1].data_ptr(), capacity], device=kernels.device)
    positions = Positions(cursors, frequencies, 1.1)
    upcoming = [qkv.new_empty(size) for size in (2056, 50000)]
    out, again = (attend(Queue(kernels), qkv, heads, table, positions, bits, some) for some in ((), upcoming))
    assert error(out, torch.stack(expected)) <= 3 * LIMITS[dtype]
    assert torch.equal(out, again)
    rounding = 0 if bits == UNQUANTIZED else error(read(kv_record.pack(new, bits)), new)
    assert error(read(cache[:, :, :, index % capacity]), new) <= LIMITS[dtype] + 1.1 * rounding


@pytest.mark.parametrize("bits", [UNQUANTIZED, 8, 4])
@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "size", "index", "firsts", "window", "capacity"),
    [
        (4, 4, 64, 0, [0], None, 16),
        (9, 3, 64, 47, [0, 15, 47], None, 48),
        (8, 2, 128, 700, [0], None, 1024),
        (7, 1, 128, 1040, [3, 900], None, 1056),
        (20, 1, 64, 600, [0], None, 608),
        (4, 2, 128, 1000, [0, 990], 37, 48),
        (4, 1, 64, 2011, [0], 640, 640),
        (4, 1, 64, 99, [0], 32, 128),
        (8, 1, 64, 384, [0, 384], None, 400),  # the last split has the new token alone
    ],
)
def test_attention(kernels, dtype, bits, query_heads, kv_heads, size, index, firsts, window, capacity):
    check_attention(kernels, dtype, bits, query_heads, kv_heads, size, index, firsts, window, capacity)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("size", [16, 32, 48, 80, 96, 112])
def test_quantized_attention_at_other_head_sizes(kernels, dtype, bits, size):
    check_attention(kernels, dtype, bits, 6, 3, size, 290, [size], None, 304)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_kernel_writes_the_records_that_torch_does(kernels, dtype, bits):
    """At position 0 nothing is rotated, and small integers at size 64 spread without rounding."""
    qkv = (4 * randn(9, 3 * 64)).round().to(kernels.device, dtype)
    qkv[0] = 0
    expected = kv_record.pack(qkv.view(9, 3, 64)[:, 1:].transpose(0, 1), bits)
    cache = expected.new_zeros(2, 9, 16, expected.shape[-1])
    table = torch.tensor([cache[0].data_ptr(), cache[1].data_ptr(), 16], device=kernels.device)
    positions = Positions(table.new_zeros(9, 3).int(), table.new_ones(32).float(), 1.0)
    attend(Queue(kernels), qkv, Heads(1, 1, 64, 1.0), table, positions, bits)
    assert torch.equal(cache[:, :, 0], expected)
