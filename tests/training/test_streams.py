"""What only Qwen4 has: residual streams, the n-gram layer, and attention past its indexer's budget."""

import pytest
import torch

from hf_exq.nn.linear import QuantLinear
from hf_exq.training import memory
from hf_exq.training.parts import ngrams
from tests.engine.model.architectures.models import text_model
from tests.engine.model.architectures.table import TEXT_MODELS
from tests.models import relative_error
from tests.training.models import LIMITS, adapted, adapted_case, assert_close, gradients, padded
from tests.training.test_batches import one_by_one, packed
from tests.training.test_families import all_experts

pytestmark = pytest.mark.usefixtures("fused_throughout")

CASE = "qwen4_exp"
END = TEXT_MODELS[CASE][1]["eos_token_id"]


def all_packed(kernels, **sizes):
    """Loading leaves the mixes, the indexer and the n-gram layer dense, but a checkpoint may have them quantized."""
    model = text_model(kernels, CASE, **all_experts(CASE) | sizes)
    for name, module in list((body := model.get_decoder()).named_modules()):
        if type(module) is torch.nn.Linear and any(part in name for part in ("hyper_connection", "indexer", "ple.")):
            body.set_submodule(name, QuantLinear.from_linear(module))
    return adapted(model)


def test_padded_or_packed_past_the_budget_and_across_end_tokens(kernels, monkeypatch, launches):
    pair = all_packed(kernels, indexer_budget=8)
    batch = padded(pair.model, (26, 2, 15), left=(0, 5, 3))
    for ids in batch["input_ids"], batch["labels"]:
        ids[0, [4, 11, 12, 25]] = ids[2, 4] = END
    sequences = [ids[mask.bool()].cpu() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    expected = one_by_one(pair.twin, sequences)
    assert_close(gradients(pair.model, batch), expected)
    assert launches["exq_choose_groups"]
    monkeypatch.setattr(memory.Memory, "plan", lambda *_: memory.Plan(kept=0, offloaded=1, chunk=25))
    monkeypatch.setattr(ngrams, "CHUNK_VALUES", 7 * 4 * pair.model.config.hidden_size)
    assert_close(gradients(pair.model, packed(pair.model, [sequences])), expected)


def test_long_rows_of_wide_streams(gpu):
    """Among so many scores, some n-gram gate's is near zero, where rounding decides the gradient of its key."""
    sizes = {"hidden_size": 2304, "hc_lowrank": 256, "initializer_range": 0.02, "max_position_embeddings": 2048}
    pair = all_packed(gpu, indexer_budget=2048, **sizes)
    batch = padded(pair.model, (1100, 333))
    found = [{name: each for name, each in gradients(model, batch).items() if "ple.key" not in name} for model in pair]
    assert_close(*found, 2 * LIMITS[torch.float16])


def test_hidden_states_and_an_indexer_that_autograd_never_reaches(kernels, launches):
    """DDP looks for unused parameters in autograd's graph, and an optimizer skips those without a gradient."""
    pair = adapted_case(kernels, CASE, sizes=all_experts(CASE))
    ids = padded(pair.model, (6,), left=(0,))["input_ids"]
    own, expected = (each.get_decoder()(ids, output_hidden_states=True).hidden_states for each in pair)
    assert [each.shape for each in own] == [each.shape for each in expected]
    assert max(map(relative_error, own, expected)) < 0.005 and not launches["exq_choose_groups"]

    def unreached(model, output):
        seen, nodes = set(), [output.grad_fn]
        for node in nodes:
            nodes += (new := {each for each, _ in node.next_functions if each} - seen)
            seen |= new
        reached = {id(node.variable) for node in seen if hasattr(node, "variable")}
        return {name for name, each in model.named_parameters() if each.requires_grad and id(each) not in reached}

    names = unreached(pair.model, own[-1])
    assert names == unreached(pair.twin, expected[-1]) and names and all("indexer" in name for name in names)
