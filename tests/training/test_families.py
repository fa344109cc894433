"""Every family's gradients, against autograd on the dense fp32 twin."""

import re
import statistics
from collections import Counter

import pytest
import torch

from hf_exq.engine.model.architectures import FAMILIES
from hf_exq.training import memory
from tests.engine.model.architectures.models import text_model, vision_model, with_images
from tests.engine.model.architectures.table import TEXT_MODELS, VISION_MODELS
from tests.kernels import on_hopper
from tests.models import dense_twin
from tests.training.models import (
    LIMITS,
    Pair,
    adapted,
    adapted_case,
    assert_close,
    assert_trains_like_twin,
    gradients,
    gradients_of,
    in_dtype,
    padded,
)

pytestmark = pytest.mark.usefixtures("fused_throughout")

# The first seed gives this router a tie, which could go either way in any code.
UNTIED = {"gemma4 mixture": 1}
TRAINED = [case for case, (kind, _) in TEXT_MODELS.items() if FAMILIES[kind.removesuffix("_text")].has_backward]
MIXTURES = [case for case in TRAINED if any("expert" in name for name in TEXT_MODELS[case][1])]


@pytest.mark.parametrize("case", TRAINED)
def test_each_factors_gradient_kept_or_recomputed_in_chunks(kernels, monkeypatch, case):
    pair = adapted_case(kernels, case)
    batch = padded(pair.model, (19, 12), left=(0, 3), seed=UNTIED.get(case, 0))
    expected = gradients(pair.twin, batch)
    assert_close(gradients(pair.model, batch), expected)
    monkeypatch.setattr(memory.Memory, "plan", lambda *_: memory.Plan(kept=0, offloaded=1, chunk=18))
    assert_close(gradients(pair.model, batch), expected)


@pytest.mark.parametrize("case", TRAINED)
def test_bf16_is_as_close_to_fp32_as_stock_code(kernels, case):
    """Here every expert is chosen, since a router's near tie can go either way in any code."""
    if torch.bfloat16 not in kernels.dtypes:
        pytest.skip("the kernels for this architecture have no bf16")
    pair = adapted_case(kernels, case, torch.bfloat16, all_experts(case))
    stock, squares = in_dtype(pair.twin, torch.bfloat16), [Counter(), Counter()]
    for seed in range(3 if kernels.device.type == "cpu" else 16):
        batch = padded(pair.model, (17,), left=(0,), seed=seed)
        expected = gradients(pair.twin, batch)
        for model, sums in zip((pair.model, stock), squares, strict=True):
            # The errors are absolute. In a batch where a factor's gradient nearly cancels, a relative one is all noise.
            sums.update(
                {name: (each - expected[name]).square().sum() for name, each in gradients(model, batch).items()}
            )
    ratios = [(squares[0][name] / squares[1][name]) ** 0.5 for name in expected.keys() - {"loss"}]
    assert statistics.median(ratios) <= 1.15 and max(ratios) <= 2


def all_experts(case):
    settings = TEXT_MODELS[case][1]
    count = next(
        (settings[name] for name in ("num_experts", "num_local_experts", "n_routed_experts") if name in settings), 0
    )
    return {"num_experts_per_tok": count, "top_k_experts": count, "topk_group": 4} if count else {}


@pytest.mark.parametrize(
    "case",
    [
        *("llama", "qwen3", "olmo2", "gemma3", "gemma4 small"),
        *("qwen3_5_moe", "qwen4_exp", "gpt_oss", "glm4_moe", "gemma4 mixture"),
    ],
)
def test_every_dense_parameter_can_be_trained(kernels, case):
    model = text_model(kernels, case).train()
    pair = Pair(model, dense_twin(model).train())
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    batch = padded(model, (19, 12), left=(0, 3))
    actual, expected = gradients(model, batch), gradients(pair.twin, batch)
    floats = {name for name, each in model.named_parameters() if each.requires_grad and name in expected}
    assert actual.keys() == floats | {"loss"}
    assert_close(*(joined_over_layers(each, sorted(actual)) for each in (actual, expected)), 2 * LIMITS[torch.float16])


