"""Selects the layers of a dense model that get quantized."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from hf_exq import upstream

# Rounding a router changes which experts run, and saves next to nothing.
ROUTERS = frozenset({"gate", "router", "shared_expert_gate"})
# Qwen4's mixes of streams, indexer and n-gram layer gate or select what all other layers read. Its producers leave them
# dense, and so other engines expect that.
_DENSE_PARTS = re.compile(r"Qwen4\w*(GatedResidual|QSAIndexer|PLELayer)")
_RESCALED_BY_RWKV = (".attention.output", ".feed_forward.value")


def nested_configs(config: Any) -> Iterator[Any]:
    """Yield a model's config, and those of all its parts."""
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from nested_configs(part)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module computes x @ weight.T + bias and nothing else, so that a QuantLinear can stand in."""
    kind = type(module)
    return kind.forward is nn.Linear.forward or kind is Conv1D or kind.__name__ == "FalconLinear"


def features(module: Any) -> tuple[int, int]:
    """Return the numbers of inputs and outputs of a module with a 2-D weight."""
    rows, columns = module.weight.shape
    return (rows, columns) if isinstance(module, Conv1D) else (columns, rows)


def is_written_to(model: Any, name: str) -> bool:
    """Whether the model's forward changes this layer's weight."""
    return name.endswith(_RESCALED_BY_RWKV) and getattr(model.config, "rescale_every", 0) > 0


def tied_parameters(model: Any) -> set[str]:
    return {name for pair in model.all_tied_weights_keys.items() for name in pair}


def tied_modules(model: Any) -> set[str]:
    return {name.rpartition(".")[0] for name in tied_parameters(model)}


def block_linears(model: Any) -> list[str]:
    """List the linear layers in the language model's repeated blocks, leaving out heads, routers, gates and towers.

    If that finds none, as in a speech encoder, the blocks of all the model's parts count.
    """
    text_config = type(model.config.get_text_config())
    tied = tied_parameters(model)

    def walk(parent: nn.Module, prefix: str, wanted: bool, in_block: bool, anywhere: bool) -> Iterator[str]:
        if hasattr(getattr(parent, "config", None), "model_type"):
            wanted = anywhere or type(parent.config) is text_config
        in_block = wanted and (in_block or isinstance(parent, nn.ModuleList))
        for name, child in parent.named_children():
            if name in ROUTERS or _DENSE_PARTS.fullmatch(type(child).__name__):
                continue
            if not is_plain_linear(child):
                yield from walk(child, f"{prefix}{name}.", wanted, in_block, anywhere)
            elif in_block and f"{prefix}{name}.weight" not in tied and all(features(child)):
                yield prefix + name

    names = list(walk(model, "", False, False, False)) or list(walk(model, "", False, False, True))
    fp32 = list(upstream.fp32_module_patterns(model) or ())
    return [name for name in names if should_convert_module(name, fp32)]


def excluded_modules(
    modules: Iterable[tuple[str, nn.Module]], patterns: list[str] | None, keys: Mapping[str, str]
) -> tuple[set[str], list[str]]:
    """Return the modules that `patterns` name, with their submodules, and the patterns that match nothing.

    A pattern may also match a module's name in the checkpoint. `keys` maps each parameter to its key there.
    """
    if not patterns:
        return set(), []
    members: dict[str, set[str]] = {}
    for name, module in modules:
        own = (f"{name}.{parameter}" for parameter, _ in module.named_parameters(recurse=False))
        for alias in (name, *(keys[each].rpartition(".")[0] for each in own if each in keys)):
            parts = alias.split(".")
            for end in range(len(parts)):
                members.setdefault(".".join(parts[: end + 1]), set()).add(name)
    matches = {pattern: _matches(members, pattern) for pattern in patterns}
    excluded = {name for each in matches.values() for match in each for name in members[match]}
    return excluded, [pattern for pattern, each in matches.items() if not each]


def _matches(names: Collection[str], pattern: str) -> list[str]:
    if "." in pattern and pattern in names:
        return [pattern]
    return [name for name in names if name and not should_convert_module(name, [pattern])]
