"""The call through which inference runs any mixer."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.engine.step.context import Step
from hf_exq.ops import rowwise
from hf_exq.ops.rowwise import Norm

SharedQkv = dict[int | None, torch.Tensor]  # For each window, the qkv whose keys and values later layers reuse.


class Place(NamedTuple):
    """Where a mixer stands in the model."""

    layer: int
    shared: SharedQkv
    upcoming: Sequence[torch.Tensor]  # the two weights that are read next, or none; a mixer may prefetch them


@functools.singledispatch
def run_mixer(mixer: Any, step: Step, place: Place, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    """Returns the mixer's result for norm(x), before its `output` projection. Each kind registers its function."""
    raise TypeError(f"No function runs a {type(mixer).__name__}.")


def normed_once(step: Step, x: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, Norm | None]:
    """Applies the norm for several matmuls. For one row, each applies it at no cost."""
    return (x, norm) if norm is None or len(x) == 1 else (rowwise.rms_norm(step.queue, x, norm), None)
