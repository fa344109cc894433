"""Move a quantized weight to a nearby target in its own format, without data.

An adapter moves a weight by a few hundredths of a step, so rounding the sum to nearest gives back the old codes.
Instead a few codes move by a whole step, chosen at random so that each output keeps its share of the update.
"""

import dataclasses

import torch

from hf_exq.formats.packed import PackedWeight
from hf_exq.log import warn_once
from hf_exq.quantize import float_grids
from hf_exq.quantize.rounding import SMALLEST_SCALE, group_max
from hf_exq.quantize.widening import TOO_LARGE

_CHUNK_ELEMENTS = 1 << 22
_CERTAIN = 1 << 24  # Chances are summed as integers, which is exact on every device.
# Evening out the chances disturbs the model less than making them proportional.
_EVENING_EXPONENT = 0.65
_MOST_COMPENSATION = 1.25
_MOST_CLIPPED = 0.3  # the share of an update that may lie more than a step outside grids that cannot grow


@torch.no_grad()
def merge(weight: PackedWeight, target: torch.Tensor) -> PackedWeight:
    """Returns `weight` moved to the fp32 `target`, with the same bits, groups and symmetry. It is deterministic."""
    if not target.isfinite().all():
        raise ValueError(TOO_LARGE)
    is_symmetric, widened = weight.is_symmetric, float_grids.with_larger_scales(weight, target)
    generator = torch.Generator().manual_seed(int(weight.codes.sum()))  # The seed differs from layer to layer.
    draws = torch.randint(_CERTAIN, (len(target), 1), generator=generator, device="cpu").to(target.device)
    chunks = []
    height = _CHUNK_ELEMENTS // target.shape[1] + 1
    for rows in (slice(start, start + height) for start in range(0, len(target), height)):
        old = weight.rows(rows)
        if weight.encoding:
            chunks.append(_merge_float_rows(old, widened.rows(rows), target[rows], draws[rows]))
        else:
            chunks.append(_merge_rows(_rescaled(old, target[rows]), target[rows], draws[rows], is_symmetric))
    merged = PackedWeight.cat(chunks)
    if not merged.whole_scales().isfinite().all():
        raise ValueError(TOO_LARGE)
    return merged


def _rescaled(weight: PackedWeight, target: torch.Tensor) -> PackedWeight:
    """Moves into the scales the part of the update that multiplies a whole output, as DoRA's magnitudes do."""
    dense = weight.dequantize()
    factors = (dense * target).sum(1, keepdim=True) / (dense * dense).sum(1, keepdim=True)
    return dataclasses.replace(weight, scales=(weight.scales * factors.nan_to_num(1)).to(weight.scales.dtype))


def _merge_rows(weight: PackedWeight, target: torch.Tensor, draws: torch.Tensor, is_symmetric: bool) -> PackedWeight:
    top, groups = (1 << weight.bits) - 1, weight.group_map.long()
    steps = weight.scales.float()[:, groups]
    moves = ((target - weight.dequantize()) / steps).nan_to_num(0)  # The moves are in steps. A scale may be 0.
    places = weight.codes + moves

    # A group whose target has left its grid by more than a step gets a new grid.
    outgrown = group_max(torch.maximum(places - top, -places), weight) > 1
    regridded = outgrown[:, groups]
    moves.masked_fill_(regridded, 0)
    codes = weight.codes + _whole_steps(moves, steps, (places < 0) | (places > top), draws)
    if outgrown.any():
        scales, zeros = _covering_grids(group_max(-target, weight), group_max(target, weight), weight, is_symmetric)
        scales, zeros = scales.where(outgrown, weight.scales), zeros.where(outgrown, weight.zeros)
        codes = torch.where(regridded, (target / scales[:, groups]).round() + zeros[:, groups], codes)
        weight = dataclasses.replace(weight, scales=scales, zeros=zeros)
    return dataclasses.replace(weight, codes=codes.clamp(0, top).to(torch.uint8))


