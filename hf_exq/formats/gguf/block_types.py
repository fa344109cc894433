"""Where each of GGUF's quantized types keeps its codes and scales within a block."""

from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from hf_exq.formats.gguf.bit_fields import Biased, Bits, Chained, Field, Half, Joined, packed
from hf_exq.formats.gguf.codebooks import CodebookCodes, OddScales
from hf_exq.formats.packed import Encoding

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockType(NamedTuple):
    """The fields have the names and meanings of `PackedWeight`'s."""

    encoding: Encoding
    codes: Field
    scales: Field
    offsets: Field | None = None
    super_scales: Field | None = None
    super_offsets: Field | None = None


def _planes(byte: int, width: int, count: int, run: int) -> Bits:
    """Return values that fill the lowest bits of `run` bytes, then their next bits, and so on for each further run."""
    return Bits(byte, width, (count * width // (8 * run), 8 * run), (8 // width, width), (run, 8))


def _six_bits(byte: int, nibble: int) -> Chained:
    """Return Q4_K's scales or offsets. The last four are a nibble of bytes 12 to 15 and the first four's spare bits."""
    last = Joined(Bits(12, 4, (4, 8), bit=nibble), Bits(byte, 2, (4, 8), bit=6))
    return Chained(Bits(byte, 6, (4, 8)), last)


def _codebook(type: Type, entries: Field, signs: Field, scales: Field, super_scales: Field | None = None) -> BlockType:
    codes = CodebookCodes(type, entries, signs)
    return BlockType(Encoding.IQ_LOW, codes, OddScales(scales), super_scales=super_scales or Half(0))


_K_SCALES = (_six_bits(4, 0), _six_bits(8, 4), Half(0), Half(2))

BLOCK_TYPES = {
    Type.Q4_0: BlockType(Encoding.INTEGER, _planes(2, 4, 32, 16), Half(0)),
    Type.Q4_1: BlockType(Encoding.Q4_1, _planes(4, 4, 32, 16), Half(0), Half(2)),
    Type.Q5_0: BlockType(Encoding.Q5_0, Joined(_planes(6, 4, 32, 16), packed(2, 1, 32)), Half(0)),
    Type.Q5_1: BlockType(Encoding.Q5_1, Joined(_planes(8, 4, 32, 16), packed(4, 1, 32)), Half(0), Half(2)),
    Type.Q8_0: BlockType(Encoding.INTEGER, Bits(2, 8, (32, 8)), Half(0)),
    Type.Q2_K: BlockType(
        Encoding.Q2_K, _planes(16, 2, 256, 32), Bits(0, 4, (16, 8)), Bits(0, 4, (16, 8), bit=4), Half(80), Half(82)
    ),
    Type.Q3_K: BlockType(
        Encoding.Q3_K,
        Joined(_planes(32, 2, 256, 32), _planes(0, 1, 256, 32)),
        Biased(Joined(_planes(96, 4, 16, 8), _planes(104, 2, 16, 4)), 32),
        super_scales=Half(108),
    ),
    Type.Q4_K: BlockType(Encoding.Q4_K, _planes(16, 4, 256, 32), *_K_SCALES),
    Type.Q5_K: BlockType(Encoding.Q5_K, Joined(_planes(48, 4, 256, 32), _planes(16, 1, 256, 32)), *_K_SCALES),
    Type.Q6_K: BlockType(
        Encoding.Q6_K,
        Joined(_planes(0, 4, 256, 64), _planes(128, 2, 256, 32)),
        Biased(Bits(192, 8, (16, 8))),
        super_scales=Half(208),
    ),
    Type.IQ4_NL: BlockType(Encoding.IQ4_NL, _planes(2, 4, 32, 16), Half(0)),
    Type.IQ4_XS: BlockType(
        Encoding.IQ4_XS,
        _planes(8, 4, 256, 16),
        Biased(Joined(packed(4, 4, 8), packed(2, 2, 8)), 32),
        super_scales=Half(0),
    ),
    Type.MXFP4: BlockType(Encoding.MXFP4, _planes(1, 4, 32, 16), Bits(0, 8)),
    # The types that share their levels are listed from the smallest, which is the order that encoding tries them in.
    Type.IQ1_S: _codebook(
        Type.IQ1_S,
        Joined(Bits(2, 8, (32, 8)), Bits(34, 3, (8, 16), (4, 3))),
        signs=Bits(35, 1, (8, 16), bit=7),
        scales=Bits(35, 3, (8, 16), bit=4),
    ),
    Type.IQ1_M: _codebook(
        Type.IQ1_M,
        Joined(Bits(0, 8, (32, 8)), Bits(32, 3, (16, 8), (2, 4))),
        signs=Bits(32, 1, (16, 8), (2, 4), bit=3),
        scales=Bits(48, 3, (4, 16), (4, 3)),
        super_scales=Half(Joined(*(Bits(byte, 4, bit=4) for byte in (49, 51, 53, 55)))),
    ),
    Type.IQ2_XXS: _codebook(
        Type.IQ2_XXS, Bits(2, 8, (8, 64), (4, 8)), signs=Bits(6, 7, (8, 64), (4, 7)), scales=Bits(9, 4, (8, 64), bit=4)
    ),
    Type.IQ2_XS: _codebook(
        Type.IQ2_XS, Bits(2, 9, (32, 16)), signs=Bits(3, 7, (32, 16), bit=1), scales=packed(66, 4, 16)
    ),
    Type.IQ2_S: _codebook(
        Type.IQ2_S, Joined(Bits(2, 8, (32, 8)), packed(66, 2, 32)), signs=packed(34, 1, 256), scales=packed(74, 4, 16)
    ),
    Type.IQ3_XXS: _codebook(
        Type.IQ3_XXS, Bits(2, 8, (64, 8)), signs=Bits(66, 7, (8, 32), (4, 7)), scales=Bits(69, 4, (8, 32), bit=4)
    ),
    Type.IQ3_S: _codebook(
        Type.IQ3_S, Joined(Bits(2, 8, (64, 8)), packed(66, 1, 64)), signs=packed(74, 1, 256), scales=packed(106, 4, 8)
    ),
}
