"""Round-to-nearest quantization."""

from collections.abc import Collection

import torch
from torch.nn.functional import pad

from hf_exq.formats.packed import NF4, PackedWeight, consecutive_groups
from hf_exq.formats.readers import bitsandbytes

CHUNK_ELEMENTS = 1 << 24  # This bounds the fp32 copy of a large weight.
CPU_CHUNK_ELEMENTS = 1 << 20  # malloc would map new memory for each larger copy, which costs more than the rounding.
SMALLEST_SCALE = 2.0**-24  # fp16's smallest positive number


def check_options(bits: int, group_size: int | None) -> None:
    if type(bits) is not int or bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}.")
    if group_size is not None and (type(group_size) is not int or (group_size < 1 and group_size != -1)):
        raise ValueError(f"group_size must be a positive integer, or -1 for one group per output, not {group_size!r}.")


def common_group_size(widths: Collection[int]) -> int | None:
    """Returns the largest usual group size that divides every width. Some readers take only one size per model."""
    return next((size for size in (128, 64, 32) if all(width % size == 0 for width in widths)), None)


def default_group_size(in_features: int) -> int:
    """Returns the largest usual group size that divides the width, or else 128, with a short last group."""
    return common_group_size([in_features]) or 128


def group_max(values: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """Returns the largest of the [out, in] `values` in each of the weight's groups, and at least 0."""
    groups = weight.group_map.long().expand_as(values)
    return values.new_zeros(weight.scales.shape).scatter_reduce_(1, groups, values, "amax")


def require_finite(values: torch.Tensor) -> None:
    if not values.isfinite().all():
        raise ValueError("the weight holds NaN, infinity or values too large for fp16 scales.")


@torch.no_grad()
def round_to_nearest(weight: torch.Tensor, bits: int, group_size: int, symmetric: bool = False) -> PackedWeight:
    """Quantizes a dense [out, in] weight on its device, with fp16 scales."""
    check_options(bits, group_size)
    in_features = weight.shape[1]
    width = in_features if group_size == -1 else min(group_size, in_features)
    chunks, size = [], min(CHUNK_ELEMENTS, CPU_CHUNK_ELEMENTS) if weight.is_cpu else CHUNK_ELEMENTS
    for rows in weight.split(size // in_features + 1):
        # Every range includes 0, so padding a short last group with zeros changes nothing.
        groups = pad(rows.float(), (0, -in_features % width)).unflatten(1, (-1, width))
        scales, zeros = (_symmetric_grids if symmetric else _shifted_grids)(groups, (1 << bits) - 1)
        codes = (groups / scales).round_().add_(zeros).clamp_(0, (1 << bits) - 1).to(torch.uint8)
        chunks.append((codes.flatten(1)[:, :in_features], scales.squeeze(2), zeros.squeeze(2).to(torch.uint8)))
        del groups  # The next chunk's fp32 copy takes its memory.
    codes, scales, zeros = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    require_finite(scales)
    return PackedWeight(
        codes, scales, zeros, consecutive_groups(in_features, group_size, weight.device), bits, group_size
    )


def _shifted_grids(groups: torch.Tensor, top_code: int) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    exact = (high - low) / top_code
    # Codes are chosen for the scale as it is stored. Rounding it up keeps the whole range within reach.
    scales = exact.half().clamp(min=SMALLEST_SCALE)
    scales = (scales.view(torch.int16) + (scales < exact)).view(torch.float16)
    # An all-zero group takes the middle code, as a zero point of 0 would rule out GPTQ v1.
    return scales, torch.where(exact > 0, (-low / scales).round(), (top_code + 1) // 2)


def signed_extremes(groups: torch.Tensor) -> torch.Tensor:
    """Returns the value that is furthest from 0 along the last dimension."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)  # A CPU's aminmax takes ten times as long.
    return torch.where(-low > high, low, high)


def _symmetric_grids(groups: torch.Tensor, top_code: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns scales and middle zero points. A scale's sign gives the one extra level to the group's larger side."""
    middle = (top_code + 1) // 2
    scales = (signed_extremes(groups) / -middle).half()
    return scales.masked_fill(scales == 0, SMALLEST_SCALE), groups.new_full(scales.shape, middle)


@torch.no_grad()
def round_to_nf4(weight: torch.Tensor) -> PackedWeight:
    """Quantizes a dense [out, in] weight to NF4 as bitsandbytes does, without nested scales."""
    size, levels = bitsandbytes.BLOCK_SIZES[0], torch.tensor(NF4, dtype=torch.float32, device=weight.device)
    codes, largest = [], []
    for chunk in weight.reshape(-1).split(CHUNK_ELEMENTS):
        blocks = pad(chunk.float(), (0, -len(chunk) % size)).view(-1, size)
        largest.append(blocks.abs().amax(1, keepdim=True))
        scaled = blocks * (1 / largest[-1].clamp(min=1e-38))  # A division would round differently.
        codes.append(torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8).view(-1))
    require_finite(absmax := torch.cat(largest).view(-1))
    return bitsandbytes.from_blocks(torch.cat(codes)[: weight.numel()].view(weight.shape), absmax, size, levels)
