"""Each family's logits at every step, against stock transformers in fp32."""

import pytest
import torch
from transformers import DynamicCache

from hf_exq import ExqConfig, QuantizedKVCache
from hf_exq.engine.calls.forward import CACHE
from hf_exq.engine.model.architectures import FAMILIES
from tests.adapters.cases import add
from tests.conftest import needs_gpu
from tests.engine.model.architectures.models import (
    LIMITS,
    also_emulated,
    assert_near,
    stock_error,
    stock_logits,
    text_model,
)
from tests.engine.model.architectures.table import TEXT_MODELS, VISION_MODELS, rope
from tests.engine.models import prompts, slow_path_lines, stock_path, teacher_forced, traced, worst_error
from tests.kernels import error
from tests.models import dense_twin, mixtures, quant_layers

OLDER = ("llama", "mistral", "qwen2", "qwen3")  # the other engine tests cover these in depth
NEWER = [case for case in TEXT_MODELS if case not in OLDER]
VARIED = [
    "qwen3_5",
    "gemma3",
    "gemma4",
    "gemma4 small",
    "phi3",
    "olmo2",
    "glm4",
    "qwen3_5_moe",
    "granitemoehybrid",
    "qwen4_exp",
]  # together these have every kind of part
# Together these have every option of the CUDA kernels. The others differ only in their descriptions.
EMULATED = [*VARIED, "gemma2", "ministral3", "phi4 mini", "gpt_oss", "glm4_moe", "lfm2", "nemotron_h", "deepseek_v2"]


def in_turns(model, ids, cache):
    """Returns the logits of 26 tokens, whose chunks the engine and the stock code take in turn."""
    logits = []
    for turn, chunk in enumerate(ids.split([2, 3, 1, 1, 13, 5, 1], dim=1)):
        if turn % 2:
            with stock_path(model):
                logits.append(model(chunk, **{CACHE: cache}).logits)
        else:
            logits.append(model(chunk, **{CACHE: cache}).logits)
    return torch.cat(logits, dim=1)


def check(model, twin, lengths, tokens, **options):
    inputs = prompts(model, lengths)
    output = traced(model, inputs, tokens, **options)
    assert_near(output, lambda each: teacher_forced(each, inputs, output, **options), twin, model.dtype)


def test_the_table_has_every_family():
    types = [kind for kind, _ in TEXT_MODELS.values()] + [text[0] for text, _ in VISION_MODELS.values()]
    assert {kind.removesuffix("_text") for kind in types} == set(FAMILIES)


@pytest.mark.parametrize(
    ("kernels", "case"),
    [
        *(("cpu", case) for case in NEWER),
        *(("emulated_hopper", case) for case in EMULATED if case in TEXT_MODELS),
        *(pytest.param("cuda", case, marks=needs_gpu) for case in NEWER),
    ],
    indirect=["kernels"],
)
@pytest.mark.usefixtures("small_steps", "fused_throughout")
def test_a_padded_batch_across_the_edges_of_chunks_pages_and_windows(kernels, fused_calls, case):
    model = text_model(kernels, case)
    check(model, dense_twin(model), [45, 2, 14], 4)
    check(model, dense_twin(model), [5], 5)
    assert len(fused_calls) == 2


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("case", TEXT_MODELS)
@pytest.mark.usefixtures("small_steps", "fused_throughout")
def test_in_fp32(kernels, fused_calls, case):
    model = text_model(kernels, case, torch.float32)
    inputs = prompts(model, [45, 2, 14])
    output = traced(model, inputs, 4)
    assert worst_error(output, teacher_forced(dense_twin(model), inputs, output)) <= LIMITS[torch.float32]
    assert fused_calls


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("case", ["qwen4_exp", "nemotron_h", "lfm2"])
@pytest.mark.usefixtures("fused_throughout")
@torch.no_grad()
def test_the_number_of_threads_changes_no_bit(kernels, monkeypatch, case):
    """The prompts are long enough for every pass of the mixers and the streams to be shared."""
    model, logits = text_model(kernels, case, torch.float32), []
    for count in (1, 2, 5):
        monkeypatch.setattr(kernels, "thread_count", lambda count=count: count)
        logits.append(torch.stack(traced(model, prompts(model, [400, 350, 9]), 3).logits))
    assert torch.equal(logits[0], logits[1]) and torch.equal(logits[0], logits[2])


