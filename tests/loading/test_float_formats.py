"""NF4, FP4 and FP8 checkpoints: read, run, adapted and saved."""

import json
import pickle
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_exq import ExqConfig
from hf_exq.formats import CheckpointError
from hf_exq.formats.packed import NF4
from hf_exq.patches.loading import routing
from tests.adapters.cases import add
from tests.engine.conftest import fused_calls  # noqa: F401
from tests.engine.models import LIMITS as ENGINE_LIMITS
from tests.engine.models import prompts, teacher_forced, traced, unfused_logits, worst_error
from tests.kernels import kernels  # noqa: F401
from tests.loading.files import editing_config, editing_tensors, saved_settings
from tests.loading.float_packing import FORMATS, save_floats
from tests.models import dense_model, dense_twin, load, logits, quant_layers, relative_error

PRODUCED = ["bnb_nf4_double", "ct_mxfp4a16", "ct_nvfp4a16", "modelopt_nvfp4_fp8_mixed", "modelopt_nvfp4_moe"]
PRODUCED += ["gpt_oss_mxfp4"]
ONE_OF_EACH = ["bnb nested in bf16", "ct nvfp4", "ct mxfp4", "modelopt fp8", "fp8 by block"]
LIMITS = {torch.float32: 1e-4, torch.float16: 0.006, torch.bfloat16: 0.05}
LAYER = "model.layers.1.mlp.down_proj"


def assert_same_files(folder, other):
    tensors, others = (load_file(each / "model.safetensors") for each in (folder, other))
    assert tensors.keys() == others.keys()
    for key, tensor in tensors.items():
        assert (tensor.dtype, tensor.shape) == (others[key].dtype, others[key].shape), key
        assert torch.equal(tensor.flatten().view(torch.uint8), others[key].flatten().view(torch.uint8)), key
    assert saved_settings(folder) == saved_settings(other)


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("name", PRODUCED)
def test_producers_logits_match_before_and_after_a_save(shared, tmp_path, device, name, dtype):
    folder = shared / "float-checkpoints" / name
    expected = load_file(folder / "expected.safetensors")
    model, report = load(folder / "model", dtype=dtype, device_map=device, output_loading_info=True)
    assert not any(report.values())
    before = logits(model, expected["input_ids"])
    if ("moe" in name or "gpt_oss" in name) and dtype.itemsize == 2:  # A token whose experts nearly tie may get others.
        assert relative_error(unfused_logits(model, expected["input_ids"]), expected["logits"]) < 3 * LIMITS[dtype]
        by_token = (before - expected["logits"]).norm(dim=-1) / expected["logits"].norm(dim=-1)
        assert by_token.median() < LIMITS[dtype] and by_token.quantile(0.9) < 3 * LIMITS[dtype]
    else:
        assert relative_error(before, expected["logits"]) < LIMITS[dtype]
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, device_map=device), expected["input_ids"]), before)
    if dtype == torch.bfloat16:
        assert_same_files(tmp_path, folder / "model")


@pytest.mark.parametrize("format", FORMATS)
def test_each_variant_is_read_exactly_and_written_back(tmp_path, caplog, format):
    dense = save_floats(tmp_path, format)
    model = load(tmp_path, device_map="auto", max_memory={"cpu": 10**8})
    for name, layer in quant_layers(model).items():
        torch.testing.assert_close(layer.dequantize(), dense.get_submodule(name).weight, rtol=1e-6, atol=0)
    assert len(quant_layers(model)) == 14 and relative_error(logits(model), logits(dense)) < 1e-5
    assert caplog.text.count("keeps activations in 16 bits") == (not format.startswith("bnb"))
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", tmp_path)


@pytest.mark.parametrize("format", ONE_OF_EACH)
def test_on_the_engine_with_an_adapter(tmp_path, kernels, fused_calls, format):  # noqa: F811
    twin = add(save_floats(tmp_path, format, head_dim=64).to(kernels.device))
    model = load(tmp_path, dtype=torch.float16, device_map=kernels.device)
    model, inputs = add(model), prompts(model, [20, 3])
    output = traced(model, inputs, 3)
    assert fused_calls and worst_error(output, teacher_forced(twin, inputs, output)) <= ENGINE_LIMITS[torch.float16]


