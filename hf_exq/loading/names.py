"""From the names in a checkpoint to the names in the model, by transformers' own rules."""

from collections.abc import Iterable, Mapping
from typing import Any

from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key


class Names:
    """Where transformers would load each of a checkpoint's `keys`."""

    def __init__(self, keys: Iterable[str], transforms: list[Any], state: Mapping[str, Any], prefix: str) -> None:
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        targets = {pattern: each.target_patterns for each in converters for pattern in each.source_patterns}
        self.renamed: dict[str, str] = {}  # the model's name to the checkpoint's, for tensors loaded as they are
        self.converted: dict[str, str] = {}  # likewise, for those that transformers splits, merges or permutes
        self.targets: dict[str, str] = {}  # each key's name, whether or not the model has it
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            self.targets[key] = name
            if pattern is None:
                self.renamed[name] = key
            else:
                self.converted |= {name.replace(targets[pattern][0], target): key for target in targets[pattern]}

    def __contains__(self, name: str) -> bool:
        return name in self.renamed or name in self.converted


def saved_names(modules: Iterable[str], transforms: list[Any]) -> dict[str, str]:
    """Each module's name in saved files, where transformers undoes the renamings that it used when loading."""
    undo = [
        each.reverse_transform() for each in transforms[::-1] if isinstance(each, WeightRenaming) and each.was_used()
    ]
    keys = {name: rename_source_key(f"{name}.qweight", undo, [], reverse=True)[0] for name in modules}
    return {name: key.removesuffix(".qweight") for name, key in keys.items()}
