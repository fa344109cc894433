"""`generate()` behaves as on the stock path."""

import copy
import functools
import threading
from unittest import mock

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import (
    AutoTokenizer,
    DynamicCache,
    LogitsProcessorList,
    StoppingCriteriaList,
    TextIteratorStreamer,
    pipeline,
)

from hf_exq import ExqConfig
from hf_exq.engine.calls.forward import CACHE
from hf_exq.engine.generation import loop
from tests.engine.models import LIMITS, fused_model, prompts, slow_path_lines, stock_path, traced, worst_error
from tests.kernels import error
from tests.models import dense_twin, save_tokenizer


@pytest.fixture
def model(kernels):
    return fused_model(kernels, num_hidden_layers=1)


@pytest.fixture
def tokenizer(tmp_path):
    save_tokenizer(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["abcdef"])  # stop strings probe the tokenizer with this word
    return tokenizer


class Scripted(torch.nn.Module):
    """A head whose logits depend on the step alone, so that rounding cannot make the two paths' tokens differ."""

    def __init__(self):
        super().__init__()
        self.step = 0

    def forward(self, hidden):
        self.step += 1
        rng = torch.Generator().manual_seed(self.step)
        return 2 * torch.randn((len(hidden), 1, 96), generator=rng).to(hidden.device)


def on_both_paths(model, call):
    """Makes the call on the fused path and the stock path. Returns each result with the next random number."""

    def seeded():
        model.lm_head = Scripted()
        torch.manual_seed(5)
        return call(), torch.rand(1, device=model.device).item()

    with mock.patch.object(loop, "generate", wraps=loop.generate) as fused_loop:
        fused = seeded()
    assert fused_loop.call_count == 1
    with stock_path(model):
        return fused, seeded()


SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 2.0, "no_repeat_ngram_size": 1, "bad_words_ids": [[3], [4, 5]]},
        {"do_sample": True, "top_k": 50},
        SAMPLING,
        SAMPLING | {"top_k": 0},
        SAMPLING | {"min_p": 0.1, "typical_p": 0.9},
        SAMPLING | {"min_p": 0.2},
        {"do_sample": True, "top_k": 0, "min_p": 0.1},
        {"do_sample": True, "top_k": 0},
        {"cache_implementation": "static", "disable_compile": True},
        SAMPLING | {"num_return_sequences": 2},
        SAMPLING | {"eos_token_id": list(range(2, 40)), "min_new_tokens": 2},
        {"eos_token_id": list(range(2, 96))},
        {"eos_token_id": [*range(2, 90), 500], "min_length": 8},
        {"prefill_chunk_size": 2},
        {"max_new_tokens": 1},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
def test_options_and_seeds(model, options):
    inputs = prompts(model, [5, 2, 4])
    fused, stock = on_both_paths(model, lambda: model.generate(**inputs, **({"max_new_tokens": 8} | options)).tolist())
    assert fused == stock


@pytest.mark.parametrize("pad", [-1, 500])
def test_a_pad_token_that_cannot_be_embedded(model, pad):
    """The rows end one step apart, so the stock loop never feeds the padding token to the model."""
    ends = StoppingCriteriaList([lambda ids, scores, **_: ids.shape[1] >= torch.tensor([7, 8], device=ids.device)])
    options = {"max_new_tokens": 9, "pad_token_id": pad, "eos_token_id": 200, "stopping_criteria": ends}
    fused, stock = on_both_paths(model, lambda: model.generate(**prompts(model, [5, 5]), **options).tolist())
    assert fused == stock
    assert fused[0][0][-1] == pad


def test_scores_and_logits_are_returned(model):
    inputs = prompts(model, [5, 2])
    (fused, _), (stock, _) = on_both_paths(model, lambda: traced(model, inputs, 4, output_scores=True, **SAMPLING))
    assert (type(fused), list(fused)) == (type(stock), list(stock))
    for name in ("scores", "logits"):
        assert torch.equal(torch.stack(fused[name]), torch.stack(stock[name]))


def test_processors_criteria_and_streamers_see_the_same_calls(model):
    def run():
        seen = []

        class Streamer:
            def put(self, tokens):
                seen.append(("put", tokens.device.type, tokens.tolist()))

            def end(self):
                seen.append("end")

        def processor(ids, scores):
            seen.append(("processor", ids.tolist(), scores.sum().item()))
            return scores.roll(1, dims=1)

        def criterion(ids, scores, **_):
            seen.append(("criterion", ids.tolist(), scores))
            return ids.shape[1] >= torch.tensor([7, 9], device=ids.device)

        model.generate(
            **prompts(model, [5, 2]),
            max_new_tokens=9,
            logits_processor=LogitsProcessorList([processor]),
            stopping_criteria=StoppingCriteriaList([criterion]),
            streamer=Streamer(),
        )
        # transformers may hand a token to the streamer a step late.
        return [[call for call in seen if (call[0] in ("put", "e")) == streamed] for streamed in (True, False)]

    fused, stock = on_both_paths(model, run)
    assert fused == stock


