"""Chooses among a repository's GGUF files, by the type that their names carry."""

import re
from collections.abc import Iterable

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.file import PART_NAME, part_names

_NOT_A_MODEL = re.compile(r"(^|[-_./])mmproj|(^|[-_./])imatrix(_\w+)?\.gguf$|^adapter(_model)?\.gguf$", re.IGNORECASE)
_TYPE = re.compile(r"(?:^|[-_./])((?:UD-)?(?:[IT]?Q\d\w*|BF16|FP?16|FP?32|MXFP4\w*))(?=$|[-./])", re.IGNORECASE)


def model_files(names: Iterable[str]) -> list[str]:
    """Keep the GGUF files that can be models, with the first part standing for a split file."""
    kept = (name for name in names if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name))
    return sorted({part_names(name, 1)[0] for name in kept})


def _stem(name: str) -> str:
    return match["stem"] if (match := PART_NAME.fullmatch(name)) else name[: -len(".gguf")]


def _type_in(name: str) -> str:
    return "".join(_TYPE.findall(_stem(name))[-1:])


def _listing(files: list[str]) -> str:
    """List the files, each after its type if that is enough to choose it."""
    types = [_type_in(name).upper() for name in files]
    pairs = zip(types, files, strict=True)
    return ", ".join(f"{kind} ({name})" if kind and types.count(kind) == 1 else name for kind, name in pairs)


def choose_file(names: Iterable[str], choice: str | None, source: str) -> str:
    """Return the model's file whose name has `choice`, such as "Q4_K_M", or without a choice the only one."""
    if not (files := model_files(names)):
        raise CheckpointError(f"{source} has no GGUF file of a model. Check the name.")
    fitting = files
    if choice:
        word = re.compile(rf"(^|[-_./]){re.escape(choice)}($|[-./])", re.IGNORECASE)
        fitting = [name for name in files if _type_in(name).upper() == choice.upper()]
        fitting = fitting or [name for name in files if word.search(name)]
    if len(fitting) == 1:
        return fitting[0]
    problem = f"has {len(fitting) or 'no'} GGUF files" + (f" that match {choice}" if choice else "")
    raise CheckpointError(
        f"{source} {problem}. Add a colon and one of these types or files to its name, or pass it as gguf_file: "
        f"{_listing(fitting or files)}."
    )
