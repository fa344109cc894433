"""Works out where `device_map="auto"` would put a planned model on this machine, without reading a weight."""

from collections import Counter
from typing import Any, NamedTuple

from transformers.integrations.accelerate import infer_auto_device_map

from hf_exq import upstream
from hf_exq.loading.plan import Plan
from hf_exq.ops.launch.lending import Terms
from hf_exq.placement.budget import MemoryBudget
from hf_exq.placement.pinning import Pinning, choose, only_gpu


class Pinned(NamedTuple):
    embeddings: int
    mixtures: int  # those with any of their stacks pinned
    all_mixtures: int
    layers: int  # other quantized layers
    expert_bytes: int
    cache_bytes: int  # the most that the cache of those experts takes


class Preview(NamedTuple):
    limits: dict[Any, int]  # the free bytes of each GPU, and of "cpu"
    weights: dict[Any, int]  # the bytes in each of these places, and on "disk"
    pinned: Pinned | None = None  # Without this, accelerate offloads whatever is not on a GPU.
    obstacle: str = ""  # why it is not pinned instead
    mapped_bytes: int = 0  # of tables that stay in the checkpoint's files


def _pinned(budget: MemoryBudget, way: Pinning, spare: int) -> Pinned:
    stacks = way.sizes.keys() & budget.experts.keys()
    mixtures, all_mixtures = (len({name.rpartition(".")[0] for name in names}) for names in (stacks, budget.experts))
    embeddings, expert_bytes = len(way.sizes.keys() - budget.matrices), sum(way.sizes[name] for name in stacks)
    layers = len(way.sizes) - embeddings - len(stacks)
    return Pinned(embeddings, mixtures, all_mixtures, layers, expert_bytes, way.is_cached * min(spare, expert_bytes))


def preview(model: Any, plan: Plan) -> Preview:
    budget, whole = MemoryBudget(model, plan, 0, None), upstream.unsplit_classes(model)
    device_map = budget.fit(lambda limits: infer_auto_device_map(model, dict(limits or budget.limits), whole))
    weights = Counter[Any]()
    for name, place in device_map.items():
        weights[place] += budget.sizes[name]
    found = Preview(budget.limits, weights, mapped_bytes=sum(each.nbytes for each in plan.tables.values()))
    if (gpu := only_gpu(budget)) is None or not weights.keys() & {"cpu", "disk"}:
        return found
    try:
        way = choose(budget, gpu)[0]
    except RuntimeError as error:
        return found._replace(obstacle=str(error))
    if not way.sizes:  # Only offloading needs the room that it lacked.
        return found._replace(weights={gpu: weights.total()})
    on_host, limit = sum(way.sizes.values()), budget.limits[gpu]
    terms = Terms(limit, weights.total() - on_host, 0)
    pinned = _pinned(budget, way, max(0, limit - terms.weights - terms.margin))
    return found._replace(weights={gpu: terms.weights, "cpu": on_host}, pinned=pinned)