def joined_over_layers(found, names):
    """One layer's few scalars can nearly cancel, and then their relative error says nothing."""
    kinds = {name: re.sub(r"\d+\.", "", name) for name in names}
    return {
        kind: torch.cat([found[name].flatten() for name in names if kinds[name] == kind]) for kind in kinds.values()
    }


@pytest.mark.parametrize("case", MIXTURES)
def test_the_routers_outputs_and_their_loss(kernels, case):
    pair = adapted_case(kernels, case, sizes={"router_aux_loss_coef": 3.0})
    batch = padded(pair.model, (19, 12), left=(0, 3), seed=UNTIED.get(case, 0)) | {"output_router_logits": True}
    assert_trains_like_twin(pair, batch)

    is_token, found = batch["attention_mask"].flatten().bool(), []
    for model in pair:
        if (routers := getattr(model.get_decoder()(**batch | {"labels": None}), "router_logits", None)) is None:
            continue
        logits = torch.stack(routers)[:, is_token].float()
        found.append({"logits": logits.detach(), **gradients_of(model, logits.square().mean())})
    if found:
        own, expected = found
        assert_close({name: own[name] for name in expected}, expected)


@pytest.mark.parametrize("case", [each for each in VISION_MODELS if FAMILIES.get(each, FAMILIES["llama"]).has_backward])
def test_vision_models_train_their_towers_too(kernels, case):
    pair = adapted(vision_model(kernels, case))
    decoder = {id(each) for each in pair.model.get_decoder().parameters()}
    twins = dict(pair.twin.named_parameters())
    for name, parameter in pair.model.named_parameters():
        if id(parameter) not in decoder and parameter.is_floating_point() and parameter.ndim > 1:
            parameter.requires_grad = twins[name].requires_grad = True
    batch = with_images(pair.model, [26, 17], [[-23, -12], [-11]])
    batch["labels"] = batch["input_ids"].where(batch["input_ids"] < 90, -100)
    batch["labels"][1, :10] = -100
    batch |= {"use_cache": False} if case == "idefics3" else {}  # Its wrapper would make a cache, even to train.
    in_fp32 = batch | {"pixel_values": batch["pixel_values"].float()}
    actual, expected = gradients(pair.model, batch), gradients(pair.twin, in_fp32)
    assert any("lora" not in name and "lm_head" not in name for name in actual.keys() - {"loss"})
    assert_close(actual, expected, 2 * LIMITS[torch.float16])


@pytest.mark.parametrize("case", ["qwen3_5", "llama", "gemma3", "qwen3_moe", "gpt_oss"])
def test_long_rows(kernels, case):
    """A GPU's rows reach the widest matmuls and many of attention's tiles."""
    # A router's tie or a value at a clamp's edge can go either way in any code, and long rows would have some.
    sizes = all_experts(case) | {"max_position_embeddings": 2048, "swiglu_limit": 7.0}
    pair = adapted_case(kernels, case, sizes=sizes)
    assert_trains_like_twin(pair, padded(pair.model, (1100, 333) if kernels.device.type == "cuda" else (90, 33)))


@on_hopper
@pytest.mark.parametrize("case", ["llama", "qwen3_moe", "gpt_oss"])
def test_hoppers_own_backward(kernels, launches, case):
    if not kernels.limits.hopper:
        pytest.skip("needs the kernels for sm_90a")
    pair = adapted_case(kernels, case, sizes=all_experts(case) | {"head_dim": 64, "swiglu_limit": 7.0})
    assert_trains_like_twin(pair, padded(pair.model, (140, 33)))
    assert launches["exq_matmul_transposed"] and launches["exq_packed_attention_backward"]
    assert launches["exq_experts_transposed"] or case == "llama"
