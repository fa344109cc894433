"""Checks the tokenizer's keys in a file's metadata, and fills in what llama.cpp assumes where they are silent."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from hf_exq.formats.errors import CheckpointError, unsupported

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
BYTE_LEVEL, SENTENCEPIECE, GEMMA_4 = "gpt2", "llama", "gemma4"  # the values of `tokenizer.ggml.model`
SPACE = "\u2581"  # SentencePiece's sign for a space
USE_THE_ORIGINAL = "Load the tokenizer from the repository of the model that the file was made from"
# transformers' name for each special token, and the file's, which has always misspelt one.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
OTHER_ENDS = ("eot", "eom")
_DEFAULT_IDS = {SENTENCEPIECE: {"unknown": 0, "bos": 1, "eos": 2}}
# A file has keys for only three end tokens, so llama.cpp knows the others by their text.
_END_TEXTS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|return|>", "<|call|>",
    "<|flush|>", "<|calls|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "</s>",
    "<EOT>", "_<EOT>", "[EOT]", "[EOS]", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>",
)  # fmt: skip
_INFILL_END_TEXTS = ("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>")


class Vocabulary:
    """The tokenizer's part of the metadata of the file `source`."""

    def __init__(self, metadata: Mapping[str, Any], source: str) -> None:
        self.metadata, self.source = metadata, source
        self.model = self.value(f"{PREFIX}model", str, "none")
        if self.model in ("none", "no_vocab"):
            raise CheckpointError(f"{source} holds no tokenizer. {USE_THE_ORIGINAL}.")

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.source} has a damaged tokenizer: {problem}. {USE_THE_ORIGINAL}.")

    def unsupported(self, what: str) -> CheckpointError:
        return unsupported(self.source, what, USE_THE_ORIGINAL)

    def value(self, key: str, kind: type, default: Any = None) -> Any:
        if key in self.metadata and type(self.metadata[key]) is not kind:
            raise self.damaged(f"{key} is {self.metadata[key]!r:.40}, not of type {kind.__name__}")
        return self.metadata.get(key, default)

    def array(self, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        if (values := self.value(PREFIX + name, list, default)) is None:
            raise self.damaged(f"{PREFIX}{name} is missing")
        if values and type(values[0]) is not kind:  # An array's elements have one type.
            raise self.damaged(f"{PREFIX}{name} holds {values[0]!r:.40}, which is not of type {kind.__name__}")
        return values

    def for_each_token(self, name: str, default: float) -> list[Any]:
        count = len(self.tokens)
        if len(values := self.array(name, type(default), [default] * count)) < count:
            raise self.damaged(f"{PREFIX}{name} has {len(values):,} entries for {count:,} tokens")
        return values[:count]

    @functools.cached_property
    def tokens(self) -> list[str]:
        if not (tokens := self.array("tokens", str)):
            raise self.damaged(f"{PREFIX}tokens is empty")
        return [token or f"[EMPTY_{at}]" for at, token in enumerate(tokens)]

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        if len(ids) < len(self.tokens):
            raise self.damaged(f"it has the token {Counter(self.tokens).most_common(1)[0][0]!r:.40} twice")
        return ids

    @functools.cached_property
    def types(self) -> list[int]:
        return self.for_each_token("token_type", int(TokenType.NORMAL))

    def special_id(self, name: str) -> int | None:
        """The id under `tokenizer.ggml.NAME_token_id`. Some converters write 2**32 - 1 to say that there is none."""
        given = (self.value(f"{PREFIX}{name}_token_id", int), _DEFAULT_IDS.get(self.model, {}).get(name))
        return next((at for at in given if at is not None and 0 <= at < len(self.tokens)), None)

    def end_texts(self) -> list[str]:
        """The tokens that llama.cpp takes for ends by their text, whatever their type."""
        found = [text for text in _END_TEXTS if text in self.ids]
        closes_messages = {"<|return|>", "<|call|>"} <= {*found} or {"<|flush|>", "<|calls|>"} <= {*found}
        not_ends = {"<|end|>": closes_messages, "</s>": "<|tool_response>" in found}
        return [text for text in found if not not_ends.get(text)]

    def end_ids(self) -> list[int]:
        """The tokens that end an answer, starting with EOS."""
        stated = [self.special_id(name) for name in ("eos", *OTHER_ENDS, "fim_pad", "fim_rep", "fim_sep")]
        listed = [at for at in self.array("eos_token_ids", int, []) if 0 <= at < len(self.tokens)]
        named = [self.ids[text] for text in (*self.end_texts(), *_INFILL_END_TEXTS) if text in self.ids]
        # In Qwen and Gemma 3, "</s>" is an HTML tag, and must not cut an answer short.
        named = [at for at in named if self.tokens[at] != "</s>" or self.types[at] == TokenType.CONTROL]
        return [at for at in dict.fromkeys((*stated, *listed, *named)) if at is not None]

    def chat_template(self) -> str | dict[str, str] | None:
        """The template, or if there are several, each by its name."""
        keys = [key for key in self.metadata if key.startswith(f"{TEMPLATE}.")]
        named = {key.removeprefix(f"{TEMPLATE}."): self.value(key, str) for key in keys}
        # transformers saves a template in a file of its name.
        if odd := [name for name in named if not name.replace("_", "").isalnum()]:
            raise self.damaged(f"a chat template has the name {odd[0]!r:.40}")
        default = self.value(TEMPLATE, str) or None
        return named | {"default": default} if named and default else named or default
