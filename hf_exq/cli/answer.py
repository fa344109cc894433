"""The work of `hf-exq generate`."""

import sys
import time
from typing import Any

import torch
from transformers import TextStreamer

from hf_exq.cli.inputs import check_prompt_length, read_adapter_config, read_context_length, read_tokenizer
from hf_exq.cli.loading import load_model

MIB = 2**20


class TimedStreamer(TextStreamer):
    """Prints the answer, and notes when each of its tokens arrived."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.started = time.perf_counter()
        self.arrivals: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals += [time.perf_counter() - self.started] * value.numel()
        super().put(value)


def describe_speed(arrivals: list[float]) -> str:
    """The rate leaves out the first token, which waits for the prompt and any one-time set-up."""
    first, last = arrivals[0], arrivals[-1]
    rate = f", then {(len(arrivals) - 1) / (last - first):.1f} tokens/s" if last > first else ""
    return f"{len(arrivals)} new token{'s' * (len(arrivals) > 1)}: the first in {first:.2f} s{rate}"


def _describe_memory(model: Any) -> str:
    weights = f"weights {model.get_memory_footprint() / MIB:,.0f} MiB"
    if cards := {parameter.device for parameter in model.parameters() if parameter.is_cuda}:
        return f"{weights}, peak GPU memory {sum(map(torch.cuda.max_memory_allocated, cards)) / MIB:,.0f} MiB"
    if sys.platform != "linux":
        return f"{weights} on {model.device}"
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{weights} on the CPU, peak process memory {peak / MIB:,.0f} MiB"


def _encode(tokenizer: Any, prompt: str, context: int) -> Any:
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    check_prompt_length(inputs["input_ids"].shape[1], context)
    return inputs


def answer(model_name: str, prompt: str, adapter: str | None, max_new_tokens: int) -> None:
    # All that can be refused without the weights comes before they are read.
    context = read_context_length(model_name)
    if adapter is not None:
        read_adapter_config(adapter)
    tokenizer = read_tokenizer(model_name, adapter)
    inputs = _encode(tokenizer, prompt, context)
    limit = min(max_new_tokens, context - inputs["input_ids"].shape[1])

    model = load_model(model_name, adapter)
    streamer = TimedStreamer(tokenizer)
    model.generate(**inputs.to(model.device), max_new_tokens=limit, num_beams=1, streamer=streamer)

    if len(streamer.arrivals) == limit:
        reason = "--max-new-tokens" if limit == max_new_tokens else "the end of the context"
        print(f"Stopped at {reason}.", file=sys.stderr)
    print(f"{describe_speed(streamer.arrivals)}; {_describe_memory(model)}", file=sys.stderr)
