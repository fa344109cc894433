"""abi.py and the code that packs structs by hand, against what a compiler makes of exq.h."""

import ctypes
import re
import shutil
import subprocess

import pytest

from hf_exq.build.cuda_build import SOURCES
from hf_exq.engine import batch
from hf_exq.ops import abi, lora

STRUCTS = [
    value
    for value in vars(abi).values()
    if isinstance(value, type) and issubclass(value, ctypes.Structure) and value.__name__
]


def facts(name, struct, path="", offset=0):
    for field, kind in struct._fields_:
        at = offset + getattr(struct, field).offset
        yield f"offsetof({name}, {path}{field}) == {at}"
        yield f"sizeof({name}().{path}{field}) == {ctypes.sizeof(kind)}"
        yield f"std::is_floating_point_v<decltype({name}().{path}{field})> == {int(kind is ctypes.c_float)}"
        if hasattr(getattr(kind, "_type_", None), "_fields_"):
            yield from facts(name, kind._type_, f"{path}{field}[0].", at)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_every_field_and_constant():
    claims = [f"EXQ_{name} == {value}" for name, value in abi.CONSTANTS.items()]
    for struct in STRUCTS:
        claims += [f"sizeof({struct.__name__}) == {ctypes.sizeof(struct)}", *facts(struct.__name__, struct)]
    source = '#include <cstddef>\n#include <type_traits>\n#include "exq.h"\n'
    source += "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{SOURCES}", "-xc++", "-"]
    assert subprocess.run(command, input=source, text=True, capture_output=True).stderr == ""


def test_every_struct_and_kernel_is_bound():
    header = (SOURCES / "exq.h").read_text()
    assert set(re.findall(r"struct (\w+) \{", header)) == {struct.__name__ for struct in STRUCTS}
    kernels = dict(re.findall(r"int (\w+)\(const ExqQueue\*, const (\w+)\*\)", header))
    assert kernels == {name: struct.__name__ for name, struct in abi.KERNELS.items()}


def test_what_is_packed_by_hand():
    assert (ctypes.sizeof(abi.Token), ctypes.sizeof(abi.QueryTile)) == (batch.TOKEN_BYTES, batch.TILE_BYTES)
    assert lora.pack_mix([(1, range(1, 3))], [[], [-1]], 3, 1) == bytes(abi.Slice(0, 0, 1)) + bytes(abi.Slice(1, -1, 6))
