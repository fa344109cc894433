"""Reads and writes FP4 and FP8 weights, which compressed-tensors, ModelOpt and `fp8` store alike under other names.

FP4 is [outputs, inputs / 2] bytes with the even input in the low half, and a scale for each 16 inputs (NVFP4, with one
more for the tensor) or 32 (MXFP4). FP8 is E4M3 [outputs, inputs], with a scale for the tensor, each output or block.
"""

import math
from collections.abc import Mapping

import torch

from hf_exq.formats.bitstream import unpack
from hf_exq.formats.module import SCALE_DTYPES, Headers, Origin, PackedModule, group_count
from hf_exq.formats.packed import Encoding, PackedWeight, from_e8m0, to_e8m0

E4M3 = torch.float8_e4m3fn
ACTIVATION_SUFFIXES = ("input_scale", "input_global_scale", "activation_scale")
SUFFIXES = ("weight", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", *ACTIVATION_SUFFIXES)
KEPT = ("weight_global_scale", "weight_shape", *ACTIVATION_SUFFIXES)
FP4_GROUPS = {Encoding.NVFP4: 16, Encoding.MXFP4: 32}
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def _suffixes(headers: Headers) -> tuple[str, str, str]:
    """Return the suffixes of the codes, of the scales, and of NVFP4's global scale."""
    codes = "weight_packed" if "weight_packed" in headers.tensors else "weight"
    scales = "weight_scale_inv" if "weight_scale_inv" in headers.tensors else "weight_scale"  # Both multiply.
    return codes, scales, "weight_global_scale" if headers.settings.format == "compressed-tensors" else "weight_scale_2"


def describe(headers: Headers) -> PackedModule:
    codes, scales, whole = _suffixes(headers)
    declared = headers.settings.floats
    dtypes = [E4M3] * (Encoding.FP8 in declared) + [torch.uint8] * bool(declared & FP4_GROUPS.keys())
    is_fp8 = headers.require(codes, dtypes).dtype == E4M3
    module = _describe_fp8(headers, codes, scales) if is_fp8 else _describe_fp4(headers, codes, scales, whole)
    read = {codes, scales, "weight_shape", *ACTIVATION_SUFFIXES, *[whole] * (module.encoding == Encoding.NVFP4)}
    if other := min(headers.tensors.keys() - read, default=None):
        raise headers.error(other, f"is no part of a weight in {module.encoding.name}")
    return module


def _describe_fp4(headers: Headers, codes: str, scales: str, whole: str) -> PackedModule:
    declared, outputs = headers.settings.floats, headers.out_features
    headers.require_shape(codes, [torch.uint8], outputs, -(-headers.in_features // 2))
    dtypes = [E4M3] * (Encoding.NVFP4 in declared) + [*_EXPONENTS] * (Encoding.MXFP4 in declared)
    encoding = Encoding.NVFP4 if headers.require(scales, dtypes).dtype == E4M3 else Encoding.MXFP4
    headers.require_shape(scales, dtypes, outputs, group_count(headers.in_features, FP4_GROUPS[encoding]))
    if encoding == Encoding.NVFP4:
        is_scalar = whole in headers.tensors and not headers.tensors[whole].shape
        headers.require_shape(whole, SCALE_DTYPES, *() if is_scalar else (1,))
    return PackedModule.of(headers, 4, (FP4_GROUPS[encoding],), encoding)


def _describe_fp8(headers: Headers, codes: str, scales: str) -> PackedModule:
    outputs, inputs = headers.out_features, headers.in_features
    headers.require_shape(codes, [E4M3], outputs, inputs)
    shape = headers.tensors[scales].shape if scales in headers.tensors else ()
    headers.require(scales, [*SCALE_DTYPES, torch.float8_e8m0fnu], len(shape))
    if math.prod(shape) == 1:
        return PackedModule.of(headers, 8, (-1,), Encoding.FP8, outputs)
    if shape in ((outputs,), (outputs, 1)):
        return PackedModule.of(headers, 8, (-1,), Encoding.FP8)
    for rows, columns in headers.settings.blocks:
        counts = group_count(outputs, rows), group_count(inputs, columns)
        if shape in (counts, (counts[0], 1, counts[1], 1)):
            return PackedModule.of(headers, 8, (columns,), Encoding.FP8, rows)
    raise headers.wrong_shape(scales, "one scale, or one for each output or for each block that the settings declare")


def _values(module: PackedModule, suffix: str, stored: torch.Tensor) -> torch.Tensor:
    values = from_e8m0(stored) if stored.dtype in _EXPONENTS else stored.float()
    module.check_scales(suffix, values)
    return values


def read(module: PackedModule, tensors: Mapping[str, torch.Tensor]) -> PackedWeight:
    codes_suffix, scales_suffix, whole = _suffixes(module)
    outputs, encoding = module.out_features, module.encoding
    codes, scales = tensors[codes_suffix].view(torch.uint8), _values(module, scales_suffix, tensors[scales_suffix])
    if encoding == Encoding.FP8:
        if not codes.is_meta and (codes & 127).max() == 127:
            raise module.error(codes_suffix, "has values that are not finite (NaN or infinity)")
        scales = scales.reshape(-1, group_count(module.in_features, module.group_size))
        scales = scales.repeat_interleave(module.block_rows, dim=0)[:outputs]
        row_scales = scales.new_ones(outputs)
        if module.group_size == -1:
            scales, row_scales = torch.ones_like(scales), scales[:, 0]
        return PackedWeight.of_floats(encoding, codes, scales, module.group_size, row_scales=row_scales)
    factors = None
    if encoding == Encoding.NVFP4:
        factor = _values(module, whole, tensors[whole]).reshape(1)
        factors = _values(module, whole, 1 / factor if whole == "weight_global_scale" else factor).repeat(outputs)
    codes = unpack(codes, 4, module.in_features).contiguous()
    return PackedWeight.of_floats(encoding, codes, scales, module.group_size, row_scales=factors)


def _stored_codes(weight: PackedWeight) -> torch.Tensor:
    if weight.encoding == Encoding.FP8:
        return weight.codes.contiguous().view(E4M3)
    codes = torch.nn.functional.pad(weight.codes, (0, weight.codes.shape[1] % 2))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _fp4_scales(weight: PackedWeight) -> torch.Tensor:
    scales = weight.scales.contiguous()
    return scales.to(E4M3) if weight.encoding == Encoding.NVFP4 else to_e8m0(scales)


def _divisor(factor: torch.Tensor, stored: torch.Tensor | None) -> torch.Tensor:
    """Return the fp32 number whose reciprocal is closest to `factor`. In a tie, the `stored` number wins."""
    near = (1 / factor).view(torch.int32) + torch.tensor([0, -1, 1], dtype=torch.int32, device=factor.device)
    candidates = near.view(torch.float32)
    if stored is not None:
        candidates = torch.cat([stored.to(factor).view(1), candidates])
    return candidates[(1 / candidates - factor).abs().argmin()].view(1).clone()


def write_weight_only(weight: PackedWeight) -> dict[str, torch.Tensor]:
    """Return a layer's tensors in compressed-tensors' layout, whatever format it was read from."""
    if weight.encoding == Encoding.FP8:
        return {"weight": _stored_codes(weight), "weight_scale": weight.whole_scales().contiguous()}
    tensors = {"weight_packed": _stored_codes(weight), "weight_scale": _fp4_scales(weight)}
    if weight.row_scales is not None:
        tensors["weight_global_scale"] = _divisor(weight.row_scales[:1], None)
    return tensors


def write(weight: PackedWeight, origin: Origin) -> dict[str, torch.Tensor]:
    """Return a layer's tensors with the names, shapes and dtypes that it was read from."""
    module, (codes, scales, whole) = origin.module, _suffixes(origin.module)
    tensors = {codes: _stored_codes(weight)}
    if weight.encoding == Encoding.FP8:
        values = weight.whole_scales()[:: module.block_rows].contiguous()
        tensors[scales] = to_e8m0(values) if module.tensors[scales].dtype in _EXPONENTS else values
    else:
        tensors[scales] = _fp4_scales(weight)
    if weight.encoding == Encoding.NVFP4 and weight.row_scales is not None:
        factor = weight.row_scales[:1].clone()
        tensors[whole] = _divisor(factor, origin.kept[whole]) if whole in origin.kept else factor
    for suffix, tensor in tensors.items():
        shape, dtype = module.tensors[suffix].shape, module.tensors[suffix].dtype
        tensors[suffix] = (tensor.view(dtype) if dtype.itemsize == 1 else tensor.to(dtype)).reshape(shape)
    return {**origin.kept, **tensors}
