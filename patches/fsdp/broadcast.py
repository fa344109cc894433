"""Prepare the ranks that accelerate is about to fill from the first one, under `cpu_ram_efficient_loading`.

accelerate sends tensors into the shapes that each rank has. Its function for that is imported by name, by TRL too, so
the plugin's `set_auto_wrap_policy` is wrapped: every way to shard a model calls it first, on all ranks.
"""

import functools
from typing import Any

import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import compare_versions

from hf_exq.nn.fully_sharded import is_fully_sharded
from hf_exq.nn.linear import has_quantized_layers
from hf_exq.parallel.first_rank import take_first_ranks_layouts
from hf_exq.patching import Patcher


def install(patch: Patcher) -> None:
    stock = FullyShardedDataParallelPlugin.set_auto_wrap_policy

    @functools.wraps(stock)
    def set_auto_wrap_policy(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        will_broadcast = self.cpu_ram_efficient_loading and dist.is_initialized()
        if will_broadcast and has_quantized_layers(model) and not is_fully_sharded(model):
            if not compare_versions("accelerate", ">=", "1.16"):  # Older ones send only sharded tensors, and no layout.
                raise ValueError(
                    "FSDP's cpu_ram_efficient_loading needs accelerate 1.16 for packed weights. "
                    "Run `pip install -U accelerate`, or switch that option off."
                )
            take_first_ranks_layouts(model)
        return stock(self, model, *args, **kwargs)

    patch(FullyShardedDataParallelPlugin, "set_auto_wrap_policy", set_auto_wrap_policy)
