"""Chooses the weights that stay in pinned host memory, for a model that is too large for its one GPU."""

import bisect
from typing import Any

import torch
from torch import nn

from hf_exq.loading.offloading import pin
from hf_exq.loading.plan import Plan
from hf_exq.loading.selection import tied_modules
from hf_exq.log import warn_once
from hf_exq.nn.embedding import QuantEmbedding
from hf_exq.ops.launch import pinned
from hf_exq.placement.budget import DeviceMap, MemoryBudget

_EMBEDDINGS = (nn.Embedding, QuantEmbedding)


def _cheapest_first(budget: MemoryBudget) -> list[str]:
    """Order modules by the cost of pinning them: a token reads one embedding row, a few experts, but all of a layer."""
    tied = tied_modules(budget.model)
    embeddings = [name for name, module in budget.model.named_modules() if type(module) in _EMBEDDINGS]
    embeddings = [name for name in embeddings if name not in tied and name not in budget.plan.dense]
    layers = [name for name in budget.shapes if name not in tied and name not in embeddings]
    return embeddings + sorted(layers, key=lambda name: name not in budget.experts)


def _reserve(budget: MemoryBudget, gpu: Any) -> None:
    names = _cheapest_first(budget)
    counts = range(len(names) + 1)
    count = bisect.bisect_left(counts, True, key=lambda count: budget.with_pinned(gpu, names[:count]).fits_on(gpu))
    if count not in counts:
        raise RuntimeError("the GPU has no room for the weights that are not quantized")
    sizes = {name: budget.pinned_bytes(name) for name in names[:count]}
    if sum(sizes.values()) > budget.limits.get("cpu", 0):
        raise RuntimeError(f"the host has no room for {sum(sizes.values()):,} bytes")
    budget.plan.pinned = {name: pinned.reserve(torch.device("cuda", gpu), size) for name, size in sizes.items()}
    budget.plan.packed_on_host = budget.with_pinned(gpu, names[:count]).plan.packed_on_host
    warn_once(
        f"{sum(sizes.values()) / 1e9:.1f} GB of weights do not fit on the GPU, which reads them from pinned host "
        "memory. That is slower."
    )


def pin_in_place_of_offloading(budget: MemoryBudget, device_map: DeviceMap) -> DeviceMap:
    """Pin what does not fit, if possible, and return the device map to load by. `plan.pinned` gets the memory."""
    places, plan = set(device_map.values()), budget.plan
    gpus = [place for place, limit in budget.limits.items() if isinstance(place, int) and limit]
    if len(gpus) != 1 or not places & {"cpu", "disk"} or not torch.cuda.is_available():
        return device_map
    try:
        _reserve(budget, gpus[0])
    except RuntimeError as error:
        warn_once(f"offloading layers through accelerate, which is much slower than pinned memory, because {error}.")
        return device_map
    for name in plan.pinned.keys() & plan.quantized.keys():  # Empty them, or transformers reserves GPU memory for them.
        layer = budget.model.get_submodule(name)
        layer.set_kernel_weight(layer.kernel_weight._replace(records=layer.qweight[:0]))
    budget.model.hf_device_map = {"": gpus[0]}
    return budget.model.hf_device_map | dict.fromkeys(plan.pinned.keys() - plan.quantized.keys(), "cpu")


def pin_embeddings(model: Any, plan: Plan) -> None:
    """Pin the embeddings after transformers has loaded them to the CPU. Packed layers were pinned as they were read."""
    while plan.pinned:
        name, memory = plan.pinned.popitem()
        pin(model.get_submodule(name), "weight", memory)
