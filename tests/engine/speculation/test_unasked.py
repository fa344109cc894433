"""Plain `generate()` checks drafts from its own text, and only the number of steps shows it."""

import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_exq import ExqConfig, QuantizedKVCache
from hf_exq.engine.calls.forward import CACHE
from hf_exq.engine.runtime.runner import Runner
from hf_exq.engine.speculation.drafters import Costs, PromptLookup
from tests.engine.model.architectures.models import LIMITS, text_model, vision_model
from tests.engine.models import SIZES, fused_model, traced, worst_error
from tests.engine.speculation.forcing import ANSWER, PROMPT, SOURCE, assert_right, forced, forcing, inputs_of
from tests.models import dense_twin, load, quantized_model, relative_error
from tests.scheduler.running import words

pytestmark = pytest.mark.usefixtures("fused_throughout", "small_steps")


def plain(model):
    model.config.quantization_config.speculate = False
    return model


@pytest.mark.parametrize(
    "case", ["llama", "mistral", "qwen3_5", "lfm2", "nemotron_h", "qwen4_exp", "qwen3_moe", "gemma4 small", "vision"]
)
def test_each_position_has_the_dense_models_logits_in_fewer_steps(kernels, steps, case):
    settings = {"num_experts_per_tok": 6} if case == "qwen4_exp" else {}  # with fewer, one token's experts are tied
    model = vision_model(kernels, "qwen2_5_vl") if case == "vision" else text_model(kernels, case, **settings)
    output = forced(model)
    assert len(steps) < len(ANSWER) - 5 and sum(map(sum, steps)) > len(PROMPT) + len(ANSWER)  # some were wrong
    assert_right(output, dense_twin(model), limit=2 * LIMITS[torch.float16])


def test_with_an_adapter_and_a_quantized_cache(kernels, steps):
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=2)
    model = get_peft_model(fused_model(kernels), lora).eval()
    output = forced(model, **{CACHE: QuantizedKVCache(model.config, 8)})
    assert len(steps) < len(ANSWER) - 5
    expected = forced(plain(model), **{CACHE: QuantizedKVCache(model.config, 8)})
    assert worst_error(output, torch.stack(expected.logits, dim=1)) < 0.01


def test_processors_criteria_streamers_and_seeds_see_no_difference(kernels, steps):
    model = fused_model(kernels)

    def calls():
        seen, force = [], forcing()
        steps.clear()

        class Streamer:
            put = staticmethod(lambda tokens: seen.append(("streamer", tokens.tolist())))
            end = staticmethod(lambda: seen.append("end"))

        def process(ids, scores):
            seen.append(("processor", ids.tolist(), scores.shape))
            return force(ids, scores) if ids.shape[1] % 9 else scores  # so some tokens are really drawn

        def stop(ids, scores, **_):
            seen.append(("criterion", ids.tolist()))
            return torch.tensor([ids.shape[1] == len(PROMPT) + 17], device=ids.device)

        torch.manual_seed(0)
        options = {"logits_processor": [process], "stopping_criteria": [stop], "streamer": Streamer()}
        model.generate(**inputs_of(model), max_new_tokens=20, do_sample=True, **options)
        return seen, torch.rand(1, device=model.device).item(), len(steps)

    *guessed, fewer = calls()
    plain(model)
    *stepped, more = calls()
    assert guessed == stepped and fewer < more


@pytest.mark.parametrize("case", ["llama", "mistral", "qwen3_5"])
def test_a_cache_that_is_returned_among_drafts_holds_only_the_text(kernels, steps, case):
    model = text_model(kernels, case)
    output = forced(model, eos_token_id=ANSWER[3])
    assert len(output.logits) == 4 and steps[-1] > [4] and output[CACHE].get_seq_length() == len(PROMPT) + 3
    more = torch.cat([output.sequences, output.sequences[:, :2]], dim=1)
    with torch.no_grad():
        logits = model(input_ids=more[:, -3:], use_cache=True, **{CACHE: output[CACHE]}).logits
        assert relative_error(logits, dense_twin(model)(input_ids=more).logits[:, -3:]) < LIMITS[torch.float16]


def test_drafts_stop_short_of_the_length_and_of_a_change_in_rope(kernels, steps):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    model = fused_model(kernels, max_position_embeddings=len(PROMPT) + 4, rope_parameters=rope)
    forced(model, ANSWER[:3])
    assert steps[2:] == [[2]]
    steps.clear()
    output = forced(model, ANSWER[:8])
    assert steps[2:] == [[4], [1], [1], [1]]
    assert worst_error(output, torch.stack(forced(plain(model), ANSWER[:8]).logits, dim=1)) < LIMITS[torch.float16]


def test_new_text_a_batch_and_a_hook_on_the_head_get_plain_steps(kernels, steps):
    model = fused_model(kernels)
    forced(model, list(range(40, 52)), list(range(2, 20)))
    traced(
        model,
        {"input_ids": inputs_of(model)["input_ids"][:, :28].repeat(2, 1)},
        3,
        logits_processor=[forcing(SOURCE[6:], 28)],
    )
    with model.lm_head.register_forward_hook(lambda *_: None):
        forced(model, SOURCE[:4], SOURCE[:4] * 7)
    assert [step for step in steps if max(step) > 1] == [[18], [28], [28]]


def test_the_option_holds_for_a_quantized_checkpoint_and_is_not_saved(kernels, steps, tmp_path):
    quantized_model(options=ExqConfig(calibration=None, speculate=False), **SIZES).save_pretrained(tmp_path)
    assert "speculate" not in (tmp_path / "config.json").read_text()
    for speculate in (False, True):
        model = load(tmp_path, options=ExqConfig(speculate=speculate), dtype=torch.float16, device_map=kernels.device)
        steps.clear()
        forced(pickle.loads(pickle.dumps(model)), ANSWER[:4])
        assert steps[2:] == ([[3]] if speculate else [[1]] * 3)
    with pytest.raises(ValueError, match="speculate must be True or False"):
        ExqConfig(speculate="no")


def test_without_memory_for_drafts_a_call_goes_on(kernels, monkeypatch, caplog):
    model, real = text_model(kernels, "qwen3_5"), Runner.step

    def step(self, model, segments, *arguments, **options):
        if segments[0].past >= len(PROMPT) and len(segments[0].positions) > 1:
            raise torch.OutOfMemoryError
        return real(self, model, segments, *arguments, **options)

    monkeypatch.setattr(Runner, "step", step)
    assert_right(forced(model, ANSWER[:4]), dense_twin(model))
    assert "stopped drafting" in caplog.text


def test_a_repeat_may_overlap_itself_and_wrong_drafts_die_out(kernels):
    lookup = PromptLookup(kernels, Costs(), [-1, *[1, 2, 200_000] * 7])
    assert lookup.draft([lookup], None, [5]).tolist() == [1, 2, 200_000, 1, 2]
    assert lookup.draft([lookup], torch.ones(1), [4]).tolist() == [2, 200_000, 1, 2]
    lookup, counts = PromptLookup(kernels, Costs(), []), []
    for token in words(3000):  # of 88 words, so pairs and triples repeat by chance
        lookup.observe(token)
        counts.append(lookup.count(False, 7))
    assert sum(map(bool, counts[1000:])) < 20
