"""What every benchmark is given, and what it gives back."""

import importlib.util
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

Table = Iterator[Sequence[str]]  # the header, and then each row as soon as it is measured


@dataclass
class Options:
    """The command line's options. `--help` describes them."""

    folder: Path
    tiny: bool
    checkpoint: Path | None
    shapes: list[str] | None
    rows: list[int] | None
    dtype: str
    port: int | None
    seconds: float
    model: str | None
    text: Path | None
    train_text: Path | None
    other_texts: list[Path]

    def size(self, count: int) -> int:
        """Returns a count of tokens, rows or clients as it is, or cut to a handful in a tiny run."""
        return count.bit_length() if self.tiny else count

    def repeats(self, count: int) -> range:
        return range(1 if self.tiny else count)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def skip(what: str, reason: str) -> None:
    print(f"Skipped {what}: {reason}.", file=sys.stderr)


def has_peer(name: str, module: str) -> bool:
    """Returns whether a peer's package is installed, and says so if it is not."""
    if not (found := importlib.util.find_spec(module) is not None):
        skip(name, f"the {module} package is not installed")
    return found
