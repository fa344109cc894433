"""The work of `hf-exq generate`."""

import os
import sys
import time
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.utils import has_file

from hf_exq import ExqConfig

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


def _check_name(name: str) -> None:
    # transformers would report these as malformed Hub ids.
    if os.path.isfile(name):
        raise ValueError(f"{name} is a file. Name the folder that holds it.")
    if not os.path.isdir(name) and (name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1):
        raise ValueError(f"There is no folder {name}.")


def _encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)


def _room_after(prompt_tokens: int, model_name: str) -> int:
    config = AutoConfig.from_pretrained(model_name, trust_remote_code=False).get_text_config()
    context = getattr(config, "max_position_embeddings", None) or sys.maxsize
    if prompt_tokens == 0:
        raise ValueError("The prompt is empty.")
    if prompt_tokens >= context:
        raise ValueError(f"The prompt's {prompt_tokens:,} tokens fill the model's context of {context:,}. Shorten it.")
    return context - prompt_tokens


def answer(model_name: str, prompt: str, adapter: str | None, max_new_tokens: int) -> None:
    # All that can be refused without the weights comes before they are read.
    _check_name(model_name)
    tokenizer_name = model_name
    if adapter is not None:
        _check_name(adapter)
        PeftConfig.from_pretrained(adapter)
        if has_file(adapter, "tokenizer.json"):  # with the chat template it was trained on
            tokenizer_name = adapter
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, trust_remote_code=False)
    inputs = _encode(tokenizer, prompt)
    room = _room_after(inputs["input_ids"].shape[1], model_name)

    model = AutoModelForCausalLM.from_pretrained(
        model_name, quantization_config=ExqConfig(), device_map="auto", trust_remote_code=False
    )
    if adapter is not None:
        model = PeftModel.from_pretrained(model, adapter)
    streamer = TimedStreamer(tokenizer)
    model.generate(**inputs.to(model.device), max_new_tokens=min(max_new_tokens, room), streamer=streamer)

    if len(streamer.arrivals) == min(max_new_tokens, room):
        print(
            f"Stopped at {'--max-new-tokens' if max_new_tokens < room else 'the end of the context'}.", file=sys.stderr
        )
    print(f"{describe_speed(streamer.arrivals)}; {_describe_memory(model)}", file=sys.stderr)
