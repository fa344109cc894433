"""Reads and checks all that a command needs besides the weights, so that mistakes are refused at once."""

import os
from dataclasses import dataclass
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME

from hf_exq.build.cards import why_unused
from hf_exq.calibration.texts import open_tokenizer
from hf_exq.cli.generation_settings import read_generation
from hf_exq.cli.model_class import choose_class
from hf_exq.cli.sources import find_model, read_adapter_config
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.formats.gguf.tokenizer import read_tokenizer
from hf_exq.formats.index import read_json_object
from hf_exq.loading.files.gguf import GgufRepository
from hf_exq.loading.files.repository import Repository
from hf_exq.log import warn_once
from hf_exq.scheduler.context import context_length

VOCABULARY_FILES = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "sentencepiece.bpe.model",
    "tekken.json",
)  # fmt: skip


@dataclass(frozen=True)
class Inputs:
    name: str  # the model's name, or the base's if the user named only an adapter
    adapter: str | None
    dtype: str
    config: Any
    model_class: Any
    loading_class: Any
    generation: dict[str, Any] | None  # the generation settings, as `read_generation` returns them
    tokenizer: Any  # None for a model that reads no text
    revision: str | None = None  # the base's revision, if the adapter pins one
    gguf: GgufFile | None = None  # the model's file, if `name` stands for a GGUF file

    @property
    def repository(self) -> Repository:
        options = {"revision": self.revision} if self.revision else {}
        return GgufRepository(self.name, options, self.gguf) if self.gguf else Repository(self.name, options)

    @property
    def context(self) -> int:
        return context_length(self.config)

    def tokenizer_with(self, adapter: str | None) -> Any:
        """Returns the tokenizer to use with another adapter, or with none."""
        return _read_tokenizer(self.repository, adapter, None if self.adapter else self.tokenizer)

    def room_after(self, length: int) -> int:
        """Returns the most tokens that can follow a prompt of this length."""
        if length == 0:
            raise ValueError("The prompt is empty.")
        if length >= self.context:
            problem = f"The prompt's {length:,} tokens fill the model's context of {self.context:,}"
            raise ValueError(f"{problem}. Shorten it.")
        return self.context - (1 if self.config.is_encoder_decoder else length)  # A decoder starts with one token.

    def check_reads_text(self, need: str) -> None:
        if self.tokenizer is None:
            raise ValueError(f"{need} needs a model that reads text, and {self.name} is a {self.model_class.__name__}.")

    def check_holds_no_adapter(self) -> None:
        """Refuses a model with an adapter beside it, which transformers would mix with another or save alone."""
        if self.repository.fetch(ADAPTER_CONFIG_NAME) is not None:
            raise ValueError(
                f"{self.name} holds an adapter beside the model. Move {ADAPTER_CONFIG_NAME} and the adapter's weights "
                "to a folder of their own, and name that as the adapter."
            )

    def check_generates(self, need: str, decoder_only: bool = False) -> None:
        kind = self.model_class
        is_writer = kind.can_generate() and kind.main_input_name == "input_ids"
        if not is_writer or (decoder_only and self.config.is_encoder_decoder):
            wanted = "a decoder-only language model" if decoder_only else "a model that writes text after text"
            raise ValueError(f"{need} needs {wanted}, and {self.name} is a {kind.__name__}.")


def _open_tokenizer(source: Repository) -> Any:
    if isinstance(source, GgufRepository):
        return read_tokenizer(source.file)
    problem = f"{source.name} has no usable tokenizer. Copy in the tokenizer files of the model it was made from."
    return open_tokenizer(source.name, problem, (ValueError,), **source.options)


def tokenizer_settings(adapter: Repository) -> dict[str, Any]:
    """Returns the chat template and end token of an adapter that was published without its vocabulary."""
    saved = read_json_object(path) if (path := adapter.fetch("tokenizer_config.json")) else {}
    template, end = saved.get("chat_template"), saved.get("eos_token")
    if path := adapter.fetch("chat_template.jinja"):
        template = path.read_text("utf-8")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    settings = {"chat_template": template, "eos_token": end.get("content") if isinstance(end, dict) else end}
    return {name: value for name, value in settings.items() if value}


def _read_tokenizer(model: Repository, adapter: str | None, models_own: Any = None) -> Any:
    """Returns the adapter's tokenizer, which has the tokens and template it was trained on, or else the model's."""
    if adapter is None:
        return _open_tokenizer(model) if models_own is None else models_own
    if any(map((source := Repository(adapter, {})).fetch, VOCABULARY_FILES)):
        return _open_tokenizer(source)
    if not (settings := tokenizer_settings(source)):
        return _read_tokenizer(model, None, models_own)
    tokenizer = _open_tokenizer(model)
    if "eos_token" in settings and settings["eos_token"] not in tokenizer.get_vocab():
        raise ValueError(
            f"{adapter} ends its answers with {settings['eos_token']!r}, a token that {model.name} lacks. "
            "Copy in the tokenizer.json that the adapter was trained with."
        )
    for name, value in (settings | {"name_or_path": adapter}).items():
        setattr(tokenizer, name, value)
    return tokenizer


def read_draft(name: str | None, target: Inputs) -> Inputs | None:
    if name is None:
        return None
    draft = read_inputs(name, None, target.dtype, generating=True)
    draft.check_generates("--draft", decoder_only=True)
    sizes = {each.config.get_text_config().vocab_size for each in (draft, target)}
    if len(sizes) > 1 or draft.tokenizer.get_vocab() != target.tokenizer.get_vocab():
        raise ValueError(f"--draft {name} has another vocabulary than {target.name}. Choose one of the same family.")
    return draft


def read_inputs(name: str, adapter: str | None = None, dtype: str = "auto", generating: bool = False) -> Inputs:
    """Reads a model's config, class, tokenizer and generation settings. An adapter's name stands for its base too."""
    model, config, adapter = find_model(name, adapter)
    if adapter is not None:
        read_adapter_config(adapter)
    model_class, loading_class = choose_class(model.name, config, generating)
    tokenizer = _read_tokenizer(model, adapter) if model_class.main_input_name == "input_ids" else None
    writes_text = tokenizer is not None and model_class.can_generate()
    generation = read_generation(model, adapter, config, tokenizer if writes_text else None)
    revision = model.hub_options.get("revision")
    if reason := why_unused():
        warn_once(f"this runs on the CPU, and the GPU is unused: {reason}")
    gguf = model.file if isinstance(model, GgufRepository) else None
    inputs = Inputs(
        model.name, adapter, dtype, config, model_class, loading_class, generation, tokenizer, revision, gguf
    )
    if adapter is not None and os.path.realpath(adapter) != os.path.realpath(model.name):
        inputs.check_holds_no_adapter()
    return inputs
