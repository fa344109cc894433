"""Reach a layer wherever accelerate has put it."""

from typing import Any

import torch
from accelerate.utils import has_offloaded_params

from hf_exq.ops.layout import KernelWeight


def execution_device(module: Any) -> torch.device:
    if has_offloaded_params(module):
        return torch.device(module._hf_hook.execution_device)
    return next(module.parameters()).device


def replace_weight(layer: Any, weight: KernelWeight) -> None:
    """Give a QuantLinear a new weight with the same groups. An offloaded one stays offloaded."""
    if has_offloaded_params(layer):
        layer._hf_hook.weights_map["qweight"].data = weight.records.cpu()
        weight = KernelWeight(weight.records.to("meta"), layer.order, weight.layout)
    layer.set_kernel_weight(weight)
