"""A tensor in a packed checkpoint's blocks is used, known to be harmless, or an error."""

import itertools

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_exq import ExqConfig
from hf_exq.formats import CheckpointError
from tests.loading.files import editing_tensors, saved_settings
from tests.loading.packing import pack, save_exact
from tests.models import SIZES, load, logits, relative_error

# The activation, the layer that reads it, and what the type needs beyond the usual sizes.
MLPS = {
    "bloom": ("gelu_impl", "dense_4h_to_h", {}),
    "falcon": ("act", "dense_4h_to_h", {}),
    "gpt2": ("act", "c_proj", {}),
    "gpt_bigcode": ("act", "c_proj", {}),
    "gpt_neox": ("act", "dense_4h_to_h", {}),
    "gptj": ("act", "fc_out", {"rotary_dim": 8}),
    "llama": ("act_fn", "down_proj", {"intermediate_size": 64}),
    "mpt": ("act", "down_proj", {}),
    "starcoder2": ("act", "c_proj", {}),
}
BLOCK = "model.layers.1"


def save_scaled(folder, model_type, **sizes):
    """An AWQ checkpoint with activation scales, and the stock model that computes the same."""
    activation, reader, settings = MLPS[model_type]
    usual = {key: value for key, value in SIZES.items() if key != "head_dim"}  # Falcon derives it
    dense = save_exact(folder, AutoConfig.for_model(model_type, **(usual | settings | sizes)))
    pack(folder, "awq", r"\.(mlp|ffn)\.\w+\.weight", transposed=model_type == "gpt2")
    with editing_tensors(folder) as tensors:
        for name, layer in dense.named_modules():
            if name.endswith((f"mlp.{reader}", f"ffn.{reader}")):
                weight = layer.weight.data.T if model_type == "gpt2" else layer.weight.data
                scales = tensors[f"{name.removesuffix(reader)}{activation}.scales"] = (
                    torch.randn(weight.shape[1]).exp().half()
                )
                weight /= scales
    return dense


@pytest.mark.parametrize("model_type", MLPS)
def test_activation_scales_are_applied_and_survive_both_kinds_of_save(tmp_path, model_type):
    expected = logits(save_scaled(tmp_path, model_type))
    model, report = load(tmp_path, output_loading_info=True)
    assert relative_error(logits(model), expected) < 1e-5 and not any(report.values())

    model.save_pretrained(tmp_path / "saved")
    assert saved_settings(tmp_path / "saved")["quant_method"] == "awq"
    given, saved = (load_file(each / "model.safetensors") for each in (tmp_path, tmp_path / "saved"))
    torch.testing.assert_close(saved, given, rtol=0, atol=0, check_dtype=False)
    (tmp_path / "saved/gptq_model-4bit-32g.bin").touch()  # of some other model
    assert torch.equal(logits(load(tmp_path / "saved")), logits(model))

    model.dequantize().save_pretrained(tmp_path / "dense")
    stock, report = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", output_loading_info=True)
    assert relative_error(logits(stock), expected) < 1e-5 and not any(report.values())


def test_activation_scales_in_a_base_model_and_offloaded(tmp_path):
    dense = save_scaled(tmp_path / "awq", "starcoder2")
    ids = torch.arange(9)[None]
    assert relative_error(load(tmp_path / "awq", auto=AutoModel)(ids)[0], dense.model(ids)[0]) < 1e-5
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    model = load(tmp_path / "awq", device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path / "disk")
    assert relative_error(logits(model), logits(dense)) < 1e-5


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_activation_scales_beside_a_layer_that_awq_cannot_hold_are_folded(tmp_path, is_offloaded):
    save_scaled(folder := tmp_path / "model", "starcoder2")
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    placement = {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path / "disk"}
    model = load(folder, options=ExqConfig(quantize_head=True), **placement if is_offloaded else {})
    expected = logits(model)
    model.save_pretrained(folder)
    assert saved_settings(folder)["quant_method"] != "awq"
    assert not any(key.endswith("act.scales") for key in load_file(folder / "model.safetensors"))
    assert relative_error(logits(load(folder)), expected) < 1e-5


