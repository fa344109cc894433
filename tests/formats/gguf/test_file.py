"""The container's reader, on files that the gguf package writes and on damaged copies of them."""

import random
import re
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from hf_exq.formats import CheckpointError
from hf_exq.formats.gguf.choice import choose_file
from hf_exq.formats.gguf.file import GgufFile, is_gguf
from hf_exq.formats.index import index_tensors
from tests.gguf_writing import finish

RANDOM = np.random.default_rng(0)
BLOCKS = RANDOM.integers(0, 256, (2, 3, 2 * 34), dtype=np.uint8)
FLOATS = {"norm": RANDOM.random(5, dtype=np.float32), "half": RANDOM.random((4, 6)).astype(np.float16)}
VALUES = {
    "a.u8": (200, GGUFValueType.UINT8, None),
    "a.i16": (-3, GGUFValueType.INT16, None),
    "a.u64": (1 << 63, GGUFValueType.UINT64, None),
    "a.f32": (0.25, GGUFValueType.FLOAT32, None),
    "a.yes": (True, GGUFValueType.BOOL, None),
    "a.text": ("naïve\n", GGUFValueType.STRING, None),
    "a.words": (["x", "", "日本"], GGUFValueType.ARRAY, GGUFValueType.STRING),
    "a.numbers": ([1, -2, 3], GGUFValueType.ARRAY, GGUFValueType.INT32),
}


def write(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, (value, kind, element) in VALUES.items():
        writer.add_key_value(key, value, kind, element)
    writer.add_tensor("pack", BLOCKS, raw_dtype=Type.Q8_0)
    for name, values in FLOATS.items():
        writer.add_tensor(name, values.copy())
    finish(writer)
    return path


def check_contents(file):
    for key, (value, *types) in VALUES.items():
        assert (file.metadata[key], file.value_types[key]) == (value, tuple(types))
    assert file.tensors["pack"][:2] == (Type.Q8_0, (2, 3, 64))
    assert np.array_equal(file.read("pack"), BLOCKS)
    assert np.array_equal(file.tensors["pack"].select(slice(1, 9)).read(), BLOCKS[1:])
    for name, values in FLOATS.items():
        assert torch.equal(file.read_floats(name), torch.from_numpy(values))


@pytest.mark.parametrize("alignment", [None, 256])
def test_it_reads_what_the_gguf_package_writes(tmp_path, alignment):
    check_contents(GgufFile.open(write(tmp_path / "sha256-0123", alignment)))


def test_any_part_opens_a_split_file(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1)
    first, second, third = parts = sorted(tmp_path.iterdir())
    for part in parts:
        check_contents(file := GgufFile.open(part))
        assert file.path == first
        assert not any(key.startswith("split.") for key in file.metadata)
    third.write_bytes(second.read_bytes())
    with pytest.raises(CheckpointError, match=rf"{third.name} does not belong .* split\.no is 1, not 2"):
        GgufFile.open(first)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"{second.name} is missing"):
        GgufFile.open(first)
    with pytest.raises(CheckpointError, match="is one of 3 parts"):
        GgufFile.open(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("after", "skip", "new", "message"),
    [
        (b"", 0, b"vers", "is not a GGUF file"),
        (b"GGUF", 0, struct.pack("<I", 1), "GGUF version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 60), "claims 1,152,921,504,606,846,976 tensors"),
        (b"GGUF", 12, struct.pack("<Q", 1 << 20), "claims 1,048,576 keys"),
        (b"GGUF", 20, struct.pack("<Q", 1 << 40), "key number 0 claims .* bytes for its name"),
        (b"a.u8", 0, struct.pack("<I", 13), "key a.u8 has the unknown type 13"),
        (b"a.text", 4, struct.pack("<Q", 1 << 62), "ends within key a.text"),
        (b"a.text", 12, b"\xff", "key a.text is not UTF-8"),
        (b"a.words", 4, struct.pack("<I", 9), "arrays of arrays, as a.words is"),
        (b"a.words", 8, struct.pack("<Q", 1 << 40), "key a.words claims .* elements"),
        (b"a.numbers", 8, struct.pack("<Q", 1 << 22), "ends within key a.numbers"),
        (b"a.f32", -3, b"i16", "the key a.i16 twice"),
        (b"pack", 0, struct.pack("<I", 5), "tensor pack claims 5 dimensions"),
        (b"pack", 4, struct.pack("<Q", 48), r"pack has shape \[2, 3, 48\], which Q8_0 cannot hold"),
        (b"pack", 12, struct.pack("<Q", 0), r"pack has shape \[2, 0, 64\]"),
        (b"pack", 12, struct.pack("<Q", 1 << 63), "ends before tensor pack does"),
        (b"pack", 28, struct.pack("<I", 31), "type Q4_0_4_4, as pack is"),
        (b"pack", 28, struct.pack("<I", 999), "type number 999, as pack is"),
        (b"norm", 16, struct.pack("<Q", 420), "norm does not start at a multiple of 32"),
        (b"norm", 16, struct.pack("<Q", 32), "tensors pack and norm overlap"),
        (b"half", -4, b"norm", "the tensor norm twice"),
        (b"half", -4, b"\x1b", r"has the name '\\x1balf'"),
    ],
)
def test_damage_is_named(tmp_path, after, skip, new, message):
    data = bytearray((path := write(tmp_path / "m.gguf")).read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(new)] = new
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=f"{re.escape(str(path))}.*{message}"):
        GgufFile.open(path)


