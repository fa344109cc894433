"""Opens the adapters of a folder for the model's process.

Each is read from a private copy. A mapped file that its writer truncates would end the process, and a copy that was
made while nothing changed is one whole version.
"""

import contextlib
import itertools
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel, load_peft_weights
from safetensors.torch import save_file

from hf_exq.disk.scratch import scratch_folder
from hf_exq.engine.model.outer import body_of
from hf_exq.nn.adapter_fit import PREFIX, check_applied
from hf_exq.nn.stock import Unsupported
from hf_exq.patches.adapters.gguf.loading import convert_to_peft
from hf_exq.patches.adapters.gguf.sources import find_gguf_adapter
from hf_exq.patches.adapters.loading.files import AdapterFiles, read_config
from hf_exq.scheduler.adapters.loader import Factors
from hf_exq.scheduler.adapters.slots import Linear
from hf_exq.scheduler.jobs import StoredAdapter
from hf_exq.serve.adapters import factors, folders
from hf_exq.serve.adapters.sharing import SharedModel, check_config

COPY_TRIES = 3


class _Copy(NamedTuple):
    adapter: StoredAdapter
    folder: Path
    config: Any
    tensors: dict[str, torch.Tensor]  # by the model's names
    has_others: bool  # whether the file also has copies of the model's tensors


def _copy_files(asked: StoredAdapter, to: Path) -> StoredAdapter:
    """Copies the config and the weights of the adapter's present version, and returns that."""
    for _ in range(COPY_TRIES):
        if (adapter := folders.find_adapter(asked.root, asked.name)) is None:
            raise ValueError(f"The adapter {asked.name!r} was removed before it could be loaded.")
        present = [name for name, *_ in adapter.version]
        shutil.rmtree(to, ignore_errors=True)
        to.mkdir()
        weights = [each for each in folders.WEIGHTS if each in present][:1]
        with contextlib.suppress(FileNotFoundError):
            for name in (folders.CONFIG, *weights) if folders.CONFIG in present else (folders.GGUF,):
                shutil.copyfile(adapter.folder / name, to / name)
            if folders.version_of(asked.root, asked.name) == adapter.version:
                return adapter
    raise folders.StillChanging(asked.name)


class FolderStore:
    """An `AdapterStore` for a model, which may have adapters already."""

    def __init__(self, model: Any) -> None:
        self._shared, self._peft = SharedModel(model), model if isinstance(model, PeftModel) else None
        self._dtype, self._changing = model.dtype, threading.Lock()
        self._keys = (f"stored{number}" for number in itertools.count())
        self._loaded: tuple[str, StoredAdapter] | None = None
        base = self._shared.base
        language = {body_of(base), base.get_output_embeddings()}
        self._language = tuple(f"{name}." for name, module in base.named_modules() if module in language)

    @contextlib.contextmanager
    def _opened(self, asked: StoredAdapter) -> Iterator[_Copy]:
        """Yields a checked copy."""
        with scratch_folder() as scratch:
            try:
                adapter = _copy_files(asked, folder := scratch / asked.name)
                if in_gguf := find_gguf_adapter(folder, {}):
                    with self._changing:
                        convert_to_peft(in_gguf, self._shared.base, folder)
                check_config(asked.name, config := read_config(folder / folders.CONFIG))
                AdapterFiles(folder, {}).check(has_config=False)
                state = load_peft_weights(str(folder), "cpu")
                with self._changing:
                    names = self._shared.names_of(config, state)
                tensors = self._shared.own_tensors(asked.name, config, state, names)
                factors.check_values(tensors, self._dtype)
                yield _Copy(adapter, folder, config, tensors, len(tensors) < len(state))
            except (folders.StillChanging, torch.OutOfMemoryError):
                raise
            except Exception as error:  # A config can make PEFT raise anything.
                kind = OSError if isinstance(error, OSError) else ValueError
                raise kind(folders.describe_failure(asked.name, error, scratch, asked.root)) from None

    def read(self, adapter: StoredAdapter, linears: Sequence[Linear]) -> Factors:
        with self._opened(adapter) as (adapter, _, config, tensors, _):
            placed = [key for key in tensors if key.partition(".lora_")[0] in self._shared.modules]
            tower = {key for key in placed if not key.startswith(self._language)}
            try:
                factors.require_plain(config)
                check_applied(placed, tensors)
                own = {key: each for key, each in tensors.items() if key not in tower}
                return Factors(adapter, factors.terms_of(config, own, linears, self._dtype), None, bool(tower))
            except Unsupported as reason:
                return Factors(adapter, [], str(reason))

    def load(self, adapter: StoredAdapter) -> tuple[Any, str, StoredAdapter]:
        if self._loaded is None or self._loaded[1] != adapter:
            with self._opened(adapter) as copy, self._changing:
                key, weights = next(self._keys), copy.folder / folders.WEIGHTS[0]
                if copy.has_others:  # PEFT would write them over the model's own, which may be more precise.
                    weights.unlink(missing_ok=True)
                    save_file({PREFIX + name: each.clone() for name, each in copy.tensors.items()}, weights)
                if self._peft is not None and self._loaded:
                    self._peft.delete_adapter(self._loaded[0])
                    self._loaded = None
                if self._peft is None:
                    self._peft = PeftModel.from_pretrained(self._shared.base, str(copy.folder), key)
                else:
                    # PEFT looks up the active adapters' configs, also when the load has failed.
                    self._peft.active_adapter = next(iter(self._peft.peft_config), key)
                    self._peft.base_model.active_adapter = key
                    self._peft.load_adapter(str(copy.folder), key)
                self._loaded = key, copy.adapter
        return self._peft, *self._loaded
