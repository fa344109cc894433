"""What is served: a model, and its adapters under their names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hf_exq.scheduler.settings import token_set
from hf_exq.serve.errors import ApiError
from hf_exq.serve.prompts import Prompter


class Facts(NamedTuple):
    """Those that are known only once the model has loaded."""

    vocabulary: int
    settings: dict[str, Any]  # of its generation config
    end_tokens: frozenset[int]

    @classmethod
    def of(cls, model: Any) -> "Facts":
        vocabulary, config = model.config.get_text_config().vocab_size, model.generation_config
        return cls(vocabulary, config.to_dict(), token_set(config.eos_token_id, vocabulary))


class Entry(NamedTuple):
    prompter: Prompter
    adapter: str | None  # PEFT's name for it, where jobs have a choice


class Catalog(NamedTuple):
    entries: Mapping[str, Entry]  # the model itself first
    response_template: Any

    def find(self, name: str | None) -> tuple[str, Entry]:
        name = next(iter(self.entries)) if name is None else name
        if name not in self.entries:
            served = ", ".join(map(repr, self.entries))
            raise ApiError(f"This server is pinned to {served}, and has no {name!r}.", "model", code="model_not_found")
        return name, self.entries[name]
