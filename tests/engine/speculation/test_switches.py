"""Prompt lookup, draft models and the prediction layer, asked for by transformers' own options."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_exq import ExqConfig
from hf_exq.engine.runtime.runner import Runner
from hf_exq.engine.runtime.state import engine_of
from hf_exq.engine.speculation import draft_models
from hf_exq.ops.launch import cpu
from hf_exq.ops.layout import STAGE
from hf_exq.quantize.rounding import round_to_nearest
from tests.engine.model.architectures.models import LIMITS, text_config, text_model
from tests.engine.model.architectures.table import FULL, TEXT_MODELS
from tests.engine.models import fused_model, slow_path_lines, traced
from tests.engine.speculation.forcing import ANSWER, PROMPT, assert_right, forced, inputs_of
from tests.models import dense_model, dense_twin, load, relative_error, save_tokenizer
from tests.scheduler.greedy import assert_greedy
from tests.scheduler.running import dispatcher, error_of, job, run, tokens_of, words


@pytest.fixture
def widths(monkeypatch):
    """The tokens in each step, by the number of layers of the model that took it."""
    seen, real = {}, Runner.step

    def step(self, model, segments, embedded, *arguments, **options):
        seen.setdefault(len(model.decoder.blocks), []).append(len(embedded))
        return real(self, model, segments, embedded, *arguments, **options)

    monkeypatch.setattr(Runner, "step", step)
    return seen


@pytest.fixture
def drafts(monkeypatch):
    """The tokens that a draft model or prediction layer proposed, by the length of the text that they follow."""
    seen, real = {}, draft_models.ModelDrafter.draft.__func__

    def draft(cls, drafters, unseen, counts):
        tokens = real(cls, drafters, unseen, counts)
        seen[len(drafters[0].tokens) + (unseen is not None)] = tokens.tolist()
        return tokens

    monkeypatch.setattr(draft_models.ModelDrafter, "draft", classmethod(draft))
    return seen


@pytest.mark.parametrize("case", ["llama", "qwen3_5"])
@pytest.mark.usefixtures("fused_throughout")
def test_prompt_lookup_drafts_up_to_its_number_even_with_speculation_off(kernels, steps, case):
    model = text_model(kernels, case)
    model.config.quantization_config.speculate = False
    assert_right(forced(model, prompt_lookup_num_tokens=3), dense_twin(model))
    assert max(steps[1:]) == [4]


@pytest.mark.parametrize("case", ["llama", "mistral", "qwen3_5", "lfm2"])
@pytest.mark.usefixtures("fused_throughout", "cheap_drafts", "small_steps")
def test_a_draft_follows_the_text_through_right_and_wrong_drafts(kernels, drafts, case):
    model = text_model(kernels, case)
    twin, prompt = dense_twin(model), words(9)

    def change(ids, scores):
        return scores.roll(1, 1) if ids.shape[1] in (13, 14, 24) else scores

    model.generation_config.num_assistant_tokens = 4
    output = traced(model, inputs_of(model, prompt), 22, assistant_model=model, logits_processor=[change])
    assert_right(output, twin, prompt)
    assert list(drafts)[:5] == [10, 14, 15, 20, 25] and max(map(len, drafts.values())) == 4
    for start, own in drafts.items():
        with torch.no_grad():
            logits = twin(
                input_ids=torch.cat([output.sequences[:, :start], output.sequences.new_tensor([own])], 1)
            ).logits
        scores = logits[0, start - 1 : -1]
        assert (scores.amax(1) - scores[range(len(own)), own]).max() < 0.02


@pytest.mark.usefixtures("fused_throughout", "cheap_drafts")
def test_a_useless_draft_is_soon_left_alone(kernels, widths):
    model, draft = fused_model(kernels), fused_model(kernels, seed=1, num_hidden_layers=1)
    draft.lm_head.weight.data.zero_()  # it always says 0
    assert_right(forced(model, words(100), [5], assistant_model=draft), dense_twin(model), [5])
    assert sum(width > 1 for width in widths[2][:20]) > 1 and sum(width > 1 for width in widths[2][20:]) <= 3


def test_a_draft_off_the_engine_runs_in_transformers_loop(kernels, steps, caplog):
    model = fused_model(kernels)
    draft = dense_twin(model)
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    answer = model.generate(**inputs_of(model), max_new_tokens=10, assistant_model=draft)[0, len(PROMPT) :].tolist()
    assert len(steps) <= 5 and "draft model was not loaded" in slow_path_lines(caplog)[0]
    assert_greedy(model, [PROMPT], [answer], 10)


def test_a_4_bit_draft_assists_a_dense_model(kernels, steps):
    draft = fused_model(kernels)
    model = dense_twin(draft)
    answer = model.generate(**inputs_of(model), max_new_tokens=6, assistant_model=draft)[0, len(PROMPT) :].tolist()
    assert steps
    assert_greedy(model, [PROMPT], [answer], 6)


def save_with_prediction_layer(folder, case):
    """Returns the prediction layer's tensors. The subfolder "layer" gets that layer as a model of its own."""
    kind, settings = TEXT_MODELS[case]
    dense_model(text_config(kind, settings)).save_pretrained(folder)
    one = text_config(kind, settings | {"num_hidden_layers": 1, "layer_types": [FULL], "ple_layer_ids": []})
    size = one.hidden_size
    layer = dense_model(one, seed=1)
    layer.save_pretrained(folder / "layer")
    own = {f"mtp.{name}": each for name, each in layer.model.state_dict().items()}
    del own["mtp.embed_tokens.weight"]
    streams = getattr(one, "hc_count", 1)
    for name, count in (("embedding", 1), ("hidden", streams)):
        own[f"mtp.pre_fc_norm_{name}.weight"] = 0.3 * torch.randn(count * size)
        own |= {f"mtp.fc_{name}.weight": 0.1 * torch.randn(size, size)} if streams > 1 else {}
    own |= {"mtp.fc.weight": 0.1 * torch.randn(size, 2 * size)} if streams == 1 else {}
    save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors", {"format": "pt"})
    return own


