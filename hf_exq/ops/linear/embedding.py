"""Looking up rows of a packed weight, as a `torch.library` op. The weight is frozen, so it has no gradient."""

import torch

from hf_exq.ops.launch import library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import DTYPES, KernelWeight, Layout
from hf_exq.ops.linear import matmul, reference
from hf_exq.ops.linear.checks import check_weight
from hf_exq.ops.linear.op import is_traced


def embedding(ids: torch.Tensor, weight: KernelWeight, dtype: torch.dtype) -> torch.Tensor:
    """Returns weight[ids], with each value rounded once from fp32 to `dtype`."""
    if is_traced(ids):
        return _embedding_op(ids, weight.records, weight.order, list(weight.layout), dtype)
    return _embedding(ids, weight, dtype)


def _check(ids: torch.Tensor, weight: KernelWeight) -> None:
    check_weight(weight)
    tokens, device = weight.layout.out_features, weight.records.device
    if ids.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"A QuantEmbedding got {ids.dtype} ids. Cast them to int64.")
    if ids.device != device:
        raise ValueError(f"A QuantEmbedding got ids on {ids.device}, but is on {device}. Move one of them with .to().")
    if ids.is_cpu and ids.numel():  # On a GPU, this check would wait for the device.
        low, high = map(int, ids.aminmax())
        if low < 0 or high >= tokens:
            raise IndexError(
                f"A QuantEmbedding of {tokens} tokens got the id {low if low < 0 else high}. Use the model's own "
                "tokenizer, or call resize_token_embeddings after adding tokens."
            )


def _embedding(ids: torch.Tensor, weight: KernelWeight, dtype: torch.dtype) -> torch.Tensor:
    _check(ids, weight)
    flat, shape = ids.reshape(-1).long().contiguous(), (*ids.shape, weight.layout.in_features)
    if not len(flat):
        return ids.new_empty(shape, dtype=dtype)
    native = dtype if dtype in DTYPES else torch.float32
    if kernels := library.find(ids.device):
        rows = matmul.embed(Queue(kernels), weight, flat, native)
    else:
        rows = reference.embed(weight, flat, native)
    return rows.view(shape).to(dtype).detach()  # Autograd would refuse to change a view of a leaf in place.


@torch.library.custom_op("hf_exq::embedding", mutates_args=())
def _embedding_op(
    ids: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], dtype: torch.dtype
) -> torch.Tensor:
    return _embedding(ids, KernelWeight(records, order, Layout(*layout)), dtype)


@_embedding_op.register_fake
def _(
    ids: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], dtype: torch.dtype
) -> torch.Tensor:
    return ids.new_empty((*ids.shape, Layout(*layout).in_features), dtype=dtype)
