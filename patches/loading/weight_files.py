"""Find a checkpoint's settings and weight files ourselves.

transformers knows only config.json and its own file names, and no quantizer hook is told the repository, revision or
subfolder. So `_get_resolved_checkpoint_files` is wrapped, which also lets us name a damaged file before it is opened.
A file with a table may be too large to map, so `safe_open` is replaced by one that then reads instead.
"""

import functools
from typing import Any

from transformers import modeling_utils

from hf_exq.formats.index import index_tensors, open_safetensors
from hf_exq.loading.checks import check_depth
from hf_exq.loading.files.repository import Checkpoint, Repository
from hf_exq.loading.tables import is_table_key
from hf_exq.patches.loading.routing import current_gguf, current_load
from hf_exq.patching import Patcher

_READS = (
    "pretrained_model_name_or_path",
    "download_kwargs",
    "variant",
    "transformers_explicit_filename",
    "use_safetensors",
)


def install(patch: Patcher) -> None:
    stock = modeling_utils._get_resolved_checkpoint_files

    @functools.wraps(stock)
    def resolve(*args: Any, **kwargs: Any) -> Any:
        load = current_load.get()
        current_load.set(None)
        if load and (checkpoint := current_gguf.get()):
            load.quantizer.checkpoint = checkpoint
            return [], None  # transformers would take any file that it is given for a pickle.
        if load is None or kwargs["pretrained_model_name_or_path"] is None:
            return stock(*args, **kwargs)
        hub_options = dict(kwargs["download_kwargs"])
        if commit := hub_options.pop("commit_hash", None):  # transformers 5.17 pins the revision this way.
            hub_options["_commit_hash"] = commit
        repository = Repository(str(kwargs["pretrained_model_name_or_path"]), hub_options)
        settings = repository.settings(load.embedded_settings)
        if kwargs["variant"] or kwargs["transformers_explicit_filename"] or kwargs["use_safetensors"] is False:
            index = index_tensors(stock(*args, **kwargs)[0])  # The user has chosen the files.
        else:
            index = repository.weights(settings, safetensors_only=bool(kwargs["use_safetensors"]))
        load.quantizer.checkpoint = Checkpoint(repository.name, settings, index, hub_options)
        check_depth(load.quantizer.config, load.quantizer.checkpoint)
        # transformers may read a file whole, so it is not told of those that hold nothing but a table.
        needed = [info for key, info in index.items() if not is_table_key(key)] or index.values()
        return sorted({str(info.file) for info in needed}), None

    patch(modeling_utils, "_get_resolved_checkpoint_files", resolve, reads=_READS)
    patch.needs(modeling_utils, "safe_open")
    patch(modeling_utils, "safe_open", functools.partial(open_safetensors, opener=modeling_utils.safe_open))
