"""Seeded random packed weights."""

import torch

from hf_exq.formats.packed import PackedWeight, consecutive_groups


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
