"""Skips the work of Qwen4's indexer on texts so short that it selects every token.

In transformers 5.17 it loops over the tokens in Python, which would make a thorough calibration take hours.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from hf_exq.calibration.blocks import replaced_forwards


def _forward(
    indexer: Any, stock: Callable[..., Any], x: torch.Tensor, positions: Any, mask: torch.Tensor, cache: Any
) -> torch.Tensor:
    if cache is not None or x.shape[1] > indexer.token_budget:
        return stock(x, positions, mask, cache)
    indexer.index_qk_proj(x)  # A merge may be recording what this layer reads.
    return mask.new_zeros(()) if mask.is_floating_point() else mask.new_ones(())


def quick_indexers(model: Any) -> contextlib.AbstractContextManager[None]:
    indexers = (each for each in model.modules() if type(each).__name__ == "Qwen4ExpTextQSAIndexer")
    looping = (each for each in indexers if hasattr(each, "block_topk"))
    return replaced_forwards({each: functools.partial(_forward, each, each.forward) for each in looping})
