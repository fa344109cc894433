"""One decode step of transformers' own forward as a graph, and the checks that it passes before it is trusted."""

from collections.abc import Callable
from typing import Any

import torch

from hf_exq.capture.cache import StaticMirror
from hf_exq.capture.constants import KeptConstants
from hf_exq.capture.cuda import Recorder
from hf_exq.engine.calls.forward import CACHE
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.launch import lending

FIRST_CHECKS = 2  # This many replays are checked. A value that was baked in is right only for the captured step.
# How far a static cache's logits may be from a dynamic one's. Attention sums in another order, and layers amplify that.
TOLERANCES = {torch.bfloat16: 0.15, torch.float16: 0.03, torch.float32: 1e-3}
TRIES, NOISE_MARGIN = 6, 1.5
UNSEEN = 64.0  # During a check, this value fills the slots that attention must not read.
MASK = "attention_mask"

Inputs = dict[str, Any]


def outline_of(inputs: Inputs) -> tuple[Any, ...]:
    """Returns what a graph bakes in of a step's arguments, other than the cache and the mask."""
    outline = []
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and name != MASK:
            outline.append((name, value.shape, value.dtype, value.device))
        elif name not in (CACHE, MASK):
            if not isinstance(value, bool | int | float | str | None):
                raise Unsupported(f"generate() was given {name}")
            outline.append((name, value))  # type: ignore[arg-type]
    return tuple(outline)


def _difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the worst row's relative error, or infinity for a NaN. Tokens that both rule out are ignored."""
    actual, expected = actual.float(), expected.float()
    ruled_out = (actual == expected) & (expected < -1e4)
    actual, expected = actual.masked_fill(ruled_out, 0), expected.masked_fill(ruled_out, 0)
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf, torch.inf).max().item()


class CapturedStep:
    """A graph and its buffers. If a method raises, the caller's cache is unchanged and this step must be dropped."""

    def __init__(self, inputs: Inputs, length: int, capacity: int, dtype: torch.dtype) -> None:
        ids = inputs["input_ids"]
        self._tolerance = TOLERANCES.get(dtype, TOLERANCES[torch.float32])
        with torch.inference_mode(False):  # A later call may be outside inference mode.
            self.mirror = StaticMirror(inputs[CACHE], length, capacity, ids.device)
            own = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor) and name != MASK}
            self._tensors = {name: torch.empty_like(value) for name, value in own.items()}
            self._mask = torch.ones(len(ids), capacity, dtype=torch.long, device=ids.device)
        self._inputs = inputs | self._tensors | {MASK: self._mask, CACHE: self.mirror}
        self._constants = KeptConstants()
        self._checks_due = FIRST_CHECKS

    def capture(self, model: Any, inputs: Inputs, length: int, recorder: Recorder) -> Callable[[Any], None]:
        """Records the step. The caller then runs it eagerly, and passes its output to the check that is returned."""
        self._load(inputs, length)
        with self._constants:
            output = self._forward(model)  # This also lets cuBLAS and cuDNN make their plans.
        if extra := output.keys() - {"logits", CACHE}:
            raise Unsupported(f"the model returns {', '.join(sorted(extra))}")
        self._output_class = type(output)
        with torch.inference_mode(False):
            self._logits = logits = torch.empty_like(output.logits)

        def work() -> None:
            with self._constants:
                logits.copy_(self._forward(model).logits)

        with lending.recording() as self._borrowers:
            self._graph = recorder.record(work)

        def check(expected: Any) -> None:
            if _difference(output.logits, expected.logits) > self._tolerance:
                raise Unsupported(f"a static cache changes the logits by more than {self._tolerance:.1%}")

        return check

    def reuse(self) -> None:
        """Prepares for another call. One more check catches changes that no watch sees, such as a patched function."""
        self._checks_due = max(1, self._checks_due)
        self._mask.fill_(1)

    def run(self, model: Any, inputs: Inputs, length: int) -> Any:
        if self._checks_due:
            self._replay_and_check(model, inputs, length)
            self._checks_due -= 1
        else:
            self._load(inputs, length)
            self._replay()
        output = self._output_class(logits=self._logits.clone(), **{CACHE: inputs[CACHE]})
        self.mirror.lend(inputs[CACHE], length + 1)
        return output

    def _replay(self) -> None:
        lending.start_step(self._mask.device, 0, len(self._mask))
        with lending.taking_turns(self._borrowers):
            self._graph()

    def _load(self, inputs: Inputs, length: int) -> None:
        for name, tensor in self._tensors.items():
            tensor.copy_(inputs[name])
        if (mask := inputs.get(MASK)) is not None:
            if not isinstance(mask, torch.Tensor) or mask.shape != (len(self._mask), length + 1):
                raise Unsupported("the attention mask does not cover the cache and the input")
            self._mask[:, : length + 1].copy_(mask)
        self.mirror.load(inputs[CACHE], length)

    def _forward(self, model: Any) -> Any:
        return self.mirror.run(lambda: model(**self._inputs))

    def _replay_and_check(self, model: Any, inputs: Inputs, length: int) -> None:
        """Requires a replay to give the same bits as an eager step, whatever the unused slots hold.

        Some kernels, such as cuDNN's attention, are not deterministic. A replay may then differ as much as eager steps
        do.
        """
        self.mirror.take_back(inputs[CACHE], states_only=True)
        expected: list[torch.Tensor] = []
        for _ in range(TRIES):
            self._load(inputs, length)
            self.mirror.fill_unused(length, 0)
            expected.append(self._forward(model).logits)
            self.mirror.load(inputs[CACHE], length)
            self.mirror.fill_unused(length, UNSEEN)
            self._replay()
            if any(torch.equal(self._logits, each) for each in expected):
                return
        noise = max(_difference(each, expected[0]) for each in expected)
        if not min(_difference(self._logits, each) for each in expected) < min(
            NOISE_MARGIN * noise, self._tolerance / 4
        ):
            raise Unsupported("a replayed step gave other logits than the same step in Python")
