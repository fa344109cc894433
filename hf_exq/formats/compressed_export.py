"""Packed weights as a compressed-tensors checkpoint, which quantizes no activations."""

from collections.abc import Mapping
from typing import Any

import torch

from hf_exq.formats import scaled_floats
from hf_exq.formats.bitstream import pack
from hf_exq.formats.compressed_tensors import FORMATS
from hf_exq.formats.export import Summary, stored_scales
from hf_exq.formats.packed import Encoding, PackedWeight

_VERSION = "0.21.0"  # whose layout this is. Before 0.10, missing zero points meant something else
_SCALE_DTYPES = {Encoding.NVFP4: "torch.float8_e4m3fn", Encoding.MXFP4: "torch.uint8"}


def write(weight: PackedWeight, symmetric: bool) -> dict[str, torch.Tensor]:
    if weight.encoding:
        return scaled_floats.write_weight_only(weight)
    tensors = {
        "weight_packed": pack(weight.codes, weight.bits),
        "weight_scale": stored_scales(weight).contiguous(),
        "weight_shape": torch.tensor(weight.codes.shape, device="cpu"),
    }
    return tensors if symmetric else tensors | {"weight_zero_point": pack(weight.zeros.T, weight.bits).T.contiguous()}


def _group(encoding: Encoding, bits: int, size: int, symmetric: bool, targets: list[str]) -> dict[str, Any]:
    weights = {
        "num_bits": bits,
        "type": "float" if encoding else "int",
        "symmetric": symmetric or bool(encoding),
        "strategy": "channel" if size == -1 else "tensor_group" if encoding == Encoding.NVFP4 else "group",
        "group_size": None if size == -1 else size,
        "dynamic": False,
    } | ({"scale_dtype": _SCALE_DTYPES[encoding]} if encoding in _SCALE_DTYPES else {})
    activations = {"input_activations": None, "output_activations": None}
    return {"targets": targets, "format": FORMATS[encoding], "weights": weights, **activations}


def quantization_config(packed: Mapping[str, Summary], dense: list[str], symmetric: bool) -> dict[str, Any]:
    members: dict[tuple[Encoding, int, int], list[str]] = {}
    for name, layer in packed.items():
        members.setdefault((layer.encoding, layer.bits, layer.group_size), []).append(name)
    usual = max(members, key=lambda scheme: len(members[scheme]))
    # Readers prefer a module's name to its class, and some prefer the earlier group.
    schemes = sorted(members, key=usual.__eq__)
    groups = [_group(*each, symmetric, ["Linear"] if each == usual else members[each]) for each in schemes]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": dense,
        "version": _VERSION,
    }
