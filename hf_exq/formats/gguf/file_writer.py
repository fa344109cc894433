"""Writes a GGUF file one tensor at a time.

A tensor's type is known only once it is encoded, so the header is written last, into room that was left for it. The
gguf package's writer needs every type first, and cannot copy an empty array.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import torch
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUF_VERSION, GGMLQuantizationType, GGUFValue, GGUFValueType

from hf_exq.formats.gguf.file import MAGIC, STRUCT_CODES

Metadata = dict[str, GGUFValue]


def _values(kind: GGUFValueType, values: Sequence[Any]) -> bytes:
    if kind is not GGUFValueType.STRING:
        return struct.pack(f"<{len(values)}{STRUCT_CODES[kind]}", *values)
    texts = (each.encode() if isinstance(each, str) else each for each in values)
    return b"".join(struct.pack("<Q", len(text)) + text for text in texts)


def _text(text: str) -> bytes:
    return _values(GGUFValueType.STRING, [text])


def _pair(key: str, entry: GGUFValue) -> bytes:
    start = _text(key) + struct.pack("<I", entry.type)
    if entry.type is not GGUFValueType.ARRAY:
        return start + _values(entry.type, [entry.value])
    kind = GGUFValueType.get_type(entry.value[0]) if entry.sub_type is None else entry.sub_type
    return start + struct.pack("<IQ", kind, len(entry.value)) + _values(kind, entry.value)


class FileWriter:
    """Call `add` for each tensor of `shapes`, in any order, and then `finish`."""

    def __init__(self, file: BinaryIO, metadata: Metadata, shapes: Mapping[str, Sequence[int]]) -> None:
        self.file, self.shapes = file, shapes
        self.pairs = {key: _pair(key, entry) for key, entry in metadata.items() if key != "general.alignment"}
        self.types: dict[str, GGMLQuantizationType] = {}
        self.offsets: dict[str, int] = {}
        self.header_size = file.write(self._header(dict.fromkeys(shapes, 0)))
        self.start = self._align()

    def _align(self) -> int:
        self.file.write(bytes(-self.file.tell() % GGUF_DEFAULT_ALIGNMENT))
        return self.file.tell()

    def _header(self, offsets: Mapping[str, int]) -> bytes:
        parts = [MAGIC, struct.pack("<IQQ", GGUF_VERSION, len(offsets), len(self.pairs)), *self.pairs.values()]
        for name, offset in offsets.items():
            shape, type = self.shapes[name], self.types.get(name, 0)
            parts += [_text(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), type, offset)]
        return b"".join(parts)

    def add(self, name: str, type: GGMLQuantizationType, data: torch.Tensor | Iterable[torch.Tensor]) -> None:
        """Write a tensor, which may come as runs of its rows."""
        self.types[name], self.offsets[name] = type, self.file.tell() - self.start
        for run in [data] if isinstance(data, torch.Tensor) else data:
            self.file.write(run.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
        self._align()

    def finish(self, numbers: Metadata) -> None:
        """Write the header. `numbers` are new values, of the same types, for keys that it already has."""
        self.pairs |= {key: _pair(key, entry) for key, entry in numbers.items()}
        header = self._header(self.offsets)
        assert len(header) == self.header_size
        self.file.seek(0)
        self.file.write(header)
