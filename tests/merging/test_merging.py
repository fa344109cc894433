"""Merging into quantized weights, against PEFT's merge into the dense twin."""

import functools
import re

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from hf_exq import ExqConfig
from hf_exq.calibration.own_text import Budget, write_text
from tests.adapters.cases import CASES, add, two_adapters
from tests.engine.models import unfused_logits
from tests.models import dense_twin, load, logits, quant_layers, quantized_model, relative_error
from tests.placement.offloading import offloaded

MERGEABLE = [
    "all linears", "k_proj alone", "rank_pattern", "rsLoRA", "DoRA", "modules_to_save", "resized vocabulary",
    "embedding, head and linears", "trainable tokens", "two active", "LoRA then DoRA", "DoRA then LoRA",
    "block-diagonal",
]  # fmt: skip
ATTENTION_BIASES = functools.partial(add, target_modules=["q_proj", "v_proj"], lora_bias=True, strength=0.06)


def biased(**settings):
    return quantized_model(options=ExqConfig(group_size=32, calibration=None), attention_bias=True, **settings)


def widths(model):
    return {name.removeprefix("model.layers."): layer.layout.bits for name, layer in quant_layers(model).items()}


def kl(expected, actual):
    pair = (each.flatten(0, 1).log_softmax(1) for each in (actual, expected))
    return float(kl_div(*pair, reduction="batchmean", log_target=True))


def assert_close_to_adapted(merged, adapted, base):
    """From logits. The docs allow 0.005 where the effect is small. These tiny models keep a tenth of that."""
    error, effect = kl(adapted, merged), kl(adapted, base)
    assert error < max(0.1 * effect, 0.0005) and error < 0.5 * effect


def tensors(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("build", [*map(CASES.get, MERGEABLE), ATTENTION_BIASES], ids=[*MERGEABLE, "LoRA bias"])
def test_each_kind_merges_and_saves(tmp_path, device, build):
    model = build(biased(device=device))
    expected = logits(model)
    merged = model.merge_and_unload(safe_merge=True)
    assert len(quant_layers(merged)) == 14 and not any("lora" in name for name in merged.state_dict())
    assert relative_error(logits(merged), expected) < 0.025
    merged.save_pretrained(tmp_path)
    assert relative_error(logits(load(tmp_path)), logits(merged)) < 1e-4


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]], ids=str)
def test_tied_embeddings_are_untied(tmp_path, targets):
    model = add(biased(tie_word_embeddings=True), target_modules=targets)
    expected = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert relative_error(logits(load(tmp_path)), expected) < 1e-4


@pytest.mark.parametrize("strength", [0.001, 0.004, 0.02, 0.2])
@pytest.mark.parametrize("dora", [False, True], ids=["LoRA", "DoRA"])
def test_the_default_is_close_to_the_dense_adapted_model(base_folder, strength, dora):
    base, build = load(base_folder), functools.partial(add, strength=strength, use_dora=dora)
    plain, expected = logits(base), logits(build(dense_twin(base)))
    assert_close_to_adapted(logits(build(base).merge_and_unload()), expected, plain)


@pytest.mark.parametrize("bits", [8, 4])
def test_an_update_far_below_a_step_survives(base_folder, bits):
    def weights(model):
        return torch.cat([layer.weight.flatten() for name, layer in model.named_modules() if name.endswith("_proj")])

    base, small = load(base_folder), functools.partial(add, strength=0.0001 if bits == 8 else 0.001)
    before = weights(base).clone()
    update = weights(small(dense_twin(base)).merge_and_unload()) - before
    change = weights(small(base).merge_and_unload(bits=bits)) - before
    # Rounding to the nearest code would keep none of the update.
    assert (0.95 if bits == 8 else 0.8) < float(change @ update / (update @ update)) < 1.05