@pytest.mark.parametrize("format", ONE_OF_EACH)
def test_gradients_and_offloading(tmp_path, format):
    twin = add(save_floats(tmp_path, format))
    offloaded = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    offloaded = load(tmp_path, device_map=offloaded | {"model.rotary_emb": "cpu"})
    offloaded.save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", tmp_path)
    ids, gradients = torch.arange(2, 20)[None], []
    for each in (add(offloaded), twin):
        each(ids, labels=ids).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
    assert relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("strength", [0.004, 0.3])
@pytest.mark.parametrize("format", ONE_OF_EACH)
def test_a_merge_in_4_bits_keeps_the_update_and_the_format(tmp_path, format, strength):
    save_floats(tmp_path, format)
    adapted = add(load(tmp_path), strength=strength)
    layer = adapted.get_base_model().get_submodule(LAYER)
    before, update = layer.base_layer.dequantize(), layer.get_delta_weight("default").detach()
    merged = adapted.merge_and_unload(bits=4)
    after = merged.get_submodule(LAYER).dequantize()
    assert 0.75 < ((after - before) * update).sum() / update.square().sum() < 1.15
    dense = dense_model(intermediate_size=160).get_submodule(LAYER).weight.detach()
    _, rounded = FORMATS[format][1](dense)
    assert relative_error(after, before + update) < 1.1 * relative_error(rounded, dense)  # as in one plain rounding
    merged.save_pretrained(tmp_path / "merged")
    assert saved_settings(tmp_path / "merged") == saved_settings(tmp_path)
    assert relative_error(logits(load(tmp_path / "merged")), logits(merged)) < 1e-6


def test_an_adapters_folder_loads_with_the_base_that_it_names(tmp_path, monkeypatch):
    twin = add(save_floats(tmp_path, "bnb"))
    add(load(tmp_path)).save_pretrained(adapter := tmp_path / "adapter")
    models = [load(adapter), AutoPeftModelForCausalLM.from_pretrained(adapter, quantization_config=ExqConfig())]
    monkeypatch.setattr(routing, "takes_quantized_checkpoints", True)
    for model in (*models, AutoModelForCausalLM.from_pretrained(adapter)):
        assert relative_error(logits(model), logits(twin)) < 1e-5


