"""Replace the model in a folder so that, wherever the process stops, nothing loads that is neither old nor new.

A model is several files, and no system swaps those in one step. So the new ones are written to a hidden folder inside,
while the old model stays whole. Then config.json becomes a notice on which loading fails, the files are renamed into
place, and the new config.json goes last.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    ADAPTER_WEIGHTS_NAME,
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
)

from hf_exq.disk.locks import locked_folder
from hf_exq.disk.publishing import publish, sync
from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.index import index_checkpoint, read_json
from hf_exq.formats.readers.registry import packed_module_of
from hf_exq.formats.repository import (
    SIDE_FILES,
    UNFINISHED_SAVE,
    choose_weights,
    embedded_settings,
    find_settings,
    is_weight_file,
    side_settings,
)

_STAGING = ".hf-exq-save-"
_SHARD = re.compile(r"-\d+-of-\d+(?=\.)")


def _contents(path: Path) -> dict[str, Any]:
    """Reads a config that is about to be replaced. A missing or broken one gives an empty dict."""
    with contextlib.suppress(CheckpointError, FileNotFoundError):
        if isinstance(contents := read_json(path), dict):
            return contents
    return {}


def old_config(folder: Path) -> dict[str, Any]:
    return _contents(folder / CONFIG_NAME)


def staging_folders(folder: Path) -> list[Path]:
    return [path for path in folder.glob(f"{_STAGING}*") if path.is_dir()]


def _packed_files(folder: Path) -> set[str]:
    """Returns the names of the weight files of the quantized checkpoint in `folder`."""
    with contextlib.suppress(CheckpointError):
        if settings := find_settings(old_config(folder), [folder / name for name in SIDE_FILES]):
            entry = choose_weights(os.listdir(folder), settings, str(folder))
            index = index_checkpoint(folder / entry)
            if any(map(packed_module_of, index)):
                return {entry} | {info.file.name for info in index.values() if info.file.parent == folder}
    return set()


def _superseded(folder: Path, new: set[str], variant: str | None) -> list[str]:
    """Lists the old model's files that no new one overwrites. A reader could load them in place of the new ones."""
    names = set(os.listdir(folder))
    if CONFIG_NAME not in new:  # An adapter is being saved.
        forms = {ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME}
        return sorted(forms & names - new) if forms & new else []
    if variant:
        own = {f"model.{variant}.safetensors", f"model.safetensors.index.{variant}.json"}
        return sorted(name for name in names - new if _SHARD.sub("", name) in own)
    old = {name for name in names if _SHARD.sub("", name) in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)}
    for name in names.intersection(SIDE_FILES):
        with contextlib.suppress(CheckpointError):
            if side_settings(folder / name) is None:
                continue
        old.add(name)
    old.update(_packed_files(folder), old_config(folder).get(UNFINISHED_SAVE, {}).get("superseded", ()))
    return sorted(old & names - new)


def _check_variant(folder: Path, staging: Path, replaced: set[str]) -> None:
    """Raises if another variant in the folder needs other quantization settings, since they share config.json."""
    old, new = (embedded_settings(old_config(each)) for each in (folder, staging))
    others = sorted(filter(is_weight_file, set(os.listdir(folder)) - replaced))
    if others and old != new:
        raise ValueError(
            f"{folder} also holds {others[0]}, which would share config.json with this variant but needs other "
            "quantization settings. Save the variant to a folder of its own."
        )


def _notice(folder: Path, staging: Path, config: str, superseded: list[str]) -> dict[str, Any]:
    """Returns a config on which transformers, PEFT and other engines all fail, saying how to finish the save."""
    deletion = f"delete what is left of {', '.join(superseded)} there, then " if superseded else ""
    message = (
        f"A save to {folder} was interrupted while its files were being renamed. The new model is intact. To finish "
        f"the save, {deletion}move every file in its subfolder {staging.name} up into it, {config} last."
    )
    record = {UNFINISHED_SAVE: {"message": message, "staging": staging.name, "superseded": superseded}}
    if config == ADAPTER_CONFIG_NAME:
        return record | {"peft_type": message}
    refusals = {"transformers_weights": message, "quantization_config": {"quant_method": message}}
    return read_json(staging / config) | refusals | record


def _commit(folder: Path, staging: Path, variant: str | None) -> None:
    new = set(os.listdir(staging))
    config = CONFIG_NAME if CONFIG_NAME in new else ADAPTER_CONFIG_NAME
    superseded = _superseded(folder, new, variant)
    if variant and config == CONFIG_NAME:
        _check_variant(folder, staging, new.union(superseded))
    notice = _notice(folder, staging, config, superseded)
    (staging / UNFINISHED_SAVE).write_text(json.dumps(notice, indent=2))
    sync(*staging.iterdir(), staging)
    (staging / UNFINISHED_SAVE).replace(folder / config)
    try:
        sync(folder)
        for name in superseded:
            (folder / name).unlink()
        for name in sorted(new - {config}):
            (staging / name).replace(folder / name)
        sync(folder)
        (staging / config).replace(folder / config)
    except BaseException as error:
        error.add_note(notice[UNFINISHED_SAVE]["message"])
        raise
    sync(folder)


def _remove_leftovers(folder: Path) -> None:
    """Removes the staging folders, except one that a notice points to, which holds part of the only model."""
    notices = (_contents(folder / name).get(UNFINISHED_SAVE, {}) for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME))
    needed = {notice.get("staging") for notice in notices}
    for path in staging_folders(folder):
        if path.name not in needed:
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _staging_in(folder: Path) -> Iterator[Path]:
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. Give save_pretrained a folder.")
    with locked_folder(folder):
        _remove_leftovers(folder)
        staging = folder / f"{_STAGING}{uuid.uuid4().hex[:8]}"
        try:
            staging.mkdir()
            yield staging
        finally:
            _remove_leftovers(folder)


@contextlib.contextmanager
def replacing_model(folder: Path, variant: str | None = None) -> Iterator[Path]:
    """Yields an empty folder for a model's or an adapter's files, and moves them into `folder` on success."""
    with _staging_in(folder) as staging:
        yield staging
        if any(staging.iterdir()):  # Of several ranks, only one writes files.
            _commit(folder, staging, variant)


@contextlib.contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """As `replacing_model`, for a model that is one file and so needs no notice. The largest file moves first."""
    with _staging_in(folder) as staging:
        yield staging
        for path in sorted(staging.iterdir(), key=lambda path: -path.stat().st_size):
            publish(path, folder / path.name)
