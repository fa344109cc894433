"""Mixtures of experts, which transformers keeps in 3-D parameters."""

import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_exq import ExqConfig
from hf_exq.calibration.method import calibrate
from hf_exq.formats import CheckpointError
from hf_exq.quantize.rounding import round_to_nearest, round_to_nf4
from tests.loading.files import editing_config, editing_tensors
from tests.loading.model_types import tiny_model
from tests.loading.packing import as_awq, as_gptq
from tests.models import (
    dense_model,
    dense_twin,
    load,
    logits,
    mixtures,
    quant_layers,
    quantized_model,
    relative_error,
    save_tokenizer,
    token_ids,
)

MIXTURES = {
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
}
LAYERS = 2 * 4
TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
# Biases with interleaved and transposed weights, no routing inside the experts, and no gate.
OTHER_FORMS = {
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96},
    "llama4_text": {"num_local_experts": 3, "intermediate_size": 96, "intermediate_size_mlp": 64},
    "nemotron_h": {"layers_block_type": ["attention", "moe"], "n_routed_experts": 3, **TOP_2},
}
FORMS = MIXTURES | OTHER_FORMS


@pytest.fixture(params=MIXTURES)
def dense(request):
    return dense_model(request.param, **MIXTURES[request.param])


def write_packed(dense, folder, method, also=(), act_order=False):
    """A per-expert checkpoint of random codes, not written by the package. Returns the stock model's logits."""
    dense.save_pretrained(folder)
    packed = {}
    with editing_tensors(folder) as tensors:
        for key, weight in tensors.items():
            if ".experts." in key or key.endswith(("_proj.weight", *also)):
                per_group = (weight.shape[0], weight.shape[1] // 32)
                codes, zeros = torch.randint(16, weight.shape), torch.randint(6, 10, per_group)
                scales = (0.01 + 0.01 * torch.rand(per_group)).half()
                groups = (torch.randperm if act_order else torch.arange)(weight.shape[1]) // 32
                weight.copy_((codes - zeros[:, groups]) * scales.float()[:, groups])
                packed[key] = {"gptq": as_gptq, "awq": as_awq}[method](codes, zeros, scales)
                packed[key] |= {"g_idx": groups.int()} if act_order else {}
    expected = logits(AutoModelForCausalLM.from_pretrained(folder))
    with editing_tensors(folder) as tensors:
        for key, parts in packed.items():
            del tensors[key]
            tensors |= {key.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    with editing_config(folder) as config:
        config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": 32, "sym": False}
    return expected


@pytest.mark.parametrize(("method", "act_order"), [("gptq", False), ("awq", False), ("gptq", True)])
def test_per_expert_checkpoints(dense, tmp_path, device, method, act_order):
    expected = write_packed(dense, tmp_path, method, act_order=act_order)
    model, report = load(tmp_path, device_map=device, output_loading_info=True)
    assert len(quant_layers(model)) == LAYERS and len(mixtures(model)) == 2 and not any(report.values())
    assert relative_error(logits(model), expected) < 1e-4
    model.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "model.safetensors").keys() <= load_file(tmp_path / "saved/model.safetensors").keys()
    assert torch.equal(logits(load(tmp_path / "saved", device_map=device)), logits(model))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("skipped", [None, "model.layers.1.mlp.experts.2"])
def test_quantizing_on_load(dense, tmp_path, stacked, skipped):
    dense.save_pretrained(tmp_path / "dense", save_original_format=not stacked)
    options = ExqConfig(8, None, skipped and [skipped], calibration=None, symmetric=False)
    model = load(tmp_path / "dense", options=options)
    assert len(quant_layers(model)) == LAYERS + 6 * bool(skipped) and len(mixtures(model)) == 2 - bool(skipped)
    twin = dense_twin(model)
    torch.testing.assert_close(twin.state_dict(), dense.state_dict(), atol=2e-3, rtol=0)  # half a step of 8 bits
    assert relative_error(logits(model), logits(twin)) < 1e-5
    model.save_pretrained(tmp_path / "gptq")
    assert torch.equal(logits(load(tmp_path / "gptq")), logits(model))


@pytest.mark.parametrize("skipped", [None, "model.layers.1.mlp.experts.2"])
def test_experts_whose_layers_transformers_renames_in_files(tmp_path, skipped):
    dense = tiny_model("hy_v4")
    dense.save_pretrained(tmp_path / "dense")
    load_own = type(dense).from_pretrained
    model = load_own(
        tmp_path / "dense", quantization_config=ExqConfig(8, None, skipped and [skipped], calibration=None)
    )
    for saved in ("first", "second"):  # the second has the first for its source
        model.save_pretrained(tmp_path / saved)
        expected, model = logits(model), load_own(tmp_path / saved, quantization_config=ExqConfig())
        assert len(mixtures(model)) == (not skipped) and torch.equal(logits(model), expected)
    assert relative_error(logits(model), logits(dense.eval())) < 1e-2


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


def test_a_damaged_expert_is_named(dense, tmp_path):
    write_packed(dense, tmp_path, "gptq")
    with editing_tensors(tmp_path) as tensors:
        damaged = next(key for key in tensors if "experts.2" in key and key.endswith(".scales"))
        tensors[damaged][0, 5] = torch.nan
    with pytest.raises(CheckpointError, match=f"{damaged} has values that are not finite"):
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
    assert len(quant_layers(model)) == LAYERS + 9


@pytest.mark.parametrize("kind", OTHER_FORMS)
def test_other_forms_quantize_save_and_dequantize(kind, tmp_path, device):
    dense = dense_model(kind, **OTHER_FORMS[kind])
    for name, parameter in dense.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(0, 0.1)
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", options=ExqConfig(8, calibration=None), device_map=device)
    assert mixtures(model) and model.num_parameters() == dense.num_parameters()
    twin = dense_twin(model)
    torch.testing.assert_close(twin.state_dict(), dense.state_dict(), atol=2e-3, rtol=0, check_device=False)
    assert relative_error(logits(model), logits(twin)) < 1e-5
    model.save_pretrained(tmp_path / "gptq")
    assert torch.equal(logits(load(tmp_path / "gptq", device_map=device)), logits(model))
    model.dequantize().save_pretrained(tmp_path / "again")
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "again")), logits(twin)) < 1e-5