def test_only_adapted_layers_and_their_siblings_widen_and_the_siblings_stay_exact(base_folder):
    base = load(base_folder)
    before = {name: layer.dequantize() for name, layer in quant_layers(base).items()}
    merged = add(base, target_modules=["v_proj", "up_proj"], layers_to_transform=[1]).merge_and_unload()
    wide = {f"1.self_attn.{each}_proj" for each in "qkv"} | {"1.mlp.gate_proj", "1.mlp.up_proj"}
    assert {name for name, bits in widths(merged).items() if bits == 8} == wide
    changed = [
        name for name, layer in quant_layers(merged).items() if not torch.equal(layer.dequantize(), before[name])
    ]
    assert changed == ["model.layers.1.self_attn.v_proj", "model.layers.1.mlp.up_proj"]


def test_merges_follow_one_another(base_folder):
    model = load(base_folder)
    plain, twin = logits(model), dense_twin(model)
    for name, targets in enumerate([["q_proj"], ["k_proj", "down_proj"], "all-linear", "all-linear"]):
        model, twin = (add(each, f"n{name}", target_modules=targets, strength=0.004) for each in (model, twin))
        model, twin = model.merge_and_unload(), twin.merge_and_unload()
        assert_close_to_adapted(logits(model), logits(twin), plain)


@pytest.mark.parametrize("bits", [8, 16, 4])
def test_what_was_merged_before_and_what_is_named_are_merged_once(base_folder, bits):
    base = load(base_folder)
    plain, twin, model = logits(base), two_adapters(dense_twin(base)), two_adapters(base)
    model.merge_adapter()
    merged = model.merge_and_unload(adapter_names=["other"], bits=bits)
    expected = logits(twin.merge_and_unload(adapter_names=["default", "other"]))
    assert kl(expected, logits(merged)) < {4: 0.1, 8: 0.001, 16: 1e-5}[bits] * kl(expected, plain)


@pytest.mark.parametrize(
    "settings", [{"target_modules": ["lm_head"]}, {"trainable_token_indices": {"lm_head": [3, 9]}}]
)
@pytest.mark.parametrize("head_bits", [4, 8])
def test_a_quantized_head(tmp_path, head_bits, settings):
    base = quantized_model(options=ExqConfig(calibration=None, quantize_head=head_bits))
    plain, expected = logits(base), logits(add(dense_twin(base), strength=0.01, **settings))
    add(base, strength=0.01, **settings).merge_and_unload().save_pretrained(tmp_path)
    assert_close_to_adapted(logits(load(tmp_path)), expected, plain)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"target_modules": ["v_proj"], "use_dora": True}), ("gpt2", {"target_modules": ["c_attn", "c_proj"]})],
)
def test_16_bits_give_the_stock_model(tmp_path, kind, settings):
    base = quantized_model(kind)
    expected = logits(add(dense_twin(base), **settings))
    add(base, **settings).merge_and_unload(bits=16).save_pretrained(tmp_path)
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected) < 1e-5


def test_16_bits_round_the_sum_once(base_folder):
    """Added to a bf16 weight, most of an update this small would be rounded away."""
    base, name = load(base_folder, dtype=torch.bfloat16), "model.layers.0.mlp.up_proj"
    expected = add(dense_twin(base), strength=0.0001).merge_and_unload().get_submodule(name).weight.bfloat16()
    assert torch.equal(add(base, strength=0.0001).merge_and_unload(bits=16).get_submodule(name).weight, expected)


def test_4_bits_keep_the_formats_and_report_the_kl(base_folder, caplog):
    base = load(base_folder)
    twin, build = dense_twin(base), functools.partial(add, strength=0.01, modules_to_save=["norm"])
    ids = write_text(build(twin), Budget(80, 128))[:16]  # The merge is scored on these, and refined on the others.
    plain, model = logits(base, ids), build(base).train()
    expected, state = logits(model, ids), torch.get_rng_state()
    merged = model.merge_and_unload(bits=4)
    assert set(widths(merged).values()) == {4} and merged.training and torch.equal(torch.get_rng_state(), state)
    (logged,) = re.findall(r"KL divergence from the adapted model is ([\d.]+), against ([\d.]+) without", caplog.text)
    measured = [kl(expected, logits(merged, ids)), kl(expected, plain)]
    assert [float(figure) for figure in logged] == pytest.approx(measured, abs=0.0001)  # It has four decimals.


