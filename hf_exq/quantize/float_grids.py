"""Find the levels and scales that a float weight may move to while it still fits its checkpoint's format."""

import dataclasses

import torch

from hf_exq.formats.packed import Encoding, PackedWeight
from hf_exq.formats.readers.bitsandbytes import BLOCK_SIZES
from hf_exq.quantize.rounding import group_max

_E4M3 = torch.float8_e4m3fn
_REACH = 1.25  # Past this multiple of a group's highest level, clamping costs more than coarser steps do.


class SortedLevels:
    """The distinct finite levels of a float format, in rising order."""

    def __init__(self, levels: torch.Tensor) -> None:
        self.values = levels[levels.isfinite()].unique()
        self.codes = (levels == self.values[:, None]).int().argmax(1).to(torch.uint8)
        self.top = len(self.values) - 1

    def place(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each value's fractional rank among the levels, unclamped, and the width of the gap that it is in."""
        below = (torch.bucketize(values.contiguous(), self.values) - 1).clamp_(0, self.top - 1)
        gaps = self.values.diff()[below]
        return below + (values - self.values[below]) / gaps, gaps


def _doubled_until(ratio: torch.Tensor) -> torch.Tensor:
    return ratio.clamp(min=1).log2().ceil().exp2()


def _most_in_block(by_group: torch.Tensor, groups: int) -> torch.Tensor:
    """Gives each group the maximum of its bitsandbytes block. Those blocks run on from one output into the next."""
    blocks = torch.nn.functional.pad(by_group.flatten(), (0, -by_group.numel() % groups)).view(-1, groups)
    return blocks.amax(1).repeat_interleave(groups)[: by_group.numel()].view_as(by_group)


def with_larger_scales(weight: PackedWeight, target: torch.Tensor) -> PackedWeight:
    """Returns the weight with larger scales where the target lies far outside its levels. Its codes are then stale."""
    if not weight.encoding or weight.encoding.traits.is_block:  # GGUF's blocks keep their scales.
        return weight
    needed = group_max(target.abs(), weight) / weight.levels.nan_to_num(0).max()
    scales, row_scales, present = weight.scales, weight.row_scales, weight.whole_scales().abs()
    outgrown = needed > _REACH * present
    if not outgrown.any():
        return weight
    if weight.encoding == Encoding.TABLE and (sharing := BLOCK_SIZES[0] // weight.group_size) > 1:
        needed, outgrown = _most_in_block(needed, sharing), _most_in_block(outgrown, sharing)
    if row_scales is None:
        needed = needed.log2().ceil().exp2() if weight.encoding == Encoding.MXFP4 else needed
        return dataclasses.replace(weight, scales=torch.where(outgrown, needed, scales))
    # Outputs may share a stored scale, so all grow alike. Doubling keeps their precision.
    if weight.encoding == Encoding.FP8:
        growth = _doubled_until((needed / present).nan_to_num(0, 0).max())
        return dataclasses.replace(weight, row_scales=row_scales * growth)
    scales = torch.where(outgrown, needed / row_scales[:, None], scales)
    growth = _doubled_until(scales.max() / torch.finfo(_E4M3).max)
    return dataclasses.replace(weight, scales=(scales / growth).to(_E4M3).float(), row_scales=row_scales * growth)