def prediction_logits(kernels, model, own, folder):
    """Returns a function that gives the layer's logits in fp32, after the `last` tokens of a text or all but one."""
    twin = dense_twin(model)
    layer = dense_twin(load(folder / "layer", dtype=torch.float16, device_map=kernels.device)).model
    rounded_head = round_to_nearest(model.lm_head.weight, 4, STAGE, symmetric=True).dequantize().float()

    def weight(name):
        return own[f"mtp.{name}.weight"].to(model.device)

    def normed(name, x):
        gains = 1 + weight(f"pre_fc_norm_{name}").view(-1, x.shape[-1])
        return x * x.square().mean(-1, True).rsqrt() * gains

    def after_streams(ids, last):
        """Qwen4's layer reads each stream from before the model's last mix, and starts its own streams from those."""
        seen = []
        with twin.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            twin.model(ids[:, :-1])
        embedded = twin.model.embed_tokens(ids[:, 1:])[:, -last:]
        joined = normed("hidden", seen[0][:, -last:].unflatten(2, (-1, embedded.shape[2]))) @ weight("fc_hidden").T
        joined += (normed("embedding", embedded) @ weight("fc_embedding").T)[:, :, None]
        with layer.layers[0].register_forward_pre_hook(lambda *_: joined.flatten(2)):
            return layer(inputs_embeds=embedded).last_hidden_state[0] @ rounded_head.T

    @torch.no_grad()
    def logits(tokens, last=0):
        ids = torch.tensor([tokens], device=model.device)
        if "mtp.fc.weight" not in own:
            return after_streams(ids, last)
        parts = {"embedding": twin.model.embed_tokens(ids[:, 1:]), "hidden": twin.model(ids[:, :-1]).last_hidden_state}
        joined = torch.cat([normed(*each) for each in parts.items()], -1)[:, -last:] @ weight("fc").T
        return layer(inputs_embeds=joined).last_hidden_state[0] @ rounded_head.T

    return logits


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_5_moe", "qwen4_exp"])
@pytest.mark.usefixtures("fused_throughout", "cheap_drafts")
def test_the_prediction_layer_survives_a_save_and_drafts_by_its_formula(kernels, drafts, tmp_path, monkeypatch, case):
    own = save_with_prediction_layer(tmp_path / "dense", case)
    monkeypatch.setattr("hf_exq.engine.speculation.prediction_layer._HEAD_ROWS", 64)
    load(tmp_path / "dense").save_pretrained(tmp_path / "packed")
    model = load(tmp_path / "packed", dtype=torch.float16, device_map=kernels.device)
    assert not [name for name in model.state_dict() if "mtp" in name]
    monkeypatch.setattr(draft_models.PredictionLayerDrafter, "count", lambda self, has_unseen, room: min(2, room))
    forced(model, ANSWER[:1], PROMPT[:1], use_mtp=True)  # this loads the layer
    drafts.clear()
    head_outputs = []
    head = engine_of(model.model).prediction_layer.head
    head.register_forward_hook(lambda module, inputs, logits: head_outputs.append(logits.flatten().clone()))
    output, twin = forced(model, ANSWER[:6], PROMPT[:7], use_mtp=True), dense_twin(model)
    assert_right(output, twin, PROMPT[:7])

    expected = prediction_logits(kernels, model, own, tmp_path / "dense")(output.sequences[0].tolist())
    assert len(drafts) > 2
    for start, tokens in drafts.items():  # the head ran once for each drafted token
        logits, head_outputs = head_outputs[0], head_outputs[len(tokens) :]
        assert relative_error(logits, expected[start - 2]) < 0.01 and logits[tokens[0]] == logits.max()