def test_4_bits_are_refused_for_a_model_that_writes_no_text(base_folder):
    base = load(base_folder, auto=AutoModelForSequenceClassification)
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    with pytest.raises(ValueError, match="Merge in 8 or 16 bits"):
        model.merge_and_unload(bits=4)


def test_a_failure_in_calibration_leaves_the_adapter_in_the_model(base_folder, monkeypatch):
    model = add(load(base_folder))
    before = tensors(model)
    monkeypatch.setattr("hf_exq.calibration.blocks.Blocks.run", lambda *_: 1 / 0)
    with pytest.raises(ValueError, match="cannot be calibrated"):
        model.merge_and_unload(calibration=["w3 w4 " * 20], tokenizer=AutoTokenizer.from_pretrained(base_folder))
    assert same(tensors(model), before)


def test_a_merge_repeats_and_leaves_the_global_seed_alone(base_folder):
    results = []
    for seed in (1, 2):
        model = add(load(base_folder), strength=0.001)
        state = torch.manual_seed(seed).get_state()
        results.append(tensors(model.merge_and_unload()))
        assert torch.equal(torch.get_rng_state(), state)
    assert same(*results)


@pytest.mark.parametrize("build", [CASES["DoRA"], ATTENTION_BIASES, CASES["two active"], CASES["k_proj alone"]])
def test_unmerge_restores_every_bit(base_folder, device, build):
    model = build(load(base_folder, dtype=torch.bfloat16, device_map=device))
    before, expected = tensors(model), logits(model)
    model.merge_adapter()
    assert not same(tensors(model), before)
    model.unmerge_adapter()
    assert same(tensors(model), before) and torch.equal(logits(model), expected)


def test_disabling_a_merged_adapter_gives_the_base_and_training_goes_on(base_folder):
    base = load(base_folder)
    plain, model = unfused_logits(base), add(base)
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
    in_turn.unmerge_adapter()
    assert same(tensors(in_turn), tensors(two_adapters(load(base_folder))))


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
        (add, {"bit": 4}, TypeError, "bit"),
        (add, {"bits": 6}, ValueError, "4, 8 or 16"),
        (add, {"bits": 8, "calibration": ["w3"]}, ValueError, "Only a merge in 4 bits"),
        (add, {"calibration": ["w3"]}, ValueError, "tokenizer="),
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


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("bits", [8, 4])
def test_an_offloaded_model_merges_as_a_resident_one_does(base_folder, tmp_path, device, place, bits):
    build = functools.partial(add, target_modules=["v_proj", "down_proj"], use_dora=True)
    expected = logits(build(load(base_folder, device_map=device)).merge_and_unload(bits=bits))
    model = build(offloaded(base_folder, device, place))
    unmerged = logits(model)
    model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(logits(model), unmerged)
    merged = model.merge_and_unload(bits=bits)
    assert merged.model.layers[1].mlp.down_proj.qweight.is_meta
    merged.save_pretrained(tmp_path)
    assert max(relative_error(logits(each), expected) for each in (merged, load(tmp_path))) < 1e-4


@pytest.mark.parametrize(("build", "bits"), [(ATTENTION_BIASES, 8), (CASES["head"], 8), (add, 16)])
def test_dense_tensors_that_are_offloaded_are_refused(base_folder, device, build, bits):
    model = build(offloaded(base_folder, device, away=["model.layers.1", "lm_head"]))
    expected = logits(model)
    with pytest.raises(ValueError, match='offloaded.*device_map="cpu"'):
        model.merge_and_unload(bits=bits)
    assert torch.equal(logits(model), expected)


def test_a_dequantized_model_merges_exactly(base_folder, adapter):
    merged = PeftModel.from_pretrained(load(base_folder).dequantize(), adapter[0]).merge_and_unload()
    assert relative_error(logits(merged), adapter[1]) < 1e-4
