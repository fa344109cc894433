"""Seeded random packed weights."""

import torch

from hf_exq.formats.packed import Encoding, PackedWeight, consecutive_groups


def random_weight(
    in_features, out_features, group_size=128, *, bits=4, symmetric=False, act_order=False,
    scale_dtype=torch.float16, seed=0, device="cpu",
):  # fmt: skip
    rng = torch.Generator(device).manual_seed(seed)
    group_map = consecutive_groups(in_features, group_size, device)
    per_group = (out_features, int(group_map[-1]) + 1)
    if act_order:
        group_map = group_map[torch.randperm(in_features, generator=rng, device=device)]

    def codes(*shape):
        return torch.randint(1 << bits, shape, generator=rng, dtype=torch.uint8, device=device)

    zeros = codes(*per_group).fill_(1 << (bits - 1)) if symmetric else codes(*per_group)
    scales = (torch.rand(per_group, generator=rng, device=device) + 0.5) * 0.064 / (1 << bits)
    return PackedWeight(codes(out_features, in_features), scales.to(scale_dtype), zeros, group_map, bits, group_size)


FLOATS = {  # an encoding, and its usual group size
    "nf4": (Encoding.TABLE, 64),
    "nvfp4": (Encoding.NVFP4, 16),
    "mxfp4": (Encoding.MXFP4, 32),
    "fp8": (Encoding.FP8, 128),
}


def random_floats(kind, in_features, out_features, group_size=None, *, seed=0, device="cpu"):
    """Returns a weight with every code, and E4M3 scales of every sign and exponent. NF4's table is random."""
    rng = torch.Generator().manual_seed(seed)
    encoding, usual = FLOATS[kind]
    group_size = group_size or usual
    per_group = (out_features, int(consecutive_groups(in_features, group_size, "cpu")[-1]) + 1)

    def e4m3(*shape):
        codes = torch.randint(256, shape, generator=rng, dtype=torch.uint8)
        return codes - (codes & 127 == 127).byte()

    def near(value, *shape):
        return (torch.rand(shape, generator=rng) + 0.5) * value

    codes = e4m3(out_features, in_features) if kind == "fp8" else e4m3(out_features, in_features) % 16
    scales = {
        "nf4": near(0.03, *per_group),
        "nvfp4": e4m3(*per_group).view(torch.float8_e4m3fn).float(),
        "mxfp4": 2.0 ** torch.randint(-10, -5, per_group, generator=rng),
        "fp8": near(1e-3, *per_group),
    }[kind]
    table = (2 * torch.rand(16, generator=rng) - 1).to(device) if kind == "nf4" else None
    rows = near(1e-4 if kind == "nvfp4" else 0.2, out_features).to(device) if encoding.traits.has_row_scales else None
    return PackedWeight.of_floats(encoding, codes.to(device), scales.to(device), group_size, table, rows)


BLOCKS = {each.name.lower(): each for each in Encoding if each.traits.is_block}


def random_blocks(kind, in_features, out_features, *, seed=0, device="cpu"):
    """Returns a weight of one of GGUF's types, with every code, and scales over their whole range."""
    rng, encoding = torch.Generator().manual_seed(seed), BLOCKS[kind]
    traits = encoding.traits
    per_group, size = (
        (out_features, in_features // traits.spans[0]),
        0.064 / (256 if traits.has_table else 2**traits.bits),
    )

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=rng).to(device)

    def near(value, *shape):
        return ((torch.rand(shape, generator=rng) + 0.5) * value).half().to(device)

    codes, middle = integers(0, 2**traits.bits, out_features, in_features).byte(), 2 ** (traits.bits - 1)
    table = integers(-127, 128, 16).float() if traits.has_table else None
    if not traits.has_super_scales:
        scales = near(size, *per_group) * (2 * integers(0, 2, *per_group) - 1)
        offsets = (-middle * scales + near(size, *per_group)) if traits.offset_sign else None
        return PackedWeight.of_blocks(encoding, codes, scales, offsets, table=table)
    low, high = (0, 16) if traits.shares_byte else (0, 64) if traits.offset_sign else (-128, 128)
    supers = near(size / high, out_features, in_features // 128)
    offsets = (integers(low, high, *per_group), near(middle * size / high, *supers.shape))
    offsets, super_offsets = offsets if traits.offset_sign else (None, None)
    return PackedWeight.of_blocks(
        encoding, codes, integers(low, high, *per_group), offsets, supers, super_offsets, table
    )
