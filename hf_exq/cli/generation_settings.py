"""Reads the generation settings that the commands use and save, and adds every token that ends the model's turn."""

from typing import Any

from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from hf_exq.corpus.tokens import end_of_turn
from hf_exq.formats.gguf.tokenizer import read_generation_config
from hf_exq.formats.index import read_json, read_json_object
from hf_exq.loading.files.gguf import GgufRepository
from hf_exq.loading.files.repository import Repository

Settings = dict[str, Any]


def _listed(tokens: Any) -> list[Any]:
    return [] if tokens is None else list(tokens) if isinstance(tokens, list | tuple) else [tokens]


def _public(config: GenerationConfig) -> Settings:
    return {name: value for name, value in config.to_diff_dict().items() if not name.startswith("_")}


def _read_file(repository: Repository) -> Settings | None:
    """Reads and checks generation_config.json. transformers would ignore a broken one, and so lose its end tokens."""
    if isinstance(repository, GgufRepository):
        return _public(read_generation_config(repository.file))
    if (path := repository.fetch(GENERATION_CONFIG_NAME)) is None:
        return None
    settings = read_json_object(path)
    try:
        if not all(type(token) is int for token in _listed(settings.get("eos_token_id"))):
            raise ValueError("eos_token_id must be a token's number, or a list of those")
        GenerationConfig.from_dict(dict(settings))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} has a wrong setting ({error}). Correct it.") from None
    return settings


def _from_model_config(repository: Repository) -> Settings:
    """Returns the settings that transformers uses for a model with no generation_config.json."""
    path = repository.fetch(CONFIG_NAME)
    return _public(GenerationConfig.from_model_config(read_json(path) if path else {}))


def _named_elsewhere(config: Any, tokenizer: Any) -> list[int | None]:
    """Returns the end tokens that the tokenizer, its chat template and config.json name."""
    configs = (config, config.get_text_config(decoder=True))
    declared = [token for each in configs for token in _listed(getattr(each, "eos_token_id", None))]
    # Only added tokens count, as a config's default may be an ordinary word in this vocabulary.
    added = tokenizer.added_tokens_decoder
    return [tokenizer.eos_token_id, end_of_turn(tokenizer), *(token for token in declared if token in added)]


def read_generation(model: Repository, adapter: str | None, config: Any, tokenizer: Any) -> Settings | None:
    """Returns the model's settings overridden by the adapter's, with the end tokens from every source.

    None means that there is no generation_config.json, and that transformers' own choice needs no change.
    """
    own, adapters = _read_file(model), adapter and _read_file(Repository(adapter, {}))
    if tokenizer is None:
        return own
    settings = _from_model_config(model) if own is None else own
    named = _named_elsewhere(config, tokenizer)
    if adapter is None:  # A tokenizer can have tokens that the model lacks, unless an adapter adds them.
        vocabulary = getattr(config.get_text_config(decoder=True), "vocab_size", len(tokenizer))
        named = [token for token in named if token is not None and token < vocabulary]
    known = _listed(settings.get("eos_token_id"))
    ends = dict.fromkeys([*known, *_listed((adapters or {}).get("eos_token_id")), *named])
    changes = dict(adapters or {})
    if (all_ends := [token for token in ends if token is not None]) != known or "eos_token_id" in changes:
        changes["eos_token_id"] = all_ends or None
    return settings | changes if changes else own
