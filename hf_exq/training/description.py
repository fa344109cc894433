"""Describes a model's body for training, and keeps the description until the model changes."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hf_exq.engine.model.adapters import watch_adapter
from hf_exq.engine.model.architectures import family_of
from hf_exq.engine.model.decoder import watch_body
from hf_exq.engine.model.parts import StreamMix
from hf_exq.engine.model.streams import read_last_norm
from hf_exq.engine.model.watch import Watch
from hf_exq.nn import lora
from hf_exq.nn.linear import PackedLayer
from hf_exq.nn.stock import NOT_ON_ONE_DEVICE, Unsupported, require_unsharded
from hf_exq.ops.experts.cache import caches_of
from hf_exq.ops.launch import library
from hf_exq.ops.launch.backend import Library
from hf_exq.training.layers import TrainingReader
from hf_exq.training.memory import Memory

Result = TypeVar("Result")

_known: "weakref.WeakKeyDictionary[Any, _Known]" = weakref.WeakKeyDictionary()  # by body


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def reader_of(body: Any, autocast: torch.dtype | None) -> tuple[TrainingReader, Library, torch.dtype]:
    """Returns a reader, the kernels of the model's device, and the dtype in which a step computes."""
    packed = next((each for each in body.layers.modules() if isinstance(each, PackedLayer)), None)
    if packed is None:
        raise Unsupported("the model has no quantized layer")
    if (kernels := library.find_cuda(packed.qweight.device)) is None:
        raise Unsupported(NOT_ON_ONE_DEVICE)
    model_dtype = packed.compute_dtype
    dtype = autocast or model_dtype
    if dtype not in kernels.dtypes:
        raise Unsupported(f"the model computes in {dtype}; load it with dtype={kernels.dtypes[-1]}")
    if dtype == torch.float16 != model_dtype:  # The stock code then sums the branches in fp32, and may need its range.
        raise Unsupported(f"a {model_dtype} model is under fp16 autocast; load it with dtype=torch.float16")
    return TrainingReader(body, dtype, model_dtype, kernels.device), kernels, dtype


class Description:
    """It holds the body's tensors, but none of its modules."""

    def __init__(self, body: Any, autocast: torch.dtype | None) -> None:
        read, self.kernels, self.dtype = reader_of(body, autocast)
        self.family, self.rotary = read.family, read.rotary
        self.blocks = [read.layer(block) for block in read.blocks(body.layers)]
        self.norm = read.layer(last := read_last_norm(read, read.family.member(body, "norm")))
        self.norm_weight = (last.norm if isinstance(last, StreamMix) else last).weight  # as wide as all the streams
        self.memory = Memory(self.kernels, self.blocks, caches_of(body.layers.parameters()))


class _Known:
    """A description, or why there is none, with all that shows whether that still holds."""

    def __init__(self, body: Any, autocast: torch.dtype | None) -> None:
        self.found: list[Description | str] = []  # It is emptied when a module dies, so that the weights can too.
        self._watch = watch = Watch(on_expiry=self.found.clear)
        try:
            self.found.append(Description(body, autocast))
        except Unsupported as reason:
            self.found.append(str(reason))
        owners = body.layers, family_of(body.config).member(body, "norm")
        layers = [each for owner in owners for each in owner.modules() if lora.is_lora_layer(each)]
        for layer in layers:
            for name in layer.active_adapters if not lora.is_parameter_wrapper(layer) else ():
                watch_adapter(watch, layer, name)
        watch_body(body, watch)
        parameters = [each for owner in owners for each in owner.parameters()]
        self._layers = list(map(weakref.ref, layers))
        self._floats = [weakref.ref(each) for each in parameters if each.is_floating_point()]
        self._seen = self._look(body, autocast)

    def _look(self, body: Any, autocast: torch.dtype | None) -> list[Any]:
        """Returns what a watch does not see: which adapters are active, and which parameters are trained."""
        layers: list[Any] = [each() for each in self._layers]
        adapters = [(lora.active_names(each), len(each._forward_pre_hooks)) for each in layers]
        trained = [getattr(each(), "requires_grad", None) for each in self._floats]
        return [autocast, id(body._modules), id(body.config), adapters, trained]

    def description(self) -> Description:
        if isinstance(found := self.found[0], str):
            raise Unsupported(found)
        return found

    def pin(self) -> list[Any] | None:
        return self._watch.pin()

    def holds(self, body: Any, autocast: torch.dtype | None) -> bool:
        return self._watch.holds() and self._look(body, autocast) == self._seen


def run_described(body: Any, autocast: torch.dtype | None, run: Callable[[Description], Result]) -> Result:
    """Calls `run` with the body's description under that autocast dtype, or raises `Unsupported`.

    If the tensors are in place, the last description is tried at once, and checked while the device works.
    """
    if (known := _known.get(body)) is not None and (pinned := known.pin()) is not None:
        try:
            result = run(known.description())
        except Exception:
            if known.holds(body, autocast):
                raise
        else:
            if known.holds(body, autocast):
                return result
            del result
        del pinned
    require_unsharded(body)
    known = _known[body] = _Known(body, autocast)
    return run(known.description())


def memory_of(body: Any) -> Memory | None:
    """Returns what manages the memory of the body's steps, if it has taken any."""
    found = _known[body].found if body in _known else []
    return next((each.memory for each in found if isinstance(each, Description)), None)
