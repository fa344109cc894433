"""Builds a tokenizer that gives llama.cpp's tokens, from a file's metadata alone."""

import math
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import TokenizersBackend

from hf_exq.formats.gguf.file import GgufFile
from hf_exq.formats.gguf.tokenizer import splitters
from hf_exq.formats.gguf.tokenizer.vocabulary import (
    BYTE_LEVEL,
    GEMMA_4,
    PREFIX,
    ROLES,
    SENTENCEPIECE,
    SPACE,
    Vocabulary,
)
from hf_exq.log import warn_once

Merges = list[tuple[str, str]]

_LONGEST_PIECE = 512  # SentencePiece's own limit, which also bounds the work of finding merges


def _listed_merges(vocabulary: Vocabulary) -> Merges:
    ids, cuts = vocabulary.ids, (merge.partition(" ") for merge in dict.fromkeys(vocabulary.array("merges", str)))
    return [(left, right) for left, _, right in cuts if left in ids and right in ids and left + right in ids]


def _scored_merges(vocabulary: Vocabulary) -> Merges:
    """SentencePiece joins the two neighbours that make the token of the highest score, so each cut is a merge."""
    ids, tokens, scores = vocabulary.ids, vocabulary.tokens, vocabulary.for_each_token("scores", 0.0)
    if not all(map(math.isfinite, scores)):
        raise vocabulary.damaged(f"{PREFIX}scores has a number that is not finite")
    pieces = [at for at, kind in enumerate(vocabulary.types) if kind != TokenType.BYTE]
    if len({scores[at] for at in pieces if vocabulary.types[at] == TokenType.NORMAL}) == 1:
        warn_once(
            f"{vocabulary.source} gives all tokens one score, so they merge in the order of their ids. "
            "That is usually the model's own order, but llama.cpp merges from the left."
        )
        scores = [-at for at in range(len(tokens))]
    ranked = []
    for at in pieces:
        token, cost = tokens[at], -scores[at]
        for cut in range(1, min(len(token), _LONGEST_PIECE)):
            if (left := token[:cut]) in ids and (right := token[cut:]) in ids:
                # Of equal scores the leftmost wins. Runs of spaces tie, and there the leftmost piece is the longest.
                ranked.append((cost, -cut, left, right))
    ranked.sort()
    return [merge[2:] for merge in ranked]


def _splitter(vocabulary: Vocabulary) -> splitters.Splitter:
    if (name := vocabulary.value(f"{PREFIX}pre", str) or "default") == "default":
        warn_once(
            f"{vocabulary.source} names no pre-tokenizer, so its tokens are llama.cpp's guess, which makes answers "
            "worse. Use a newer file, or the tokenizer of the model that it was made from."
        )
    if name not in splitters.BY_NAME:
        raise vocabulary.unsupported(f"the pre-tokenizer {name!r:.40} ({PREFIX}pre)")
    return splitters.BY_NAME[name]


def _byte_level(vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    splitter = _splitter(vocabulary)
    backend = Tokenizer(
        models.BPE(vocabulary.ids, _listed_merges(vocabulary), ignore_merges=splitter.takes_whole_words)
    )
    backend.pre_tokenizer, backend.decoder = splitter.build(), decoders.ByteLevel()
    return backend, vocabulary.value(f"{PREFIX}add_bos_token", bool, splitter.adds_start)


def _of_characters(vocabulary: Vocabulary, merges: Merges, adds_space: bool, **options: Any) -> Tokenizer:
    """A tokenizer that merges characters, and spells those that it lacks in bytes."""
    unknown = None if (at := vocabulary.special_id("unknown")) is None else vocabulary.tokens[at]
    backend = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True, **options))
    before = [normalizers.Prepend(SPACE)] if adds_space else []  # It also follows each special token.
    after = [decoders.Strip(" ", 1, 0)] if adds_space else []
    backend.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", SPACE)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *after]
    )
    return backend


