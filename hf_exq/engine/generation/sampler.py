"""Turns logits into the next tokens, without making the host wait for the device."""

from typing import Any

import torch
from transformers import (
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_exq.engine.generation.request import Request
from hf_exq.nn.provenance import is_own_method
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.sample import MAX_TOP_K, Filters, argmax, sample


class Sampler:
    """Runs transformers' logits processors, but replaces the commonest ones with kernels that need fewer launches."""

    def __init__(self, request: Request, kernels: Library) -> None:
        config, self.kernels = request.config, kernels
        self._samples = config.do_sample
        self._failed = torch.zeros(1, dtype=torch.int32, device=kernels.device)
        self._filters: Filters | None = None
        processors = [_quicker(processor) for processor in request.processors]
        # The kernel returns no scores, and draws from the device's random generator.
        if self._samples and not config.output_scores and request.input_ids.device == kernels.device:
            processors, self._filters = _split_off_filters(processors)
        self._processors, self._is_first = processors, True

    def __call__(self, input_ids: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the tokens, and the scores that the processors gave."""
        scores = self._process(input_ids, logits)
        if self._filters is not None:
            return sample(Queue(self.kernels), self._for_kernel(scores), self._filters, self._failed), scores
        if self._samples:
            return torch.multinomial(scores.softmax(dim=-1), num_samples=1).squeeze(1), scores
        if (scores.device, scores.dtype) != (self.kernels.device, torch.float32):
            return scores.argmax(dim=-1), scores
        return argmax(Queue(self.kernels), self._for_kernel(scores)), scores

    def _process(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Uses transformers' list only once, since its check of each processor's signature can take 0.4 ms."""
        if self._is_first:
            self._is_first = False
            return LogitsProcessorList(self._processors)(input_ids, scores)
        for processor in self._processors:
            scores = processor(input_ids, scores)
        return scores

    def _for_kernel(self, scores: torch.Tensor) -> torch.Tensor:
        if scores.ndim != 2 or not scores.numel():
            raise ValueError(
                f"A logits processor returned scores of shape {tuple(scores.shape)}, not [batch, vocabulary]."
            )
        scores = scores.to(self.kernels.device, torch.float32)
        return scores if scores.stride(1) == 1 else scores.contiguous()

    def raise_if_failed(self) -> None:
        if self._filters is not None and self._failed.item():
            raise RuntimeError(
                "Cannot sample: the scores contain a NaN or inf, or every token is ruled out. "
                "Check the logits processors, and try dtype=torch.bfloat16 if the model is float16."
            )


class _NoEndBefore:
    """Does the work of transformers' minimum-length processors in one launch."""

    def __init__(self, length: int, end_tokens: torch.Tensor) -> None:
        self._length, self._end_tokens = length, end_tokens
        self._is_end: torch.Tensor | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if input_ids.shape[-1] >= self._length:
            return scores.clone()  # Later processors may write to it, and the raw logits may be returned.
        if self._is_end is None:
            self._is_end = torch.isin(torch.arange(scores.shape[-1], device=scores.device), self._end_tokens)
            self._ruled_out = scores.new_full((), -torch.inf)
        return torch.where(self._is_end, self._ruled_out, scores)


def _is_stock(processor: Any, kind: type) -> bool:
    return type(processor) is kind and is_own_method(kind, "__call__")


def _quicker(processor: Any) -> Any:
    if _is_stock(processor, MinLengthLogitsProcessor):
        return _NoEndBefore(processor.min_length, processor.eos_token_id)
    if _is_stock(processor, MinNewTokensLengthLogitsProcessor):
        return _NoEndBefore(processor.prompt_length_to_skip + processor.min_new_tokens, processor.eos_token_id)
    return processor


def _split_off_filters(processors: list[Any]) -> tuple[list[Any], Filters]:
    """Takes the trailing processors that the sampling kernel can do off the list, and returns both parts."""
    rest, filters = list(processors), Filters()
    if _ends_with(rest, MinPLogitsWarper) and rest[-1].min_tokens_to_keep == 1:
        filters = filters._replace(min_p=rest.pop().min_p)
    if _ends_with(rest, TopPLogitsWarper) and rest[-1].min_tokens_to_keep == 1:
        filters = filters._replace(top_p=rest.pop().top_p)
    if _ends_with(rest, TopKLogitsWarper) and rest[-1].top_k <= MAX_TOP_K:
        filters = filters._replace(top_k=rest.pop().top_k)
    return rest, filters


def _ends_with(processors: list[Any], kind: Any) -> bool:
    return bool(processors) and _is_stock(processors[-1], kind) and processors[-1].filter_value == -torch.inf
