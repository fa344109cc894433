"""The text that a model writes to be calibrated on."""

import pytest
from transformers import AutoConfig

from hf_exq.calibration.own_text import MOST_TOKENS, Budget, write_text
from tests.models import dense_model, logits
from tests.serve.letters import VOCABULARY, letter_tokenizer
from tests.serve.text.families import model_of


def test_tokens_are_drawn_with_the_models_own_odds():
    model = dense_model(vocab_size=8, bos_token_id=1, eos_token_id=2)
    model.lm_head.weight.data *= 3
    model.generation_config.update(top_k=1, repetition_penalty=5.0)  # These must not count, nor may the end token.
    text = write_text(model, Budget(128, 24))
    odds = logits(model, text).softmax(-1)[:, 1:-1].flatten(0, 1)
    counts, spread = text[:, 2:].flatten().bincount(minlength=8), (odds * (1 - odds)).sum(0).sqrt()
    assert text.shape == (128, 24) and (text[:, 0] == 1).all()
    assert ((counts - odds.sum(0)).abs() < 4 * spread).all()
    chosen, entropy = odds.gather(1, text[:, 2:].reshape(-1, 1)).log().mean(), (odds * odds.log()).sum(1).mean()
    assert chosen.item() == pytest.approx(entropy.item(), abs=0.05)


def test_it_has_chats_code_and_other_languages_beside_random_starts():
    family = model_of("hermes")
    tokenizer = family.tokenizer.__class__(
        tokenizer_object=family.tokenizer.backend_tokenizer, chat_template=family.template
    )
    model = dense_model(vocab_size=len(tokenizer), bos_token_id=5, max_position_embeddings=128)
    rows = write_text(model, Budget(16, 80), tokenizer)
    starts = {1: "user: What", 9: "user: Write a function", 3: "import os\n", 5: "在过去", 13: "Die Geschichte"}
    assert all(tokenizer.decode(rows[row]).startswith(start) for row, start in starts.items())
    assert len(set(rows[::2, 0].tolist())) > 5  # This tokenizer adds no start token, so none is forced.


def test_a_tokenizer_with_more_tokens_than_the_model_gives_none_of_those():
    assert write_text(dense_model(vocab_size=60), Budget(8, 64), letter_tokenizer()).max() < 60 < VOCABULARY


@pytest.mark.parametrize(
    ("weights", "context", "expected"),
    [(8 * 10**9, 8192, (256, 256)), (10**8, 128, (512, 128)), (10**7, 2048, (38, 256)), (10**5, 2048, (32, 64))],
)
def test_the_budget_follows_the_model(weights, context, expected):
    config = AutoConfig.for_model("llama", max_position_embeddings=context)
    assert Budget.of(config, weights, True, on_gpu=False) == expected and Budget(*expected).tokens <= MOST_TOKENS
    on_gpu = Budget.of(config, weights, True, on_gpu=True).tokens / Budget(*expected).tokens
    assert on_gpu == pytest.approx(1 if weights > 2**31 else 2, abs=0.01)
    assert Budget.of(config, weights, False, on_gpu=False) == Budget.of(config, weights, False, on_gpu=True) == (32, 30)
