"""What torch's CUDA attention operators compute, for the CPU. Only a GPU shows that they really do."""

import torch


def _attend(queries, keys, values, scale, visible=None):
    """[batch, heads, tokens, size]"""
    keys, values = (each.float().repeat_interleave(queries.shape[1] // keys.shape[1], 1) for each in (keys, values))
    scores = queries.float() @ keys.mT * scale
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ values).to(queries.dtype), scores.logsumexp(-1)


def _flash_attention_forward(
    queries, keys, values, _, __, rows, columns, dropout, causal, debug, *, scale, window_size_left=None, **more
):
    behind = torch.arange(columns - rows, columns)[:, None] - torch.arange(columns)
    visible = (behind >= 0) & (behind <= (columns if window_size_left is None else window_size_left))
    out, totals = _attend(*(each.transpose(1, 2) for each in (queries, keys, values)), scale, visible)
    return out.transpose(1, 2).contiguous(), totals


def _scaled_dot_product_cudnn_attention(queries, keys, values, bias, with_totals, *, is_causal, scale):
    visible = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril() if is_causal else None
    out, totals = _attend(queries, keys, values, scale, visible)
    return out, totals[..., None]