def test_stop_strings(model, tokenizer):
    inputs = prompts(model, [5])
    (text, _), _ = on_both_paths(model, lambda: model.generate(**inputs, max_new_tokens=8)[0].tolist())
    stop = {"stop_strings": [tokenizer.decode(text[8])], "tokenizer": tokenizer}
    fused, stock = on_both_paths(model, lambda: model.generate(**inputs, max_new_tokens=8, **stop)[0].tolist())
    assert fused == stock
    assert len(fused[0]) < len(text)


def test_a_streamer_read_from_another_thread(model, tokenizer, fused_calls):
    inputs = prompts(model, [5])
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    thread = threading.Thread(target=model.generate, kwargs={**inputs, "max_new_tokens": 6, "streamer": streamer})
    thread.start()
    text = "".join(streamer)
    thread.join()
    assert text == tokenizer.decode(model.generate(**inputs, max_new_tokens=6)[0, 5:])
    assert len(fused_calls) == 2


def test_pipeline(model, tokenizer):
    generate = pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
    fused, stock = on_both_paths(model, lambda: generate("w5 w7 w9", max_new_tokens=5))
    assert fused == stock


@pytest.mark.parametrize("settings", [{}, {"model_type": "mistral", "sliding_window": 6}], ids=["full", "sliding"])
@pytest.mark.parametrize("stop_early", [False, True])
def test_continuing_from_a_returned_cache(kernels, fused_calls, settings, stop_early):
    model = fused_model(kernels, **settings)
    inputs = prompts(model, [5, 3])
    at_25 = StoppingCriteriaList([lambda ids, scores, **_: torch.full_like(ids[:, 0], ids.shape[1] == 25).bool()])
    first = traced(model, inputs, 99 if stop_early else 20, stopping_criteria=at_25)
    cache = first[CACHE]
    assert (type(cache), cache.get_seq_length()) == (DynamicCache, 24)
    untouched = copy.deepcopy(cache)
    model.generate(**prompts(model, [9], seed=1), max_new_tokens=3)  # the returned cache is the caller's own
    assert torch.equal(cache.layers[0].keys, untouched.layers[0].keys)

    text = torch.cat([first.sequences, inputs["input_ids"][:, -2:]], dim=1)
    more = {"input_ids": text, "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 22), value=1)}
    second = traced(model, more, 4, **{CACHE: cache})
    assert cache.get_seq_length() == 30
    with torch.no_grad():
        mask = torch.nn.functional.pad(more["attention_mask"], (0, 3), value=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        expected = dense_twin(model)(second.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits
    assert worst_error(second, expected[:, -4:]) <= LIMITS[model.dtype]
    assert len(fused_calls) == 3


@pytest.mark.parametrize("kind", ["embeddings", "positions", "no mask", "ids on the host"])
def test_other_ways_to_give_a_prompt(model, fused_calls, kind):
    ids = prompts(model, [6])["input_ids"]
    inputs = {
        "embeddings": {"inputs_embeds": model.model.embed_tokens(ids).detach()},
        "positions": {"input_ids": ids, "position_ids": torch.tensor([[0, 1, 2, 3, 40, 41]], device=ids.device)},
        "no mask": {"input_ids": ids},
        "ids on the host": {"input_ids": ids.cpu()},
    }[kind]
    forced = {"prefix_allowed_tokens_fn": lambda row, text: [7 + len(text)]}
    try:
        with stock_path(model):
            stock = traced(model, inputs, 4, **forced)
    except RuntimeError:
        pytest.skip("this transformers does not move the prompt to the model")
    fused = traced(model, inputs, 4, **forced)
    assert torch.equal(fused.sequences, stock.sequences)
    assert worst_error(fused, torch.stack(stock.logits, dim=1)) <= LIMITS[model.dtype]
    assert len(fused_calls) == 1


def test_sampling_from_nothing_is_an_error(model):
    nothing = LogitsProcessorList([lambda ids, scores: scores - torch.inf])
    with pytest.raises(RuntimeError, match="Cannot sample"):
        model.generate(**prompts(model, [3]), max_new_tokens=4, logits_processor=nothing, **SAMPLING)


def doubled(module, args, output):
    return 2 * output


def wrap_forward(module):
    stock = module.forward
    module.forward = functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs))


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (None, {"output_hidden_states": True}, "hidden states"),
        (None, {"use_cache": False}, "use_cache"),
        (None, {"attention_mask": torch.tensor([[1, 1, 0, 1, 1]])}, "padding after a token"),
        (None, {"attention_mask": torch.tensor([[1, 1, 1, 1, 0]])}, "padding after a token"),
        (lambda m: m.model.layers[0].mlp.down_proj.register_forward_hook(doubled), {}, "forward hook"),
        (lambda m: m.model.layers[0].register_forward_hook(doubled), {}, "forward hook"),
        (lambda m: m.model.norm.register_forward_hook(doubled), {}, "forward hook"),
        (lambda m: wrap_forward(m.model.layers[0].self_attn), {}, "was replaced"),
        (lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh()), {}, "Tanh"),
    ],
)
def test_what_cannot_be_fused_is_right_and_says_why(model, fused_calls, caplog, change, options, reason):
    twin = dense_twin(model)
    for each in (model, twin) if change else ():
        change(each)
    inputs = prompts(model, [5]) | {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in options.items()}
    inputs["suppress_tokens"] = list(range(3, 96))  # with few candidates there are no near ties
    for _ in range(2):
        output = traced(model, inputs, 3)
    assert error(torch.stack(output.logits), torch.stack(traced(twin, inputs, 3).logits)) <= LIMITS[model.dtype]
    (line,) = slow_path_lines(caplog)
    assert reason in line
    assert not fused_calls


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "gemma2", "hidden_activation": "relu"}, "ReLU"),
        ({"head_dim": 24}, "have size 24"),
        pytest.param({"dtype": torch.float32}, "float32", marks=pytest.mark.cuda_sources),
    ],
)
def test_other_models_say_why(kernels, caplog, settings, reason):
    model = fused_model(kernels, **settings)
    inputs = prompts(model, [5])
    output = traced(model, inputs, 3)
    assert error(output.logits[-1], dense_twin(model)(output.sequences[:, :-1]).logits[:, -1]) <= 0.006
    (line,) = slow_path_lines(caplog)
    assert reason in line


