"""Quantize inputs one after another, each making up for the errors of those before it, as GPTQ does.

The grids are fixed first, so inputs can go in order of importance while their groups stay as they are: no act-order.
Inputs may be split into bands that ignore each other. That needs less text, and all bands are solved side by side.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from hf_exq.formats.packed import PackedWeight
from hf_exq.ops.launch import abi, library
from hf_exq.ops.launch.queue import Queue
from hf_exq.quantize.rounding import require_finite
from hf_exq.quantize.search import search_grids

_BLOCK = abi.CONSTANTS["SOLVER_BLOCK"]  # inputs whose errors reach the later ones in one matmul
_STRIPS = 8
_CHUNK_ELEMENTS = 1 << 27  # This bounds the fp32 copies of a large weight.


def _in_bands(values: torch.Tensor, band: int) -> torch.Tensor:
    """Reshapes [..., inputs] to [..., bands, band], padding a short last band with zeros."""
    missing = -values.shape[-1] % band
    return (pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, band))


def operand(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns x as `token_products` takes it: in bf16 where tensor cores have that, and otherwise in fp32."""
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return x.to(device, torch.bfloat16 if has_bf16 else torch.float32)


def token_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Returns the fp32 sums of left rightᵀ over the tokens. Both are [bands, tokens, width]."""
    return left.mT @ right if left.dtype == torch.float32 else torch.bmm(left.mT, right, out_dtype=torch.float32)


class Moments:
    """The sum of x xᵀ over a layer's input tokens, within each band of inputs. By default there is one band.

    `trust` is how much of the correlations between inputs can be expected to hold on other text.
    """

    def __init__(self, in_features: int, device: torch.device, band: int | None = None, trust: float = 0.999) -> None:
        band = min(band or in_features, in_features)
        self.tokens, self.trust = 0, trust
        # Only the lower triangles are kept up to date.
        self.hessian = torch.zeros(-(-in_features // band), band, band, dtype=torch.float32, device=device)

    def add(self, x: torch.Tensor) -> None:
        band = self.hessian.shape[1]
        x = _in_bands(operand(x.reshape(-1, x.shape[-1]), self.hessian.device), band).transpose(0, 1)
        self.tokens += x.shape[1]
        strip = max(band // _STRIPS // 64 * 64, 192)
        for start in range(0, band, strip):  # Strips take little over half the work of a whole product.
            end = start + strip
            self.hessian[:, start:end, :end] += token_products(x[..., start:end], x[..., :end])


class Factors(NamedTuple):
    """Cholesky factors: with a band's inputs in `order`, its damped Hessian is upper @ upper.T."""

    order: torch.Tensor  # [bands, band], as indices into the layer's inputs
    upper: torch.Tensor
    tokens: int

    def unsorted(self, values: torch.Tensor, in_features: int) -> torch.Tensor:
        """Converts [bands, band, ...] in `order` to [in_features, ...]."""
        return values.flatten(0, 1)[self.order.flatten().argsort()[:in_features]]

    def sorted(self, rows: torch.Tensor) -> torch.Tensor:
        """Converts [out, in] to fp32 [bands, band, out] in `order`, so that one input's weights are adjacent."""
        return _in_bands(rows, self.order.shape[1]).flatten(1).T[self.order].float().contiguous()


def factorize(moments: Moments) -> Factors:
    energy = moments.hessian.diagonal(dim1=1, dim2=2)
    if not energy.isfinite().all():
        raise ValueError("its inputs overflow or are NaN. Load the model with dtype=torch.bfloat16 or torch.float32.")
    # Damping follows the median of the nonzero energies, as a few inputs can carry a thousand times all the rest.
    typical = energy.where(energy > 0, torch.nan).nanmedian().nan_to_num(1.0)
    # The fewer tokens there are per input, the less the correlations are trusted. This covers dead inputs too.
    damping = typical * (0.05 + max(energy.shape[1], 64) / max(moments.tokens, 1))
    damping = damping + (1 / moments.trust - 1) * energy
    rising = energy.argsort(dim=1, stable=True)
    bands = torch.arange(len(rising), device=rising.device)[:, None]
    for attempt in range(6):
        hessian = moments.hessian.tril(-1)
        hessian = hessian + hessian.mT
        hessian.diagonal(dim1=1, dim2=2).copy_(energy + damping * 10**attempt)
        hessian = hessian.gather(1, rising[..., None].expand_as(hessian))
        hessian = hessian.gather(2, rising[:, None].expand_as(hessian))
        lower, failed = torch.linalg.cholesky_ex(hessian)
        del hessian
        if not failed.any():
            return Factors(rising.flip(1) + bands * rising.shape[1], lower.flip(1, 2), moments.tokens)
        del lower
    raise ValueError("the statistics of its inputs are singular, however much they are damped. Use calibration=None.")


