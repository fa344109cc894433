"""Takes two streams of hidden states through the blocks: the dense model's, and the quantized one's.

A block's layers are solved in the order in which they run. Each is fitted to give, from the quantized stream's input,
what it gave from the dense stream's. A last layer that adds straight into the stream closes the whole gap between them.
"""

from typing import Any

import torch

from hf_exq.calibration.blocks import Blocks, StopForward, hidden_of, replaced_forwards
from hf_exq.calibration.inputs import Recorder, rows_of
from hf_exq.calibration.stand_in import Gap, solve
from hf_exq.quantize.compensation import Moments, operand, token_products

HEAVIEST_TOKEN = 4.0  # the most that a token counts, beside the median one


class Streams:
    """Holds each batch's hidden states after the last finished block."""

    def __init__(self, blocks: Blocks, batches: list[torch.Tensor], trust: float, merging: bool) -> None:
        """When `merging`, a layer must keep its share of an update, so only the closing ones make up for others."""
        self._blocks, self._batches, self._trust, self._merging = blocks, batches, trust, merging
        self._dense: list[Any] = [None] * len(batches)
        self._quantized: list[Any] = [None] * len(batches)
        self._index = 0
        self._closing: Any = None

    def _run(self, batch: int, stream: list[Any], stand_ins: Any) -> Any:
        """Runs the block with these layers dense."""
        with replaced_forwards({each.layer: each.forward for each in stand_ins}):
            return self._blocks.run(self._index, self._batches[batch], stream[batch])

    def _watched(self, layer: Any, stops: bool, *run: Any) -> tuple[Any, Any]:
        """Returns a layer's input, or None if it did not run, and the block's output unless it `stops` there."""
        seen = []

        def record(_: Any, args: tuple[Any, ...]) -> None:
            seen.append(rows_of(layer, args[0]))
            if stops:
                raise StopForward

        with layer.register_forward_pre_hook(record):
            output = self._run(*run)
        return seen[0] if seen else None, output

    def start_block(self, stand_ins: dict[Any, Any]) -> Recorder:
        """Solves what it can, and advances the dense stream. Returns what the other layers read in that stream.

        Those are the head, and experts, to which the two streams send other tokens.
        """
        unsolved, block = dict(stand_ins), self._blocks.modules[self._index]
        self._closing = unsolved.pop(self._blocks.closing.get(self._index), None)
        for readers in () if self._merging else self._blocks.readers.get(block, ()):
            if group := [stand_ins[layer] for layer in readers if layer in unsolved]:
                self._fit(group, stand_ins.values(), unsolved.values())
                for each in group:
                    del unsolved[each.layer]
        tokens = sum(each.numel() for each in self._batches)
        recorder = Recorder(unsolved, tokens, caps_rows=not self._merging, is_one_block=True)
        with recorder.watching():
            for batch in range(len(self._batches)):
                if block in stand_ins:  # This is the head, whose large logits are not needed.
                    self._watched(block, True, batch, self._dense, ())
                else:
                    self._dense[batch] = self._run(batch, self._dense, stand_ins.values())
        return recorder

    def _fit(self, group: list[Any], everything: Any, unsolved: Any) -> None:
        first, (outputs, inputs) = group[0], group[0].target.shape
        is_in_input = len(group) > 1 or outputs >= inputs  # The gap is taken on the narrower side.
        moments = Moments(inputs, first.device, trust=self._trust)
        products = moments.hessian.new_zeros(inputs if is_in_input else outputs, inputs)
        for batch in range(len(self._batches)):
            wanted, _ = self._watched(first.layer, True, batch, self._dense, everything)
            x, _ = self._watched(first.layer, True, batch, self._quantized, unsolved)
            if x is not None and wanted is not None:
                gap = wanted.to(first.device, first.dtype) - x.to(first.device, first.dtype)
                _add(moments, products, x, gap if is_in_input else gap.to(first.weight) @ first.weight.T)
        solve(group, moments, Gap(products, is_in_input))

    def finish_block(self) -> None:
        """Solves any closing layer, and advances the quantized stream."""
        if self._closing:
            self._close_gap(self._closing)
        self._closing = None
        if self._index + 1 < len(self._blocks.modules):
            for batch in range(len(self._batches)):
                self._quantized[batch] = self._run(batch, self._quantized, ())
        self._index += 1

    def _close_gap(self, closing: Any) -> None:
        moments = Moments(closing.target.shape[1], closing.device, trust=self._trust)
        products = torch.zeros(closing.target.shape, dtype=torch.float32, device=closing.device)
        for batch in range(len(self._batches)):
            x, output = self._watched(closing.layer, False, batch, self._quantized, [closing])
            wanted, got = (hidden_of(each).to(products).reshape(len(x), -1) for each in (self._dense[batch], output))
            x, gap = x.to(products.device), wanted - got
            if not self._merging:  # The next norm divides a token's error by its size, and a few tokens are huge.
                sizes = wanted.square().mean(1, keepdim=True)
                scales = (sizes.median() / sizes).nan_to_num(1).clamp(max=HEAVIEST_TOKEN).sqrt()
                x, gap = x * scales, gap * scales
            _add(moments, products, x, gap)
        solve([closing], moments, Gap(products, is_in_input=False))


def _add(moments: Moments, products: torch.Tensor, x: torch.Tensor, gap: torch.Tensor) -> None:
    moments.add(x := operand(x, products.device))
    products += token_products(operand(gap, products.device)[None], x[None])[0]
