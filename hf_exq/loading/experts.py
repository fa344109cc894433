"""Give a mixture of experts one linear layer for each expert's projection, so that each can be quantized."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers.core_model_loading import WeightConverter

from hf_exq.formats.dialects import packed_module_of
from hf_exq.formats.errors import CheckpointError
from hf_exq.loading.names import Names
from hf_exq.loading.repository import Checkpoint
from hf_exq.loading.selection import excluded_modules
from hf_exq.log import warn_once
from hf_exq.nn.experts import Expert, Experts

_PROJECTIONS = {"gate_proj": ("gate_proj", "up_proj", "down_proj"), "w1": ("w1", "w3", "w2")}
_PER_EXPERT = re.compile(r"\.experts\.(?:0|\*)\.(gate_proj|w1)\.")
STACKS = ("gate_up_proj", "down_proj")


class TensorSlice(NamedTuple):
    """A dense weight in the checkpoint: a whole tensor, or one expert's rows of a stack."""

    key: str
    rows: Any = ...


def _is_plain(stack: Any) -> bool:
    """Whether stacked experts compute what `Experts` does. Models that gate otherwise define their own method."""
    gating = getattr(stack, "_apply_gate", None)
    return (
        getattr(gating, "__module__", None) == "transformers.integrations.moe"
        and {name for name, _ in stack.named_parameters()} == set(STACKS)
        and stack.is_concatenated
        and not stack.is_transposed
        and not getattr(stack, "has_post_expert_norm", False)
    )


def _unstacked(stack: Any, names: tuple[str, ...]) -> Experts:
    count, hidden, inner = stack.down_proj.shape
    sizes = ((hidden, inner), (hidden, inner), (inner, hidden))

    def expert() -> Expert:
        projections = [nn.Linear(*size, bias=False, device="meta", dtype=stack.down_proj.dtype) for size in sizes]
        return Expert(names, projections, stack.act_fn)

    return Experts(expert() for _ in range(count))


def _parts(name: str, stack: Any, names: tuple[str, ...], sources: Names) -> Iterator[tuple[str, TensorSlice]]:
    count, _, inner = stack.down_proj.shape
    gate_up, down = (sources.renamed[f"{name}.{suffix}"] for suffix in STACKS)
    for expert in range(count):
        parts = (
            TensorSlice(gate_up, (expert, slice(inner))),
            TensorSlice(gate_up, (expert, slice(inner, None))),
            TensorSlice(down, expert),
        )
        yield from zip((f"{name}.{expert}.{projection}" for projection in names), parts, strict=True)


def _stacks_experts(transform: Any) -> bool:
    targets = tuple(f"experts.{suffix}" for suffix in STACKS)
    return isinstance(transform, WeightConverter) and transform.target_patterns[0].endswith(targets)


def unstack_experts(
    model: Any, checkpoint: Checkpoint, transforms: list[Any], skipped: list[str] | None
) -> tuple[list[Any], dict[str, TensorSlice]]:
    """Returns the transforms that still apply, and each new layer's weight if the checkpoint is stacked too.

    Experts of which none will be quantized are left as transformers has them.
    """
    stacks = {
        name: module
        for name, module in model.named_modules()
        if name.endswith(".experts") and any(parameter.ndim == 3 for parameter in module.parameters(recurse=False))
    }
    if not stacks:
        return transforms, {}
    per_expert = next(filter(None, map(_PER_EXPERT.search, checkpoint.index)), None)
    sources = Names(checkpoint.index, transforms, model.state_dict(), model.base_model_prefix)
    packed = list(filter(packed_module_of, checkpoint.index)) if checkpoint.settings else []
    if packed:
        if not any(".experts." in key for key in packed):
            return transforms, {}
    else:
        # A pattern that names one expert in the checkpoint does not name its stack.
        whole = {name: re.sub(r"(?<=\.experts\.).*", "", key) for name, key in sources.converted.items()}
        if stacks.keys() <= excluded_modules(model, skipped, whole | sources.renamed)[0]:
            return transforms, {}

    def is_stored_as_it_is(name: str) -> bool:
        key = sources.renamed.get(name)
        return key is not None and checkpoint.index[key].shape == model.get_parameter(name).shape

    is_divided = any(len(each.target_patterns) > 1 for each in transforms if _stacks_experts(each))  # among mixtures
    is_readable = per_expert or all(is_stored_as_it_is(f"{name}.{suffix}") for name in stacks for suffix in STACKS)
    if is_divided or not is_readable or not all(map(_is_plain, stacks.values())):
        warn_once(f"the experts of {type(model).__name__} have a layout that is not quantized, so they stay dense.")
        return transforms, {}

    usual = (_PER_EXPERT.search(f".{each.source_patterns[0]}") for each in transforms if _stacks_experts(each))
    naming = per_expert or next(filter(None, usual), None)
    names = _PROJECTIONS[naming[1] if naming else "gate_proj"]
    parts: dict[str, TensorSlice] = {}
    for name, stack in stacks.items():
        if not per_expert:
            parts.update(_parts(name, stack, names, sources))
        elif len(stack.down_proj) > len(checkpoint.index):
            raise CheckpointError(
                f"{checkpoint.name}: config.json gives {name} {len(stack.down_proj)} experts, but the weights have "
                f"only {len(checkpoint.index)} tensors. Correct config.json."
            )
        model.set_submodule(name, _unstacked(stack, names))
    return [transform for transform in transforms if not _stacks_experts(transform)], parts
