"""Describes a tokenizer in a file's metadata, and checks that llama.cpp will then give the same tokens.

A file cannot hold a tokenizer's rules, only the name of one that llama.cpp has. So each that might fit is built as
llama.cpp would build it, and tried on sample texts.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from gguf import GGUFValue, GGUFValueType, TokenType
from tokenizers import AddedToken, Tokenizer

from hf_exq.formats.gguf.tokenizer.generation import write_sampling
from hf_exq.formats.gguf.tokenizer.reading import build_backend
from hf_exq.formats.gguf.tokenizer.splitters import SPLITTERS, Splitter
from hf_exq.formats.gguf.tokenizer.vocabulary import (
    BYTE_LEVEL,
    GEMMA_4,
    OTHER_ENDS,
    PREFIX,
    ROLES,
    SENTENCEPIECE,
    SPACE,
    TEMPLATE,
    Vocabulary,
)
from hf_exq.log import warn_once

# A tokenizer that llama.cpp does not follow on these texts is refused.
_COMMON_TEXTS = (
    "Hello world", "The QUICK brown fox's den isn't far; they're sure we'll see it. I'M told YOU'VE won, 'tis true.",
    "parseHTTPResponse getElementById snake_case_name iPhone McDonald", "a 1 12 123 1234 12345 1234567 x86_64 3.14159",
    "def f(x):\n    if x >= 10:\n        return {'a': [1, 2]}  # note\n\n\n\tpass\r\n", "x  1   22\n 3\n\n4 \t5",
    "one  two   three     four \n \n\n  five   ", 'see https://a.org/b?c=d&e=f:\n/usr/bin //\n// "q" (p) $5 +-*/ `t`~|',
    "wait... what?!\n\nNo--really!!!\n", "caf\u00e9 na\u00efve \u00dcber stra\u00dfe \u00bfqu\u00e9? \u00bd \u00b2",
    "\u041f\u0440\u0438\u0432\u0435\u0442, \u043c\u0438\u0440 \u0645\u0631\u062d\u0628\u0627 \u0663\u0664",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002abc\u65e5\u672c\u8a9e\u3067\u3059123\u5e74 \ud55c\uad6d\uc5b4",
    "ok \U0001f642\U0001f680 \u2014 \u201cyes\u201d \u20ac9 \uff21\uff22 \ufb01n\u00a0x",
)  # fmt: skip
# On these, llama.cpp departs from several published tokenizers, whoever writes the file.
_RARE_TEXTS = {
    "a leading space": " one",
    "accents that are not composed": "cafe\u0301 A\u030a",
    "combining marks, as in Hindi or Thai": "\u0928\u092e\u0938\u094d\u0924\u0947 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35",
    "a capital outside ASCII within a word": "\u043c\u0438\u0440\u041c\u0438\u0440 \u00c9COLE d\u00c9j\u00e0",
}
_SAMPLED_TOKENS = 2048
_BYTE = re.compile("<0x[0-9A-F]{2}>")
# llama.cpp prints no control token, but must see these to parse Gemma 4's reasoning and tool calls.
_GEMMA_TAG = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')
_ELEMENT_TYPES = {str: GGUFValueType.STRING, int: GGUFValueType.INT32, float: GGUFValueType.FLOAT32}
_SCALAR_TYPES = {str: GGUFValueType.STRING, int: GGUFValueType.UINT32, bool: GGUFValueType.BOOL}


def _refusal(tokenizer: Any, problem: str) -> ValueError:
    name = f"The tokenizer of {tokenizer.name_or_path}" if tokenizer.name_or_path else "The tokenizer"
    return ValueError(f"{name} cannot be saved as GGUF: {problem}. Save the model in another format.")


def _merges_characters(model: dict[str, Any]) -> bool:
    """Whether a BPE model is SentencePiece's kind, and not a byte-level one."""
    return bool(model.get("byte_fallback")) and SPACE in model["vocab"]


def _check_size(tokenizer: Any, beyond: list[str], size: int) -> None:
    """Allows only added tokens that nothing uses to lie beyond the embedding, as Gemma 3 1B's image token does."""
    added, used = tokenizer.get_added_vocab(), f"{tokenizer.bos_token}{tokenizer.eos_token}{tokenizer.chat_template}"
    if needed := [text for text in beyond if text not in added or text in used]:
        raise ValueError(
            f"The tokenizer's {needed[0]!r} is not among the model's {size:,} tokens. Call resize_token_embeddings, "
            "or use the model's own tokenizer."
        )
    if beyond:
        warn_once(f"the GGUF file leaves out the tokenizer's {beyond[0]!r} and any other token that the model lacks.")


