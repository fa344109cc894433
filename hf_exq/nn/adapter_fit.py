"""Whether an adapter's tensors fit a model, and the error that says where they do not."""

import re
from collections.abc import Collection, Iterable, Sequence

from torch import nn

from hf_exq.log import warn_once
from hf_exq.nn.linear import QuantLinear

Mismatch = tuple[str, Sequence[int], Sequence[int]]  # a tensor's name, its shape in the adapter and in the model


def _first(names: Collection[str]) -> str:
    name = min(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(6), name))
    return name.removeprefix("base_model.model.")


def _others(names: Collection[str]) -> str:
    return f" (and {len(names) - 1} more)" if len(names) > 1 else ""


def _is_copy_of_quantized_weight(model: nn.Module, key: str) -> bool:
    """PEFT saves a targeted or resized output head whole, beside the adapter."""
    path, _, tensor = key.rpartition(".")
    try:
        return tensor == "weight" and isinstance(model.get_submodule(path), QuantLinear)
    except AttributeError:
        return False


def check_shapes(mismatches: Iterable[Mismatch]) -> None:
    shapes = {name.removeprefix("base_model.model."): (list(own), list(needed)) for name, own, needed in mismatches}
    if shapes:
        name = _first(shapes)
        raise ValueError(
            f"The adapter does not fit this model: {name} has the shape {shapes[name][0]} in the adapter and "
            f"{shapes[name][1]} in the model{_others(shapes)}. Load it on the model it was trained on. If it was "
            "trained with added tokens, call resize_token_embeddings first."
        )


def check_names(model: nn.Module, unexpected: Collection[str], missing: Collection[str]) -> None:
    copies = {key for key in unexpected if _is_copy_of_quantized_weight(model, key)}
    # After a resize, PEFT writes a saved module a second time under this name.
    if unexpected := [key for key in unexpected if key not in copies and ".modules_to_save." not in key]:
        raise ValueError(
            f"The adapter does not fit this model, which has no place for its {_first(unexpected)}"
            f"{_others(unexpected)}. Load it on the model it was trained on."
        )
    if missing:
        raise ValueError(
            f"The adapter does not fit this model: its config calls for {_first(missing)}{_others(missing)}, which "
            "its weights lack. It was made for another model, or saved incompletely."
        )
    if copies:
        warn_once(f"the adapter's dense copy of {_first(copies)} is not used: that layer keeps its quantized weight.")