def _sentencepiece(vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    adds_space = vocabulary.value(f"{PREFIX}add_space_prefix", bool, True)
    backend = _of_characters(vocabulary, _scored_merges(vocabulary), adds_space)
    return backend, vocabulary.value(f"{PREFIX}add_bos_token", bool, True)


def _gemma_4(vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    backend = _of_characters(vocabulary, _listed_merges(vocabulary), adds_space=False)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
    return backend, True  # The first files say that there is no BOS, which the model needs.


# Each gives the tokenizer without its added tokens, and whether a text starts with BOS.
_BUILDERS = {BYTE_LEVEL: _byte_level, SENTENCEPIECE: _sentencepiece, GEMMA_4: _gemma_4}


def _added_tokens(vocabulary: Vocabulary) -> list[AddedToken]:
    """The tokens that are found in a text before it is cut into words."""
    hidden = (TokenType.CONTROL, TokenType.UNKNOWN)
    found = {
        at: kind in hidden for at, kind in enumerate(vocabulary.types) if kind in (*hidden, TokenType.USER_DEFINED)
    }
    found = {vocabulary.ids[text]: False for text in vocabulary.end_texts()} | found
    found |= dict.fromkeys(found.keys() & vocabulary.end_ids(), True)
    # No key says that Phi-3's tokens swallow the spaces after them, so llama.cpp goes by the model's name.
    name = str(vocabulary.metadata.get("general.name")).lower()
    strips = "phi-3" in name or "phi3" in name
    texts = {vocabulary.tokens[at]: is_special for at, is_special in sorted(found.items())}
    keeping = ("<unk>", "<s>", "<|endoftext|>")
    return [
        AddedToken(text, special=is_special, normalized=False, rstrip=strips and text not in keeping)
        for text, is_special in texts.items()
    ]


def _framing(vocabulary: Vocabulary, adds_start: bool) -> processors.PostProcessor:
    """Puts BOS and EOS around a text, as the file asks."""
    adds = {"bos": adds_start, "eos": vocabulary.value(f"{PREFIX}add_eos_token", bool, False)}
    ids = {name: at for name in adds if adds[name] and (at := vocabulary.special_id(name)) is not None}
    first, second = (
        [f"{name}:{side}" for name in ("bos", text, "eos") if name in (text, *ids)]
        for side, text in enumerate(("$A", "$B"))
    )
    special = [{"id": name, "ids": [at], "tokens": [vocabulary.tokens[at]]} for name, at in ids.items()]
    return processors.TemplateProcessing(single=first, pair=first + second, special_tokens=special)


def build_backend(vocabulary: Vocabulary) -> Tokenizer:
    if vocabulary.model not in _BUILDERS:
        raise vocabulary.unsupported(f"tokenizers of the kind {vocabulary.model!r:.40} ({PREFIX}model)")
    backend, adds_start = _BUILDERS[vocabulary.model](vocabulary)
    backend.add_tokens(_added_tokens(vocabulary))
    backend.post_processor = _framing(vocabulary, adds_start)
    return backend


def read_tokenizer(file: GgufFile, **options: Any) -> TokenizersBackend:
    """Return the file's tokenizer, with its chat templates. `options` override its settings, as in transformers."""
    vocabulary = Vocabulary(file.metadata, file.name)
    backend = build_backend(vocabulary)
    ids = {role: vocabulary.special_id(name) for role, name in ROLES.items()}
    settings: dict[str, Any] = {f"{role}_token": vocabulary.tokens[at] for role, at in ids.items() if at is not None}
    settings |= {"chat_template": vocabulary.chat_template(), "clean_up_tokenization_spaces": False}
    if type(context := file.metadata.get(f"{file.metadata.get('general.architecture')}.context_length")) is int:
        settings["model_max_length"] = context
    if options.keys() & {"add_bos_token", "add_eos_token", "bos_token", "eos_token"}:
        # transformers then frames a text anew, by these two flags.
        framed = backend.encode("").ids
        adds_end = vocabulary.value(f"{PREFIX}add_eos_token", bool, False)
        settings |= {"add_bos_token": len(framed) > adds_end, "add_eos_token": adds_end}
    name = options.pop("name_or_path", file.name)  # Given a name, transformers would ask the Hub about it.
    # This is how its subclasses start. As `tokenizer_object`, the backend would be copied, which can take two seconds.
    tokenizer = TokenizersBackend.__new__(TokenizersBackend)
    tokenizer._tokenizer = backend
    TokenizersBackend.__init__(tokenizer, **settings | options)
    tokenizer.name_or_path = name
    return tokenizer
