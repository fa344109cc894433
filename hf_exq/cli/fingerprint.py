"""A checksum of everything in a model's and an adapter's files that decides their answers.

It depends on the contents alone, so it survives a copy or a touch. Every byte of the weights counts, because training
may have changed only a few rows of an embedding.
"""

import hashlib
import json
from pathlib import Path

from hf_exq.cli.inputs import VOCABULARY_FILES, Inputs
from hf_exq.cli.sources import ADAPTER_WEIGHTS, adapter_weights
from hf_exq.disk.checksums import checksums
from hf_exq.formats.gguf.file import is_gguf
from hf_exq.formats.index import read_json
from hf_exq.formats.repository import SIDE_FILES
from hf_exq.loading.files.repository import Repository

_SETTINGS = (
    "config.json", "adapter_config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template.json", "preprocessor_config.json", "processor_config.json", *SIDE_FILES,
)  # fmt: skip
_DATA = (*VOCABULARY_FILES, "merges.txt", "chat_template.jinja", *ADAPTER_WEIGHTS)
# These keys say where and by what a file was saved, so they change when the same model is saved again.
_PROVENANCE = ("transformers_version", "peft_version", "_name_or_path", "name_or_path", "base_model_name_or_path")


def _settings(path: Path) -> object:
    settings = read_json(path)
    if not isinstance(settings, dict):
        return settings
    if isinstance(settings.get("target_modules"), list):  # PEFT writes this set in any order.
        settings["target_modules"].sort()
    return {name: value for name, value in settings.items() if name not in _PROVENANCE}


class Fingerprint:
    def __init__(self, inputs: Inputs) -> None:
        model = inputs.repository
        index = model.weights(model.settings(None), safetensors_only=False)
        self._files = sorted({tensor.file for tensor in index.values()})
        for repository in [model, *([Repository(inputs.adapter, {})] if inputs.adapter else ())]:
            self._files += filter(None, map(repository.fetch, (*_SETTINGS, *_DATA)))
        if inputs.adapter and is_gguf(weights := adapter_weights(inputs.adapter)):
            self._files.append(weights)
        self._times = self._read_times()
        self.last_change = max(self._times.values())  # in nanoseconds
        contents = [(path.name, (_settings if path.name in _SETTINGS else checksums)(path)) for path in self._files]
        templates = inputs.tokenizer.chat_template  # A tokenizer may keep more templates in a subfolder.
        self.digest = hashlib.sha256(json.dumps([contents, templates], sort_keys=True).encode()).hexdigest()

    def _read_times(self) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in self._files}

    def check_unchanged(self) -> None:
        if changed := [path for path, time in self._read_times().items() if time != self._times[path]]:
            raise ValueError(f"{changed[0]} changed while the model loaded. Run the command again once it is written.")
