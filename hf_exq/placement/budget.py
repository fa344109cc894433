"""Makes an automatic device map leave room for working memory beside the weights."""

import copy
import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import psutil
import torch
from transformers.integrations.accelerate import compute_module_sizes, expand_device_map, get_max_memory

from hf_exq.calibration.inputs import FEW_TOKENS, WIDEST_BAND
from hf_exq.calibration.parking import can_park
from hf_exq.calibration.room import Memory
from hf_exq.calibration.texts import BATCH_TOKENS
from hf_exq.engine.runtime.state import limit_scratch
from hf_exq.loading.experts.sources import DenseExperts
from hf_exq.loading.files.tensors import TensorSlice
from hf_exq.loading.loader import module_devices, packing_order
from hf_exq.loading.offloading import execution_device
from hf_exq.loading.plan import Plan
from hf_exq.log import warn_once
from hf_exq.nn.embedding import QuantEmbedding
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.stock import residual_streams
from hf_exq.ops.experts.layout import run_length
from hf_exq.ops.launch import memory
from hf_exq.quantize.rounding import CHUNK_ELEMENTS
from hf_exq.quantize.search import chunk_elements

ACTIVATION_SHARE = 0.1  # the share of a device that runs offloaded layers, kept for activations and the KV cache
PINNED_ACTIVATION_SHARE = 0.2  # larger, since a pinned layer costs far less time than an offloaded one
ENGINE_SHARE, ENGINE_BYTES = 0.1, 128 << 20  # A GPU keeps the lesser of these free for the engine.
SHARED_GPU_SHARE, SHARED_HOST_SHARE = 0.8, 0.1  # shares of free memory, if a GPU uses the host's
UNSPLIT_BYTES = 1 << 20  # torch's CUDA allocator may give a larger tensor up to this much more than it asks for.
PACKING_TENSORS = 4  # the most large tensors that packing a layer holds at once
FETCHED_AT_ONCE = 2  # pinned layers that are copied to the GPU together: an MLP's gate and up
USUAL_TOP_K = 8  # the number of experts that a token is assumed to use

DeviceMap = dict[str, Any]


