"""A batch job's two files of JSON lines. Results keep the order of the requests, so a run that was killed can go on."""

import codecs
import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

_START = b'{"line": '


class Line(NamedTuple):
    number: int
    data: bytes
    digest: str  # of the line and of the options, by which its result is known again


def read_lines(path: str, options: object) -> list[Line]:
    """Those that are not blank."""
    with open(path, "rb") as file:
        data = file.read()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:64]:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that.")
    lines = []
    for number, line in enumerate(data.splitlines(), 1):
        if line := line.removeprefix(codecs.BOM_UTF8).strip():  # joined files have a mark each
            lines.append(Line(number, line, hashlib.sha256(ascii(options).encode() + line).hexdigest()[:16]))
    if not lines:
        raise ValueError(f"{path} has no requests.")
    if lines[0].data == b"{" or lines[0].data.startswith(b"["):
        raise ValueError(f'{path} is not JSON Lines. Give one object a line, such as {{"prompt": "Hello"}}.')
    return lines


class Results:
    def __init__(self, file: BinaryIO, path: str, lines: list[Line]) -> None:
        self._file, self._lines = file, lines
        self._early: dict[int, dict[str, Any]] = {}
        self.written = self.failed = 0
        file.seek(0)
        for row in file:
            if not row.endswith(b"\n") and _START.startswith(row[: len(_START)]):  # the kill cut it
                file.truncate(file.tell() - len(row))
            elif not self._is_next(row):
                raise ValueError(
                    f"{path}, line {self.written + 1}, is not the result of this input, model and options. "
                    "It is never overwritten: name a new --output."
                )

    def _is_next(self, row: bytes) -> bool:
        try:
            result = json.loads(row)
            if result["digest"] != self._lines[self.written].digest:
                return False
        except (ValueError, LookupError, TypeError):
            return False
        self.written, self.failed = self.written + 1, self.failed + ("error" in result)
        return True

    def add(self, index: int, fields: dict[str, Any]) -> None:
        """It is written once all before it are."""
        self._early[index] = fields
        while (due := self._early.pop(self.written, None)) is not None:
            line = self._lines[self.written]
            self._file.write(json.dumps({"line": line.number} | due | {"digest": line.digest}).encode() + b"\n")
            self.written, self.failed = self.written + 1, self.failed + ("error" in due)
        self._file.flush()


@contextlib.contextmanager
def open_results(path: str, input_path: str, lines: list[Line]) -> Iterator[Results]:
    if os.path.exists(path) and (not os.path.isfile(path) or os.path.samefile(path, input_path)):
        raise ValueError(f"--output {path} is the input, or is no file. Name a new file.")
    with open(path, "a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is writing {path}. Wait for it, or name a new --output.") from None
        except OSError:  # the file system has no locks
            pass
        yield Results(file, path, lines)
