"""Compares every step's logits with one forward of the dense fp32 model."""

import copy
import dataclasses

import pytest
import torch
from transformers import DynamicCache

from hf_exq import ExqConfig
from hf_exq.engine.calls.forward import CACHE
from hf_exq.ops.layout import from_kernel, to_kernel
from tests.engine.models import LIMITS, fused_model, prompts, teacher_forced, traced, use_act_order, worst_error
from tests.kernels import CUDA, error
from tests.models import dense_twin, load

LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
SOME_LAYERS_SLIDE = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
ARCHITECTURES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama3": ("llama", {"head_dim": 128, "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 21}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, **SOME_LAYERS_SLIDE}),
    "qwen3": ("qwen3", {"head_dim": 128}),
}


@pytest.fixture(autouse=True)
def fused_throughout(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "slower code" in record.message]


@pytest.fixture
def check(fused_calls):
    def check(model, lengths, tokens, **options):
        inputs = prompts(model, lengths)
        output = traced(model, inputs, tokens, **options)
        assert (len(output.logits), fused_calls.pop()) == (tokens, 1)
        assert worst_error(output, teacher_forced(dense_twin(model), inputs, output)) <= LIMITS[model.dtype]

    return check


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.usefixtures("small_steps")
def test_across_page_edges_and_the_windows_edge(kernels, check, dtype, name):
    model_type, settings = ARCHITECTURES[name]
    check(fused_model(kernels, model_type, dtype, **settings), [13] if dtype == torch.float16 else [13, 4], 24)


@pytest.mark.parametrize("kernels", ["cpu", "emulated_hopper", CUDA], indirect=True)
@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_across_chunk_edges(kernels, check, steps, name):
    model_type, settings = ARCHITECTURES[name]
    check(fused_model(kernels, model_type, **settings), [101, 9, 20, 33], 3)
    assert steps == [[32], [32], [32], [5, 9], [20], [32], [1], [1] * 4, [1] * 4]


@pytest.mark.parametrize("size", [16, 96])
def test_other_head_sizes(kernels, check, size):
    check(fused_model(kernels, "qwen3", head_dim=size), [9, 4], 4)


@pytest.mark.both_backends
@pytest.mark.parametrize(
    "dense", [["k_proj"], ["layers.0.mlp.up_proj", "down_proj"], ["self_attn"], ["layers.1"]], ids=" ".join
)
@pytest.mark.usefixtures("small_steps")
def test_dense_linears_among_the_others(kernels, check, dense):
    model = fused_model(kernels, options=ExqConfig(modules_to_not_convert=dense, calibration=None), attention_bias=True)
    assert any(type(module) is torch.nn.Linear for module in model.model.modules())
    model = copy.deepcopy(model)  # This aligns the file's tensors, as a copy to a GPU does.
    check(model, [5], 3)
    check(model, [30, 2], 3)


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("prompt", [20, 21, 22, 70])
def test_prompts_around_the_window(kernels, check, prompt):
    check(fused_model(kernels, "mistral", sliding_window=21), [prompt, prompt - 3], 5)


def test_a_sliding_model_with_a_cache_that_keeps_everything(kernels, check):
    cache = DynamicCache()
    check(fused_model(kernels, "mistral", sliding_window=8), [6], 20, **{CACHE: cache})
    assert cache.layers[0].keys.shape[2] == 25


@pytest.mark.slow
@pytest.mark.both_backends
def test_batch_sizes_share_one_model(kernels, check):
    model = fused_model(kernels)
    for rows in (1, 9, 2, 64, 8, 33, 17, 16):
        check(model, [1 + (5 * row + 5) % 7 for row in range(rows)], 3)


@pytest.mark.slow
def test_a_context_long_enough_to_split(kernels, check):
    check(fused_model(kernels, num_key_value_heads=1, max_position_embeddings=1024), [765], 6)


@pytest.mark.both_backends
@pytest.mark.parametrize("shared_order", [True, False])
@pytest.mark.parametrize("lengths", [[7], [7, 3, 5]])
def test_act_order(kernels, check, shared_order, lengths):
    model = fused_model(kernels)
    use_act_order(model, shared_order)
    check(model, lengths, 5)


@pytest.mark.both_backends
def test_linears_of_different_formats(kernels, check):
    model = fused_model(kernels)
    for layer in (model.model.layers[0].self_attn.k_proj, model.model.layers[1].mlp.up_proj):
        layer.set_kernel_weight(to_kernel(dataclasses.replace(from_kernel(layer.kernel_weight), bits=8)))
    check(model, [7], 5)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 8.0},
        {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 16}
        | {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32},
    ],
    ids=["dynamic", "longrope"],
)
def test_rope_that_changes_with_the_length(kernels, rope):
    model = fused_model(kernels, max_position_embeddings=16, rope_parameters=rope)
    inputs = prompts(model, [12])
    output = traced(model, inputs, 12)
    forced = output.sequences[0].tolist()
    expected = traced(dense_twin(model), inputs, 12, prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids)]])
    assert worst_error(output, torch.stack(expected.logits, dim=1)) <= LIMITS[model.dtype]


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.usefixtures("small_steps")
@torch.no_grad()
def test_one_forward_equals_the_text_in_chunks(kernels, name):
    model_type, settings = ARCHITECTURES[name]
    model = fused_model(kernels, model_type, **settings)
    ids = prompts(model, [50, 50])["input_ids"]
    cache = DynamicCache(config=model.config)
    chunks = [model(chunk, **{CACHE: cache}).logits for chunk in ids.split([1, 3, 25, 1, 20], dim=1)]
    expected = dense_twin(model)(ids).logits
    assert error(model(ids).logits, expected) <= LIMITS[model.dtype]
    assert error(torch.cat(chunks, dim=1), expected) <= LIMITS[model.dtype]


@pytest.mark.parametrize(
    "name", ["gptq_v1_ragged_actorder_g128", "gptq_v1_8bit_g128", "awq_gemm_g128", "ct_asym_actorder_g64"]
)
def test_producers_checkpoints(kernels, check, shared, name):
    model = load(shared / "checkpoints" / name / "model", dtype=torch.float16, device_map=kernels.device)
    check(model, [9], 4, min_new_tokens=4)


def test_prompts_of_any_size_follow_one_another(gpu):
    model = fused_model(gpu, num_hidden_layers=1, max_position_embeddings=32768)
    use_act_order(model, shared=True)
    twin = dense_twin(model)
    for rows, length in [(1, 2960), (8, 600), (1, 32768), (1, 1)]:
        ids = prompts(model, [length] * rows)["input_ids"]
        with torch.no_grad():
            actual, cache = model(ids, logits_to_keep=8).logits, DynamicCache()
            for chunk in ids.split(1024, dim=1):  # in one call, the fp32 scores would take tens of gigabytes
                expected = twin(chunk, logits_to_keep=8, **{CACHE: cache}).logits
        assert error(actual, expected) <= LIMITS[model.dtype]
