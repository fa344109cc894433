"""A decoder layer's forward over any number of tokens: our fusions around transformers' cache and attention."""

import sys
from typing import Any

import torch

from hf_exq.engine.layer import FusedLayer, require_kernel_dtype
from hf_exq.engine.projection import Batch
from hf_exq.nn.stock import Unsupported
from hf_exq.ops import library
from hf_exq.ops.attention import rope
from hf_exq.ops.linear import is_plain_inference
from hf_exq.ops.queue import Queue


def fused_forward(module: Any, hidden_states: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor | None:
    """The layer's output, or None if the stock forward has to run. `arguments` are that forward's others."""
    if not is_plain_inference(hidden_states) or not hidden_states.numel():
        return None
    kernels = library.find(hidden_states.device)
    if kernels is None:
        return None
    attention, options = module.self_attn, dict(arguments)
    mask, angles = options.pop("attention_mask", None), options.pop("position_embeddings", None)
    caches = [options.pop(name, None) for name in ("cache", "past_key_values")]
    cache = caches[1] if caches[0] is None else caches[0]
    try:
        require_kernel_dtype(kernels, hidden_states.dtype)
        layer = FusedLayer.of(module, Batch(len(hidden_states), hidden_states.dtype, hidden_states.device))
        if options.get("output_attentions", attention.config.output_attentions):
            raise Unsupported("attention weights were asked for")
        _require_shapes(hidden_states, angles, layer)
    except Unsupported as reason:
        reason.report()
        return None

    batch, length, size = hidden_states.shape
    heads, queue = layer.heads, Queue(kernels)
    source = sys.modules[type(attention).__module__]
    interface = source.ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, source.eager_attention_forward
    )
    cache_options = {"kwargs": options} if "cache" in arguments else {}  # as each transformers release passes them
    window = {} if heads.window is None else {"sliding_window": heads.window}

    def attend(qkv: torch.Tensor) -> torch.Tensor:
        cos, sin = (values.contiguous() for values in angles)
        rope(queue, qkv, heads, cos, sin)
        all_heads = qkv.view(batch, length, -1, heads.size).transpose(1, 2)
        queries, keys, values = all_heads.split([heads.query_heads, heads.kv_heads, heads.kv_heads], dim=1)
        if cache is not None:
            keys, values = cache.update(keys, values, attention.layer_idx, **cache_options)
        out, _ = interface(
            attention, queries, keys, values, mask, dropout=0.0, scaling=heads.score_scale, **window, **options
        )
        return out.reshape(batch * length, -1).contiguous()

    rows = hidden_states.contiguous().view(-1, size)
    return layer.run(queue, rows.clone() if rows.data_ptr() % 16 else rows, attend).view(batch, length, size)


def _require_shapes(hidden: torch.Tensor, angles: Any, layer: FusedLayer) -> None:
    if hidden.ndim != 3 or hidden.shape[2] != len(layer.attention_norm.weight) or angles is None:
        raise Unsupported("a decoder layer was called with unusual arguments")
    shapes = [(rows, hidden.shape[1], layer.heads.size) for rows in (1, len(hidden))]
    cos = angles[0]
    if cos.shape not in shapes or any(
        (v.shape, v.dtype, v.device) != (cos.shape, hidden.dtype, hidden.device) for v in angles
    ):
        raise Unsupported("the rotary embedding does not cover whole heads in the model's dtype")