def test_a_state_dict_is_not_taken_without_its_activation_scales(tmp_path):
    save_scaled(tmp_path / "scaled", "starcoder2")
    save_exact(tmp_path / "plain", "starcoder2", seed=1)
    pack(tmp_path / "plain", "awq", r"\.mlp\.\w+\.weight")
    for model, source in itertools.permutations([load(tmp_path / "scaled"), load(tmp_path / "plain")]):
        before = logits(model)
        with pytest.raises(ValueError, match=r"scales for model\.layers\.0\.mlp\.act"):
            model.load_state_dict(source.state_dict(), strict=False)
        assert torch.equal(logits(model), before)


def test_scales_are_not_folded_past_an_adapter(tmp_path):
    save_scaled(tmp_path, "starcoder2")
    model = load(tmp_path)
    model.add_adapter(LoraConfig(target_modules=["c_proj"], init_lora_weights=False))
    before = logits(model)
    with pytest.raises(ValueError, match="c_proj.*Merge or unload the adapter"):
        model.dequantize()
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("scales", [torch.ones(5), torch.zeros(128), torch.full((128,), torch.inf)])
def test_bad_activation_scales(gptq_copy, scales):
    with editing_tensors(gptq_copy) as tensors:
        tensors[f"{BLOCK}.mlp.act_fn.scales"] = scales
    with pytest.raises(CheckpointError, match=f"model.safetensors: tensor {BLOCK}.mlp.act_fn.scales"):
        load(gptq_copy)


@pytest.mark.parametrize(
    "key",
    [
        "mlp.down_proj.pre_quant_scale", "mlp.up_proj.input_scale", "mlp.up_proj.lora_A.weight", "mlp.scales",
        "self_attn.q_norm.weight", "self_attn.sinks", "input_layernorm.bias", "mlp.act.scales", "mlp.gate2.qweight",
    ],
)  # fmt: skip
@pytest.mark.parametrize("auto", [AutoModel, AutoModelForCausalLM])
def test_a_tensor_that_nothing_reads_is_refused(gptq_copy, key, auto):
    with editing_tensors(gptq_copy) as tensors:
        tensors[f"{BLOCK}.{key}"] = torch.rand(64)
    with pytest.raises(CheckpointError, match=f"model.safetensors.* tensor {BLOCK}.{key}, for which"):
        load(gptq_copy, auto=auto)


def test_a_packed_head_is_checked_too(gptq_copy):
    load(gptq_copy, options=ExqConfig(quantize_head=True)).save_pretrained(gptq_copy)
    with editing_tensors(gptq_copy) as tensors:
        tensors["lm_head.pre_quant_scale"] = torch.rand(64)
    with pytest.raises(CheckpointError, match=r"tensor lm_head\.pre_quant_scale, for which"):
        load(gptq_copy)


def test_harmless_tensors(gptq_copy, gptq_logits):
    with editing_tensors(gptq_copy) as tensors:
        for key in ("self_attn.rotary_emb.inv_freq", "self_attn.k_scale", "self_attn.v_scale", "self_attn.masked_bias"):
            tensors[f"{BLOCK}.{key}"] = torch.rand(8)
        tensors[f"{BLOCK}.self_attn.bias"] = torch.ones(1, 1, 8, 8).tril()
        tensors[f"{BLOCK}.input_layernorm.bias"] = torch.zeros(64)
        tensors |= {f"{unbuilt}.0.norm.weight": torch.rand(8) for unbuilt in ("visual.blocks", "mtp.layers")}
    assert torch.equal(logits(load(gptq_copy)), gptq_logits)


def test_a_dense_checkpoints_extra_tensor_is_reported_as_by_transformers(dense_copy):
    with editing_tensors(dense_copy) as tensors:
        tensors[f"{BLOCK}.extra"] = torch.rand(8)
    assert set(load(dense_copy, output_loading_info=True)[1]["unexpected_keys"]) == {f"{BLOCK}.extra"}


def test_activation_scales_are_not_fused_away(tmp_path, caplog):
    dense = save_scaled(tmp_path, "llama")
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompt = torch.arange(3, 9)[None]
    expected = dense.generate(prompt, **options).logits
    actual = load(tmp_path, dtype=torch.float16).generate(prompt, **options).logits
    assert relative_error(torch.stack(actual), torch.stack(expected)) < 1e-2 and "ScaledActivation" in caplog.text
