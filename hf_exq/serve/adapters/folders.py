"""Finds an adapter's folder by the name in a request, and tells the versions of its files apart."""

import contextlib
import os
import stat
import time
from pathlib import Path

from hf_exq.log import warn_once
from hf_exq.scheduler.jobs import StoredAdapter, Version

CONFIG, WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
GGUF = "adapter.gguf"  # It counts only in a folder without the config.
# A change to one of these makes a new version. A trainer's logs and optimizer states do not.
_FILES = (
    CONFIG, *WEIGHTS, GGUF, "generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja",
)  # fmt: skip
# A save writes several files, and a file's times are coarse. So a version counts once it has been left alone this long.
QUIET_SECONDS = 0.25
QUIET_TRIES = 8


class StillChanging(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(f"The files of the adapter {name!r} keep changing. Try again once they are written.")


def describe_failure(name: str, error: Exception, *parents: Path) -> str:
    """Describes an error for a client, with the adapter's files named from its folder on."""
    problem = str(error) or type(error).__name__
    for parent in parents:
        problem = problem.replace(f"{parent}{os.sep}", "")
    return f"The adapter {name!r} cannot be loaded. {problem}"


def _stays_in(root: Path, path: str | Path) -> bool:
    if not (is_inside := root in Path(os.path.realpath(path)).parents):
        warn_once(f"{os.fspath(path)!a} is a link out of --adapter-dir, so its adapter is not served. Copy it in.")
    return is_inside


def _has_adapter(root: Path, name: str) -> bool:
    """Whether the name is that of a subfolder with an adapter. Hidden folders may be saves that are under way."""
    if not name.isprintable() or name[:1] in ("", ".") or "/" in name or "\\" in name:
        return False
    folder = os.path.join(root, name)
    has_files = any(os.path.isfile(os.path.join(folder, each)) for each in (CONFIG, GGUF))
    return has_files and (not os.path.islink(folder) or _stays_in(root, folder))


def adapter_names(root: Path) -> list[str]:
    with contextlib.suppress(OSError):  # The folder itself may be being replaced.
        return sorted(name for name in os.listdir(root) if _has_adapter(root, name))
    return []


def version_of(root: Path, name: str) -> Version | None:
    """Returns the present version of an adapter, or None if `root`, which must be a real path, has no such adapter."""
    if not _has_adapter(root, name):
        return None
    try:
        with os.scandir(root / name) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        if not all(_stays_in(root, entry.path) for entry in entries if entry.is_symlink()):
            return None
    except OSError:
        return None
    version = []
    for entry in entries:
        with contextlib.suppress(OSError):
            if entry.name in _FILES and stat.S_ISREG((own := entry.stat()).st_mode):
                # A copy can keep a file's size and its time of modification, but not its time of change.
                version.append((entry.name, own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns))
    return tuple(version)


def find_adapter(root: Path, name: str) -> StoredAdapter | None:
    """Returns the adapter of that name, or None. If its files have just changed, this waits for the writer to end."""
    version = version_of(root, name)
    for _ in range(QUIET_TRIES):
        if not version:
            return None
        age = time.time() - max(changed for *_, changed in version) / 1e9
        if abs(age) < QUIET_SECONDS:  # A file server's clock may be ahead.
            time.sleep(QUIET_SECONDS - max(age, 0))
            if version != (version := version_of(root, name)):
                continue
        assert version
        return StoredAdapter(name, root, version)
    raise StillChanging(name)
