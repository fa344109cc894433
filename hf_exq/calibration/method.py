"""Quantizes a model's layers anew, so that on some text it stays close to the dense model.

Each layer is solved on the statistics of what it reads. With enough text the model goes through one block at a time,
and each layer also makes up for the errors before it, as streams.py describes. With little text, or blocks that cannot
run alone, the whole model runs as it is.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import align_module_device
from transformers.utils.logging import tqdm

from hf_exq.calibration.blocks import Blocks, NotSeparable, block_of, run_whole
from hf_exq.calibration.experts import StackStandIn, solve_stacks
from hf_exq.calibration.indexers import quick_indexers
from hf_exq.calibration.inputs import FEW_TOKENS, Recorder
from hf_exq.calibration.parking import Parking
from hf_exq.calibration.room import Room
from hf_exq.calibration.stand_in import solve, stand_in_for
from hf_exq.calibration.streams import Streams
from hf_exq.engine.runtime.state import enable_engine, uses_engine
from hf_exq.log import logger
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.stock import unfused_on_purpose

VERSION = 3  # Raise this with any change to the results, so that kept weights are made again.
# How far the correlations between inputs are expected to hold on other text. A merge only refines codes.
FEW_TOKENS_TRUST, TRUST, MERGE_TRUST = 0.3, 0.8, 0.999
BLOCKS_AT_ONCE = 2  # when the whole model runs on much text


def calibrate(
    model: Any,
    batches: list[torch.Tensor],
    targets: Mapping[str, Callable[[], torch.Tensor]],
    merging: bool = False,
    room: Room | None = None,
) -> list[str]:
    """Gives QuantLinears and stacks new weights in their own formats. Returns the names of those that read nothing.

    `targets` give their dense [out, in] weights, by name. Each is called once, before its layer changes.
    When `merging`, that call also moves the layer to its target without data, and the result is only refined.
    """
    with _layer_by_layer(model):
        calibration = _Calibration(model, batches, targets, merging)
        calibration.run(room or Room())
    return calibration.unreached


def runs_by_block(model: Any, names: Iterable[str]) -> bool:
    with _layer_by_layer(model), contextlib.suppress(NotSeparable):
        return bool(Blocks(model, {name: model.get_submodule(name) for name in names}, torch.arange(8)[None]))
    return False


def report(unreached: list[str]) -> None:
    logger.warning(
        "hf-exq: the calibration texts never reach %d layers, such as %s, so those are rounded without statistics.",
        len(unreached), unreached[0],
    )  # fmt: skip


class _Calibration:
    def __init__(
        self, model: Any, batches: list[torch.Tensor], targets: Mapping[str, Callable[[], torch.Tensor]], merging: bool
    ) -> None:
        self._model, self._batches, self._targets, self._merging = model, batches, targets, merging
        self._waiting = {model.get_submodule(name): name for name in targets}
        self._tokens = sum(batch.numel() for batch in batches)
        self._has_few = self._tokens < FEW_TOKENS and not merging
        self._trust = MERGE_TRUST if merging else FEW_TOKENS_TRUST if self._has_few else TRUST
        self.unreached: list[str] = []

    def run(self, room: Room) -> None:
        blocks = None
        try:
            if not self._has_few:
                layers = {name: layer for layer, name in self._waiting.items()}
                blocks = Blocks(self._model, layers, self._batches[0][:1, :8], room.holds_streams)
        except NotSeparable as reason:
            if self._merging:
                raise ValueError(f"A merge in 4 bits cannot be calibrated, as {reason}. Merge in 8 bits.") from reason
            logger.warning("hf-exq: calibration is slower and a little less accurate, because %s.", reason)
        if blocks:
            self._by_block(blocks, room.parked_bytes)
            self._solve(Recorder(self._waiting, 0), self._stand_in)  # These layers lie outside the blocks.
        else:
            self._as_it_is()

    def _stand_in(self, layer: Any) -> Any:
        name, before = self._waiting.pop(layer), None
        if isinstance(layer, ExpertStack):
            return StackStandIn(name, layer, self._targets[name]())
        if self._merging:
            with align_module_device(layer):
                before = layer.dequantize(torch.float32)
        return stand_in_for(name, layer, self._targets[name](), before)

    def _solve(self, recorder: Recorder, stand_in_of: Callable[[Any], Any], progress: Any = None) -> None:
        for layers, inputs in recorder.groups():
            stand_ins = list(map(stand_in_of, layers))
            moments = (each.take(self._trust, may_have_bands=not self._merging) for each in inputs)
            if isinstance(layers[0], ExpertStack):
                self.unreached += solve_stacks(stand_ins, moments)
            else:
                solve(stand_ins, next(moments))
                self.unreached += [each.name for each in stand_ins if not inputs[0].tokens]
            del stand_ins
            if progress is not None:
                progress.update(len(layers))

    def _by_block(self, blocks: Blocks, parked_bytes: int) -> None:
        streams = Streams(blocks, self._batches, self._trust, self._merging)
        layers = [[each for each in block.modules() if each in self._waiting] for block in blocks.modules]
        parking = Parking(itertools.chain(*layers), parked_bytes)
        for own in tqdm(layers, desc="Calibrating blocks"):
            parking.make_room(own)
            stand_ins = {layer: self._stand_in(layer) for layer in own}
            self._solve(streams.start_block(stand_ins), stand_ins.__getitem__)
            streams.finish_block()
            del stand_ins
        del streams
        parking.restore(itertools.chain(*layers))

    def _as_it_is(self) -> None:
        """Records a few blocks' inputs in each run of the model, or all of them if there is little text."""
        owners = {layer: block_of(self._model, name) for layer, name in self._waiting.items()}
        blocks = iter(dict.fromkeys(owners.values()))
        with tqdm(total=len(owners), desc="Calibrating layers") as progress:
            while stage := list(itertools.islice(blocks, None if self._has_few else BLOCKS_AT_ONCE)):
                recorder = Recorder([layer for layer, block in owners.items() if block in stage], self._tokens)
                with recorder.watching():
                    for ids in self._batches:
                        run_whole(self._model, ids, stage)
                self._solve(recorder, self._stand_in, progress)


@contextlib.contextmanager
def _layer_by_layer(model: Any) -> Iterator[None]:
    """Turns off the engine, which would bypass the modules' forwards and hooks."""
    with inference(model), on_engine(model, False), unfused_on_purpose(), quick_indexers(model):
        yield


@contextlib.contextmanager
def inference(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def on_engine(model: Any, is_on: bool) -> Iterator[None]:
    was_on = any(map(uses_engine, model.modules()))
    enable_engine(model, is_on)
    try:
        yield
    finally:
        enable_engine(model, was_on)