@pytest.mark.parametrize("options", [{"symmetric": True, "group_size": 32}, {"codes": "nf4"}], ids=str)
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_other_codes(kind, options, tmp_path):
    model = quantized_model(kind, options=ExqConfig(calibration=None, **options), **FORMS[kind])
    layout = next(iter(mixtures(model).values())).down_stack.layout
    assert not layout.has_zeros and bool(layout.encoding) == ("codes" in options)
    twin = dense_twin(model)
    for name, weight in dense_model(kind, **FORMS[kind]).named_parameters():
        if ".experts." in name and weight.ndim == 3:
            pair = twin.get_parameter(name), weight
            actual, dense = ((each.mT if kind == "gpt_oss" else each).flatten(0, 1) for each in pair)
            packed = round_to_nf4(dense) if "codes" in options else round_to_nearest(dense, 4, 32, symmetric=True)
            assert relative_error(actual, packed.dequantize()) < 1e-5
    assert relative_error(logits(model), logits(twin)) < 1e-5
    for saved in ("first", "second"):  # the second has the first for its source
        model.save_pretrained(tmp_path / saved)
        expected, model = logits(model), load(tmp_path / saved)
        assert len(mixtures(model)) == 2 and torch.equal(logits(model), expected)


@pytest.mark.parametrize("calibration", ["self", "texts"])
def test_calibration_brings_the_experts_closer(dense, tmp_path, calibration):
    dense.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    ids = torch.randint(2, 12, (8, 64), generator=torch.Generator().manual_seed(0))
    texts = [" ".join(f"w{token}" for token in row) for row in ids.tolist()]
    errors = []
    for own in (None, texts if calibration == "texts" else calibration):
        model = load(tmp_path, options=ExqConfig(modules_to_not_convert=["self_attn"], calibration=own))
        errors.append(relative_error(logits(model, ids), logits(dense, ids)))
    assert errors[1] < errors[0]


def test_state_dicts_pickles_and_offloading(dense, tmp_path):
    expected = write_packed(dense, tmp_path / "packed", "gptq")
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense")
    model.load_state_dict(load(tmp_path / "packed").state_dict())
    assert relative_error(logits(pickle.loads(pickle.dumps(model))), expected) < 1e-4
    with pytest.raises(ValueError, match="quantized in another way"):
        model.load_state_dict(model.state_dict() | dense.state_dict(), strict=False)
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    offloaded = load(tmp_path / "packed", device_map=places, offload_folder=tmp_path / "offload")
    offloaded.save_pretrained(tmp_path / "saved")
    assert max(relative_error(logits(each), expected) for each in (offloaded, load(tmp_path / "saved"))) < 1e-4


def test_a_mixture_compiles_to_one_graph():
    model = quantized_model("qwen3_moe", **MIXTURES["qwen3_moe"])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(logits(compiled, token_ids(model)), logits(model)) < 1e-5


@pytest.fixture
def gpt_oss(shared, tmp_path):
    return shutil.copytree(
        shared / "float-checkpoints/gpt_oss_mxfp4/model", tmp_path / "model", copy_function=shutil.copyfile
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, key: tensors.pop(key), "is missing"),
        (lambda tensors, key: tensors[key][0, 0].fill_(255), "not finite"),
        (lambda tensors, key: tensors.update({key: tensors[key][1:].clone()}), "but the model needs uint8"),
    ],
)
def test_damaged_blocks_are_named(gpt_oss, damage, message):
    with editing_tensors(gpt_oss) as tensors:
        damage(tensors, key := "model.layers.0.mlp.experts.down_proj_scales")
    with pytest.raises(CheckpointError, match=f"{key} .*{message}"):
        load(gpt_oss)


def test_blocks_convert_to_compressed_tensors(gpt_oss, tmp_path):
    model = load(gpt_oss, dtype=torch.float32)
    model.save_pretrained(tmp_path / "saved", quantization_format="compressed-tensors")
    assert torch.equal(logits(load(tmp_path / "saved", dtype=torch.float32)), logits(model))


def test_calibrations_own_hooks_are_not_reported_as_a_slow_path(dense, tmp_path, caplog):
    dense.save_pretrained(tmp_path)
    model = load(tmp_path, options=ExqConfig(calibration=None, fast_decode=False), dtype=torch.float16)
    name, stack = next(each for each in model.named_modules() if each[0].endswith("down_stack"))
    target = torch.randn(stack.experts, stack.out_features, stack.in_features)
    calibrate(model, [ids := torch.arange(4)[None]], {name: target.clone})
    assert "unfused" not in caplog.text
    with stack.register_forward_hook(lambda *_: None):
        logits(model, ids)
    assert "has a forward hook" in caplog.text
