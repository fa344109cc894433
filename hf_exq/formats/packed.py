"""The one type that every checkpoint dialect and quantizer produces."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class PackedWeight:
    """weight[n, k] = scales[n, g] * (codes[n, k] - zeros[n, g]), where g = group_map[k]."""

    codes: torch.Tensor  # uint8 [out, in]
    scales: torch.Tensor  # fp16, bf16 or fp32 [out, groups]
    zeros: torch.Tensor  # uint8 [out, groups], the true zero points
    group_map: torch.Tensor  # int32 [in]
    bits: int  # 4 or 8
    group_size: int  # inputs in a full group, or -1 for one group over all inputs

    def dequantize(self) -> torch.Tensor:
        """The dense fp32 [out, in] weight."""
        groups = self.group_map.long()
        return (self.codes.float() - self.zeros[:, groups]) * self.scales[:, groups].float()


def consecutive_groups(in_features: int, group_size: int, device: torch.device | str) -> torch.Tensor:
    """The group map of a weight without act-order."""
    inputs = torch.arange(in_features, dtype=torch.int32, device=device)
    return inputs // (in_features if group_size == -1 else group_size)
