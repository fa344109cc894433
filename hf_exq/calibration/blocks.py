"""Run one block of a model at a time, whatever the architecture.

The model's own forward prepares the block's masks and positions. The blocks before it just return a stored output.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import nn

from hf_exq.loading.offloading import execution_device
from hf_exq.nn.experts.stack import ExpertStack


class StopForward(Exception):
    """Ends a forward pass that has given all that was needed of it."""

    def __init__(self, output: Any = None) -> None:
        self.output = output


class NotSeparable(Exception):
    """A model's blocks cannot run one at a time. The message says why."""


@contextlib.contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Replaces these modules' forwards within the block. That bypasses accelerate's hooks, which work the same way."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in earlier.items():
            vars(module).pop("forward", None)
            if own is not None:
                vars(module)["forward"] = own


def _copy(output: Any, device: torch.device | str) -> Any:
    return recursively_apply(lambda tensor: tensor.to(device, copy=True), output)


def hidden_of(output: Any) -> torch.Tensor:
    """Returns the hidden states in a block's output."""
    return output if isinstance(output, torch.Tensor) else output[0]


def _stack_and_block(model: nn.Module, name: str) -> tuple[nn.Module, nn.Module]:
    """Returns the outermost list of modules around a layer, and the member that holds it, or else the layer itself."""
    module = model
    for part in name.split("."):
        parent, module = module, module.get_submodule(part)
        if isinstance(parent, nn.ModuleList):
            return parent, module
    return nn.ModuleList(), module


def block_of(model: nn.Module, name: str) -> nn.Module:
    return _stack_and_block(model, name)[1]


def run_whole(model: Any, ids: torch.Tensor, blocks: Collection[nn.Module]) -> None:
    """Runs the model to the end of these blocks, or to its head. An encoder-decoder gets the text on both sides."""
    ids, left = ids.to(execution_device(model.get_input_embeddings())), set(blocks)

    def stop(*_: Any) -> None:
        raise StopForward

    def count(block: nn.Module, *_: Any) -> None:
        left.discard(block)
        if not left:
            stop()

    with contextlib.ExitStack() as hooks, contextlib.suppress(StopForward):
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(count))
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(stop))
        model(input_ids=ids, use_cache=False, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


class Blocks:
    """The repeated blocks that hold `layers`, in the order they run, and then the head if it is among them."""

    def __init__(self, model: Any, layers: Mapping[str, nn.Module], ids: torch.Tensor, on_device: bool = False) -> None:
        """The blocks' outputs go to host memory, unless they may stay `on_device`."""
        self.model, self.device = model, execution_device(model.get_input_embeddings())
        self._home = self.device if on_device else torch.device("cpu")
        self.modules: list[nn.Module] = []
        self.closing: dict[int, nn.Module] = {}  # a block's last layer, if the block just adds that layer's output
        # For each block, these are the layers that read each of its inputs, in their order, without experts.
        self.readers: dict[nn.Module, list[list[nn.Module]]] = {}
        if model.config.is_encoder_decoder:
            raise NotSeparable(f"{type(model).__name__} has two stacks of blocks")
        try:
            self._trace(layers, ids)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            problem = f"{type(model).__name__} does not run one block at a time ({type(error).__name__}: {error})"
            raise NotSeparable(problem) from error
        if (head := model.get_output_embeddings()) in layers.values():
            self.modules.append(head)

    def _trace(self, layers: Mapping[str, nn.Module], ids: torch.Tensor) -> None:
        """Finds the blocks' order, and checks that nothing but its output passes from each to the next."""
        outputs, last_layers = [], []
        latest: list[tuple[nn.Module, torch.Tensor]] = []
        readers: dict[torch.Tensor, list[nn.Module]] = {}  # Tensors hash by identity.
        # Other tokens may skip these.
        routed = {each for name, each in layers.items() if ".experts." in name or isinstance(each, ExpertStack)}

        def after_layer(layer: nn.Module, args: Any, output: torch.Tensor) -> None:
            latest[:] = [(layer, output.clone())] if layer not in routed else []

        def before_layer(layer: nn.Module, args: Any) -> None:
            if layer not in routed:
                readers.setdefault(args[0], []).append(layer)

        def after_block(block: nn.Module, args: Any, output: Any) -> None:
            calls = Counter(layer for group in readers.values() for layer in group)
            self.readers[block] = [group for group in readers.values() if all(calls[each] == 1 for each in group)]
            readers.clear()
            self.modules.append(block)
            outputs.append(hidden_of(output).to(self._home, torch.float32, copy=True))
            last_layers.append(latest.pop() if latest else None)

        with contextlib.ExitStack() as hooks:
            for layer in layers.values():
                hooks.enter_context(layer.register_forward_pre_hook(before_layer))
                hooks.enter_context(layer.register_forward_hook(after_layer))
            stacks = {_stack_and_block(self.model, name)[0] for name in layers}
            for block in {block for stack in stacks for block in stack.children()}:
                hooks.enter_context(block.register_forward_hook(after_block))
            self.model(input_ids=ids.to(self.device), use_cache=False)
        if len(set(self.modules)) < len(self.modules):
            raise ValueError("a block runs more than once")
        previous = None
        for index, (expected, last) in enumerate(zip(outputs, last_layers, strict=True)):
            output = self.run(index, ids, previous)
            if (hidden_of(output) - expected).norm() > 1e-2 * expected.norm():
                raise ValueError(f"block {index} depends on more than the output of the one before")
            if last and last[1].numel() == expected.numel() and self._just_adds(index, ids, previous, expected, *last):
                self.closing[index] = last[0]
            previous = output

    def _just_adds(
        self, index: int, ids: torch.Tensor, previous: Any, hidden: torch.Tensor, layer: nn.Module, own: torch.Tensor
    ) -> bool:
        """Whether the block just adds this layer's output. If so, lowering that by `hidden` zeroes the block's."""
        with replaced_forwards({layer: lambda x: own - hidden.view_as(own).to(own)}):
            left = hidden_of(self.run(index, ids, previous)).float()
        return bool((left.norm(dim=-1) < 0.03 * hidden.norm(dim=-1)).all())

    def run(self, index: int, ids: torch.Tensor, previous: Any) -> Any:
        """Returns a block's output, given the previous one's. None if a layer stops the pass."""

        def stop_after(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            raise StopForward(forward(*args, **kwargs))

        stored, block = _copy(previous, self.device), self.modules[index]
        forwards: dict[nn.Module, Any] = dict.fromkeys(self.modules[:index], lambda *args, **kwargs: stored)
        forwards[block] = functools.partial(stop_after, block.forward)
        try:
            with replaced_forwards(forwards):
                self.model(input_ids=ids.to(self.device), use_cache=False)
        except StopForward as stop:
            return _copy(stop.output, self._home)
        raise ValueError(f"{type(self.model).__name__} skipped block {index} for some calibration text.")
