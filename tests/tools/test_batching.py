"""transformers' continuous batching, on the kernels."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import ContinuousBatchingConfig, GenerationConfig

from tests.engine.models import fused_model, slow_path_lines, use_act_order
from tests.kernels import wide_matmul
from tests.tools.greedy import assert_greedy

PROMPTS = [[5, 9, 33], [7] * 2 + list(range(40, 58)), [61], list(range(10, 19))]
TOKENS = 6


def generate_batch(model, **options):
    # With 18 tokens a step, the long prompt is split, and prompts share steps with other rows' new tokens.
    sizes = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=18, **options)
    greedy = GenerationConfig(max_new_tokens=TOKENS, do_sample=False, eos_token_id=-1)
    outputs = model.generate_batch(PROMPTS, greedy, sizes, progress_bar=False)
    assert [output.error for output in outputs.values()] == [None] * len(PROMPTS)
    answers = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
    return [answers[tuple(prompt)] for prompt in PROMPTS]


@pytest.mark.parametrize(("model_type", "settings"), [("llama", {}), ("qwen3", {}), ("mistral", {"sliding_window": 8})])
def test_it_gives_the_greedy_tokens_on_the_kernels(kernels, launches, caplog, model_type, settings):
    model = fused_model(kernels, model_type, **settings)
    answers = generate_batch(model)
    assert launches["exq_matmul_narrow"] and launches[wide_matmul(kernels)]
    assert slow_path_lines(caplog)  # it has a paged cache and an attention of its own
    assert_greedy(model, PROMPTS, answers, TOKENS)
    assert launches["exq_graph_launch"]  # generate() is fused again afterwards


def with_adapter(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()


def test_it_applies_an_adapter(kernels):
    model = fused_model(kernels)
    plain = generate_batch(model)
    model = with_adapter(model)
    answers = generate_batch(model)
    assert answers != plain
    assert_greedy(model, PROMPTS, answers, TOKENS)


@pytest.mark.parametrize("variant", ["plain", "act-order", "adapter"])
def test_its_cuda_graphs_capture_the_kernels(gpu, launches, variant):
    model = fused_model(gpu)
    if variant == "act-order":  # whose orders are compared on the host, which a capture forbids
        use_act_order(model, shared=True)
    model = with_adapter(model) if variant == "adapter" else model
    answers = generate_batch(model, use_cuda_graph=True)
    assert launches["exq_matmul_narrow"] or launches[wide_matmul(gpu)]
    assert_greedy(model, PROMPTS, answers, TOKENS)