def correction(shortfall: torch.Tensor, factors: Factors, shrink: bool = True) -> torch.Tensor:
    """Returns what to add to a weight so that its output gains e, by least squares. `shortfall` sums e xᵀ."""
    in_features = shortfall.shape[1]
    half = torch.linalg.solve_triangular(factors.upper, factors.sorted(shortfall), upper=True)
    fitted = factors.unsorted(torch.linalg.solve_triangular(factors.upper.mT, half, upper=False), in_features).T
    trusted = factors.tokens / (factors.tokens + 3 * in_features)  # The rest would mostly overfit these tokens.
    return fitted * trusted if shrink else fitted


@torch.no_grad()
def compensate(targets: list[torch.Tensor], current: list[PackedWeight], factors: Factors) -> list[PackedWeight]:
    """Returns the `current` weights, quantized anew to give outputs closest to those of the dense `targets`.

    All the weights must read one input, and have the same bits and groups.
    """
    bands, band = factors.order.shape
    step = _CHUNK_ELEMENTS // (bands * (band + 16 * min(band, _BLOCK))) + 1  # A block takes many copies.
    chunks, symmetric = [], all(weight.is_symmetric for weight in current)
    for rows in (torch.cat(targets) if len(targets) > 1 else targets[0]).split(step):
        require_finite(rows.sum(1, dtype=torch.float32))
        scales, zeros = _search(rows, current[0], factors, symmetric)
        chunks.append((_choose_codes(rows, scales, zeros, current[0], factors), scales, zeros))
    sizes = [len(target) for target in targets]
    results = (torch.cat(parts).split(sizes) for parts in zip(*chunks, strict=True))
    return [
        dataclasses.replace(weight, codes=codes, scales=scales, zeros=zeros)
        for weight, codes, scales, zeros in zip(current, *results, strict=True)
    ]


def _search(
    rows: torch.Tensor, like: PackedWeight, factors: Factors, symmetric: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    # `members` lists each group's inputs, padded with the index of a dummy input of no weight or importance.
    groups, inputs = like.group_map.long().sort(stable=True)
    ranks = torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)
    members = groups.new_full((like.scales.shape[1], int(ranks.max()) + 1), len(groups))
    members[groups, ranks] = inputs
    # An input's error costs only the part of its energy that later inputs cannot make up for.
    importance = pad(factors.unsorted(factors.upper.diagonal(dim1=1, dim2=2).square(), len(groups)), (0, 1))
    scales, zeros = search_grids(
        pad(rows, (0, 1))[:, members].transpose(0, 1), importance[members], like.bits, symmetric
    )
    require_finite(scales)
    return scales.T.half(), zeros.T.to(torch.uint8)


def _choose_codes(
    rows: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, like: PackedWeight, factors: Factors
) -> torch.Tensor:
    order, upper, _ = factors
    errors = factors.sorted(rows)  # Each input's weights are overwritten by their errors in turn.
    codes = torch.empty_like(errors, dtype=torch.uint8)
    group_of = _in_bands(like.group_map, order.shape[1]).flatten()[order]
    scales, zeros = scales.T.float().contiguous(), zeros.T.float().contiguous()
    choose = _on_kernel if library.find_cuda(rows.device) else _on_torch
    choose(errors, codes, upper, scales, zeros, group_of.int().contiguous(), (1 << like.bits) - 1)
    return factors.unsorted(codes, rows.shape[1]).T.contiguous()


def _on_kernel(
    errors: torch.Tensor, codes: torch.Tensor, upper: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor,
    group_of: torch.Tensor, top_code: int,
) -> None:  # fmt: skip
    queue, band = Queue(library.find_cuda(errors.device)), errors.shape[1]  # type: ignore[arg-type]
    for start in range(0, band, _BLOCK):
        earlier = torch.bmm(upper[:, :start, start : start + _BLOCK].mT, errors[:, :start])
        addresses = [each.data_ptr() for each in (errors, codes, earlier, upper, scales, zeros, group_of)]
        sizes = *errors.shape, start, earlier.shape[1], top_code
        queue.run("exq_choose_codes", abi.ChooseCodes(*addresses, upper.stride(), *sizes))


def _on_torch(
    errors: torch.Tensor, codes: torch.Tensor, upper: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor,
    group_of: torch.Tensor, top_code: int,
) -> None:  # fmt: skip
    lowest, highest = -zeros, top_code - zeros
    for start in range(0, errors.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        groups, pending = group_of[:, block].T, errors[:, block]
        shares = (upper[:, : block.stop, block] / upper.diagonal(dim1=1, dim2=2)[:, None, block]).mT.contiguous()
        # From here on, the first dimension is the block's inputs, and each entry is [bands, 1, out].
        levels = torch.baddbmm(pending, shares[..., :start], errors[:, :start]).transpose(0, 1).contiguous()
        columns = [levels, pending.transpose(0, 1), shares[..., start:].transpose(0, 1)]
        columns += [each[groups] for each in (scales, lowest, highest)]
        inputs = zip(*(each[:, :, None] for each in columns), strict=True)
        for done, (level, error, share, scale, low, high) in enumerate(inputs):
            if done:
                level.baddbmm_(share[..., :done], pending[:, :done])
            level.div_(scale).round_().clamp_(low, high)
            error.addcmul_(level, scale, value=-1)
        codes[:, block] = levels.add_(zeros[groups]).transpose(0, 1)
