"""Builds the server's catalog from the command line, and loads the model and adapters that it lists."""

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

from peft import PeftModel, load_peft_weights

from hf_exq import ExqConfig
from hf_exq.cli.generation_settings import read_generation
from hf_exq.cli.images import choose_template, open_processor
from hf_exq.cli.inputs import VOCABULARY_FILES, Inputs, tokenizer_settings
from hf_exq.cli.loading import load_draft, load_model
from hf_exq.cli.sources import adapter_weights, read_adapter_config
from hf_exq.corpus.tokens import taking_plain_turns
from hf_exq.formats.gguf.file import is_gguf
from hf_exq.loading.files.repository import Repository
from hf_exq.log import warn_once
from hf_exq.scheduler.jobs import Adapter, StoredAdapter
from hf_exq.serve.adapters.entries import FolderEntries
from hf_exq.serve.adapters.sharing import SharedModel, check_config
from hf_exq.serve.adapters.tokenizers import KnownTokenizer
from hf_exq.serve.catalog import Catalog, Entry
from hf_exq.serve.text.prompts import PromptMaker

_BARE = "default"  # PEFT's name for the adapter that was given without NAME=


class NamedAdapter(NamedTuple):
    name: str
    path: str
    key: str  # the name under which PEFT loads it, as PEFT's names cannot have dots


def split_adapters(arguments: list[str]) -> tuple[str | None, list[NamedAdapter]]:
    """Splits the --adapter arguments into the unnamed one and the named ones. An existing path may contain a "="."""
    bare, named = None, list[NamedAdapter]()
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if not equals or os.path.exists(argument):
            if bare is not None:
                raise ValueError(f"{bare} and {argument} both lack a name. Give one of them as --adapter NAME=PATH.")
            bare = argument
        elif not (name and path):
            raise ValueError(f"--adapter {argument} is neither a folder nor NAME=PATH.")
        else:
            path = os.path.expanduser(path)  # Shells do not expand a ~ after NAME=.
            named.append(NamedAdapter(name, path, f"adapter{len(named)}"))
    return bare, named


def check_adapters(name: str, bare: str | None, named: list[NamedAdapter], folder: Path | None = None) -> None:
    """Refuses duplicate names, and adapters that would change the shared model for the others."""
    names = [name, *(each.name for each in named)]
    if twice := next((each for each in names if names.count(each) > 1), None):
        raise ValueError(f"Two models would be called {twice!r}. Give each adapter a name of its own.")
    for path in filter(None, [bare, *(each.path for each in named)] if named or folder else ()):
        check_config(path, read_adapter_config(path))


def adapter_names(inputs: Inputs, name: str, named: list[NamedAdapter], folder: Path | None) -> dict[str, str]:
    """Maps PEFT's names of the adapters that the model loads with to the user's, if requests choose among any."""
    return ({_BARE: name} if (named or folder) and inputs.adapter else {}) | {each.key: each.name for each in named}


def load_served(
    inputs: Inputs, named: list[NamedAdapter], draft: Inputs | None, speculate: bool, **placement: Any
) -> tuple[Any, Any]:
    """Returns the model and the draft model, if any."""
    model = load_model(inputs, ExqConfig(speculate=speculate), **placement)
    shared = SharedModel(model)
    for _, path, key in named:
        if not is_gguf(weights := adapter_weights(path)):  # A GGUF adapter holds nothing but factors.
            config, state = read_adapter_config(path), load_peft_weights(str(weights.parent), "cpu")
            shared.own_tensors(path, config, state, shared.names_of(config, state))
        if isinstance(model, PeftModel):
            model.load_adapter(path, key)
        else:
            model = PeftModel.from_pretrained(model, path, key)
    return model, load_draft(draft)


def _opened_tokenizer(inputs: Inputs, path: str) -> Any:
    own = inputs.tokenizer_with(path)
    if own is not inputs.tokenizer and own.get_vocab() != inputs.tokenizer.get_vocab():
        raise ValueError(
            f"{path} has other tokens than the model, so it cannot be served beside it. "
            "Give it alone, as --adapter PATH."
        )
    return own


def _stored_tokenizer(inputs: Inputs, known: KnownTokenizer, adapter: StoredAdapter) -> Any:
    """Returns the model's tokenizer with the adapter's template, or the adapter's own if they differ in more."""
    folder, path = adapter.folder, str(adapter.folder)
    files = [file for name in VOCABULARY_FILES if (file := folder / name).is_file()]
    has_tokens = not files or (files[0].name == "tokenizer.json" and known.has_tokens_of(files[0]))
    if not (has_tokens and known.has_settings_of(folder)):
        warn_once(f"the adapter {adapter.name!r} has a tokenizer of its own, and opening that holds up all streams.")
        return _opened_tokenizer(inputs, path)
    own = copy.copy(known.tokenizer)
    if template := tokenizer_settings(Repository(path, {})).get("chat_template"):
        own.chat_template, own.name_or_path = template, path
    return own


def _adapter_entry(inputs: Inputs, base: PromptMaker, path: str, own: Any, adapter: Adapter) -> Entry:
    """`own` is the adapter's tokenizer."""
    tokenizer, template = base.tokenizer, taking_plain_turns(own, choose_template(own, base.processor, path))
    # Tokenizers are large, so the adapter shares the model's unless their special tokens differ. Those reach the
    # prompt, whether a template writes them or the tokenizer adds them.
    agrees = own.special_tokens_map == tokenizer.special_tokens_map and own.encode("") == tokenizer.encode("")
    settings = read_generation(inputs.repository, path, inputs.config, own)
    return Entry(base._replace(tokenizer=tokenizer if agrees else own, template=template), adapter, settings)


def _stored_entries(inputs: Inputs, base: PromptMaker, folder: Path) -> FolderEntries:
    known = KnownTokenizer(inputs.tokenizer_with(None), inputs.repository.fetch("tokenizer.json"))

    def new_entry(adapter: StoredAdapter) -> Entry:
        return _adapter_entry(inputs, base, str(adapter.folder), _stored_tokenizer(inputs, known, adapter), adapter)

    return FolderEntries(folder, new_entry)


def build_catalog(
    inputs: Inputs, name: str, named: list[NamedAdapter], folder: Path | None = None, tool_format: str | None = None
) -> Catalog:
    tokenizer = inputs.tokenizer
    try:
        processor = open_processor(inputs, "An image")
    except ValueError as error:
        processor = str(error)
    template = taking_plain_turns(tokenizer, choose_template(tokenizer, processor, inputs.adapter))
    prompt_maker = PromptMaker(tokenizer, template, processor, inputs.context, tool_format)
    entries = {name: Entry(prompt_maker, _BARE if (named or folder) and inputs.adapter else None)}
    for each in named:
        own = _opened_tokenizer(inputs, each.path)
        entries[each.name] = _adapter_entry(inputs, prompt_maker, each.path, own, each.key)
    stored = _stored_entries(inputs, prompt_maker, folder) if folder else None
    return Catalog(entries, stored)
