"""Decide what a save must keep of the folder that it replaces, or refuse it before anything changes.

The folder is judged by its tensors' names, not by its path, so a link to the model's source or a copy of it counts too.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_exq.engine.speculation.prediction_layer import is_dense, map_tensors
from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.index import index_tensors
from hf_exq.formats.module import TensorInfo
from hf_exq.formats.readers.registry import packed_module_of
from hf_exq.formats.repository import is_weight_file
from hf_exq.log import warn_once
from hf_exq.saving.source import source_of
from hf_exq.saving.staging import old_config, staging_folders


def _stored(folder: Path, keys: Collection[str]) -> dict[str, TensorInfo]:
    """Finds which of `keys` the folder's weight files hold, counting the files of an interrupted save."""
    if not keys:
        return {}
    paths = [path for each in (folder, *staging_folders(folder)) for path in each.iterdir()]
    files = [path for path in paths if is_weight_file(path.name) and path.suffix != ".json"]
    found: dict[str, TensorInfo] = {}
    for path in sorted(files, key=lambda path: (path.suffix == ".safetensors", path.name)):
        with contextlib.suppress(CheckpointError):  # A damaged file may be replaced.
            found |= {key: info for key, info in index_tensors([path]).items() if key in keys}
    return found


def _listing(keys: Collection[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more tensors" if len(keys) > 1 else "")


def _refusal(model: Any, folder: Path, keys: Collection[str]) -> ValueError:
    return ValueError(
        f"Saving to {folder} would lose {_listing(keys)}, which this {type(model).__name__} did not load. "
        "Save to another folder."
    )


def _has_same_architecture(model: Any, folder: Path) -> bool:
    """Whether the new config.json would still describe the folder's unloaded towers and layers."""
    old = old_config(folder)
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    old_depth = (old.get("text_config") or old).get("num_hidden_layers", depth)
    return old.get("architectures") == [type(model).__name__] and old_depth == depth


def check_holds_no_adapter(folder: Path) -> None:
    if os.path.lexists(folder / ADAPTER_CONFIG_NAME):
        raise ValueError(
            f"{folder} holds an adapter, which from_pretrained would apply on top of a model that is saved there. "
            "Save the model to another folder."
        )


def tensors_to_keep(model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """Returns the folder's tensors that the model did not load. Raises if the new checkpoint cannot hold one."""
    check_holds_no_adapter(folder)
    if (source := source_of(model)) is None:
        return {}
    unloaded = source.unloaded - source.prediction_tensors.keys()
    stored = _stored(folder, unloaded)
    fit = (key in source.standalone and not packed_module_of(key) and is_dense(info) for key, info in stored.items())
    if stored and not (all(fit) and _has_same_architecture(model, folder)):
        raise _refusal(model, folder, stored)
    if left_out := unloaded - stored.keys():
        warn_once(f"the saved model lacks {_listing(left_out)} of its source, which were not loaded.")
    return map_tensors(stored)


def check_kept(model: Any, staging: Path, keys: Collection[str]) -> None:
    """Raises if one of `keys` was not written, since transformers renames and drops tensors as it saves."""
    if any(staging.iterdir()) and (lost := set(keys) - _stored(staging, keys).keys()):
        raise _refusal(model, staging.parent, lost)
