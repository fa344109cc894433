"""abi.py and the code that packs structs by hand, against what a compiler makes of the headers."""

import ctypes
import re
import shutil
import subprocess

import pytest

from hf_exq.build.cuda_build import SOURCES
from hf_exq.engine.step import batch
from hf_exq.ops.attention import paged
from hf_exq.ops.launch import abi
from hf_exq.ops.linear import lora
from tests.weights import BLOCKS

STRUCTS = abi.STRUCTS.values()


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
    source = "".join(f"#include <{name}>\n" for name in ("cstddef", "type_traits", *abi.HEADERS))
    source += "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{SOURCES}", "-xc++", "-"]
    assert subprocess.run(command, input=source, text=True, capture_output=True).stderr == ""


def test_every_kernel_is_bound():
    headers = "".join(path.read_text() for path in abi.HEADERS)
    declared = re.findall(r"(\w+)\(const ExqQueue\*", headers)
    listed = re.findall(r'(exq_\w+) = "', (SOURCES / "libraries.toml").read_text())
    patterns = re.findall(r'"(exq_\w+_)\{type\}" = "', (SOURCES / "libraries.toml").read_text())
    listed += [start + kind for start in patterns for kind in BLOCKS]
    assert len(declared) > 10 and len(listed) > 10
    assert sorted(declared + listed) == sorted(abi.KERNELS)


def test_what_is_packed_by_hand():
    assert (ctypes.sizeof(abi.Token), ctypes.sizeof(abi.QueryTile)) == (paged.TOKEN_BYTES, batch.TILE_BYTES)
    expected = abi.BandList(1, 0), abi.Band(1, -1, 0xFFFE), abi.BandList(1, 1), abi.Band(1, -1, 1)
    assert lora.pack_mix([(1, range(1, 17))], [[], [-1]], 17, 1) == b"".join(map(bytes, expected))
