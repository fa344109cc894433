"""`PackedWeight`, the type that every checkpoint reader and every quantizer produces."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hf_exq.formats.encodings import SUPER_GROUP
from hf_exq.formats.encodings import Encoding as Encoding

NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_PER_OUTPUT = ("codes", "scales", "zeros", "row_scales", "offsets", "super_scales", "super_offsets")


@dataclass(frozen=True)
class PackedWeight:
    """weight[n, k] = row_scales[n] * scales[n, g] * (levels[codes[n, k]] - zeros[n, g]), where g = group_map[k].

    Integers are their own levels, and only their zero points vary. GGUF's blocks have more terms: see `Traits`.
    """

    codes: torch.Tensor  # uint8 [out, in]
    scales: torch.Tensor  # fp16, bf16 or fp32 [out, groups]; fp32 unless the codes are integers
    zeros: torch.Tensor  # uint8 [out, groups], the true zero points
    group_map: torch.Tensor  # int32 [in], the group of each input
    bits: int  # 4 or 8, or in GGUF's blocks 2 to 6
    group_size: int  # inputs in a full group, or -1 for one group over all inputs
    encoding: Encoding = Encoding.INTEGER
    table: torch.Tensor | None = None  # fp32 [16], if the encoding has one
    row_scales: torch.Tensor | None = None  # fp32 [out], if the encoding has them
    offsets: torch.Tensor | None = None  # fp32 [out, groups]
    super_scales: torch.Tensor | None = None  # fp16 [out, super groups]; a super group is a run of whole groups
    super_offsets: torch.Tensor | None = None  # likewise

    @classmethod
    def of_floats(
        cls, encoding: Encoding, codes: torch.Tensor, scales: torch.Tensor, group_size: int,
        table: torch.Tensor | None = None, row_scales: torch.Tensor | None = None,
    ) -> "PackedWeight":  # fmt: skip
        """Build a weight of float codes, which has consecutive groups and no zero points."""
        zeros = scales.new_zeros((), dtype=torch.uint8).expand(scales.shape)
        group_map = consecutive_groups(codes.shape[1], group_size, scales.device)
        bits: Any = encoding.traits.bits
        return cls(codes, scales.float(), zeros, group_map, bits, group_size, encoding, table, row_scales)

    @classmethod
    def of_blocks(
        cls, encoding: Encoding, codes: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor | None = None,
        super_scales: torch.Tensor | None = None, super_offsets: torch.Tensor | None = None,
        table: torch.Tensor | None = None,
    ) -> "PackedWeight":  # fmt: skip
        """Build a weight of one of GGUF's types. With super scales, the scales and offsets are small integers."""
        weight = cls.of_floats(encoding, codes, scales, encoding.traits.spans[0], table)
        return dataclasses.replace(
            weight, zeros=codes.new_full((), encoding.traits.zero).expand(scales.shape),
            super_scales=super_scales, super_offsets=super_offsets,
            offsets=None if offsets is None else offsets.float(),
        )  # fmt: skip

    @staticmethod
    def cat(weights: Sequence["PackedWeight"]) -> "PackedWeight":
        """Concatenate weights along their outputs. They must have the same encoding, width and groups."""
        first = weights[0]
        present = (name for name in _PER_OUTPUT if getattr(first, name) is not None)
        joined: dict[str, Any] = {name: torch.cat([getattr(each, name) for each in weights]) for name in present}
        return dataclasses.replace(first, **joined)

    def rows(self, outputs: slice | torch.Tensor) -> "PackedWeight":
        taken = {name: values[outputs] for name in _PER_OUTPUT if (values := getattr(self, name)) is not None}
        return dataclasses.replace(self, **taken)

    def with_inputs(self, order: torch.Tensor) -> "PackedWeight":
        """Return weight[:, order]. If whole groups and super groups move, the result needs no act-order."""
        size, order = len(order), order.cpu()
        unit = SUPER_GROUP if self.super_scales is not None else self.group_size
        moved = {"codes": self.codes[:, order.to(self.codes.device)]}
        firsts = order[:: max(unit, 1)]
        if (
            unit > 0
            and not (size % unit or (firsts % unit).any())
            and torch.equal(order.view(-1, unit), firsts[:, None] + torch.arange(unit, device="cpu"))
            and (self.group_map.is_meta or not (self.group_map.diff() < 0).any())
        ):
            for name in set(_PER_OUTPUT) - {"codes", "row_scales"}:
                if (values := getattr(self, name)) is not None:
                    moved[name] = values.unflatten(1, (len(firsts), -1))[:, (firsts // unit).to(values.device)].flatten(
                        1
                    )
        else:
            moved["group_map"] = self.group_map[order.to(self.group_map.device)]
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]

    @property
    def is_symmetric(self) -> bool:
        """Whether the weight needs no zero points: its encoding has none, or all are the middle code."""
        return self.encoding != Encoding.INTEGER or bool((self.zeros == 1 << (self.bits - 1)).all())

    @property
    def levels(self) -> torch.Tensor:
        """The value of each code, in fp32."""
        if self.table is not None:
            return self.table
        levels = self.encoding.traits.levels or range(1 << self.bits)
        return torch.tensor(levels, dtype=torch.float32, device=self.scales.device)

    def whole_scales(self) -> torch.Tensor:
        """Return the group scales times any row scales or super scales, as fp32 [out, groups]."""
        return _times(self.scales, self.super_scales if self.row_scales is None else self.row_scales[:, None])

    def whole_offsets(self) -> torch.Tensor | None:
        """Return what each group adds to its weights, as fp32 [out, groups]."""
        sign = self.encoding.traits.offset_sign
        return None if self.offsets is None else sign * _times(self.offsets, self.super_offsets)

    def dequantize(self) -> torch.Tensor:
        """Return the dense weight as fp32 [out, in]."""
        groups = self.group_map.long()
        if self.encoding == Encoding.INTEGER:
            return (self.codes.float() - self.zeros[:, groups]) * self.scales[:, groups].float()
        dense = (self.levels - self.encoding.traits.zero)[self.codes.int()].mul_(self.whole_scales()[:, groups])
        offsets = self.whole_offsets()
        return dense if offsets is None else dense.add_(offsets[:, groups])


def _times(values: torch.Tensor, factors: torch.Tensor | None) -> torch.Tensor:
    """Multiply each run of a row's values by its factor, in fp32."""
    if factors is None:
        return values.float()
    return (values.float().unflatten(1, (factors.shape[1], -1)) * factors[..., None]).flatten(1)


def consecutive_groups(in_features: int, group_size: int, device: torch.device | str) -> torch.Tensor:
    """Return the group map of a weight without act-order."""
    inputs = torch.arange(in_features, dtype=torch.int32, device=device)
    return inputs // (in_features if group_size == -1 else group_size)


def from_e8m0(exponents: torch.Tensor) -> torch.Tensor:
    """Return 2 ** (byte - 127) in fp32. The byte 255, which stands for NaN, gives infinity."""
    return (exponents.view(torch.uint8).int() << 23).clamp_(min=1 << 22).view(torch.float32)


def to_e8m0(powers_of_two: torch.Tensor) -> torch.Tensor:
    return (powers_of_two.view(torch.int32) >> 23).to(torch.uint8)
