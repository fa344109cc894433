"""Turn a user's lists, arrays and dataset rows into texts and chats."""

import json
from collections.abc import Iterable, Mapping, Set, Sized
from typing import Any

Chat = list[dict[str, Any]]  # messages, each with a role and a string as its content
Document = str | Chat

COLUMNS = ("text", "messages")
_EXAMPLE = '{"role": "user", "content": "Hello"}'
MOST_TOKENS = 1 << 19  # Their activations stay in host memory: 24 GB for an 8B model.
MOST_CHARACTERS = 8 * MOST_TOKENS
TOO_MUCH = (
    f"Calibration takes at most {MOST_TOKENS:,} tokens and {MOST_CHARACTERS:,} characters. 32,768 tokens are enough."
)


def _is_sequence(value: object) -> bool:
    """Whether the value is a list, an array or a dataset's column. A table does not count: it iterates otherwise."""
    if isinstance(value, str | bytes | Mapping | Set) or hasattr(value, "columns") or getattr(value, "ndim", 1) == 0:
        return False
    return isinstance(value, Sized) and hasattr(value, "__getitem__")


def _is_missing(value: object) -> bool:
    """Whether the value is None, or the NaN that pandas has for an empty cell."""
    return value is None or (isinstance(value, float) and value != value)


def _text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{where} has half of a character, {text[error.start]!a}. Remove it.") from None
    return str(text)


def _message(message: Any, where: str) -> dict[str, Any]:
    fields = message if isinstance(message, Mapping) else {}
    if not (isinstance(fields.get("role"), str) and fields.keys() & {"content", "tool_calls"}):
        raise ValueError(
            f"{where} has a message without a role and content, {message!r:.60}. Each must be like {_EXAMPLE}."
        )
    content: Any = "" if message.get("content") is None else message["content"]
    if _is_sequence(content) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"{where} has a message that is not text alone, {content!r:.60}. Leave out the other parts.")
    # A dataset gives every message the fields of all the others, as None, and templates test for their presence.
    return {key: value for key, value in message.items() if value is not None} | {"content": _text(content, where)}


def _parse_chat(text: str, where: str) -> Any:
    """Parses a chat that a table's cell holds as JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} has messages that are not JSON ({error}). Export them as lists in .jsonl.") from None


def matching_columns(names: Iterable[object], column: str | None) -> list[Any]:
    """Returns the column names that could hold the documents, ignoring case and surrounding space."""
    wanted = COLUMNS if column is None else (column.strip().casefold(),)
    return [name for name in names if str(name).strip().casefold() in wanted]


def column_error(where: str, names: Iterable[object], column: str | None, remedy: str) -> ValueError:
    if len(found := matching_columns(names, column)) > 1:
        return ValueError(f"{where} has {' and '.join(map(repr, found))}, so its column is ambiguous. {remedy}")
    wanted = " or ".join(map(repr, COLUMNS if column is None else [column]))
    return ValueError(f"{where} has no column {wanted}, only {', '.join(map(repr, names)) or 'nothing':.200}. {remedy}")


def to_document(value: Any, where: str, remedy: str, column: str | None = None) -> Document:
    """Converts a text, a chat, or a row that holds one. A missing value gives an empty text."""
    if hasattr(value, "as_py"):  # This is an Arrow scalar.
        value = value.as_py()
    if isinstance(value, Mapping):
        names = matching_columns(value, column)
        filled = [name for name in names if not _is_missing(value[name])]
        if not names or len(filled) > 1:
            raise column_error(where, value, column, remedy)
        value = value[filled[0]] if filled else None
        if isinstance(value, str) and value.strip() and matching_columns(filled, "messages"):
            value = _parse_chat(value, where)
    if _is_missing(value):
        return ""
    if isinstance(value, str):
        return _text(value, where)
    if not _is_sequence(value):
        raise ValueError(f"{where} must be a text or a list of messages, not {value!r:.60}.")
    return [_message(message, where) for message in value]


def is_blank(document: Document) -> bool:
    return not (document.strip() if isinstance(document, str) else document)


def characters(document: Document) -> int:
    if isinstance(document, str):
        return len(document)
    return sum(len(str(value)) for message in document for value in message.values())


def within_limit(documents: Iterable[Document], name: str) -> list[Document]:
    """Returns the documents that are not blank. It raises on reaching the limit, without reading the rest."""
    kept, total = [], 0
    for document in documents:
        if (total := total + max(characters(document), 1)) > MOST_CHARACTERS:
            raise ValueError(f"{name} has too much text. {TOO_MUCH}")
        if not is_blank(document):
            kept.append(document)
    return kept


def calibration_documents(given: Any) -> list[Document]:
    """Checks what `calibration=` was given, and returns it as a plain list of documents."""
    if not _is_sequence(given):
        raise ValueError(
            'calibration must be "self", "quick", "thorough", None or a sequence of texts or chats, '
            f"such as one column of a dataset, not {given!r:.60}."
        )
    remedy = "Pass one column. A single chat goes in a list of its own."
    entries = (to_document(value, f"calibration[{index}]", remedy) for index, value in enumerate(given))
    if not (documents := within_limit(entries, "calibration")):
        raise ValueError('calibration has no text. Give some, or use calibration="self".')
    return documents
