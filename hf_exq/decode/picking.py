"""From logits to the next tokens, without the host waiting for the device."""

from typing import Any

import torch
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from hf_exq.decode.request import Request
from hf_exq.ops.library import Library
from hf_exq.ops.queue import Queue
from hf_exq.ops.sample import MAX_TOP_K, sample


class Picker:
    """Runs transformers' processors as they are, but for a closing top-k and top-p, which one kernel does."""

    def __init__(self, request: Request, kernels: Library) -> None:
        config, self._kernels = request.config, kernels
        self._samples, self._processors = config.do_sample, request.processors
        self._failed = torch.zeros(1, dtype=torch.int32, device=request.input_ids.device)
        self._filter: tuple[int, float] | None = None
        # The kernel writes no scores, which the caller may want.
        if self._samples and not config.output_scores and request.input_ids.device == kernels.device:
            self._processors, self._filter = _split_off_filter(request.processors)

    def __call__(self, input_ids: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens, and the scores that the processors gave."""
        scores = self._processors(input_ids, logits)
        if not self._samples:
            return scores.argmax(dim=-1), scores
        if self._filter is None:
            return torch.multinomial(scores.softmax(dim=-1), num_samples=1).squeeze(1), scores
        usable = scores.to(logits.device, torch.float32)
        usable = usable if usable.stride(1) == 1 else usable.contiguous()
        return sample(Queue(self._kernels), usable, *self._filter, self._failed), scores

    def raise_if_failed(self) -> None:
        if self._filter is not None and self._failed.item():
            raise RuntimeError(
                "Cannot sample: the scores contain a NaN or inf, or every token is ruled out. "
                "Check the logits processors, and try dtype=torch.bfloat16 if the model is float16."
            )


def _split_off_filter(processors: Any) -> tuple[Any, tuple[int, float] | None]:
    rest, top_p = list(processors), 1.0
    if _ends_with(rest, TopPLogitsWarper) and rest[-1].min_tokens_to_keep == 1:
        top_p = rest.pop().top_p
    if _ends_with(rest, TopKLogitsWarper) and rest[-1].top_k <= MAX_TOP_K:
        return LogitsProcessorList(rest[:-1]), (rest[-1].top_k, top_p)
    return processors, None


def _ends_with(processors: list[Any], kind: type) -> bool:
    return bool(processors) and type(processors[-1]) is kind and processors[-1].filter_value == -torch.inf
