"""What torch's CUDA attention operators compute, for the CPU. Only a GPU shows that they really do."""

import torch


def _attend(queries, keys, values, scale, visible=None):
    """[batch, heads, tokens, size]"""
    keys, values = (each.float().repeat_interleave(queries.shape[1] // keys.shape[1], 1) for each in (keys, values))
    scores = queries.float() @ keys.mT * scale
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ values).to(queries.dtype), scores.logsumexp(-1)


def _visible(rows, columns, bounds, window):
    behind = torch.arange(columns - rows, columns)[:, None] - torch.arange(columns)
    visible = (behind >= 0) & (behind <= (columns if window is None else window))
    sequences = None if bounds is None else torch.arange(len(bounds) - 1).repeat_interleave(bounds.diff())
    return visible if bounds is None else visible & (sequences[:, None] == sequences)


def _flash_attention_forward(
    queries, keys, values, bounds, _, rows, columns, dropout, causal, debug, *, scale, window_size_left=None, **more
):
    """With the sequences' `bounds`, the tensors have no dimension for the batch."""
    tensors = [each.transpose(-3, -2).view(-1, *each.transpose(-3, -2).shape[-3:]) for each in (queries, keys, values)]
    visible = _visible(queries.shape[-3], keys.shape[-3], bounds, window_size_left) if causal else None
    assert queries.shape[-1] == keys.shape[-1] == values.shape[-1]
    assert bounds is None or (bounds.dtype == torch.int32 and rows == columns >= bounds.diff().max())
    out, totals = _attend(*tensors, scale, visible)
    return out.transpose(1, 2).contiguous().view(queries.shape), totals if bounds is None else totals[0], None, None


def _flash_attention_backward(
    grad, queries, keys, values, out, totals, bounds, *others, scale, window_size_left=None, **more
):
    """Like the kernel, it takes the softmax's totals and the output as they are given."""
    group = queries.shape[1] // keys.shape[1]
    grad, by_query, out = (each.float().transpose(0, 1) for each in (grad, queries, out))
    by_key, by_value = (each.float().transpose(0, 1).repeat_interleave(group, 0) for each in (keys, values))
    visible = _visible(len(queries), len(keys), bounds, window_size_left)
    weights = (by_query @ by_key.mT * scale - totals[..., None]).masked_fill(~visible, -torch.inf).exp()
    scores = weights * (grad @ by_value.mT - (grad * out).sum(2, keepdim=True)) * scale
    shared = [each.unflatten(0, (-1, group)).sum(1) for each in (scores.mT @ by_query, weights.mT @ grad)]
    return tuple(each.transpose(0, 1).contiguous().to(queries.dtype) for each in (scores @ by_key, *shared))


def _scaled_dot_product_cudnn_attention(queries, keys, values, bias, with_totals, *, is_causal, scale):
    visible = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril() if is_causal else None
    out, totals = _attend(queries, keys, values, scale, visible)
    return out, totals[..., None]