def test_prompt_tuning_takes_the_stock_loop(model, fused_calls, caplog):
    tuned = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert tuned.generate(**prompts(model, [5]), max_new_tokens=3).shape == (1, 8)
    assert not fused_calls
    assert "prompt tuning" in slow_path_lines(caplog)[0]


def test_asking_for_hidden_states_once_does_not_slow_later_calls(model, fused_calls):
    inputs = prompts(model, [5])
    with torch.no_grad():
        states = model(**inputs, output_hidden_states=True).hidden_states
        expected = dense_twin(model)(**inputs, output_hidden_states=True).hidden_states
    assert error(torch.stack(states), torch.stack(expected)) <= LIMITS[model.dtype]
    model.generate(**inputs, max_new_tokens=2)
    assert fused_calls


def test_attention_weights_are_returned(model, caplog):
    twin, inputs = dense_twin(model), prompts(model, [5])
    for each in (model, twin):
        each.set_attn_implementation("eager")
    with torch.no_grad():
        (actual,), (expected,) = (each(**inputs, output_attentions=True).attentions for each in (model, twin))
    assert error(actual, expected) <= LIMITS[model.dtype]
    assert "attention weights" in slow_path_lines(caplog)[0]


def test_a_users_cache_gets_the_calls_that_it_would_have(model, fused_calls, caplog):
    class Noting(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            calls.append((keys.shape, args, sorted(kwargs)))
            return super().update(keys, values, *args, **kwargs)

    calls = []
    model.generate(**prompts(model, [5]), max_new_tokens=3, **{CACHE: Noting()})
    with stock_path(model):
        model.generate(**prompts(model, [5]), max_new_tokens=3, **{CACHE: Noting()})
    assert calls[:3] == calls[3:]
    assert not fused_calls
    assert "Noting" in slow_path_lines(caplog)[0]


def test_hooks_on_the_embedding_and_head_are_honoured(model, fused_calls):
    twin = dense_twin(model)
    for module in (model.lm_head, model.model.embed_tokens, twin.lm_head, twin.model.embed_tokens):
        module.register_forward_hook(doubled)
    output = traced(model, prompts(model, [5]), 3)
    assert error(output.logits[-1], twin(output.sequences[:, :-1]).logits[:, -1]) <= LIMITS[model.dtype]
    assert fused_calls


def test_a_setting_on_the_models_config_is_still_refused(model):
    model.config.top_k = 3
    with pytest.raises(ValueError, match="modified the pretrained model configuration"):
        model.generate(**prompts(model, [3]), max_new_tokens=1)


def test_fast_decode_off(kernels, steps, caplog):
    model = fused_model(kernels, options=ExqConfig(fast_decode=False))
    output = traced(model, prompts(model, [5]), 3, **{CACHE: DynamicCache()})
    assert error(output.logits[-1], dense_twin(model)(output.sequences[:, :-1]).logits[:, -1]) <= LIMITS[model.dtype]
    assert not steps + slow_path_lines(caplog)
