"""Attention for many new tokens of one sequence, on torch's kernels.

cuDNN's are almost twice as fast as FlashAttention's on Hopper, but plan for about 45 ms at each new shape. So
cuDNN takes three fixed shapes, a whole chunk and two sizes of block of the past, and FlashAttention all the rest.
Even that costs about a second in each process, so it starts only after two chunks, where it begins to pay.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from hf_exq.ops.attention.paged import UNPACKED_FROM_PAGES, Heads, transfer
from hf_exq.ops.launch.queue import Queue

CHUNK_TOKENS = 4096  # the most in a step, and the queries of cuDNN's shapes
PAST_BLOCKS = (4 * CHUNK_TOKENS, CHUNK_TOKENS)
FEWEST_TOKENS = 512  # Fewer are left to our own kernel.
CUDNN_HEAD_SIZE = 128  # the widest head that it takes

KeysAndValues = tuple[torch.Tensor, torch.Tensor]

_aten = torch.ops.aten  # the public functions give no log-sum-exp, or choose the kernel themselves


def is_available(queue: Queue) -> bool:
    return queue.library.limits.architecture >= 80 and _has_flash()


@functools.cache
def _has_flash() -> bool:
    return torch.backends.cuda.is_flash_attention_available()


def _has_quick_cudnn(queue: Queue) -> bool:
    return queue.library.limits.hopper and torch.backends.cudnn.enabled and torch.backends.cuda.cudnn_sdp_enabled()


def _causal(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, heads: Heads) -> tuple[torch.Tensor, ...]:
    """Runs causal FlashAttention on [1, tokens, heads, size] tensors that end at the same token.

    Returns the output and the log-sum-exps, [1, heads, tokens].
    """
    window = {} if heads.window is None else {"window_size_left": heads.window - 1, "window_size_right": 0}
    lengths = (queries.shape[1], keys.shape[1])
    return _aten._flash_attention_forward(
        queries, keys, values, None, None, *lengths, 0.0, True, False, scale=heads.score_scale, **window
    )[:2]


def _fixed(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, heads: Heads, causal: bool = False
) -> tuple[torch.Tensor, ...]:
    by_head = [tensor.transpose(1, 2) for tensor in (queries, keys, values)]
    out, totals, *_ = _aten._scaled_dot_product_cudnn_attention(
        *by_head, None, True, is_causal=causal, scale=heads.score_scale
    )
    return out.transpose(1, 2), totals.view(out.shape[:3])


def attend(queue: Queue, qkv: torch.Tensor, heads: Heads, pages: Any, sequence: int, past: range) -> torch.Tensor:
    """Attends for the rotated tokens in `qkv`, which follow the slots `past`. `sequence` points to an abi.Token."""
    count = len(qkv)
    all_heads = qkv.view(1, count, -1, heads.size)
    with_gates, keys, values = all_heads.split([heads.query_width // heads.size, *[heads.kv_heads] * 2], dim=2)
    queries = with_gates[:, :, ::2] if heads.variant.gated else with_gates

    def read(slots: range, spare: int = 0) -> torch.Tensor:
        both = qkv.new_empty(2, 1, len(slots) + spare, heads.kv_heads, heads.size)
        transfer(queue, UNPACKED_FROM_PAGES, pages, sequence, slots.start, *both[:, :, : len(slots)].transpose(2, 3))
        return both

    blocks, is_long = [], heads.window is None and len(past) >= 2 * CHUNK_TOKENS
    suits_cudnn = is_long and heads.size <= CUDNN_HEAD_SIZE and not heads.variant.gated and _has_quick_cudnn(queue)
    if heads.window is not None:
        past = past[max(0, len(past) - heads.window + 1) :]
    elif 5 * count > 3 * CHUNK_TOKENS and suits_cudnn:  # With fewer queries, padding them costs too much.
        for size in PAST_BLOCKS:
            while len(past) >= size:
                blocks.append(past[:size])
                past = past[size:]
    if past:
        both = read(past, spare=count)
        both[0, :, len(past) :], both[1, :, len(past) :] = keys, values
        keys, values = both
    is_whole = suits_cudnn and count == CHUNK_TOKENS and not past
    out, totals = _fixed(queries, keys, values, heads, True) if is_whole else _causal(queries, keys, values, heads)

    if blocks and count < CHUNK_TOKENS:
        whole = qkv.new_zeros(1, CHUNK_TOKENS, *all_heads.shape[2:])
        padded = whole[:, :, : heads.query_heads]  # They are strided like a whole chunk's.
        padded[:, :count] = queries
        queries = padded
    for slots in blocks:
        keys, values = read(slots)
        more, more_totals = _fixed(queries, keys, values, heads)
        more_totals = more_totals[:, :, :count]
        out.lerp_(more[:, :count], (more_totals - totals).sigmoid_().to(out.dtype).transpose(1, 2)[..., None])
        totals = torch.logaddexp(totals, more_totals)
    if (sinks := heads.variant.sinks) is not None:
        out.mul_((totals - sinks.detach()[:, None]).sigmoid_().transpose(1, 2)[..., None])
    if heads.variant.gated:
        out.mul_(with_gates[:, :, 1::2].sigmoid())
    return out.reshape(count, -1).contiguous()


def attend_blocks(queries: torch.Tensor, blocks: Iterator[KeysAndValues], scale: float) -> torch.Tensor:
    """Attends on keys and values that come a block at a time, to bound their memory. All are [tokens, heads, size].

    The first block has the queries' own tokens, and the others their past. The result may be fp32.
    """

    def flash(block: KeysAndValues, causal: bool) -> tuple[torch.Tensor, torch.Tensor]:
        tensors, lengths = [each[None] for each in (queries, *block)], (len(queries), len(block[0]))
        out, totals = _aten._flash_attention_forward(*tensors, None, None, *lengths, 0.0, causal, False, scale=scale)[
            :2
        ]
        return out[0], totals[0].T[..., None]

    out, totals = flash(next(blocks), True)
    for more, more_totals in map(functools.partial(flash, causal=False), blocks):
        out = out.float().lerp_(more.float(), (more_totals - totals).sigmoid_())
        totals = torch.logaddexp(totals, more_totals)
    return out
