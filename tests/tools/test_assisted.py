"""Assisted generation, on the kernels: drafts are checked several tokens at a time, and the cache is cut back."""

import pytest
import torch

from tests.engine.models import fused_model
from tests.models import dense_twin
from tests.tools.greedy import assert_greedy

PROMPT, TOKENS = [5, 9, 33, 17, 5, 9, 33, 17, 5, 9], 10


def assisted(model, **options):
    """The answer, and how many tokens each of the model's passes took."""
    widths = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, out: widths.append(ids[0].shape[1])):
        output = model.generate(torch.tensor([PROMPT], device=model.device), max_new_tokens=TOKENS, **options)
    return output[0, len(PROMPT) :].tolist(), widths


def drafting(model):
    model.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    return model


@pytest.mark.parametrize("draft", ["4-bit", "dense"])
def test_a_good_draft_is_accepted(kernels, launches, draft):
    model = fused_model(kernels)
    assistant = fused_model(kernels) if draft == "4-bit" else dense_twin(model)
    answer, widths = assisted(model, assistant_model=drafting(assistant))
    assert len(widths) <= TOKENS // 2
    steps = launches["exq_graph_launch"]
    assert steps > len(widths) if draft == "4-bit" else steps == len(widths)
    assert_greedy(model, [PROMPT], [answer], TOKENS)


@pytest.mark.parametrize(("model_type", "settings"), [("llama", {}), ("mistral", {"sliding_window": 8})])
def test_a_poor_draft_is_rejected(kernels, model_type, settings):
    model = fused_model(kernels, model_type, **settings)
    answer, widths = assisted(model, assistant_model=drafting(fused_model(kernels, seed=1, num_hidden_layers=1)))
    assert len(widths) > TOKENS // 2 and max(widths[1:]) == 4
    assert_greedy(model, [PROMPT], [answer], TOKENS)


def test_a_4_bit_draft_assists_a_dense_model(kernels, launches):
    assistant = fused_model(kernels)
    model = dense_twin(assistant)
    answer, widths = assisted(model, assistant_model=drafting(assistant))
    assert len(widths) <= TOKENS // 2 and launches["exq_matmul_narrow"]
    assert_greedy(model, [PROMPT], [answer], TOKENS)


def test_prompt_lookup(kernels, launches):
    model = fused_model(kernels)
    answer, widths = assisted(model, prompt_lookup_num_tokens=3)
    assert widths[0] == len(PROMPT) + 3
    assert launches["exq_graph_launch"] == len(widths)
    assert_greedy(model, [PROMPT], [answer], TOKENS)
