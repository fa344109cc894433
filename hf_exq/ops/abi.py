"""The structs of csrc/exq.h, which documents their fields."""

import ctypes
import re
from typing import Any

import torch

from hf_exq.build.cuda_build import SOURCES
from hf_exq.ops.layout import DTYPES

DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
CONSTANTS = {
    name: int(value) for name, value in re.findall(r"EXQ_(\w+) = (\d+)", (SOURCES / "exq.h").read_text("utf-8"))
}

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
Lora = _struct("ExqLora", (_pointer, "a b bias"), (_int32, "rank dtype"), (_float, "scale"))
Slice = _struct("ExqSlice", (ctypes.c_uint16, "slot"), (ctypes.c_int16, "first_rank"), (ctypes.c_uint32, "rows"))
_AdaptedPart = _struct("", (_pointer, "output_scale slots"), (_int32, "first_slice slices"), (Lora, "only"))
LowRank = _struct(
    "ExqLowRank",
    (_pointer, "values mix"),
    (_AdaptedPart * 3, "parts"),
    (_int32, "mix_slices slice_count pieces shrinking_blocks tag"),
)
Shrink = _struct(
    "ExqShrink",
    (LowRank, "low_rank"),
    (_pointer, "x norm"),
    (_int64, "x_stride rows"),
    (_int32, "row_splits inputs dtype"),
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
Token = _struct("ExqToken", (_int32, "table slot first position"))
Pages = _struct("ExqPages", (_pointer, "table"), (_int64, "offset"), (_int32, "table_stride page_shift bits"))
QueryTile = _struct("ExqQueryTile", (_int32, "row tokens slot table first end past split splits partial"))
Attention = _struct(
    "ExqAttention",
    (Heads, "heads"),
    (Pages, "pages"),
    (_pointer, "tokens frequencies out partials arrivals"),
    (_int32, "window splits"),
    (_float, "score_scale rope_scale"),
    (_pointer, "tiles tile_count"),
    (_pointer * 2, "upcoming"),
    (_int64, "upcoming_bytes"),
)
Transfer = _struct(
    "ExqTransfer",
    (Pages, "pages"),
    (_pointer, "sequences keys values"),
    (_int64, "row_bytes head_bytes column_bytes"),
    (_int32, "rows slot columns kv_heads head_size dtype direction"),
)
Sample = _struct(
    "ExqSample",
    (_pointer, "scores noise candidates tokens failed"),
    (_int64, "scores_stride"),
    (_int32, "rows vocabulary top_k"),
    (_float, "dropped_mass min_p"),
)

KERNELS = {
    "exq_matmul_narrow": Matmul,
    "exq_matmul_tiled": Matmul,
    "exq_matmul_hopper": Matmul,
    "exq_matmul_dense": Matmul,
    "exq_lora_shrink": Shrink,
    "exq_lora_expand": Matmul,
    "exq_dequantize": Dequantize,
    "exq_gather": Gather,
    "exq_gate": Gate,
    "exq_decode": Attention,
    "exq_decode_quantized": Attention,
    "exq_append": Attention,
    "exq_attend_tiles": Attention,
    "exq_transfer": Transfer,
    "exq_argmax": Sample,
    "exq_sample": Sample,
}