def test_the_quantize_command_keeps_the_prediction_layer_and_transformers_loop_leaves_it_unused(
    tmp_path, command, caplog, monkeypatch
):
    own = save_with_prediction_layer(tmp_path / "dense", "qwen3_5")
    save_tokenizer(tmp_path / "dense")
    command("quantize", tmp_path / "dense", tmp_path / "packed")
    saved = load_file(tmp_path / "packed/model.safetensors")
    assert all(torch.equal(saved[name], each) for name, each in own.items())
    assert "mtp" in (tmp_path / "packed/config.json").read_text()  # as layers that other engines must leave dense
    monkeypatch.setattr(cpu, "find", lambda: None)  # as on a device that has no kernels
    model = load(tmp_path / "packed")
    expected = model.generate(**inputs_of(model), max_new_tokens=3)
    assert torch.equal(model.generate(**inputs_of(model), max_new_tokens=3, use_mtp=True), expected)
    assert "drafts no tokens" in caplog.text


@pytest.mark.parametrize("case", ["llama", "mistral", "qwen3_5"])
@pytest.mark.parametrize("has_draft", [False, True])
@pytest.mark.usefixtures("cheap_drafts", "small_steps")
def test_a_job_that_runs_alone_checks_drafts_and_draws_the_same_tokens(kernels, case, has_draft):
    options = ExqConfig(calibration=None, symmetric=False)  # With these weights and that seed, the text repeats.
    model, bias = text_model(kernels, case, options=options), ((7, 6.5),)
    sampling = job([]).sampling._replace(bias=bias, temperature=1, seed=1, frequency_penalty=0.02)
    jobs, counts = [job([7] * 20, 24, sampling=sampling) for _ in range(2)], []
    if has_draft:  # which says 7 too
        draft = text_model(kernels, case)
        draft.lm_head.bias = torch.nn.Parameter(torch.eye(96)[7].to(draft.lm_head.weight) * 100)
    results = {}
    for own, speculates in zip(jobs, (True, False), strict=True):
        model.config.quantization_config.speculate = speculates
        with dispatcher(model, draft=draft if has_draft and speculates else None) as running:
            stats = []
            results |= run(running, [own], stats=stats)
            counts.append(len(stats))  # of steps
            following = job([*own.prompt, *tokens_of(results[own.id]), 3], 2)
            results |= run(running, [following])
        assert (
            max(error_of(dense_twin(model), each, results[each.id]) for each in (own, following))
            < LIMITS[torch.float16]
        )
    drafted, stepped = (tokens_of(results[each.id]) for each in jobs)
    assert drafted == stepped and len(set(drafted)) > 1 and counts[0] < counts[1] - 3


def test_the_command_takes_a_draft_with_the_same_tokens(kernels, command, tmp_path, widths):
    for name, layers, vocabulary in [("model", 4, 96), ("draft", 1, 96), ("other", 1, 128)]:
        dense_model(num_hidden_layers=layers, vocab_size=vocabulary, head_dim=64).save_pretrained(tmp_path / name)
        save_tokenizer(tmp_path / name)
    load(tmp_path / "model").save_pretrained(tmp_path / "packed")
    save_tokenizer(tmp_path / "packed")
    call = ["generate", tmp_path / "packed", "--dtype", "fp16", "--max-new-tokens", 4, "w5 w6"]
    assert command(*call, "--draft", tmp_path / "draft").out == command(*call).out and widths[1]
    assert "another vocabulary" in command(*call, "--draft", tmp_path / "other", status=1).err
