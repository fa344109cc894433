"""FSDP2's `cpu_ram_efficient_loading`: only the first rank reads and quantizes the packed weights.

The other ranks keep placeholders without storage, and accelerate sends each of them its shards.
"""

from typing import Any

import torch.distributed as dist
from accelerate.utils import parse_flag_from_env
from torch import nn

from hf_exq.log import warn_once
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.linear import PackedLayer
from hf_exq.ops.experts.layout import placeholder
from hf_exq.ops.layout import KernelWeight


def waits_for_first_rank(config: Any, device_map: Any) -> bool:
    """Whether this rank leaves the packed weights out of a load. A model that is spread in another way needs them."""
    is_asked = parse_flag_from_env("FSDP_CPU_RAM_EFFICIENT_LOADING") and dist.is_initialized()
    if (
        not is_asked
        or dist.get_rank() == 0
        or isinstance(device_map, str)
        or getattr(config, "distributed_config", None)
    ):
        return False
    warn_once(
        "only the first rank loads the packed weights, because FSDP's cpu_ram_efficient_loading is on. On the others, "
        "the model cannot run until accelerate has prepared it, as a Trainer does."
    )
    return True


def take_first_ranks_layouts(model: nn.Module) -> None:
    """Gives the other ranks placeholders of the first one's sizes, which depend on the weights' values."""
    layers = [module for module in model.modules() if isinstance(module, PackedLayer)]
    message = [[(layer.layout, layer.order is not None) for layer in layers]]
    dist.broadcast_object_list(message, src=0)
    if dist.get_rank() == 0:
        return
    owners = {layer.qweight: layer for layer in layers}
    tied = [(layer, owner) for layer in layers if (owner := owners[layer.qweight]) is not layer]
    for layer, (layout, has_order) in zip(layers, message[0], strict=True):
        weight = KernelWeight.placeholder(layout, has_order)
        layer.set_kernel_weight(placeholder(layer.experts, weight) if isinstance(layer, ExpertStack) else weight)
    for layer, owner in tied:
        layer.weight = owner.weight