class MemoryBudget:
    """Estimates of each device's peak memory, in bytes. The factors in the formulas come from measured peaks."""

    def __init__(self, model: Any, plan: Plan, tokens: int, max_memory: Any) -> None:
        """`tokens` is how many the load calibrates on."""
        self.model, self.plan, self.tokens = model, plan, tokens
        self.max_memory = max_memory = _shared_limits() if max_memory is None else max_memory
        self.calibrates, self.is_by_block = tokens > 0, tokens >= FEW_TOKENS
        self.limits = {place: int(limit) for place, limit in get_max_memory(max_memory).items() if place != "disk"}
        self.sizes, self.leaf_sizes = compute_module_sizes(model, only_modules=False)
        layers = {name: model.get_submodule(name) for name in plan.quantized}
        self.shapes = {name: layer.layout[:2] for name, layer in layers.items()}  # inputs and outputs
        # A pinned layer may be copied to the GPU whole, but of an embedding only rows are read.
        self.matrices = {name for name, layer in layers.items() if not isinstance(layer, QuantEmbedding)}
        self.experts = {name: layer.experts for name, layer in layers.items() if isinstance(layer, ExpertStack)}
        self.runs = {name: min(count, run_length(layers[name].layout)) for name, count in self.experts.items()}
        self.large = [name for name, _ in model.named_parameters() if self.sizes[name] > UNSPLIT_BYTES]

    def fit(self, infer: Callable[[Any], DeviceMap]) -> DeviceMap:
        """Return a device map. transformers' planner, `infer`, counts only weights, so we lower its limits."""
        device_map, lowered, hopeless = infer(self.max_memory), dict(self.limits), set()
        while unsolved := [pair for pair in self._excess(device_map).items() if pair[0] not in hopeless]:
            place, over = unsolved[0]
            over = max(over - self._slacks(device_map)[place], over // 2)  # A layer's slack leaves with it.
            trial = lowered | {place: max(lowered[place] - max(over, self.limits[place] // 64), 0)}
            lighter = infer(dict(trial))
            # An empty device cannot give up more, and the model must not end up running on the CPU.
            can_give = lowered[place] and place in device_map.values()
            if can_give and (_main_place(lighter) == "cpu") == (_main_place(device_map) == "cpu"):
                device_map, lowered = lighter, trial
                continue
            hopeless.add(place)
            if place == "cpu":  # The disk would be slower, and would not help.
                lowered[place] = self.limits[place]
                device_map = infer(dict(lowered))
        for place, over in self._excess(device_map).items():
            self._report(place, over)
        self.plan.packed_on_host = self._packing(device_map)[1]
        if gpus := set(device_map.values()) - {"cpu", "disk"}:
            limit_scratch(self.model, min(map(self._engine_bytes, gpus)) // 2)
        return device_map

    def _engine_bytes(self, gpu: Any) -> int:
        """Return the memory kept free for the engine on a GPU. Half of it is for attention's scratch."""
        return min(int(ENGINE_SHARE * self.limits[gpu]), ENGINE_BYTES)

    def with_pinned(self, gpu: Any, names: list[str]) -> "MemoryBudget":
        """Return a trial budget, with its own plan, for the model on one GPU with these modules pinned on the host."""
        trial = copy.copy(self)
        trial.plan = dataclasses.replace(self.plan, pinned=dict.fromkeys(names, torch.empty(0)))
        trial.plan.packed_on_host = trial._packing({"": gpu})[1]
        return trial

    def fits_on(self, gpu: Any) -> bool:
        return gpu not in self._excess({"": gpu})

    def measure(self) -> Memory | None:
        """Return the memory that there is for calibrating the loaded model, or None if that runs on a CPU."""
        layers = {name: self.model.get_submodule(name) for name in self.shapes}
        devices = {name: execution_device(layer) for name, layer in layers.items()}
        if any(device.type != "cuda" for device in devices.values()):
            return None
        host = int(min(self.limits.get("cpu", math.inf), psutil.virtual_memory().available)) - self._recorded_bytes()
        found, gpus = [], set(devices.values())
        for device in gpus:
            names = [name for name, own in devices.items() if own == device]
            free = memory.allowed_of(memory.free_bytes(device), device)
            if self.max_memory and device.index in self.limits:
                free = min(free, self.limits[device.index] - torch.cuda.memory_allocated(device))
            spare = free - self._solver_bytes(names, device.index) - self._dense_block_bytes(names, device.index)
            blocks: Counter[str] = Counter()
            for name in names:
                blocks[_block_name(name)] += layers[name].qweight.nbytes * can_park(layers[name])
            parks = self.is_by_block and not memory.shares_host_memory(device)
            found.append((free, spare, (blocks.total() - max(blocks.values())) * parks, host // len(gpus)))
        return Memory(*map(min, zip(*found, strict=True)))

    def pinned_bytes(self, name: str) -> int:
        return self.sizes[f"{name}.qweight" if name in self.shapes else f"{name}.weight"]

    def _report(self, place: Any, over: int) -> None:
        problem = f"{self.limits[place]:,} bytes on {'the CPU' if place == 'cpu' else f'GPU {place}'} are too few"
        if self.calibrates and place != "cpu":
            raise ValueError(
                f"{problem} to calibrate {self.plan.checkpoint.name}, however much is offloaded. Raise max_memory, "
                'pass ExqConfig(calibration=None), or quantize it once with device_map="cpu" and save it.'
            )
        warn_once(f"{problem} for the work beside the weights, which may take {over:,} more.")

    def _slacks(self, device_map: DeviceMap) -> Counter[Any]:
        slacks: Counter[Any] = Counter()
        for name, place in expand_device_map(device_map, self.large).items():
            slacks[place] += _slack(self.sizes[name], place)
        return slacks

    def _held(self, device_map: DeviceMap) -> Counter[Any]:
        held = self._slacks(device_map)
        for name, place in device_map.items():
            held[place] += self.sizes[name]
        for size in map(self.pinned_bytes, self.plan.pinned):
            held[device_map[""]] -= size + _slack(size, device_map[""])
            held["cpu"] += size
        return held

    def _largest_layer(self, device_map: DeviceMap, among: set[str]) -> int:
        prefixes = tuple(f"{name}.".lstrip(".") for name, place in device_map.items() if place in among)
        return max((size for name, size in self.leaf_sizes.items() if f"{name}.".startswith(prefixes)), default=0)

    def _excess(self, device_map: DeviceMap) -> dict[Any, int]:
        """Return the bytes by which each overfull device would exceed its limit."""
        main, held = _main_place(device_map), self._held(device_map)
        away = {"cpu", "disk"} - {main}
        work = Counter({"cpu": 2 * self._largest_layer(device_map, {"disk"})})  # a file's pages, and their copy
        fetched = [FETCHED_AT_ONCE * self.pinned_bytes(name) * (name in self.matrices) for name in self.plan.pinned]
        if (fetched_layer := max([self._largest_layer(device_map, away), *fetched])) or fetched:
            fetched_layer += _slack(fetched_layer, main)
            share = PINNED_ACTIVATION_SHARE if fetched else ACTIVATION_SHARE
            work[main] = max(work[main], fetched_layer) + int(share * self.limits.get(main, 0))
        for gpu in set(device_map.values()) - {"cpu", "disk"}:
            work[gpu] = max(work[gpu], self._engine_bytes(gpu))
        if self.calibrates:
            runs_on = {name: main if at in away else at for name, at in module_devices(self.plan, device_map).items()}
            for place in set(runs_on.values()):
                names = [name for name in self.shapes if runs_on[name] == place]
                work[place] = max(work[place], self._solver_bytes(names, place))
                work[place] += self._dense_block_bytes(names, place)
            work["cpu"] += self._recorded_bytes()
        work["cpu"] = max(work["cpu"], self._packing(device_map)[0])
        excess = {place: held[place] + work[place] - limit for place, limit in self.limits.items()}
        return {place: over for place, over in excess.items() if over > 0}

    def _packing(self, device_map: DeviceMap) -> tuple[int, set[str]]:
        """Return the host's peak working memory while packing, and the layers that their GPU has no room to pack."""
        devices, held = module_devices(self.plan, device_map), self._held(device_map)
        to_come: Counter[Any] = Counter()
        on_host, most = set(), 0
        for name in reversed(packing_order(self.model, self.plan, devices)):
            place, work = devices[name], self._packing_work(name)
            home = "cpu" if name in self.plan.pinned else place
            to_come[home] += self.sizes[name] + _slack(self.sizes[f"{name}.qweight"], home)
            if place not in ("cpu", "disk"):
                if held[place] - to_come[place] + work + _slack(work, place, PACKING_TENSORS) <= self.limits[place]:
                    continue
                on_host.add(name)
            most = max(most, work - to_come["cpu"])
        return most, on_host

    def _packing_work(self, name: str) -> int:
        """Return the working memory to pack a layer. A stack is packed in runs of experts, which are then joined."""
        run, joined = self.runs.get(name, 1), self.sizes[name] if name in self.experts else 0
        weights = run * self.shapes[name][0] * self.shapes[name][1]
        if not isinstance(self.plan.quantized[name], TensorSlice | DenseExperts):
            return max(joined, 6 * weights)
        rounding = max(6 * weights, 2 * weights + 10 * min(weights, CHUNK_ELEMENTS))
        return max(joined, run * self._stored_bytes(name) + rounding)

    def _stored_bytes(self, name: str) -> int:
        """Return the size in the checkpoint of a dense layer, or of one expert of a stack."""
        source: Any = self.plan.quantized[name]
        return self.shapes[name][0] * self.shapes[name][1] * self.plan.checkpoint.index[source.key].dtype.itemsize

    def _solver_bytes(self, names: list[str], place: Any) -> int:
        """Return the calibration solver's peak memory. Layers that read the same input are solved together."""
        readers: dict[tuple[str, int], list[str]] = {}
        for name in names:
            readers.setdefault((name.rpartition(".")[0], self.shapes[name][0]), []).append(name)
        most, searched = 0, chunk_elements(torch.device("cpu" if place == "cpu" else "cuda"))
        for (_, inputs), group in readers.items():
            weights = inputs * sum(self.shapes[name][1] for name in group)
            statistics = 12 * inputs * (inputs if self.is_by_block else min(inputs, WIDEST_BAND))
            copies = 2 * sum(map(self._stored_bytes, group)) + (12 if self.is_by_block else 4) * weights
            scratch = max(12 * min(weights, 1 << 26), 10 * min(16 * weights, searched))
            stacks = 3 * sum(
                self.sizes[name] for name in group if name in self.experts
            )  # old, solved and joined copies
            most = max(most, statistics + copies + scratch + stacks)
        return most

    def _dense_block_bytes(self, names: list[str], place: Any) -> int:
        """Return the memory for one block's dense weights, experts' statistics and activations, if it runs alone."""
        if not self.is_by_block:
            return 0
        blocks: Counter[str] = Counter()
        dtype = torch.float32 if place == "cpu" else self.model.dtype
        for name in names:
            source: Any = self.plan.quantized[name]
            (inputs, outputs), count = self.shapes[name], self.experts.get(name, 1)
            cast = inputs * outputs * dtype.itemsize * (self.plan.checkpoint.index[source.key].dtype != dtype)
            # An expert has either its rows or their Hessian on the device, whichever is smaller.
            most_rows = min(count * max(2 * inputs, FEW_TOKENS), USUAL_TOP_K * self.tokens)
            statistics = 2 * inputs * most_rows * (name in self.experts)
            blocks[_block_name(name)] += count * (self._stored_bytes(name) + cast) + statistics
        return max(blocks.values()) + 20 * BATCH_TOKENS * max(self.shapes[name][0] for name in names)

    def _recorded_bytes(self) -> int:
        """Return the host memory for calibration's recorded activations, and for one mixture's dense weights."""
        widths, size = [inputs for inputs, _ in self.shapes.values()], self.model.dtype.itemsize
        stacks = 3 * max((count * self._stored_bytes(name) for name, count in self.experts.items()), default=0)
        routed = [min(count, USUAL_TOP_K) * self.shapes[name][0] for name, count in self.experts.items()]
        if self.is_by_block:  # These are two streams of the width that most layers read, and one mixture's rows.
            width = Counter(widths).most_common(1)[0][0] * residual_streams(self.model.config.get_text_config())
            return stacks + size * self.tokens * (2 * width + sum(routed[:3]))
        unrouted = [inputs for name, (inputs, _) in self.shapes.items() if name not in self.experts]
        return stacks + size * self.tokens * (sum(unrouted) + sum(routed))


def _block_name(layer: str) -> str:
    return re.split(r"(?<=\d)\.", layer)[0]


def _shared_limits() -> dict[Any, int] | None:
    """Return default limits if the GPU shares the host's memory, where transformers' would be far too low."""
    if not (torch.cuda.is_available() and memory.shares_host_memory(0)):
        return None
    free = memory.free_bytes(0)
    return {0: int(SHARED_GPU_SHARE * free), "cpu": int(SHARED_HOST_SHARE * free)}


def has_ample_room(model: Any) -> bool:
    """Whether every device could easily hold the model, so that measuring its exact size can be skipped."""
    return 3 * model.get_memory_footprint() < min(get_max_memory(_shared_limits()).values())


def _slack(size: int, place: Any, tensors: int = 1) -> int:
    """Return the most that the allocator takes beyond `size` bytes, when they are in this many tensors."""
    return 0 if place in ("cpu", "disk") else UNSPLIT_BYTES * min(tensors, (size - 1) // UNSPLIT_BYTES)


def _main_place(device_map: DeviceMap) -> Any:
    """Return the device on which accelerate runs offloaded layers."""
    return min(set(device_map.values()) - {"cpu", "disk"}, default="cpu")