def test_modelopts_side_file_alone_is_enough(tmp_path, monkeypatch):
    dense = save_floats(tmp_path, "modelopt nvfp4")
    with editing_config(tmp_path) as config:
        del config["quantization_config"]
    side = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    monkeypatch.setattr(routing, "takes_quantized_checkpoints", True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(logits(model), logits(dense)) < 1e-5
    model.save_pretrained(tmp_path / "saved")
    assert saved_settings(tmp_path / "saved") == {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "producer": side["producer"],
    }


def test_a_quantized_head_is_saved_in_a_format_that_holds_both(tmp_path):
    save_floats(tmp_path, "modelopt nvfp4")
    model = load(tmp_path, options=ExqConfig(quantize_head=True))
    model.save_pretrained(tmp_path / "saved")
    assert saved_settings(tmp_path / "saved")["format"] == "mixed-precision"
    assert relative_error(logits(load(tmp_path / "saved")), logits(model)) < 1e-6
    save_floats(tmp_path / "bnb", "bnb")
    with pytest.raises(ValueError, match="lm_head.*without quantize_head"):
        load(tmp_path / "bnb", options=ExqConfig(quantize_head=True)).save_pretrained(tmp_path / "never")


def spoilt(tensor):
    data = tensor.clone()
    data.view(-1).view(torch.uint8)[: tensor.itemsize] = 255  # NaN in each of the float types
    return data


@pytest.mark.parametrize("format", ONE_OF_EACH)
def test_any_damaged_tensor_is_named(tmp_path, format):
    save_floats(source := tmp_path / "source", format)
    stored = {key: each for key, each in load_file(source / "model.safetensors").items() if key.startswith(f"{LAYER}.")}
    damages = {
        "missing": None,
        "longer": lambda tensor: torch.cat([tensor.view(-1), tensor.view(-1)[:1]]),
        "cast": lambda tensor: torch.zeros_like(tensor, dtype=torch.int64),
        "NaN": spoilt,
    }
    for key, tensor in stored.items():
        is_any_value_valid = key.endswith(("weight_packed", "weight.absmax")) or (
            key.endswith(".weight") and "bnb" in format
        )
        for name, damage in damages.items():
            if key.endswith("input_scale") or (name == "NaN" and is_any_value_valid):
                continue
            shutil.copytree(source, copy := tmp_path / "copy", dirs_exist_ok=True)
            with editing_tensors(copy) as tensors:
                del tensors[key]
                tensors |= {key: damage(tensor)} if damage else {}
            with pytest.raises(CheckpointError, match=rf"model\.safetensors.*{LAYER}"):
                load(copy)


@pytest.mark.parametrize("suffix", ["pre_quant_scale", "svdquant_lora_a", "weight_scale_inv"])
def test_an_extra_factor_is_refused(tmp_path, suffix):
    save_floats(tmp_path, "modelopt nvfp4")
    with editing_tensors(tmp_path) as tensors:
        tensors[f"{LAYER}.{suffix}"] = torch.ones(160)
    with pytest.raises(CheckpointError, match=suffix):
        load(tmp_path)


def test_nf4_codes_give_bitsandbytes_own_file(shared, tmp_path):
    """Its weights, quantized again, are their own nearest levels, and each block has its largest on the last."""
    source = shared / "float-checkpoints/bnb_nf4_double/model"
    read = load(source, dtype=torch.float32)
    dense_twin(read).save_pretrained(tmp_path / "dense")
    again = load(tmp_path / "dense", options=ExqConfig(codes="nf4"))
    again.save_pretrained(tmp_path / "saved")
    theirs, ours = (load_file(each / "model.safetensors") for each in (source, tmp_path / "saved"))
    for suffix in ("weight", "weight.quant_map"):
        assert torch.equal(ours[f"{LAYER}.{suffix}"], theirs[f"{LAYER}.{suffix}"])
    assert torch.equal(logits(again), logits(read)) and torch.equal(logits(load(tmp_path / "saved")), logits(read))


def test_nf4_codes_are_the_nearest_in_blocks_that_run_across_outputs(tmp_path):
    dense = dense_model(intermediate_size=160)
    dense.save_pretrained(tmp_path)
    model = load(tmp_path, options=ExqConfig(codes="nf4"), dtype=torch.bfloat16)
    blocks, levels = dense.get_submodule(LAYER).weight.detach().bfloat16().float().view(-1, 64), torch.tensor(NF4)
    largest = blocks.abs().amax(1, keepdim=True)
    expected = levels[((blocks / largest)[..., None] - levels).abs().argmin(2)] * largest
    assert torch.equal(model.get_submodule(LAYER).dequantize(torch.float32).view(-1, 64), expected)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize("options", [{"bits": 8}, {"symmetric": True}, {"group_size": 128}, {"calibration": ["w5 w6"]}])
def test_nf4_codes_take_no_other_choice(options):
    with pytest.raises(ValueError, match="fixes the weights"):
        ExqConfig(codes="nf4", **options)


def test_options_may_not_contradict_a_checkpoint(dense_folder, tmp_path):
    load(dense_folder, options=ExqConfig(calibration=None, symmetric=False)).save_pretrained(tmp_path)
    for options in (ExqConfig(codes="nf4"), ExqConfig(symmetric=True)):
        with pytest.raises(ValueError, match="contradicts"):
            load(tmp_path, options=options)