@pytest.mark.parametrize("case", also_emulated(VARIED, "gemma4", "qwen4_exp", "granitemoehybrid"))
@pytest.mark.usefixtures("fused_throughout")
def test_in_bf16(kernels, case):
    if torch.bfloat16 not in kernels.dtypes:
        pytest.skip("the kernels for this architecture have no bf16")
    model = text_model(kernels, case, torch.bfloat16)
    check(model, dense_twin(model), [9, 3], 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"], indirect=True)
@pytest.mark.parametrize("case", VARIED)
@pytest.mark.usefixtures("small_steps", "fused_throughout")
@torch.no_grad()
def test_forwards_take_turns_with_the_stock_code_on_one_cache(kernels, steps, case, dtype):
    # In 16 bits, rounding would decide between two of one token's experts. So this model chooses all.
    chooses_all = (case, dtype) == ("qwen3_5_moe", torch.float16)
    model = text_model(kernels, case, dtype, **({"num_experts_per_tok": 6} if chooses_all else {}))
    ids, cache = prompts(model, [26, 26])["input_ids"], DynamicCache(config=model.config)
    logits = in_turns(model, ids, cache)
    assert steps == [[2, 2], [1, 1], [13, 13], [1, 1]]
    assert error(logits, dense_twin(model)(ids).logits) <= LIMITS[model.dtype]


@pytest.mark.parametrize("case", also_emulated([*VARIED, "granite"], "qwen4_exp"))
@pytest.mark.usefixtures("fused_throughout")
@torch.no_grad()
def test_hidden_states_of_a_batch_that_is_padded_on_both_sides(kernels, case):
    model = text_model(kernels, case)
    inputs = prompts(model, [8, 5])
    inputs["attention_mask"][0, -2:] = 0
    actual, expected = (each(**inputs, output_hidden_states=True).hidden_states for each in (model, dense_twin(model)))
    real = inputs["attention_mask"].bool()
    assert max(error(a[real], b[real]) for a, b in zip(actual, expected, strict=True)) <= LIMITS[model.dtype]


@pytest.mark.parametrize("case", also_emulated(VARIED, "phi3", "qwen3_5"))
@pytest.mark.usefixtures("small_steps", "fused_throughout")
def test_adapters_on_all_linears(kernels, case):
    base = text_model(kernels, case)
    twin, model = (add(each, target_modules="all-linear", strength=0.05) for each in (dense_twin(base), base))
    check(model, twin, [19], 2)
    if mixtures(model):  # PEFT cannot choose adapters by row where a block flattens its input
        return
    for each in (twin, model):
        add(each, "other", target_modules="all-linear", r=4, strength=0.05)
    check(model, twin, [2, 3, 2], 2, adapter_names=["other", "__base__", "default"])


@pytest.mark.parametrize("case", ["phi3", "qwen3_5"])
@pytest.mark.usefixtures("fused_throughout")
def test_dora_and_dense_linears(kernels, case):
    dense = {"phi3": ["layers.0.mlp.gate_up_proj"], "qwen3_5": ["in_proj_a", "in_proj_b"]}[case]
    base = text_model(kernels, case, options=ExqConfig(modules_to_not_convert=dense, calibration=None))
    targets = list(quant_layers(base))
    twin, model = (add(each, target_modules=targets, use_dora=True) for each in (dense_twin(base), base))
    check(model, twin, [5], 3)


@pytest.mark.parametrize("case", also_emulated(VARIED[:5], "qwen3_5", "gemma4"))
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.usefixtures("fused_throughout")
def test_quantized_caches(kernels, fused_calls, case, bits):
    """The fp32 model rounds its cache too, but now and then to the next code."""
    model = text_model(kernels, case)
    inputs, twin = prompts(model, [9, 4]), dense_twin(model)
    output = traced(model, inputs, 3, **{CACHE: QuantizedKVCache(model.config, bits)})

    def rounded(each):
        return stock_logits(each, inputs, output, **{CACHE: QuantizedKVCache(model.config, bits)})

    rounding = error(rounded(twin), teacher_forced(twin, inputs, output))
    in_16_bits = max(LIMITS[model.dtype] / 2, stock_error(rounded, twin, model.dtype, error))
    assert error(torch.stack(output.logits, dim=1), rounded(twin)) <= in_16_bits + rounding / 2
    assert fused_calls


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4 small"])
@pytest.mark.usefixtures("fused_throughout")
def test_beam_search_and_a_static_cache(kernels, case):
    model = text_model(kernels, case)
    inputs, twin = prompts(model, [6]), dense_twin(model)
    options = {"max_new_tokens": 4, "num_beams": 3, "return_dict_in_generate": True, "output_scores": True}
    actual, expected = (each.generate(**inputs, **options) for each in (model, twin))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert error(actual.sequences_scores, expected.sequences_scores) <= LIMITS[model.dtype]
    tokens = [
        each.generate(**inputs, max_new_tokens=3, **more)
        for each, more in ((model, {"cache_implementation": "static"}), (twin, {}))
    ]
    assert tokens[0].tolist() == tokens[1].tolist()


def phi3_with_long_rope(kernels):
    factors = {"short_factor": [1.0] * 8, "long_factor": [5.0] * 8, "original_max_position_embeddings": 12}
    return text_model(kernels, "phi3", head_dim=16, original_max_position_embeddings=12, **rope("longrope", **factors))


@torch.no_grad()
def logits_without_a_cache(twin, inputs, output):
    logits = []
    for count in range(1, len(output.logits) + 1):
        length = inputs["input_ids"].shape[1] + count
        so_far = type(output)(sequences=output.sequences[:, :length], logits=output.logits[:count])
        logits.append(teacher_forced(twin, inputs, so_far)[:, -1])
    return torch.stack(logits, dim=1)


@pytest.mark.parametrize("lengths", [[10, 6], [12], [13]], ids=str)
@pytest.mark.usefixtures("fused_throughout")
def test_phi3_computes_its_text_again_where_long_rope_sets_in(kernels, fused_calls, lengths):
    model = phi3_with_long_rope(kernels)
    inputs = prompts(model, lengths)
    output = traced(model, inputs, 6)
    assert worst_error(output, logits_without_a_cache(dense_twin(model), inputs, output)) <= LIMITS[model.dtype]
    assert fused_calls and output[CACHE].get_seq_length() == lengths[0] + 5


def test_a_turn_whose_prompt_crosses_that_length_is_left_to_transformers(kernels, fused_calls, caplog):
    model = phi3_with_long_rope(kernels)
    inputs = prompts(model, [15])
    first = traced(model, {name: each[:, :8] for name, each in inputs.items()}, 1)
    traced(model, inputs, 1, **{CACHE: first[CACHE]})
    assert len(fused_calls) == 1 and "computed again after 12 tokens" in slow_path_lines(caplog)[0]


@pytest.mark.usefixtures("fused_throughout")
def test_a_replaced_buffer_shows_in_the_next_call(kernels):
    model = text_model(kernels, "gemma4_unified")
    layer = model.model.layers[0]
    check(model, dense_twin(model), [3], 2)
    layer.layer_scalar = 3 * layer.layer_scalar
    check(model, dense_twin(model), [3], 2)
    layer.layer_scalar.data = layer.layer_scalar.float() / 9
    check(model, dense_twin(model), [3], 2)
