"""SmolLM2-135M on the CPU's engine, against stock transformers with the same weights.

Trained weights have what random ones lack: activations in the tens of thousands, attention sinks, and text that
repeats.
"""

import contextlib
import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from hf_exq import ExqConfig, QuantizedKVCache
from hf_exq.engine.calls.forward import CACHE
from tests.engine.models import teacher_forced, traced, worst_error, worst_row_error
from tests.models import load
from tests.scheduler.running import dispatcher, job, run, tokens_of
from tests.trained.models import FP32_LIMIT, TEXT_MODEL, answer_logits, assert_greedy, download, twin_of

QUESTION = "What is the capital of France?"
PASSAGE = (
    "The keeper of the lighthouse rose at five, trimmed the wick, and wrote the weather in a green book. "
    "At noon a boat brought bread, lamp oil and a letter from his sister in Bergen."
)
OPTIONS = {"calibration": None, "speculate": False}


@pytest.fixture(scope="module")
def folder():
    return download(TEXT_MODEL)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder, padding_side="left")


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, options=ExqConfig(**OPTIONS), dtype=torch.float32)


@pytest.fixture(scope="module")
def twin(model):
    return twin_of(model)


@pytest.fixture
def chats(tokenizer):
    def encode(*questions):
        turns = [[{"role": "user", "content": each}] for each in questions]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")

    return encode


def forced(reference, inputs, output):
    return teacher_forced(reference, inputs, output, logits_to_keep=len(output.logits))


def test_greedy_text_and_each_steps_logits_in_fp32(model, twin, tokenizer, chats, steps, fused_calls):
    inputs = chats(QUESTION)
    length, output = inputs["input_ids"].shape[1], traced(model, inputs, 8)
    expected = traced(twin, inputs, 8)
    assert output.sequences.tolist() == expected.sequences.tolist()
    assert "Paris" in tokenizer.decode(output.sequences[0, length:])
    assert worst_error(output, torch.stack(expected.logits, dim=1)) <= FP32_LIMIT
    assert fused_calls and steps[:3] == [[length], [1], [1]]


@pytest.mark.slow
def test_a_left_padded_batch_with_a_prompt_of_several_pages(model, twin, tokenizer, steps, fused_calls):
    inputs = tokenizer([" ".join([PASSAGE] * 7), "Water boils at"], padding=True, return_tensors="pt")
    lengths, output = inputs["attention_mask"].sum(1).tolist(), traced(model, inputs, 4)
    assert lengths[0] > 256 and fused_calls and steps == [lengths, *[[1, 1]] * 3]
    for row, length in enumerate(lengths):
        text = output.sequences[row, -length - 4 :].tolist()
        own = torch.stack(output.logits, dim=1)[row, None]
        assert worst_row_error(own, answer_logits(twin, text[:length], text[length:])) <= FP32_LIMIT


@pytest.mark.slow
def test_bf16_is_no_worse_than_stock_bf16(folder, twin, chats, steps, fused_calls):
    inputs = chats("Tell me about the sea.")
    output = traced(load(folder, options=ExqConfig(**OPTIONS), dtype=torch.bfloat16), inputs, 12)
    assert fused_calls and len(steps) == 12
    rounded = copy.deepcopy(twin)
    for parameter in rounded.parameters():  # RoPE's frequencies are buffers, and stay in fp32.
        parameter.data = parameter.data.bfloat16()
    expected = forced(twin, inputs, output)
    errors = [(each - expected).norm() for each in (torch.stack(output.logits, dim=1), forced(rounded, inputs, output))]
    assert errors[0] <= errors[1]


@pytest.mark.slow
def test_prompt_lookup_gives_the_same_tokens_in_fewer_steps(model, twin, tokenizer, steps, fused_calls):
    inputs = tokenizer(f"{PASSAGE}\n{PASSAGE}\nThe keeper of the", return_tensors="pt")
    prompt, output = inputs["input_ids"][0].tolist(), traced(model, inputs, 24, prompt_lookup_num_tokens=7)
    assert fused_calls and len(output.logits) == 24 and len(steps) <= 12
    expected = forced(twin, inputs, output)
    assert expected[0].argmax(1).tolist() == output.sequences[0, len(prompt) :].tolist()
    assert worst_error(output, expected) <= FP32_LIMIT


@contextlib.contextmanager
def with_lora(base):
    """Adds a LoRA with the same random factors to any model, and takes it off again."""
    adapted = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(adapted.named_parameters()):
        if "lora_" in name:
            parameter.data.normal_(std=0.04, generator=generator)
    try:
        yield adapted
    finally:
        adapted.unload()


@pytest.mark.slow
def test_a_lora(model, twin, tokenizer, steps, fused_calls):
    inputs = tokenizer(QUESTION, return_tensors="pt")
    with with_lora(model) as adapted, with_lora(twin) as adapted_twin:
        output = traced(adapted, inputs, 4, min_new_tokens=4)
        assert worst_error(output, forced(adapted_twin, inputs, output)) <= FP32_LIMIT
    assert fused_calls and steps[-4:] == [[inputs["input_ids"].shape[1]], [1], [1], [1]]
    assert worst_error(output, forced(twin, inputs, output)) > 100 * FP32_LIMIT


@pytest.mark.slow
def test_the_8_bit_cache_barely_changes_the_distribution(model, twin, chats, steps, fused_calls):
    inputs = chats("Tell me about the sea.")
    output = traced(model, inputs, 12, **{CACHE: QuantizedKVCache(model.config, bits=8)})
    assert fused_calls and len(steps) == 12
    expected, own = forced(twin, inputs, output), torch.stack(output.logits, dim=1)
    divergences = (expected.softmax(2) * (expected.log_softmax(2) - own.log_softmax(2))).sum(2)
    assert divergences.max() <= 1e-3
    assert worst_error(output, expected) > FP32_LIMIT, "the cache was not quantized"


@pytest.mark.slow
def test_generate_batch_computes_a_shared_prefix_once(model, twin, chats, steps):
    questions = ["When did he rise?", "What did the boat bring?", "Who wrote the letter?"]
    prompts = [chats(f"{PASSAGE} {each}")["input_ids"][0].tolist() for each in questions]
    config = GenerationConfig(max_new_tokens=5, eos_token_id=-1, do_sample=False)
    sizes = ContinuousBatchingConfig(return_logprobs=True)
    outputs = model.generate_batch(prompts, config, continuous_batching_config=sizes, progress_bar=False)
    assert sum(map(sum, steps)) < sum(map(len, prompts)) - 2 * 50 and [1, 1, 1] in steps
    for prompt, output in zip(prompts, outputs.values(), strict=True):
        best = answer_logits(twin, prompt, output.generated_tokens)[0].log_softmax(1).max(1)
        assert best.indices.tolist() == output.generated_tokens
        assert output.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


@pytest.mark.slow
def test_the_scheduler_drafts_for_one_answer_and_fits_a_prompt_beside_it(model, twin, tokenizer, steps, monkeypatch):
    monkeypatch.setattr(model.config.quantization_config, "speculate", True)
    texts = ["one, two, three, four, one, two, three, four, one, two,", f"{PASSAGE}\n{PASSAGE}\nThe keeper"]
    jobs = [job(tokenizer(text).input_ids, most, best_count=None) for text, most in zip(texts, (8, 16), strict=True)]
    with dispatcher(model) as running:
        steps.clear()
        results = run(running, jobs[:1], jobs[1:])
    assert steps[1] == [1, 64] and len(steps) <= 10
    for each in jobs:
        assert len(results[each.id]) == each.max_tokens
        assert_greedy(twin, each.prompt, tokens_of(results[each.id]))
