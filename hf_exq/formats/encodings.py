"""What a weight's codes can stand for: one record for each encoding. csrc/ has a matching format for each."""

import enum
from typing import NamedTuple

import torch

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
SUPER_GROUP = 128  # the inputs that share a super scale. GGUF's blocks of 256 have theirs twice


class Encoding(enum.IntEnum):
    """A saved `Layout` holds these numbers."""

    INTEGER = 0
    TABLE = 1  # an index into a table of 16 values, as in NF4
    NVFP4 = 2  # E2M1, with scales that are E4M3
    MXFP4 = 3  # E2M1, with scales that are powers of two
    FP8 = 4  # E4M3
    # The rest are GGUF's types of blocks. Its Q4_0 and Q8_0 are integers.
    Q4_1 = 5
    Q5_0 = 6
    Q5_1 = 7
    Q2_K = 8
    Q3_K = 9
    Q4_K = 10
    Q5_K = 11
    Q6_K = 12
    IQ4_NL = 13
    IQ4_XS = 14
    IQ_LOW = 15  # IQ1 to IQ3, widened to 4 bits

    @property
    def traits(self) -> "Traits":
        return TRAITS[self]


class Traits(NamedTuple):
    """weight = row scale * super scale * scale * (level - zero) + offset_sign * super offset * offset.

    A factor that an encoding lacks is 1.
    """

    bits: int | None  # None if each weight has its own: 4 or 8
    spans: tuple[int, ...]  # the columns that may share a scale in the kernels, the widest first
    scale_dtype: torch.dtype | None  # in the kernels' layout; None if each weight has its own
    kernels: str  # what the names of its kernels end in
    levels: tuple[float, ...] | None = None  # each code's value. By default that is the code itself
    has_table: bool = False  # whether each weight brings its own 16 levels
    has_row_scales: bool = False
    is_block: bool = False  # whether it is one of GGUF's, whose groups are exactly one span
    zero: int = 0  # the zero point of every group. Only INTEGER has one for each
    offset_sign: int = 0  # 0 if there are no offsets. They have the scales' dtype
    shares_byte: bool = False  # whether a scale and its offset are the low and the high nibble of one byte

    @property
    def has_super_scales(self) -> bool:
        return self.scale_dtype == torch.int8


_E4M3 = tuple(torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).tolist())

TRAITS: dict[int, Traits] = {
    Encoding.INTEGER: Traits(None, (128, 64, 32), None, ""),
    Encoding.TABLE: Traits(4, (64, 32), torch.float32, "_floats", has_table=True),
    Encoding.NVFP4: Traits(4, (16,), torch.float8_e4m3fn, "_floats", E2M1, has_row_scales=True),
    Encoding.MXFP4: Traits(4, (32,), torch.float8_e8m0fnu, "_floats", E2M1),
    Encoding.FP8: Traits(8, (128, 32), torch.float32, "_floats", _E4M3, has_row_scales=True),
    Encoding.Q4_1: Traits(4, (32,), torch.float16, "_q4_1", is_block=True, offset_sign=1),
    Encoding.Q5_0: Traits(5, (32,), torch.float16, "_q5_0", is_block=True, zero=16),
    Encoding.Q5_1: Traits(5, (32,), torch.float16, "_q5_1", is_block=True, offset_sign=1),
    Encoding.Q2_K: Traits(2, (16,), torch.int8, "_q2_k", is_block=True, offset_sign=-1, shares_byte=True),
    Encoding.Q3_K: Traits(3, (16,), torch.int8, "_q3_k", is_block=True, zero=4),
    Encoding.Q4_K: Traits(4, (32,), torch.int8, "_q4_k", is_block=True, offset_sign=-1),
    Encoding.Q5_K: Traits(5, (32,), torch.int8, "_q5_k", is_block=True, offset_sign=-1),
    Encoding.Q6_K: Traits(6, (16,), torch.int8, "_q6_k", is_block=True, zero=32),
    Encoding.IQ4_NL: Traits(4, (32,), torch.float16, "_iq4_nl", is_block=True, has_table=True),
    Encoding.IQ4_XS: Traits(4, (32,), torch.int8, "_iq4_xs", is_block=True, has_table=True),
    Encoding.IQ_LOW: Traits(4, (16,), torch.int8, "_iq_low", is_block=True, has_table=True),
}