def test_any_damage_is_refused_or_harmless_and_allocates_little(tmp_path):
    good, dice, refused = (path := write(tmp_path / "m.gguf")).read_bytes(), random.Random(0), 0
    header = GgufFile.open(path).tensors["pack"].offset
    extremes = [struct.pack("<Q", value) for value in (0, 1, 9, 1 << 16, 1 << 23, (1 << 32) - 1, 1 << 63, 2**64 - 1)]
    tracemalloc.start()
    try:
        for _ in range(600):
            data = bytearray(good)
            for _ in range(dice.randint(1, 3)):
                at, new = dice.randrange(header), dice.choice([dice.randbytes(1), dice.choice(extremes)])
                data[at : at + dice.choice([len(new), len(new), len(new), 0, 9])] = new
            path.write_bytes(data[: dice.randrange(len(data))] if dice.random() < 0.1 else data)
            try:
                file = GgufFile.open(path)
            except CheckpointError as error:
                refused += str(error).startswith(str(path)) or pytest.fail(str(error))
            else:
                assert sum(file.read(name).nbytes for name in file.tensors) < len(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert 300 < refused < 600


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_it_is_known_by_its_contents(tmp_path, name):
    path = write(tmp_path / name)
    assert is_gguf(path)
    assert not is_gguf(tmp_path)
    with pytest.raises(CheckpointError, match=f"{name} is a GGUF file"):
        index_tensors([path])


PUBLISHED = [
    "README.md", "M-Q4_K_M.gguf", "M-Q4_K.gguf", "M-UD-Q4_K_XL.gguf", "M-IQ4_XS.gguf", "m.q4_0.gguf", "M-F16.gguf",
    "BF16/M-BF16-00002-of-00002.gguf", "BF16/M-BF16-00001-of-00002.gguf", "mmproj-F16.gguf", "imatrix_own.gguf",
    "Big-Q8_0.gguf", "Small-Q8_0.gguf",
]  # fmt: skip


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("Q4_K_M", "M-Q4_K_M.gguf"),
        ("q4_k", "M-Q4_K.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("Q4_0", "m.q4_0.gguf"),
        ("F16", "M-F16.gguf"),
        ("BF16", "BF16/M-BF16-00001-of-00002.gguf"),
        ("Small-Q8_0", "Small-Q8_0.gguf"),
    ],
)
def test_a_type_chooses_its_file(choice, expected):
    assert choose_file(PUBLISHED, choice, "repo") == expected


@pytest.mark.parametrize(
    ("choice", "problem", "count"),
    [(None, "9 GGUF files", 9), ("Q5_K_M", "no GGUF files that match Q5_K_M", 9), ("Q8_0", "2 GGUF files that", 2)],
)
def test_an_unclear_choice_lists_the_files(choice, problem, count):
    with pytest.raises(CheckpointError, match=f"repo has {problem}") as raised:
        choose_file(PUBLISHED, choice, "repo")
    listed = re.findall(r"[\w/.-]+\.gguf", str(raised.value))
    assert len(set(listed) & set(PUBLISHED)) == len(listed) == count