def _merge_float_rows(old: PackedWeight, new: PackedWeight, target: torch.Tensor, draws: torch.Tensor) -> PackedWeight:
    """Moves floats or blocks to the target under the scales of `new`. A step is the gap between adjacent levels."""
    groups, offsets = new.group_map.long(), new.whole_offsets()
    ordered, scales = float_grids.SortedLevels(new.levels - new.encoding.traits.zero), new.whole_scales()[:, groups]
    before, shift = old.dequantize(), 0 if offsets is None else offsets[:, groups]
    ranks = ordered.place(((before - shift) / scales).nan_to_num(0, 0, 0))[0].round().clamp(0, ordered.top)
    places, gaps = ordered.place(((target - shift) / scales).nan_to_num(0, 0, 0))
    moves = (places - ranks).masked_fill_(target == before, 0)
    if new.encoding.traits.is_block:
        clipped = (places - places.clamp(-1, ordered.top + 1)) * gaps * scales
        if clipped.norm() > _MOST_CLIPPED * (target - before).norm():
            warn_once("the adapter moves weights beyond their GGUF blocks' range, which clips them. Merge in 8 bits.")
    ranks = ranks + _whole_steps(moves, gaps * scales, (places < 0) | (places > ordered.top), draws)
    codes = ordered.codes[ranks.clamp(0, ordered.top).long()]
    stays = new.levels[codes.int()] == new.levels[old.codes.int()]  # This keeps the code of -0 from becoming that of 0.
    return dataclasses.replace(new, codes=torch.where(stays, old.codes, codes))


def _whole_steps(
    moves: torch.Tensor, steps: torch.Tensor, is_blocked: torch.Tensor, draws: torch.Tensor
) -> torch.Tensor:
    """Rounds moves to whole steps, at random. Rows of large moves go to nearest, which is unbiased for them."""
    is_large = moves.abs().clamp(max=1).mean(1, keepdim=True) > 0.4
    return torch.where(is_large, moves.round(), _round_at_random(moves, steps, is_blocked, draws))


def _round_at_random(
    moves: torch.Tensor, steps: torch.Tensor, is_blocked: torch.Tensor, draws: torch.Tensor
) -> torch.Tensor:
    sizes = moves.abs()
    is_sparse = sizes.amax(1, keepdim=True) < 0.5
    chances = torch.where(is_sparse, _sparse_chances(sizes, steps, is_blocked), sizes)
    # Each output has one draw, and steps wherever the running sum passes a whole number, so the count is steady.
    taken = ((chances * _CERTAIN).long().cumsum(1) + draws) // _CERTAIN
    return taken.diff(dim=1, prepend=torch.zeros_like(draws)) * moves.sign()


def _sparse_chances(sizes: torch.Tensor, steps: torch.Tensor, is_blocked: torch.Tensor) -> torch.Tensor:
    """Returns each code's chance to move. One at the grid's end cannot move outwards, so the others make up for it."""
    worth, free = sizes * steps.square(), sizes.masked_fill(is_blocked, 0)

    def along_update(values: torch.Tensor) -> torch.Tensor:
        return (values * worth).sum(1, keepdim=True)

    evened = free**_EVENING_EXPONENT
    wanted = torch.minimum(along_update(sizes), _MOST_COMPENSATION * along_update(free))
    return evened * (wanted / along_update(evened)).nan_to_num(0)


def _covering_grids(
    below: torch.Tensor, above: torch.Tensor, like: PackedWeight, is_symmetric: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns scales and zero points whose grids reach from -below to above."""
    middle = 1 << (like.bits - 1)
    exact = torch.maximum(below / middle, above / (middle - 1)) if is_symmetric else (below + above) / (2 * middle - 1)
    scales = exact.clamp(min=SMALLEST_SCALE).to(like.scales.dtype)
    return scales, like.zeros if is_symmetric else (below / scales).round().clamp(max=2 * middle - 1).to(torch.uint8)
