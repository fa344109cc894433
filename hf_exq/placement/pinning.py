"""Chooses the weights that stay in pinned host memory, for a model that is too large for its one GPU."""

import bisect
import itertools
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from hf_exq.loading.offloading import pin
from hf_exq.loading.plan import Plan
from hf_exq.loading.selection import tied_modules
from hf_exq.log import warn_once
from hf_exq.nn.embedding import QuantEmbedding
from hf_exq.ops.experts.matmul import MAX_EXPERTS
from hf_exq.ops.launch import pinned
from hf_exq.placement.budget import DeviceMap, MemoryBudget

AMPLE_SHARE = 0.75  # A cache gains little from having room for more than this share of a mixture's experts.
HOST_SHARE = 0.8  # the most of the host's available memory that is pinned by choice
_EMBEDDINGS = (nn.Embedding, QuantEmbedding)


def _cheapest_first(budget: MemoryBudget) -> list[str]:
    """Order modules by the cost of pinning them: a token reads one embedding row, a few experts, but all of a layer."""
    tied = tied_modules(budget.model)
    embeddings = [name for name, module in budget.model.named_modules() if type(module) in _EMBEDDINGS]
    embeddings = [name for name in embeddings if name not in tied and name not in budget.plan.dense]
    layers = [name for name in budget.shapes if name not in tied and name not in embeddings]
    return embeddings + sorted(layers, key=lambda name: name not in budget.experts)


class Pinning(NamedTuple):
    sizes: dict[str, int]  # the bytes of each module that is pinned
    is_cached: bool = False  # whether the GPU's spare memory caches the mixtures among them


def _can_cache(budget: MemoryBudget) -> bool:
    """Whether the experts run on the grouped kernels, which alone read the cache."""
    return budget.model.dtype != torch.float32 and max(budget.experts.values(), default=0) <= MAX_EXPERTS


def _counts_for_cache(budget: MemoryBudget, names: list[str], fewest: int) -> list[int]:
    """Return the numbers of modules that are worth pinning for a cache, the best last. Each ends with a mixture.

    A mixture on the GPU has all its experts there, used or not. So more mixtures leave than have to, and share the
    memory that this frees. Once each has room for most of its experts, another would only take host memory.
    """
    totals = [0, *itertools.accumulate(budget.pinned_bytes(name) * (name in budget.experts) for name in names)]
    ends = {name.rpartition(".")[0]: end for end, name in enumerate(names, 1) if name in budget.experts}.values()
    host = min(budget.limits.get("cpu", 0), HOST_SHARE * psutil.virtual_memory().available)
    counts: list[int] = []
    for end in (end for end in ends if end >= fewest and totals[fewest]):
        if sum(map(budget.pinned_bytes, names[:end])) > host:
            break
        counts.append(end)
        if (1 - AMPLE_SHARE) * totals[end] >= totals[fewest]:
            break
    return counts


def choose(budget: MemoryBudget, gpu: Any) -> list[Pinning]:
    """Return ways to fit the model on the GPU, the best first. Raise a RuntimeError that says why there is none."""
    names = _cheapest_first(budget)
    counts = range(len(names) + 1)
    fewest = bisect.bisect_left(counts, True, key=lambda count: budget.with_pinned(gpu, names[:count]).fits_on(gpu))
    if fewest not in counts:
        raise RuntimeError("the GPU has no room for the weights that are not quantized")
    if (size := sum(map(budget.pinned_bytes, names[:fewest]))) > budget.limits.get("cpu", 0):
        raise RuntimeError(f"the host has no room for {size:,} bytes")
    is_cached = _can_cache(budget) and not budget.experts.keys().isdisjoint(names[:fewest])
    best = _counts_for_cache(budget, names, fewest)[-1:] if is_cached else []
    return [
        Pinning({name: budget.pinned_bytes(name) for name in names[:count]}, is_cached)
        for count in dict.fromkeys([*best, fewest])
    ]


def _reserve(budget: MemoryBudget, gpu: Any) -> None:
    plan, ways = budget.plan, choose(budget, gpu)
    for way in ways:
        try:
            plan.pinned = {name: pinned.reserve(torch.device("cuda", gpu), size) for name, size in way.sizes.items()}
            break
        except RuntimeError:  # Some systems pin only a part of their memory.
            if way is ways[-1]:
                raise
    plan.packed_on_host = budget.with_pinned(gpu, list(way.sizes)).plan.packed_on_host
    plan.cache_limit = budget.limits[gpu] if way.is_cached else None
    warn_once(
        f"the model does not fit on the GPU, which reads {sum(way.sizes.values()) / 1e9:.1f} GB of weights from pinned "
        f"host memory{', and keeps the experts that were last used' if way.is_cached else ''}. That is slower."
    )


def only_gpu(budget: MemoryBudget) -> int | None:
    gpus = [place for place, limit in budget.limits.items() if isinstance(place, int) and limit]
    return gpus[0] if len(gpus) == 1 else None


def pin_in_place_of_offloading(budget: MemoryBudget, device_map: DeviceMap) -> DeviceMap:
    """Pin what does not fit, if possible, and return the device map to load by. `plan.pinned` gets the memory."""
    places, plan, gpu = set(device_map.values()), budget.plan, only_gpu(budget)
    if gpu is None or not places & {"cpu", "disk"} or not torch.cuda.is_available():
        return device_map
    try:
        _reserve(budget, gpu)
    except RuntimeError as error:
        warn_once(f"offloading layers through accelerate, which is much slower than pinned memory, because {error}.")
        return device_map
    for name in plan.pinned.keys() & plan.quantized.keys():  # Empty them, or transformers reserves GPU memory for them.
        layer = budget.model.get_submodule(name)
        layer.set_kernel_weight(layer.kernel_weight._replace(records=layer.qweight[:0]))
    budget.model.hf_device_map = {"": gpu}
    return budget.model.hf_device_map | dict.fromkeys(plan.pinned.keys() - plan.quantized.keys(), "cpu")


def pin_embeddings(model: Any, plan: Plan) -> None:
    """Pin the embeddings after transformers has loaded them to the CPU. Packed layers were pinned as they were read."""
    while plan.pinned:
        name, memory = plan.pinned.popitem()
        pin(model.get_submodule(name), "weight", memory)
