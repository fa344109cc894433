"""Picking tokens from fp32 scores whose columns are adjacent."""

import torch

from hf_exq.ops import abi
from hf_exq.ops.queue import Queue

MAX_TOP_K = 1024


def argmax(queue: Queue, scores: torch.Tensor) -> torch.Tensor:
    rows, vocabulary = scores.shape
    tokens = queue.empty("tokens", (rows,), torch.int64)
    sizes = {"scores_stride": scores.stride(0), "rows": rows, "vocabulary": vocabulary}
    queue.run("exq_argmax", abi.Sample(scores=scores.data_ptr(), tokens=tokens.data_ptr(), **sizes))
    return tokens


def sample(queue: Queue, scores: torch.Tensor, top_k: int, top_p: float, failed: torch.Tensor) -> torch.Tensor:
    """Top-k, then top-p. Sets the int32 `failed` if a row has no distribution to draw from."""
    rows, vocabulary = scores.shape
    # The very numbers that torch.multinomial would draw.
    noise = queue.empty("noise", (rows, vocabulary), torch.float32).exponential_()
    candidates = queue.empty("candidates", (rows, vocabulary), torch.int64)
    tokens = queue.empty("tokens", (rows,), torch.int64)
    arguments = abi.Sample(
        scores=scores.data_ptr(),
        noise=noise.data_ptr(),
        candidates=candidates.data_ptr(),
        tokens=tokens.data_ptr(),
        failed=failed.data_ptr(),
        scores_stride=scores.stride(0),
        rows=rows,
        vocabulary=vocabulary,
        top_k=top_k,
        dropped_mass=1 - top_p,
    )
    queue.run("exq_sample", arguments)
    return tokens
