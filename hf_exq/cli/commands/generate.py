"""Stream a model's answer to a prompt, or answer each line of a file."""

import argparse
import sys
import time
from typing import Any

from hf_exq.cli.imports import uncollected
from hf_exq.cli.options import add_answering, add_model
from hf_exq.cli.prompting import Prompting, add_prompting

MIB = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    prompt = parser.add_argument("prompt", metavar="PROMPT", help="goes through the model's chat template, if any")
    prompt.required = False  # With nargs="?", argparse would miss a prompt that follows an option.
    parser.add_argument("--input", metavar="FILE", help='in place of PROMPT: JSON lines, with a "prompt" or "messages"')
    parser.add_argument("--output", metavar="FILE", help="the results of --input; a killed run resumes from it")
    parser.set_defaults(usage_error=parser.error)
    parser.add_argument("--image", action="append", metavar="FILE", help="an image for a vision model; may be repeated")
    add_answering(parser)
    add_prompting(parser)


def run(arguments: argparse.Namespace) -> int:
    given = {name for name in ("prompt", "image", "input", "output") if getattr(arguments, name) is not None}
    if given not in ({"prompt"}, {"prompt", "image"}, {"input", "output"}):
        arguments.usage_error("give a PROMPT, with any --image, or else --input and --output")

    with uncollected():
        import torch
        from transformers import TextStreamer

        from hf_exq.cli.images import encode_with_images
        from hf_exq.cli.inputs import read_draft, read_inputs
        from hf_exq.cli.loading import load_draft, load_model
        from hf_exq.scheduler.settings import token_set

    inputs = read_inputs(arguments.model, arguments.adapter, arguments.dtype, generating=True)
    inputs.check_generates("generate")
    draft, prompting = read_draft(arguments.draft, inputs), Prompting.of(arguments)
    if arguments.input is not None:
        from hf_exq.cli.commands.generate_file import generate_file

        return generate_file(inputs, draft, prompting, arguments)
    tokenizer = inputs.tokenizer
    if arguments.image:
        prompt = encode_with_images(inputs, arguments.prompt, arguments.image, prompting)
    else:
        prompt = _encode(inputs, arguments.prompt, prompting)
    room = inputs.room_after(prompt["input_ids"].shape[1])
    limit = min(arguments.max_new_tokens or room, room)

    model, assistant = load_model(inputs), load_draft(draft)
    settings = model.generation_config
    end_tokens = token_set(settings.eos_token_id, len(tokenizer))
    streamer = _TimedStreamer(TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), end_tokens)
    prompt = prompt.to(model.device, model.dtype) if arguments.image else prompt.to(model.device)
    options = {"max_new_tokens": limit, "num_beams": 1, "num_return_sequences": 1, "streamer": streamer}
    if settings.stop_strings:
        options["tokenizer"] = tokenizer
    if arguments.max_new_tokens is None:
        settings.cache_implementation = None  # A static cache would take memory for the whole context.
    if prompting.seed is not None:
        torch.manual_seed(prompting.seed)
    model.generate(**prompt, **options, **prompting.generate_options(settings), assistant_model=assistant)

    if len(streamer.arrivals) == limit and not streamer.has_ended:
        reason = "--max-new-tokens" if limit == arguments.max_new_tokens else "the end of the context"
        print(f"Stopped at {reason}.", file=sys.stderr)
    print(f"{describe_speed(streamer.arrivals)}; {_describe_memory(model)}", file=sys.stderr)
    return 0


def _encode(inputs: Any, prompt: str, prompting: Prompting) -> Any:
    from hf_exq.corpus.tokens import render_chat

    tokenizer = inputs.tokenizer
    prompting.require_template(tokenizer.chat_template, inputs.name)
    if tokenizer.chat_template:
        turns = prompting.chat(prompt, lambda turns: render_chat(tokenizer, turns, tokenize=False))
        return render_chat(tokenizer, turns, add_generation_prompt=True, return_tensors="pt")
    return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)


class _TimedStreamer:
    """Notes when each token of the answer arrives, on its way to a TextStreamer, and holds back the end token."""

    def __init__(self, printer: Any, end_tokens: frozenset[int]) -> None:
        self.printer, self.end_tokens, self.started = printer, end_tokens, time.perf_counter()
        self.arrivals: list[float] = []
        self.has_ended = False

    def put(self, tokens: Any) -> None:
        if not self.printer.next_tokens_are_prompt:
            self.arrivals += [time.perf_counter() - self.started] * tokens.numel()
            self.has_ended = int(tokens.flatten()[-1]) in self.end_tokens
            tokens = tokens[..., :-1] if self.has_ended else tokens
        self.printer.put(tokens)

    def end(self) -> None:
        self.printer.end()


def describe_speed(arrivals: list[float]) -> str:
    """Describes the tokens' timing. The rate leaves out the first token, which waits for the prompt and set-up."""
    first, last = arrivals[0], arrivals[-1]
    rate = f", then {(len(arrivals) - 1) / (last - first):.1f} tokens/s" if last > first else ""
    return f"{len(arrivals)} new token{'s' * (len(arrivals) > 1)}: the first in {first:.2f} s{rate}"


def _describe_memory(model: Any) -> str:
    import torch

    weights = f"weights {model.get_memory_footprint() / MIB:,.0f} MiB"
    if cards := {parameter.device for parameter in model.parameters() if parameter.is_cuda}:
        return f"{weights}, peak GPU memory {sum(map(torch.cuda.max_memory_allocated, cards)) / MIB:,.0f} MiB"
    if sys.platform != "linux":
        return f"{weights} on {model.device}"
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{weights} on the CPU, peak process memory {peak / MIB:,.0f} MiB"
