"""The quantized matmul in plain PyTorch: the path where no kernels run."""

import torch

from hf_exq.ops.layout import TILE, KernelWeight, input_columns, read_columns


def dequantize(weight: KernelWeight, dtype: torch.dtype) -> torch.Tensor:
    stored = read_columns(weight.records, weight.layout)
    spans = stored.codes.unflatten(1, (-1, weight.layout.span))
    if stored.encoding:
        spans = (stored.levels - weight.layout.traits.zero)[spans.int()]
    else:
        spans = spans.float().sub_(stored.zeros.float()[..., None])
    spans.mul_(stored.whole_scales()[..., None])
    if (offsets := stored.whole_offsets()) is not None:
        spans.add_(offsets[..., None])
    return spans.flatten(1)[:, input_columns(weight)].to(dtype)


def embed(weight: KernelWeight, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the rows `ids`. Only the tiles that hold them are unpacked."""
    tiles, places = (ids // TILE).unique(return_inverse=True)
    needed = KernelWeight(weight.records[tiles], weight.order, weight.layout._replace(out_features=len(tiles) * TILE))
    return dequantize(needed, dtype)[places * TILE + ids % TILE]


def linear(x: torch.Tensor, weight: KernelWeight, bias: torch.Tensor | None) -> torch.Tensor:
    # Like the kernels, this neither rounds the weights nor accumulates in 16 bits.
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        y = torch.nn.functional.linear(x.to(wide), dequantize(weight, wide), None if bias is None else bias.to(wide))
    return y.to(x.dtype)