def _added_type(token: AddedToken, has_bytes: bool) -> TokenType:
    if has_bytes and _GEMMA_TAG.fullmatch(token.content):
        return TokenType.USER_DEFINED
    if token.special:
        return TokenType.CONTROL
    # llama.cpp prints a user's token as it is, and so would show the signs in Gemma's runs of spaces.
    return TokenType.NORMAL if has_bytes and SPACE in token.content else TokenType.USER_DEFINED


def _token_list(tokenizer: Any, size: int, has_bytes: bool) -> dict[str, Any]:
    """Lists a token for each row of the embedding, as llama.cpp requires."""
    texts = {at: text for text, at in tokenizer.get_vocab().items()}
    _check_size(tokenizer, [texts[at] for at in sorted(texts) if at >= size], size)
    tokens = [texts.get(at, f"[PAD{at}]") for at in range(size)]
    types = {at: _added_type(token, has_bytes) for at, token in tokenizer.added_tokens_decoder.items()}
    if has_bytes:
        types |= {at: TokenType.BYTE for at, text in enumerate(tokens) if _BYTE.fullmatch(text)}
        if tokenizer.unk_token_id != tokenizer.eos_token_id:
            types[tokenizer.unk_token_id] = TokenType.UNKNOWN
    listed = [int(types.get(at, TokenType.NORMAL if at in texts else TokenType.UNUSED)) for at in range(size)]
    return {f"{PREFIX}tokens": tokens, f"{PREFIX}token_type": listed}


def _framing(tokenizer: Any) -> dict[str, Any]:
    bare, framed = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    for start in ([], [tokenizer.bos_token_id]):
        for end in ([], [tokenizer.eos_token_id]):
            if framed == start + bare + end:
                return {f"{PREFIX}add_bos_token": bool(start), f"{PREFIX}add_eos_token": bool(end)}
    # GLM starts with two tokens, which its chat template also has.
    if not tokenizer.chat_template:
        raise _refusal(tokenizer, f"it frames a text as {tokenizer.decode(framed)!r}, and GGUF has only BOS and EOS")
    warn_once(f"llama.cpp will not frame a plain text as {tokenizer.decode(framed)!r}. Use the chat template there.")
    return {f"{PREFIX}add_bos_token": False, f"{PREFIX}add_eos_token": False}


def _special_ids(tokenizer: Any, tokens: dict[str, Any], *configs: Any) -> dict[str, Any]:
    ids = {name: getattr(tokenizer, f"{role}_token_id") for role, name in ROLES.items()}
    stated: Any = next((each.eos_token_id for each in configs if getattr(each, "eos_token_id", None) is not None), [])
    size = len(tokens[f"{PREFIX}tokens"])
    ends = [ids["eos"], *(stated if isinstance(stated, list | tuple) else [stated])]
    if not (ends := [at for at in dict.fromkeys(ends) if at is not None and 0 <= at < size]):
        raise ValueError("GGUF needs an end token. Set the tokenizer's eos_token.")
    ids["eos"] = ends[0]
    if ids["bos"] is None:  # llama.cpp would take token 11.
        starts = [getattr(each, "bos_token_id", None) for each in configs]
        ids["bos"] = next((at for at in starts if at is not None and 0 <= at < size), None)
    known = Vocabulary({f"{PREFIX}model": BYTE_LEVEL, **tokens}, "").end_ids()
    others = [at for at in ends[1:] if at not in known]
    if lost := others[len(OTHER_ENDS) :]:
        warn_once(f"GGUF has keys for three end tokens, so llama.cpp will not stop at {tokenizer.decode(lost)!r}.")
    ids |= zip(OTHER_ENDS, others, strict=False)
    metadata = {f"{PREFIX}{name}_token_id": at for name, at in ids.items() if at is not None and at < size}
    return metadata | ({f"{PREFIX}eos_token_ids": ends} if len(ends) > 1 else {})


def _templates(template: str | dict[str, str] | None) -> dict[str, Any]:
    given = template if isinstance(template, dict) else {"default": template}
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in given.items() if text}
    metadata: dict[str, Any] = {TEMPLATE: named.pop("default")} if "default" in named else {}
    if named:
        metadata |= {f"{TEMPLATE}s": list(named), **{f"{TEMPLATE}.{name}": text for name, text in named.items()}}
    return metadata


def _closest_splitter(backend: Tokenizer, takes_whole_words: bool) -> Splitter:
    """Compares words and not tokens, as a small vocabulary hides most cuts."""

    def words(splitter: Any, text: str) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]

    def distance(splitter: Splitter) -> tuple[int, int, bool]:
        built = splitter.build()
        common, rare = (
            sum(words(built, text) != words(backend.pre_tokenizer, text) for text in texts)
            for texts in (_COMMON_TEXTS, _RARE_TEXTS.values())
        )
        return common, rare, splitter.takes_whole_words != takes_whole_words

    return min(SPLITTERS, key=distance)


