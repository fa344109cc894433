"""Writes the Modelfile with which Ollama imports a GGUF file.

Ollama runs Go templates, not the file's Jinja. So the chat template is rendered around placeholders, and the text
between them is put into a Go template. All such text goes in as escaped constants, which neither parser can misread.
"""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hf_exq.corpus.tokens import render_chat
from hf_exq.log import warn_once

NAME = "Modelfile"
FIRST_LINE = "# Written by hf-exq. Remove this line to keep your edits when the model is saved here again.\n"
_SAMPLING = {
    "temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}  # fmt: skip
_PLACEHOLDER = "exqtext{}x"
_PLAIN_STOP = re.compile(r"[!#-~]+")  # A Modelfile has no escapes, so other stop texts are left to the file's own keys.


class _Gaps(NamedTuple):
    """The text that a chat template puts around the messages."""

    start: str  # before the first question, if there is no system prompt
    after_question: str
    after_answer: str
    end: str  # after the last question
    around_system: tuple[str, str] | None  # None if the template takes no system prompt


def _gaps(tokenizer: Any, roles: Sequence[str]) -> list[str] | None:
    """Return the texts before, between and after these messages, or None unless each is shown once and in order."""
    chat = [{"role": role, "content": _PLACEHOLDER.format(at)} for at, role in enumerate(roles)]
    with contextlib.suppress(Exception):  # A template is a program, and can raise anything.
        text = render_chat(tokenizer, chat, tokenize=False, add_generation_prompt=True)
        pieces = re.split(_PLACEHOLDER.format(r"(\d)"), text)
        if pieces[1::2] == [str(at) for at in range(len(roles))]:
            return pieces[::2]
    return None


def _find_gaps(tokenizer: Any) -> _Gaps | None:
    """Return None unless the same gaps explain chats of several lengths."""
    turn = ["user", "assistant"]
    if (found := _gaps(tokenizer, [*turn, "user"])) is None:
        return None
    start, *between, end = found
    with_system = _gaps(tokenizer, ["system", "user"])
    for turns in (0, 2):
        roles, rest = [*turn * turns, "user"], [*between * turns, end]
        if _gaps(tokenizer, roles) != [start, *rest]:
            return None
        if with_system and _gaps(tokenizer, ["system", *roles]) != [*with_system[:2], *rest]:
            return None
    return _Gaps(start, between[0], between[1], end, (with_system[0], with_system[1]) if with_system else None)


def _constant(text: str) -> str:
    """Return an action that prints `text`. It is ASCII, on one line, and holds no quote but its own two."""
    escaped = "".join(
        "\\n" if each == "\n" else each if " " <= each <= "~" and each not in '"\\' else f"\\U{ord(each):08x}"
        for each in text
    )
    return f'{{{{ "{escaped}" }}}}' if text else ""


def _go_template(gaps: _Gaps, start_token: str) -> str:
    """Ollama adds `start_token` itself. A last message of the assistant's is left open, to be continued."""
    start = _constant(gaps.start.removeprefix(start_token))
    before, after = gaps.around_system or (gaps.start, "\n\n")
    system = f"{_constant(before.removeprefix(start_token))}{{{{ .System }}}}{_constant(after)}"
    lines = [
        "{{- if .System }}" + system,
        "{{- else }}" + start,
        "{{- end }}",
        "{{- range $at, $message := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $at)) 1 }}",
        '{{- if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}' + _constant(gaps.after_answer) + "{{ end }}",
        '{{- else if ne .Role "system" }}{{ .Content }}',
        "{{- if $last }}" + _constant(gaps.end),
        "{{- else }}" + _constant(gaps.after_question),
        "{{- end }}{{ end }}{{ end }}",
    ]
    return "\n".join(lines)


def modelfile(file_name: str, tokenizer: Any, generation_config: Any) -> str:
    """Return the Modelfile for a GGUF file beside it. The name must need no quotes."""
    lines = [f"FROM ./{file_name}"]
    if tokenizer is None:
        warn_once("the model's tokenizer cannot be built, so the Modelfile has no TEMPLATE and no parameters.")
        return f"{FIRST_LINE}{lines[0]}\n"
    if tokenizer.chat_template and (gaps := _find_gaps(tokenizer)):
        start_token = tokenizer.bos_token if tokenizer.encode("")[:1] == [tokenizer.bos_token_id] else ""
        lines.append(f'TEMPLATE """{_go_template(gaps, start_token)}"""')
    elif tokenizer.chat_template:
        warn_once(
            "the chat template does more than put fixed text around each message, so the Modelfile has no TEMPLATE. "
            "Add one, unless Ollama recognizes this model's."
        )
    ends = generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(ends if isinstance(ends, list | tuple) else [ends])]
    stops = tokenizer.convert_ids_to_tokens([at for at in dict.fromkeys(ends) if at in range(len(tokenizer))])
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and _PLAIN_STOP.fullmatch(stop)]
    for ours, theirs in _SAMPLING.items():
        if type(value := getattr(generation_config, ours, None)) in (int, float):
            lines.append(f"PARAMETER {theirs} {value:g}")
    return FIRST_LINE + "\n".join(lines) + "\n"
