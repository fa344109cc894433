"""Mixtures of experts, which transformers keeps in 3-D parameters."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_exq import ExqConfig
from hf_exq.formats import CheckpointError
from tests.adapters.files import save_adapter
from tests.integration.files import editing_config, editing_tensors
from tests.integration.packing import as_awq, as_gptq
from tests.models import dense_model, dense_twin, load, logits, quant_layers, quantized_model, relative_error

MIXTURES = {
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
}
LAYERS = 2 * (4 + 3 * 3)


@pytest.fixture(params=MIXTURES)
def dense(request):
    return dense_model(request.param, **MIXTURES[request.param])


def write_packed(dense, folder, method, also=()):
    """A per-expert checkpoint of random codes, not written by the package. Returns the stock model's logits."""
    dense.save_pretrained(folder)
    packed = {}
    with editing_tensors(folder) as tensors:
        for key, weight in tensors.items():
            if ".experts." in key or key.endswith(("_proj.weight", *also)):
                per_group = (weight.shape[0], weight.shape[1] // 32)
                codes, zeros = torch.randint(16, weight.shape), torch.randint(6, 10, per_group)
                scales = (0.01 + 0.01 * torch.rand(per_group)).half()
                weight.copy_((codes - zeros.repeat_interleave(32, 1)) * scales.float().repeat_interleave(32, 1))
                packed[key] = {"gptq": as_gptq, "awq": as_awq}[method](codes, zeros, scales)
    expected = logits(AutoModelForCausalLM.from_pretrained(folder))
    with editing_tensors(folder) as tensors:
        for key, parts in packed.items():
            del tensors[key]
            tensors |= {key.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    with editing_config(folder) as config:
        config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": 32, "sym": False}
    return expected


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_per_expert_checkpoints(dense, tmp_path, device, method):
    expected = write_packed(dense, tmp_path, method)
    model, report = load(tmp_path, device_map=device, output_loading_info=True)
    assert len(quant_layers(model)) == LAYERS and not any(report.values())
    assert relative_error(logits(model), expected) < 1e-4
    model.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "model.safetensors").keys() <= load_file(tmp_path / "saved/model.safetensors").keys()
    assert torch.equal(logits(load(tmp_path / "saved", device_map=device)), logits(model))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("skipped", [None, "model.layers.1.mlp.experts.2"])
def test_quantizing_on_load(dense, tmp_path, stacked, skipped):
    dense.save_pretrained(tmp_path / "dense", save_original_format=not stacked)
    model = load(tmp_path / "dense", options=ExqConfig(8, None, skipped and [skipped], calibration=None))
    assert len(quant_layers(model)) == LAYERS - 3 * bool(skipped)
    twin = dense_twin(model)
    torch.testing.assert_close(twin.state_dict(), dense.state_dict(), atol=2e-3, rtol=0)  # half a step of 8 bits
    assert relative_error(logits(model), logits(twin)) < 1e-5
    model.save_pretrained(tmp_path / "gptq")
    assert torch.equal(logits(load(tmp_path / "gptq")), logits(model))


def test_a_renamed_router_gets_the_models_dtype(dense, tmp_path):
    write_packed(dense, tmp_path, "gptq")
    model = load(tmp_path, dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16, torch.int32}
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=3).shape == (1, 5)


def test_a_packed_router_is_loaded_dense(tmp_path, caplog):
    dense = dense_model("mixtral", num_local_experts=8, num_hidden_layers=1)
    expected = write_packed(dense, tmp_path, "gptq", also=["gate.weight"])
    assert relative_error(logits(load(tmp_path)), expected) < 1e-4
    assert "packed weight is loaded dense" in caplog.text


def test_a_missing_expert_is_named(dense, tmp_path):
    write_packed(dense, tmp_path, "gptq")
    with editing_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if "layers.1" in key and "experts.2" in key]:
            del tensors[key]
    with pytest.raises(CheckpointError, match=r"model.layers.1.mlp.experts.2.\w+.weight"):
        load(tmp_path)


def test_a_dequantized_mixture_saves_as_a_stock_checkpoint(dense, tmp_path):
    expected = write_packed(dense, tmp_path, "gptq")
    load(tmp_path).dequantize().save_pretrained(tmp_path / "dense")
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "dense")), expected) < 1e-4


def test_an_expert_with_a_bias_is_not_stacked(tmp_path):
    write_packed(dense_model("mixtral", **MIXTURES["mixtral"]), tmp_path, "gptq")
    with editing_tensors(tmp_path) as tensors:
        tensors["model.layers.1.block_sparse_moe.experts.0.w2.bias"] = torch.rand(64)
    model = load(tmp_path)
    with pytest.raises(ValueError, match=r"experts\.0\.w2 has a bias"):
        model.dequantize()
    assert len(quant_layers(model)) == LAYERS


def test_experts_of_another_kind_stay_dense_and_say_so(caplog):
    model = quantized_model("gpt_oss", num_local_experts=3, num_experts_per_tok=2)
    assert len(quant_layers(model)) == 8 and "they stay dense" in caplog.text
    assert relative_error(logits(model), logits(dense_twin(model))) < 1e-5


def lora(**targets):
    return lambda model: get_peft_model(model, LoraConfig(init_lora_weights=False, **targets))


def through_peft(base, adapter):
    return PeftModel.from_pretrained(load(base), adapter)


def through_transformers(base, adapter):
    model = load(base)
    model.load_adapter(adapter)
    return model


ENTRY_POINTS = [through_peft, through_transformers, lambda base, adapter: load(adapter)]


@pytest.mark.parametrize("with_adapter", ENTRY_POINTS)
def test_an_adapter_on_attention(dense, tmp_path, with_adapter):
    write_packed(dense, tmp_path / "base", "gptq")
    build = lora(target_modules=["q_proj", "v_proj"])
    expected = save_adapter(load(tmp_path / "base"), tmp_path / "adapter", build)
    assert relative_error(logits(with_adapter(tmp_path / "base", tmp_path / "adapter")), expected) < 1e-4


@pytest.mark.parametrize("with_adapter", ENTRY_POINTS)
def test_an_adapter_on_stacked_experts_is_refused(dense, tmp_path, with_adapter):
    write_packed(dense, tmp_path / "base", "gptq")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    save_adapter(load(tmp_path / "base"), tmp_path / "adapter", lora(**targets))
    with pytest.raises(ValueError, match="adapters on the experts"):
        with_adapter(tmp_path / "base", tmp_path / "adapter")


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "w2", "down_proj"], r".*\.experts\.1\..*"])
def test_an_adapter_on_separate_experts_is_refused_and_leaves_the_model(dense, tmp_path, targets):
    expected = write_packed(dense, tmp_path, "gptq")
    model = load(tmp_path)
    with pytest.raises(ValueError, match="adapters on the experts"):
        get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))
    assert relative_error(logits(model), expected) < 1e-4
