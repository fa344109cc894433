"""Reads a GGUF file's metadata and its list of tensors, and joins the parts of a split file.

The file may come from anyone, so each count, length and offset is checked before anything is allocated for it. The gguf
package's own reader checks none of them, and takes many seconds over a large vocabulary.
"""

import itertools
import math
import mmap
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from hf_exq.formats.errors import CheckpointError, unsupported

MAGIC = b"GGUF"
FLOAT_DTYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)

# Published files have headers of up to 16 MB, with about a million array elements and a few thousand tensors.
HEADER_LIMIT = 256 << 20
_ELEMENT_LIMIT = 8 << 20
_ENTRY_LIMIT = 1 << 16
_NAME_LIMIT = 1 << 10
_MAX_DIMENSIONS = 4
_VERSIONS = (2, 3)
STRUCT_CODES = {
    GGUFValueType.UINT8: "B", GGUFValueType.INT8: "b", GGUFValueType.UINT16: "H", GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I", GGUFValueType.INT32: "i", GGUFValueType.UINT64: "Q", GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f", GGUFValueType.FLOAT64: "d", GGUFValueType.BOOL: "?",
}  # fmt: skip
_RETIRED_TYPES = {
    4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8",
    36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")
_DOWNLOAD_AGAIN = "Download it again; in a git clone, run `git lfs pull`."
_ANOTHER_FILE = "Use another file of this model, such as its Q4_K_M"

ValueType = tuple[GGUFValueType, GGUFValueType | None]  # a value's type, and for an array its elements' type


class HeaderOverrun(CheckpointError):
    """A header is longer than it was allowed to be."""


class GgufTensor(NamedTuple):
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # outermost first, as in torch
    path: Path
    offset: int  # from the start of `path`
    nbytes: int

    @property
    def byte_shape(self) -> tuple[int, ...]:
        """The shape of the stored bytes, [..., row_bytes]."""
        return (*self.shape[:-1], self.nbytes // math.prod(self.shape[:-1]))

    def select(self, run: slice) -> "GgufTensor":
        """Return a run along the outermost dimension, such as some of a stack's experts."""
        (first, end, _), size = run.indices(self.shape[0]), self.nbytes // self.shape[0]
        shape = (end - first, *self.shape[1:])
        return self._replace(shape=shape, offset=self.offset + first * size, nbytes=shape[0] * size)

    def read(self) -> torch.Tensor:
        data = torch.empty(self.byte_shape, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.view(-1).numpy().data) != self.nbytes:
                raise CheckpointError(f"{self.path} changed while it was being read. Load it again.")
        return data


@dataclass(frozen=True, eq=False, repr=False)
class GgufFile:
    """A model's or an adapter's header. It holds no file open."""

    path: Path  # the first part of a split file
    metadata: dict[str, Any]
    value_types: dict[str, ValueType]
    tensors: dict[str, GgufTensor]

    @classmethod
    def open(cls, path: str | PathLike) -> "GgufFile":
        """Read the header of a file, or of all parts of a split file if `path` is one of them."""
        given = read_part(Path(path))
        return given if given._integer("split.count", 1) <= 1 else _join(given)

    @property
    def name(self) -> str:
        """The file, for messages."""
        return str(self.path)

    def __repr__(self) -> str:
        return f"GgufFile({self.name!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "GgufFile":
        return self

    def read(self, name: str) -> torch.Tensor:
        """Return a tensor's stored bytes, as uint8 [..., row_bytes]."""
        return self.tensors[name].read()

    def read_floats(self, name: str) -> torch.Tensor:
        """Return an F32, F16 or BF16 tensor in its own dtype."""
        if (kind := self.tensors[name].type) not in FLOAT_DTYPES:
            raise unsupported(self.name, f"{name} in type {kind.name}", _ANOTHER_FILE)
        return self.read(name).view(FLOAT_DTYPES[kind])

    def _integer(self, key: str, default: int) -> int:
        if type(value := self.metadata.get(key, default)) is not int or value < 0:
            raise damaged(self.path, f"{key} is {value!r:.40}, which is not a count")
        return value


def is_gguf(path: str | PathLike) -> bool:
    """Whether `path` is a GGUF file, by its first bytes. Ollama's files have no extension."""
    try:
        if not Path(path).is_file():
            return False
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def part_names(name: str, most: int | None = None) -> list[str]:
    """Return the names of the parts of the split file that has a part `name`, or else `name` alone."""
    if not (match := PART_NAME.fullmatch(name)) or not 0 < int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}-{at:05}-of-{match['count']}.gguf" for at in range(1, int(match["count"]) + 1)[:most]]


def damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {problem}. {_DOWNLOAD_AGAIN}")


class _Header:
    """A position in a file's header. `subject` says what is being read, for errors."""

    def __init__(self, path: Path, data: mmap.mmap, limit: int) -> None:
        self.path, self.data, self.at = path, data, len(MAGIC)
        self.end = min(len(data), limit)
        self.elements_left = _ELEMENT_LIMIT
        self.subject = "its header"

    def overrun(self) -> CheckpointError:
        if self.end < len(self.data):
            return HeaderOverrun(*damaged(self.path, f"{self.subject} reaches past byte {self.end:,}").args)
        return CheckpointError(f"{self.path} is truncated or damaged: it ends within {self.subject}. {_DOWNLOAD_AGAIN}")

    def take(self, size: int) -> bytes:
        if size > self.end - self.at:
            raise self.overrun()
        self.at += size
        return self.data[self.at - size : self.at]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        if (count := self.number(code)) > limit:
            raise damaged(self.path, f"{self.subject} claims {count:,} {what}")
        return count

    def strings(self, count: int) -> list[str]:
        data, at, end, length_at, strings = self.data, self.at, self.end, _LENGTH.unpack_from, []
        try:
            for _ in range(count):  # This loop is most of the time that a header takes.
                start = at + 8
                if start > end or (at := start + length_at(data, at)[0]) > end:
                    raise self.overrun()
                strings.append(data[start:at].decode())
        except UnicodeDecodeError:
            raise damaged(self.path, f"string {len(strings)} of {self.subject} is not UTF-8") from None
        self.at = at
        return strings

    def name(self) -> str:
        name = self.take(self.count("bytes for its name", _NAME_LIMIT)).decode(errors="surrogateescape")
        if not name or not name.isprintable():
            raise damaged(self.path, f"{self.subject} has the name {name!a:.60}")
        return name

    def value_type(self) -> GGUFValueType:
        if (number := self.number("I")) > max(GGUFValueType):
            raise damaged(self.path, f"{self.subject} has the unknown type {number}")
        return GGUFValueType(number)

    def value(self, key: str) -> tuple[Any, ValueType]:
        kind = self.value_type()
        if kind is GGUFValueType.STRING and key.startswith(("general.", "quantize.")):
            # These only describe the file, and can hold paths in any encoding.
            return self.take(self.number("Q")).decode(errors="replace"), (kind, None)
        if kind is not GGUFValueType.ARRAY:
            return self.values(kind, 1)[0], (kind, None)
        if (element := self.value_type()) is GGUFValueType.ARRAY:
            raise unsupported(str(self.path), f"arrays of arrays, as {key} is", _ANOTHER_FILE)
        count = self.count("elements", self.elements_left)
        self.elements_left -= count
        return self.values(element, count), (kind, element)

    def values(self, kind: GGUFValueType, count: int) -> list[Any]:
        return self.strings(count) if kind is GGUFValueType.STRING else list(self.numbers(STRUCT_CODES[kind], count))

    def tensor(self, name: str) -> GgufTensor:
        """Read a tensor's entry. Its offset still counts from the start of the data."""
        shape = self.numbers("Q", self.count("dimensions", _MAX_DIMENSIONS, "I"))[::-1] or (1,)
        number, offset = self.number("I"), self.number("Q")
        if number not in GGML_QUANT_SIZES:
            kind_name = _RETIRED_TYPES.get(number, f"number {number}")
            raise unsupported(str(self.path), f"tensors of type {kind_name}, as {name} is", _ANOTHER_FILE)
        kind = GGMLQuantizationType(number)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block:
            raise damaged(self.path, f"tensor {name} has shape {list(shape)}, which {kind.name} cannot hold")
        return GgufTensor(kind, shape, self.path, offset, math.prod(shape) // block * block_bytes)


def read_part(path: Path, limit: int = HEADER_LIMIT) -> GgufFile:
    """Read one file's header, which must lie within its first `limit` bytes."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Check the name, or download the file.")
    with path.open("rb") as file:
        if (start := file.read(len(MAGIC))) != MAGIC:
            raise CheckpointError(f"{path} is not a GGUF file: it starts with {start!r}. {_DOWNLOAD_AGAIN}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = _Header(path, data, limit)
            part = _parse(header)
            _place_tensors(part, header.at, len(data))
    return part


def _parse(header: _Header) -> GgufFile:
    part = GgufFile(header.path, {}, {}, {})
    if (version := header.number("I")) not in _VERSIONS:
        is_swapped = version % (1 << 24) == 0 and version >> 24 in _VERSIONS
        raise unsupported(part.name, "big-endian files" if is_swapped else f"GGUF version {version}", _ANOTHER_FILE)
    tensor_count, key_count = header.count("tensors", _ENTRY_LIMIT), header.count("keys", _ENTRY_LIMIT)
    for at in range(key_count):
        header.subject = f"key number {at}"
        if (key := header.name()) in part.metadata:
            raise damaged(part.path, f"it has the key {key} twice")
        header.subject = f"key {key}"
        part.metadata[key], part.value_types[key] = header.value(key)
    for at in range(tensor_count):
        header.subject = f"the entry of tensor number {at}"
        if (name := header.name()) in part.tensors:
            raise damaged(part.path, f"it has the tensor {name} twice")
        header.subject = f"the entry of tensor {name}"
        part.tensors[name] = header.tensor(name)
    return part


def _place_tensors(part: GgufFile, header_end: int, size: int) -> None:
    """Count the tensors' offsets from the start of the file, and check that each tensor has bytes of its own."""
    alignment = part._integer("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if alignment.bit_count() != 1:
        raise damaged(part.path, f"general.alignment is {alignment}, which is not a power of two")
    start = -(-header_end // alignment) * alignment
    previous, taken = "", 0
    for name, tensor in sorted(part.tensors.items(), key=lambda entry: entry[1].offset):
        if tensor.offset % alignment:
            raise damaged(part.path, f"tensor {name} does not start at a multiple of {alignment} bytes")
        if tensor.offset < taken:
            raise damaged(part.path, f"tensors {previous} and {name} overlap")
        previous, taken = name, tensor.offset + tensor.nbytes
        if start + taken > size:
            raise CheckpointError(f"{part.path} is truncated: it ends before tensor {name} does. {_DOWNLOAD_AGAIN}")
        part.tensors[name] = tensor._replace(offset=start + tensor.offset)


def _join(given: GgufFile) -> GgufFile:
    count, names = given._integer("split.count", 1), part_names(given.path.name)
    if len(names) != count:
        raise CheckpointError(
            f"{given.name} is one of {count} parts. Keep them in one folder, under their own names, such as "
            f"NAME-00001-of-{count:05}.gguf."
        )
    parts = [given if name == given.path.name else read_part(given.path.with_name(name)) for name in names]
    _check_parts(parts)
    tensors = dict(itertools.chain.from_iterable(part.tensors.items() for part in parts))
    kept = [key for key in parts[0].metadata if not key.startswith("split.")]
    metadata, value_types = ({key: each[key] for key in kept} for each in (parts[0].metadata, parts[0].value_types))
    return GgufFile(parts[0].path, metadata, value_types, tensors)


def _check_parts(parts: Sequence[GgufFile]) -> None:
    total, owners = sum(len(part.tensors) for part in parts), dict[str, Path]()
    for at, part in enumerate(parts):
        for key, expected in {"split.no": at, "split.count": len(parts), "split.tensors.count": total}.items():
            if part.metadata.get(key) != expected:
                found = f"{key} is {part.metadata.get(key)!r:.40}, not {expected}"
                raise CheckpointError(f"{part.name} does not belong with the other parts: {found}. {_DOWNLOAD_AGAIN}")
        for name in part.tensors:
            if owners.setdefault(name, part.path) != part.path:
                raise damaged(part.path, f"its tensor {name} is also in {owners[name]}")
