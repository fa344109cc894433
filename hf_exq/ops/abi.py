"""The structs of csrc/exq.h, which documents their fields."""

import ctypes
from typing import Any

import torch

from hf_exq.ops.layout import DTYPES

DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

_pointer, _int32, _int64, _float = ctypes.c_void_p, ctypes.c_int32, ctypes.c_int64, ctypes.c_float


def _struct(name: str, *runs: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in runs for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


Queue = _struct("ExqQueue", (_pointer, "stream graph"), (_int32, "overlap"))
Weight = _struct("ExqWeight", (_pointer, "records bias"), (_int32, "outputs first_tile first_output"))
Weights = _struct(
    "ExqWeights",
    (_int32, "tiles stages bits span scale_dtype has_zeros scale_row_bytes code_bytes tile_bytes stage_bytes"),
    (Weight * 3, "parts"),
)
Slice = _struct(
    "ExqSlice",
    (_pointer, "a b"),
    (ctypes.c_uint64, "rows"),
    (_int32, "b_stride first_rank ranks dtype"),
    (_float, "scale"),
)
_AdaptedPart = _struct("", (_pointer, "output_scale"), (_int32, "first_slice slices"), (Slice, "whole"))
LowRank = _struct(
    "ExqLowRank",
    (_pointer, "slices values"),
    (_AdaptedPart * 3, "parts"),
    (_int32, "slice_count pieces shrinking_blocks tag"),
)
Shrink = _struct(
    "ExqShrink",
    (LowRank, "low_rank"),
    (_pointer, "x norm"),
    (_int64, "x_stride rows"),
    (_int32, "most_rows inputs dtype"),
    (_float, "norm_eps"),
)
Matmul = _struct(
    "ExqMatmul",
    (_pointer, "x norm out residual"),
    (_int64, "x_stride out_stride rows"),
    (_int32, "inputs dtype gated"),
    (_float, "norm_eps"),
    (_int32, "block_rows blocks warps depth splits shared_bytes grid"),
    (Weights, "weights"),
    (_pointer, "partials"),
    (LowRank, "low_rank"),
)
Dequantize = _struct("ExqDequantize", (Weights, "weights"), (_pointer, "out"), (_int32, "first count dtype"))
Gather = _struct(
    "ExqGather",
    (_pointer, "x out order norm"),
    (_int64, "x_stride rows"),
    (_int32, "inputs columns dtype"),
    (_float, "norm_eps"),
)
Gate = _struct("ExqGate", (_pointer, "x out"), (_int64, "rows"), (_int32, "width dtype"))
Heads = _struct(
    "ExqHeads",
    (_pointer, "qkv query_norm key_norm"),
    (_int64, "rows"),
    (_int32, "query_heads kv_heads head_size dtype"),
    (_float, "norm_eps"),
)
Rope = _struct("ExqRope", (Heads, "heads"), (_pointer, "cos sin"), (_int64, "angle_rows"))
Attention = _struct(
    "ExqAttention",
    (Heads, "heads"),
    (_pointer, "out cache cursors frequencies partials arrivals"),
    (_int32, "window splits"),
    (_float, "score_scale rope_scale"),
    (_int32, "cache_bits"),
    (_pointer * 2, "upcoming"),
    (_int64, "upcoming_bytes"),
)
Sample = _struct(
    "ExqSample",
    (_pointer, "scores noise candidates tokens failed"),
    (_int64, "scores_stride"),
    (_int32, "rows vocabulary top_k"),
    (_float, "dropped_mass"),
)

KERNELS = {
    "exq_matmul_narrow": Matmul,
    "exq_matmul_tiled": Matmul,
    "exq_matmul_hopper": Matmul,
    "exq_lora_shrink": Shrink,
    "exq_lora_expand": Matmul,
    "exq_dequantize": Dequantize,
    "exq_gather": Gather,
    "exq_gate": Gate,
    "exq_rope": Rope,
    "exq_attention": Attention,
    "exq_attention_quantized": Attention,
    "exq_argmax": Sample,
    "exq_sample": Sample,
}
