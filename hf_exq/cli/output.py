"""The folder that a command writes: it appears whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def _check(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ValueError(f"{folder} exists already, and is never overwritten. Name a new or empty folder.")
    if os.path.ismount(folder) or folder == Path.cwd():
        raise ValueError(f"{folder} cannot be replaced in one step, as it is in use. Name a new folder inside it.")


@contextlib.contextmanager
def staged_folder(name: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a folder to fill, which takes the place of `name` once the block ends well and is removed otherwise.

    Enter it before the long work: a name that is taken, as any input's is, or cannot be written is refused at once.
    """
    folder = Path(name).resolve()
    _check(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".incomplete", f".{folder.name}.", folder.parent) as scratch:
        staged = Path(scratch, "partial")  # unlike its parent, it gets the user's usual permissions
        staged.mkdir()
        yield staged
        _check(folder)
        staged.rename(folder)
