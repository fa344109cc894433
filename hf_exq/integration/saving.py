"""A quantized model's state as the tensors and settings of a GPTQ checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import align_module_device

from hf_exq.formats import export
from hf_exq.formats.packed import PackedWeight
from hf_exq.loading.names import saved_names
from hf_exq.loading.selection import is_plain_linear
from hf_exq.nn.linear import QuantLinear
from hf_exq.ops.layout import KernelWeight, from_kernel


def _packed_weight(name: str, layer: QuantLinear, state: Mapping[str, torch.Tensor]) -> PackedWeight:
    records, order = state[f"{name}.qweight"], state.get(f"{name}.order")
    if records.is_meta:  # offloaded
        with align_module_device(layer):
            return from_kernel(layer.kernel_weight)
    if (records.shape, records.dtype, order is None) != (layer.layout.shape, torch.int32, layer.order is None):
        raise ValueError(f"state_dict does not hold the packed tensors of {name}. Pass this model's own state_dict().")
    return from_kernel(KernelWeight(records, order, layer.layout))


def gptq_checkpoint(
    model: Any, state: Mapping[str, torch.Tensor], transforms: list[Any]
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """`state` with GPTQ tensors in place of the kernels' layout, and the `quantization_config` that describes them."""
    linears = {
        name: each for name, each in model.named_modules() if isinstance(each, QuantLinear) or is_plain_linear(each)
    }
    layers = {
        name: each for name, each in linears.items() if isinstance(each, QuantLinear) and f"{name}.qweight" in state
    }
    saved = saved_names(linears, transforms)
    head = model.get_output_embeddings()
    # The version depends on every layer's zero points. Unpacking twice keeps one layer in memory, not all.
    settings = export.quantization_config(
        {saved[name]: export.summarize(_packed_weight(name, layer, state)) for name, layer in layers.items()},
        dense=[saved[name] for name in linears if name not in layers],
        head=next((saved[name] for name, module in linears.items() if module is head), "lm_head"),
    )
    tensors = dict(state)
    for name, layer in layers.items():
        tensors.pop(f"{name}.order", None)
        written = export.write(_packed_weight(name, layer, state), settings["checkpoint_format"])
        tensors |= {f"{name}.{suffix}": tensor.cpu() for suffix, tensor in written.items()}
    return tensors, settings