def _candidates(
    backend: Tokenizer, model: dict[str, Any], metadata: dict[str, Any], is_gemma_4: bool
) -> Iterator[dict]:
    """Yields the keys of each kind of tokenizer that might fit, the likeliest first."""
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    listed = {f"{PREFIX}merges": [" ".join(merge) for merge in merges]}
    if not _merges_characters(model):
        splitter = _closest_splitter(backend, bool(model.get("ignore_merges")))
        yield {f"{PREFIX}model": BYTE_LEVEL, f"{PREFIX}pre": splitter.names[0], **listed}
        return
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = {f"{PREFIX}scores": [-float(ranks.get(token, len(merges))) for token in metadata[f"{PREFIX}tokens"]]}
    adds_space = backend.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE)
    shared = {f"{PREFIX}add_space_prefix": adds_space, **scores}
    by_scores = {f"{PREFIX}model": SENTENCEPIECE, f"{PREFIX}pre": "default", **shared}
    by_merges = {f"{PREFIX}model": GEMMA_4, **shared, **listed}
    yield by_merges if is_gemma_4 else by_scores
    if not is_gemma_4 and metadata[f"{PREFIX}add_bos_token"]:  # With Gemma 4's kind, llama.cpp always adds BOS.
        yield by_merges


def _first_difference(own: Tokenizer, theirs: Tokenizer, texts: list[str]) -> str | None:
    pairs = zip(*(each.encode_batch_fast(texts, add_special_tokens=False) for each in (own, theirs)), strict=True)
    return next((text for text, (one, other) in zip(texts, pairs, strict=True) if one.ids != other.ids), None)


def _sampled_words(backend: Tokenizer) -> list[str]:
    """Texts made of the vocabulary's own words, which reach merges that the fixed texts do not."""
    size, added = backend.get_vocab_size(), backend.get_added_tokens_decoder()
    words = [backend.decode([at]) for at in range(0, size, max(1, size // _SAMPLED_TOKENS)) if at not in added]
    return [f"a {word.strip()}" for word in words if word.isascii() and word.strip().isalnum()]


def _warn_of_differences(own: Tokenizer, theirs: Tokenizer) -> None:
    added = [token.content for token in theirs.get_added_tokens_decoder().values() if token.special]
    cases = {name: [text] for name, text in _RARE_TEXTS.items()}
    cases["spaces beside a special token"] = [f"a{gap}{token}{gap}b" for token in added for gap in ("", " ", "\n")]
    if found := [name for name, texts in cases.items() if _first_difference(own, theirs, texts) is not None]:
        warn_once(f"llama.cpp will give other tokens than this tokenizer for texts with: {'; '.join(found)}.")


def _typed(value: Any) -> GGUFValue:
    if isinstance(value, list):
        return GGUFValue(value, GGUFValueType.ARRAY, _ELEMENT_TYPES[type(value[0]) if value else str])
    return GGUFValue(value, _SCALAR_TYPES[type(value)])


def write_tokenizer(tokenizer: Any, config: Any, generation_config: Any = None) -> dict[str, GGUFValue]:
    """Return the `tokenizer.*` and `general.sampling.*` keys, or raise if llama.cpp would tokenize differently."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise _refusal(tokenizer, f"it is a {type(tokenizer).__name__}, which has no tokenizer.json")
    described = backend.to_str()
    if (model := json.loads(described)["model"])["type"] != "BPE":
        raise _refusal(tokenizer, f"it is a {model['type']} model, and only BPE is written")
    own = Tokenizer.from_str(described)  # The caller's may be set to pad or truncate.
    own.no_padding()
    own.no_truncation()
    config = config.get_text_config()
    tokens = _token_list(tokenizer, config.vocab_size, _merges_characters(model))
    metadata = tokens | _special_ids(tokenizer, tokens, generation_config, config)
    metadata |= _framing(tokenizer) | _templates(tokenizer.chat_template)
    texts, differences = [*_COMMON_TEXTS, *_sampled_words(own)], []
    for rules in _candidates(own, model, metadata, config.model_type.startswith("gemma4")):
        theirs = build_backend(Vocabulary(rules | metadata, tokenizer.name_or_path))
        if (text := _first_difference(own, theirs, texts)) is None:
            _warn_of_differences(own, theirs)
            return {key: _typed(value) for key, value in (rules | metadata).items()} | write_sampling(generation_config)
        differences.append(text)
    raise _refusal(tokenizer, f"llama.cpp has no tokenizer like it, and would give other tokens for {differences[0]!a}")
