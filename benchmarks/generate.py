"""Benchmarks of `generate()` and of calls to the model."""

import functools
import random
import statistics
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from transformers import DynamicCache, GenerationConfig

from benchmarks import models
from benchmarks.options import Options, Table, figure, skip
from benchmarks.shapes import LLAMA, MIXTURE, config_of, ordinary_tokens
from benchmarks.timing import (
    DEVICE,
    GREEDY,
    STEPS,
    first_token_seconds,
    generate_seconds,
    kernel_seconds,
    now,
    peak_bytes,
    prompt,
    rate,
    rate_after_long_prompt,
    reset_memory,
)
from hf_exq import QuantizedKVCache
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.ops.experts import lora as expert_lora
from hf_exq.ops.launch import library

FAMILIES = [  # A name may end with the format of its weights.
    f"{LLAMA}:nf4", f"{LLAMA}:nvfp4", f"{LLAMA}:mxfp4", "llama-3.2-1b", "qwen2.5-vl-7b", "gemma-3-12b", "phi-4",
    "qwen3.6-27b", "gemma-4-31b", "qwen3-30b-a3b", "qwen3.6-35b-a3b", "gpt-oss-20b", "lfm2-8b-a1b", "muse-glimmer",
    "qwen4-35b-a3b", "glm-4.7-flash", "nemotron-3-nano",
]  # fmt: skip


