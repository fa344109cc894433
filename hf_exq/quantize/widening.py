"""Give a quantized weight 8-bit integer codes, so that it can hold an adapter's update.

An update is often a few hundredths of a 4-bit step. The new grid divides each old step into a whole number of smaller
ones, about 16, so the old values lie on it and only the update is rounded. That is done at random. The update is
still a fraction of a new step, and any rounding by a threshold would drop it, or distort it in all outputs alike.
"""

import dataclasses

import torch

from hf_exq.formats.packed import PackedWeight, consecutive_groups
from hf_exq.quantize.rounding import SMALLEST_SCALE, default_group_size, group_max

BITS = 8
TOO_LARGE = "The merged weight holds NaN, infinity or values too large for its scales."
_TOP, _MIDDLE = 255, 128
_CHUNK_ELEMENTS = 1 << 22
_USUAL_GROUPS = (32, 64, 128)
_GGUF_GROUP = 32  # that of Q8_0
_LEAST_RANGE_USED = 0.8  # A grid that holds the old values is given up if it would use less of the 256 codes.


def _group_size(weight: PackedWeight) -> int:
    """Returns the 8-bit group size. Large groups are split for a finer grid, and NVFP4's joined to avoid padding."""
    inputs, size = len(weight.group_map), weight.group_size
    usual = default_group_size(inputs)
    if weight.encoding.traits.is_block:
        return _GGUF_GROUP
    if weight.encoding:
        return size if size in _USUAL_GROUPS and inputs % size == 0 else usual
    is_large = size == -1 or (size > max(_USUAL_GROUPS) and size % usual == 0)
    in_order = torch.equal(weight.group_map, consecutive_groups(inputs, size, weight.group_map.device))
    return usual if in_order and inputs % usual == 0 and is_large else size


@torch.no_grad()
def widen(weight: PackedWeight, target: torch.Tensor | None = None) -> PackedWeight:
    """Returns the fp32 `target` in 8 bits, with the weight's act-order. With no target, integer weights stay exact.

    Only a weight that already has 8 bits keeps zero points, since more of vLLM's kernels take one without them.
    """
    if target is not None and not target.isfinite().all():
        raise ValueError(TOO_LARGE)
    outputs, inputs = weight.codes.shape
    size = _group_size(weight)
    # Linears share a matmul only if their scales have one type, so the type must not depend on the update.
    fits_fp16 = weight.encoding or torch.equal(weight.scales.half().float(), weight.scales.float())
    dtype, is_symmetric = torch.float16 if fits_fp16 else torch.float32, weight.bits < BITS or weight.is_symmetric
    # Each layer has its own seed.
    generator = torch.Generator(weight.codes.device).manual_seed(int(weight.codes.sum()))
    chunks, height = [], _CHUNK_ELEMENTS // inputs + 1
    for rows in (slice(start, start + height) for start in range(0, outputs, height)):
        before = weight.rows(rows).dequantize()
        grid = _old_grid(weight.rows(rows), size, dtype)
        chunks.append(_round(before, before if target is None else target[rows], grid, is_symmetric, generator))
    widened = PackedWeight.cat(chunks)
    if not widened.scales.isfinite().all():
        raise ValueError(TOO_LARGE)
    return widened


def _old_grid(weight: PackedWeight, size: int, dtype: torch.dtype) -> PackedWeight:
    """Returns the weight's scales and zero points for 8-bit codes in groups of `size`. Only integers keep their
    scales. The others get scales of 0."""
    group_map = consecutive_groups(len(weight.group_map), size, weight.codes.device)
    if weight.encoding.traits.is_block:  # Its inputs may be in another order than the file's.
        group_map = weight.group_map // (size // weight.group_size)
    if weight.encoding:
        scales = weight.scales.new_zeros(len(weight.codes), int(group_map.max()) + 1, dtype=dtype)
        return PackedWeight(weight.codes, scales, torch.full_like(scales, _MIDDLE).byte(), group_map, BITS, size)
    scales = weight.scales.to(dtype)
    zeros = weight.zeros if weight.bits == BITS else torch.full_like(weight.zeros, _MIDDLE)
    if size == weight.group_size:
        return dataclasses.replace(weight, scales=scales, zeros=zeros, bits=BITS)
    sources = weight.group_map[::size].long()
    return PackedWeight(weight.codes, scales[:, sources], zeros[:, sources], group_map, BITS, size)


def _round(
    before: torch.Tensor, target: torch.Tensor, old: PackedWeight, is_symmetric: bool, generator: torch.Generator
) -> PackedWeight:
    groups, update = old.group_map.long(), target - before
    # A negative scale mirrors its group, which gives the extra code below the middle to the larger side.
    signs = torch.where(old.scales < 0, -1.0, 1.0)
    mirrored = target * signs[:, groups]
    below, above = group_max(-mirrored, old), group_max(mirrored, old)
    if is_symmetric:
        finest = torch.maximum(below / (_MIDDLE + 0.49), above / (_MIDDLE - 0.51))
    else:
        finest = (below + above) / (_TOP - 1)  # The spare code lets the zero point be 1 or more, as GPTQ v1 needs.
    steps = _dividing_steps(old.scales.abs(), finest)
    zeros = old.zeros if is_symmetric else (below / steps).round().clamp(1, _TOP).byte()
    is_kept = (group_max(update.abs(), old) == 0) & (old.scales != 0)
    scales, zeros = old.scales.where(is_kept, steps * signs.to(steps)), old.zeros.where(is_kept, zeros)

    steps = scales.float()[:, groups]
    # Rounding to nearest adds half the noise, and is safe where there is no update, or where it spans several steps.
    is_nearest = (update == 0) | ((update / steps).abs().mean(1, keepdim=True) > 1)
    draws = torch.rand(target.shape, generator=generator, device=target.device).masked_fill_(is_nearest, 0.5)
    codes = (target / steps).add_(draws).floor_().add_(zeros[:, groups]).clamp_(0, _TOP).byte()
    return dataclasses.replace(old, codes=codes, scales=scales, zeros=zeros)


def _dividing_steps(old: torch.Tensor, finest: torch.Tensor) -> torch.Tensor:
    """Returns the smallest whole fraction of each old step that is at least `finest`, in the old steps' dtype."""
    finest = finest.clamp(min=SMALLEST_SCALE)
    fraction = old / (old / finest).floor()
    exact = fraction.where(fraction * _LEAST_RANGE_USED <= finest, finest)
    steps = exact.to(old.dtype)
    # The smallest fp16 numbers are so far apart that rounding one down would clip the group.
    return steps.where(steps >= 0.999 * exact, steps + SMALLEST_SCALE)
