"""Merging into quantized weights, against PEFT's merge into the dense twin."""

import functools
import json
import re

import pytest
import torch
from peft import IA3Config, PeftModel, get_peft_model

from hf_exq import ExqConfig
from tests.adapters.cases import CASES, add, two_adapters
from tests.integration.offloading import offloaded
from tests.models import dense_twin, load, logits, quant_layers, quantized_model, relative_error

MERGEABLE = [
    "all linears", "k_proj alone", "rank_pattern", "rsLoRA", "DoRA", "modules_to_save", "resized vocabulary",
    "embedding, head and linears", "trainable tokens", "two active", "LoRA then DoRA", "DoRA then LoRA",
    "block-diagonal",
]  # fmt: skip
ATTENTION_BIASES = functools.partial(add, target_modules=["q_proj", "v_proj"], lora_bias=True, strength=0.06)


def eight_bits(**settings):
    """Its steps are small enough for a merge to be nearly exact."""
    return quantized_model(options=ExqConfig(bits=8, group_size=32, calibration=None), attention_bias=True, **settings)


def tensors(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("build", [*map(CASES.get, MERGEABLE), ATTENTION_BIASES], ids=[*MERGEABLE, "LoRA bias"])
def test_each_kind_merges_and_saves(tmp_path, device, build):
    model = build(eight_bits(device=device))
    expected = logits(model)
    merged = model.merge_and_unload(safe_merge=True)
    assert len(quant_layers(merged)) == 14 and not any("lora" in name for name in merged.state_dict())
    assert relative_error(logits(merged), expected) < 0.025
    merged.save_pretrained(tmp_path)
    assert relative_error(logits(load(tmp_path)), logits(merged)) < 1e-4


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]], ids=str)
def test_tied_embeddings_are_untied(tmp_path, targets):
    model = add(eight_bits(tie_word_embeddings=True), target_modules=targets)
    expected = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert relative_error(logits(load(tmp_path)), expected) < 1e-4


def test_a_small_update_survives_and_the_log_says_how_much(base_folder, caplog):
    def weights(model):
        return torch.cat([layer.weight.flatten() for name, layer in model.named_modules() if name.endswith("_proj")])

    base = load(base_folder)
    before, small = weights(base).clone(), functools.partial(add, strength=0.001)  # a twentieth of a step
    update = weights(small(dense_twin(base)).merge_and_unload()) - before
    change = weights(small(base).merge_and_unload()) - before
    kept, noise = float(change @ update / (update @ update)), float((change - update).norm() / update.norm())
    assert kept == pytest.approx(1, abs=0.05)
    (logged,) = re.findall(r"lossy\. In 14 layers, (\d+)% .* noise of ([\d.]+) times", caplog.text)
    assert [float(figure) for figure in logged] == pytest.approx([100 * kept, noise], rel=0.02)


def test_a_merge_repeats_and_leaves_the_global_seed_alone(base_folder):
    results = []
    for seed in (1, 2):
        model = add(load(base_folder), strength=0.001)
        state = torch.manual_seed(seed).get_state()
        results.append(tensors(model.merge_and_unload()))
        assert torch.equal(torch.get_rng_state(), state)
    assert same(*results)


@pytest.mark.parametrize(
    "name", ["gptq_v1_asym_actorder_g32", "gptq_v1_8bit_g128", "gptq_v1_ragged_actorder_g128", "autoround_sym_g128"]
)
@pytest.mark.slow
def test_producers_checkpoints_keep_their_format(shared, tmp_path, name):
    def settings(model, folder):
        model.save_pretrained(folder)
        saved = json.loads((folder / "config.json").read_text())["quantization_config"]
        return [saved[key] for key in ("quant_method", "bits", "group_size", "sym", "desc_act")]

    base = load(shared / "checkpoints" / name / "model", dtype=torch.float32)
    before, plain = settings(base, tmp_path / "base"), logits(base)
    model = add(base, strength=0.1)
    expected = logits(model)
    assert settings(model.merge_and_unload(), tmp_path / "merged") == before
    merged = logits(load(tmp_path / "merged", dtype=torch.float32))
    assert relative_error(merged, expected) < 0.6 * relative_error(plain, expected)


@pytest.mark.parametrize("build", [CASES["DoRA"], ATTENTION_BIASES, CASES["two active"]])
def test_unmerge_restores_every_bit(base_folder, device, build):
    model = build(load(base_folder, dtype=torch.bfloat16, device_map=device))
    before, expected = tensors(model), logits(model)
    model.merge_adapter()
    assert not same(tensors(model), before)
    model.unmerge_adapter()
    assert same(tensors(model), before) and torch.equal(logits(model), expected)


def test_disabling_a_merged_adapter_gives_the_base_and_training_goes_on(base_folder):
    base = load(base_folder)
    plain, model = logits(base), add(base)
    with torch.inference_mode():
        model.merge_adapter()
        with model.disable_adapter():
            assert torch.equal(logits(model), plain)
    assert model(torch.tensor([[3, 4]])).logits.requires_grad


def test_merging_one_after_another_rounds_once(base_folder):
    together, in_turn = two_adapters(load(base_folder)), two_adapters(load(base_folder))
    together.merge_adapter(["default", "other"])
    in_turn.merge_adapter(["default"])
    with pytest.warns(UserWarning, match="additionally merging other"):
        in_turn.merge_adapter(["other"])
    assert same(tensors(in_turn), tensors(together))


def test_unmerging_a_dequantized_model_is_refused(base_folder):
    model = add(load(base_folder))
    model.merge_adapter()
    model.dequantize()
    with pytest.raises(ValueError, match="Cannot unmerge"):
        model.unmerge_adapter()


def with_nan(base):
    model = add(base)
    model.model.model.layers[1].mlp.down_proj.lora_B["default"].weight.data[0, 0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("build", "options", "error", "message"),
    [
        (with_nan, {}, ValueError, "NaN or infinity in model.layers.1.mlp.down_proj"),
        (CASES["LoRA bias"], {}, ValueError, "model.layers.0.mlp.gate_proj has no bias"),
        (add, {"adapter_names": ["defualt"]}, ValueError, "defualt"),
        (CASES["aLoRA"], {}, NotImplementedError, "aLoRA"),
        (lambda base: get_peft_model(base, IA3Config()), {}, RuntimeError, "no adapter but a LoRA"),
    ],
)
def test_a_refused_merge_changes_nothing(base_folder, build, options, error, message):
    model = build(load(base_folder))
    before = tensors(model)
    with pytest.raises(error, match=message):
        model.merge_and_unload(**options)
    torch.testing.assert_close(tensors(model), before, rtol=0, atol=0, equal_nan=True)


def test_an_offloaded_model_is_refused(base_folder, device):
    model = offloaded(base_folder, device)
    with pytest.raises(ValueError, match="model.layers.1.self_attn.q_proj, which is offloaded"):
        add(model).merge_and_unload()


def test_a_dequantized_model_merges_exactly(base_folder, adapter):
    merged = PeftModel.from_pretrained(load(base_folder).dequantize(), adapter[0]).merge_and_unload()
    assert relative_error(logits(merged), adapter[1]) < 1e-4