def _wrapped_forward(model: Any) -> Callable[..., Any]:
    """Returns a method that only calls the model's `forward`, as TRL's wrapper does during generation."""
    stock = model.forward

    @functools.wraps(type(model).forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return stock(*arguments, **keywords)

    return types.MethodType(forward, model)


def _compiled_rate(options: Options, dense: Any, ids: torch.Tensor) -> float:
    # On a GPU, a static cache makes transformers compile. One length for all calls keeps it from compiling again.
    static = {"cache_implementation": "static", "max_cache_len": ids.shape[1] + 2 * STEPS}
    torch.compiler.reset()  # Otherwise a second batch size would get slower code for dynamic shapes.
    generate_seconds(dense, ids, 4, **static)
    return rate(options, dense, ids, **static)


def generate(options: Options) -> Table:
    """Greedy decoding, beside transformers in dense bf16, compiled with a static cache."""
    model, cases = models.llama(options), list[tuple[str, float, torch.Tensor | None]]()
    for rows in options.rows or (1, 32):  # Ours all come first, so that nothing has been compiled yet.
        ids, name = prompt(options, rows), f"Batch {rows}"
        cases.append((name, rate(options, model, ids), ids))
        with mock.patch.object(model, "forward", _wrapped_forward(model)):
            cases.append((f"{name}, with `forward` wrapped as TRL does", rate(options, model, ids), None))
        if rows == 1:
            processed = rate(options, model, ids, logits_processor=[lambda _, scores: scores])
            cases.append((f"{name}, with a logits processor of your own", processed, None))
    dense = models.build_dense(config_of(LLAMA, options.tiny))
    yield "Call", "Tokens/s", "transformers, compiled"
    for name, ours, compared in cases:
        yield name, f"{ours:,.0f}", "" if compared is None else f"{_compiled_rate(options, dense, compared):,.0f}"


class _Streamer:
    """A streamer that only takes each token to the host."""

    def put(self, tokens: torch.Tensor) -> None:
        tokens.tolist()

    def end(self) -> None:
        pass


def _own_loop(options: Options, model: Any, reads_tokens: bool) -> float:
    output, steps, times = model(prompt(options)), options.size(32), []
    for _ in options.repeats(2):
        started = now()
        for _ in range(steps):
            token = output.logits[:, -1:].argmax(-1)
            if reads_tokens:
                token.item()
            output = model(token, past_key_values=output.past_key_values)
        times.append(now() - started)
    return steps / min(times)


def _batch_job(options: Options, model: Any) -> float:
    rng, tokens = random.Random(0), ordinary_tokens(options.tiny)
    prompts = [rng.choices(tokens, k=options.size(rng.randint(32, 1024))) for _ in range(options.size(128))]
    settings = GenerationConfig(max_new_tokens=options.size(128), eos_token_id=-1, pad_token_id=0, do_sample=False)
    started = now()
    outputs = model.generate_batch(prompts, settings)
    return sum(len(each.generated_tokens) for each in outputs.values()) / (now() - started)


@torch.no_grad()
def calls(options: Options) -> Table:
    """Sampling, beams, other batch sizes and loops of your own."""
    model, sampled = models.llama(options), {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
    streamed = sampled | {"top_k": 50, "repetition_penalty": 1.1, "streamer": _Streamer()}
    cases: dict[str, tuple[int, dict[str, Any]]] = {
        "Batch 8": (8, {}),
        "Batch 64": (64, {}),
        "Temperature, top-k, top-p, a repetition penalty and a streamer": (1, streamed),
        "Top-p alone": (1, sampled | {"top_k": 0}),
        "Min-p": (1, {"do_sample": True, "min_p": 0.05, "top_k": 0}),
        "4 beams": (1, {"num_beams": 4}),
    }
    yield "Call", "Tokens/s"
    for name, (rows, settings) in cases.items():
        yield name, f"{rate(options, model, prompt(options, rows), **settings):,.0f}"
    yield "A loop of your own over `model(...)`", f"{_own_loop(options, model, False):,.0f}"
    yield "The same, reading each token on the host", f"{_own_loop(options, model, True):,.0f}"
    if library.find(model.device) is None:
        skip("generate_batch", "without the kernels, transformers' own would take most of the host's memory")
        return
    yield "`generate_batch` on 128 prompts of 32 to 1,024 tokens", f"{_batch_job(options, model):,.0f}"


def _next_turn_seconds(options: Options, model: Any) -> float:
    """Returns the median over turns of 60 to 68 tokens, each of which continues from the last one's cache."""
    settings, times = GREEDY | {"return_dict_in_generate": True}, []
    output = model.generate(prompt(options, 1, 16384), max_new_tokens=2, **settings)
    for turn in options.repeats(9):
        ids, started = torch.cat([output.sequences, prompt(options, 1, 60, turn)], dim=1), now()
        output = model.generate(ids, past_key_values=output.past_key_values, max_new_tokens=1, **settings)
        times.append(now() - started)
    return statistics.median(times)


def _padded_seconds(options: Options, model: Any, offset: int) -> float:
    ids = prompt(options, 16, 2048, offset)
    padding = torch.arange(len(ids), device=DEVICE)[:, None] * (options.size(2048) // len(ids))
    mask = torch.arange(ids.shape[1], device=DEVICE) >= padding
    return generate_seconds(model, ids, 1, attention_mask=mask.long())


def prompts(options: Options) -> Table:
    """The time to the first token."""
    model = models.llama(options)
    yield "Prompt", "First token, ms"
    for length in (100, 600, 2000, 32768):
        yield f"About {length:,} tokens", figure(1e3 * first_token_seconds(options, model, length))
    yield "A turn of 64 tokens after 16,384 in the cache", f"{1e3 * _next_turn_seconds(options, model):,.1f}"
    padded = min(_padded_seconds(options, model, -turn) for turn in options.repeats(2))
    yield "16 left-padded prompts of 128 to 2,048 tokens", f"{1e3 * padded:,.0f}"


def _add_images(options: Options, model: Any, ids: torch.Tensor) -> dict[str, Any]:
    """Puts an image's tokens into each prompt, and returns the other arguments that Qwen2.5-VL's processor gives."""
    config, vision, side = model.config, model.config.vision_config, 4 if options.tiny else 16
    end = 2 + (side // vision.spatial_merge_size) ** 2
    ids[:, 2:end] = config.image_token_id
    ids[:, 1], ids[:, end] = config.vision_start_token_id, config.vision_end_token_id
    width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return {
        "pixel_values": torch.randn(len(ids) * side**2, width, dtype=model.dtype, device=DEVICE),
        "image_grid_thw": ids.new_tensor([[1, side, side]] * len(ids)),
        "mm_token_type_ids": (ids == config.image_token_id).int(),
    }


def _step_bytes(model: Any) -> float:
    """Returns the bytes of the weights that one token reads: the decoder and the head, less the unchosen experts."""
    tensors = {*model.get_decoder().parameters()} - {model.get_input_embeddings().weight}
    stacks = [each for each in model.modules() if isinstance(each, ExpertStack)]
    unchosen = sum(each.qweight.nbytes * (1 - model.config.num_experts_per_tok / each.experts) for each in stacks)
    return sum(tensor.nbytes for tensor in tensors | {*model.get_output_embeddings().parameters()}) - unchosen


def _family(options: Options, name: str, bandwidth: float) -> tuple[str, ...]:
    shape, _, kind = name.partition(":")
    model, rates = models.build(config_of(shape, options.tiny), kind or "symmetric"), []
    for ids in (prompt(options), prompt(options, 32)):
        images = _add_images(options, model, ids) if "-vl-" in shape else {}
        rates.append(rate(options, model, ids, **images))
    prefill = min(generate_seconds(model, prompt(options, 1, 2048), 1) for _ in options.repeats(2))
    share = rates[0] * _step_bytes(model) / bandwidth
    return name, f"{rates[0]:,.0f}", f"{share:.0%}", f"{rates[1]:,.0f}", figure(1e3 * prefill)


def families(options: Options) -> Table:
    """Decoding and prefill on other shapes and formats."""
    values = torch.randn(options.size(1 << 30), device=DEVICE)
    bandwidth = values.nbytes / kernel_seconds(values.sum)
    del values
    yield "Shape", "Batch 1, tokens/s", "Share of the bandwidth", "Batch 32", "Prefill of 2,048, ms"
    for name in options.shapes or FAMILIES:
        yield _family(options, name, bandwidth)


def captured(options: Options) -> Table:
    """Decoding on families that the engine has no description of."""
    yield "Shape", "Batch 1, tokens/s"
    for shape in options.shapes or ("aya-8b", "starcoder2-7b", "pythia-6.9b"):
        yield shape, f"{rate(options, models.build(config_of(shape, options.tiny)), prompt(options)):,.0f}"


def adapters(options: Options) -> Table:
    """Decoding with LoRA on all linears."""
    base, one, sixteen = models.llama(options), prompt(options), prompt(options, 16)
    plain = {len(ids): rate(options, base, ids) for ids in (one, sixteen)}
    model, mixed = models.with_adapter(base, models.lora(64), "fp32"), [f"mixed{index % 8}" for index in range(16)]
    with torch.device(DEVICE):
        model.add_adapter("bf16", models.lora(64), autocast_adapter_dtype=False)
        for name in set(mixed):
            model.add_adapter(name, models.lora(16))
    for name, parameter in model.eval().named_parameters():
        if ".bf16." in name:
            parameter.data = parameter.data.bfloat16()

    def figures(ids: torch.Tensor, **settings: Any) -> tuple[str, str]:
        adapted = rate(options, model, ids, **settings)
        return f"{adapted:,.0f}", f"{adapted / plain[len(ids)]:.0%}"

    yield "Adapter", "Tokens/s", "Of the base's rate"
    for label, name in (("Rank 16", mixed[0]), ("Rank 64", "fp32"), ("Rank 64, bf16", "bf16")):
        model.set_adapter(name, inference_mode=True)
        yield label, *figures(one)
    yield "8 different ones of rank 16, at batch 16", *figures(sixteen, adapter_names=mixed[: len(sixteen)])


def expert_adapters(options: Options) -> Table:
    """Decoding a mixture of experts with LoRA on all linears and experts."""
    model = models.with_adapter(models.build(config_of(MIXTURE, options.tiny)), models.lora(16))
    yield "Adapter", "Batch 1, tokens/s", "Batch 32", "First token after 100, ms", "After 2,048"
    for name, share in (("Rank 16", expert_lora.FREE_SHARE), ("The same, with no room for a copy", 0)):
        with mock.patch.object(expert_lora, "FREE_SHARE", share):
            rates = [f"{rate(options, model, prompt(options, rows)):,.0f}" for rows in (1, 32)]
            firsts = [f"{1e3 * first_token_seconds(options, model, length):.1f}" for length in (100, 2048)]
        yield name, *rates, *firsts


def new_cache(model: Any, bits: int) -> Any:
    return DynamicCache(config=model.config) if bits == 16 else QuantizedKVCache(model.config, bits)


def kv_cache(options: Options) -> Table:
    """Decoding after long prompts, with a cache of 16, 8 and 4 bits."""
    model = models.llama(options)
    yield "Bits", "Tokens/s after 8,192", "After 32,768", "Peak memory, GB"
    for bits in (16, 8, 4):
        reset_memory()
        rates = [
            rate_after_long_prompt(options, model, prompt(options, 1, length), past_key_values=new_cache(model, bits))
            for length in (8192, 32768)
        ]
        yield str(bits), *(f"{each:,.0f}" for each in rates), f"{peak_bytes() / 1e9:.2f}"
