"""An adapter's targets mean what they mean in the dense model: for parameters, and in mixtures of experts."""

import functools

import pytest
import torch
from peft import PeftModel

from hf_exq import ExqConfig
from tests.adapters.cases import LINEARS, add
from tests.adapters.files import rename_keys, save_adapter, with_load_adapter
from tests.models import dense_model, dense_twin, load, logits, quant_layers, quantized_model, relative_error

LOADERS = {"PeftModel": PeftModel.from_pretrained, "load_adapter": with_load_adapter}
PARAMETERS = {
    "alone": {"target_modules": [], "target_parameters": ["q_proj.weight", "layers.1.mlp.down_proj.weight"]},
    "beside modules": {"target_modules": ["v_proj"], "target_parameters": ["k_proj.weight"]},
    "beside a dense one": {"target_modules": [], "target_parameters": ["k_proj.weight", "lm_head.weight"]},
    "with patterns": {
        "target_modules": [], "target_parameters": ["q_proj.weight", "up_proj.weight"],
        "rank_pattern": {"up_proj.weight": 3}, "alpha_pattern": {"q_proj.weight": 20, "up_proj": 99},
    },
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:The following alpha_pattern")
@pytest.mark.parametrize("case", PARAMETERS)
@pytest.mark.parametrize("loader", LOADERS)
def test_target_parameters(base_folder, tmp_path, loader, case):
    expected = save_adapter(load(base_folder), tmp_path, functools.partial(add, **PARAMETERS[case]))
    model = LOADERS[loader](load(base_folder), tmp_path)
    assert relative_error(logits(model), expected) < 1e-4
    model.load_adapter(tmp_path, "second")
    model.set_adapter("second")
    assert relative_error(logits(model), expected) < 1e-4


@pytest.mark.filterwarnings("ignore:The following alpha_pattern")
def test_a_hot_swap_keeps_the_scales_of_target_parameters(base_folder, tmp_path):
    expected = save_adapter(load(base_folder), tmp_path, functools.partial(add, **PARAMETERS["with patterns"]))
    model = with_load_adapter(with_load_adapter(load(base_folder), tmp_path), tmp_path, "default", hotswap=True)
    assert relative_error(logits(model), expected) < 1e-4


def test_target_parameters_trained_here_load_on_the_dense_model(base_folder, tmp_path):
    twin, model = dense_twin(load(base_folder)), add(load(base_folder), **PARAMETERS["alone"])
    model.save_pretrained(tmp_path)
    assert relative_error(logits(PeftModel.from_pretrained(twin, tmp_path)), logits(model)) < 1e-4


def test_the_weight_of_a_conv1d_is_refused():
    """It is square here, so its factors would fit, the wrong way round."""
    with pytest.raises(ValueError, match=r"h\.0\.attn\.c_proj, a Conv1D"):
        add(quantized_model("gpt2"), target_modules=[], target_parameters=["attn.c_proj.weight"])


EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXTURES = {
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": EXPERTS | {"shared_expert_intermediate_size": 32, "layer_types": 2 * ["full_attention"]},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
}


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    @functools.cache
    def folder_of(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        dense_model(model_type, **MIXTURES[model_type]).save_pretrained(folder)
        return folder

    return folder_of


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("qwen3_5_moe_text", LINEARS),  # which are the shared expert's
        ("qwen3_5_moe_text", "all-linear"),
        ("qwen3_5_moe_text", r".*mlp.*(up|down)_proj"),
        ("qwen3_moe", ["q_proj", "gate"]),  # the router
        ("mixtral", LINEARS[:4]),
    ],
    ids=str,
)
@pytest.mark.parametrize("loader", LOADERS)
def test_an_adapter_beside_the_experts(mixtures, tmp_path, loader, model_type, targets):
    base = load(mixtures(model_type))
    layers = quant_layers(base).values()
    expected = save_adapter(base, tmp_path, functools.partial(add, target_modules=targets))
    model = LOADERS[loader](base, tmp_path)
    assert relative_error(logits(model), expected) < 1e-4
    assert list(quant_layers(model).values()) == list(layers)


def test_training_beside_the_experts_trains_what_the_dense_model_would(mixtures):
    base = load(mixtures("qwen3_5_moe_text"))
    models = [add(each, target_modules="all-linear") for each in (dense_twin(base), base)]
    for model in models:
        model(input_ids=torch.arange(2, 11)[None], labels=torch.arange(2, 11)[None]).loss.backward()
    expected, gradients = (
        {name: each.grad for name, each in model.named_parameters() if each.requires_grad} for model in models
    )
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("loader", LOADERS)
def test_an_adapter_on_experts_that_stay_dense(mixtures, tmp_path, loader, model_type):
    base = load(mixtures(model_type), options=ExqConfig(calibration=None, modules_to_not_convert=["experts"]))
    expected = save_adapter(base, tmp_path, functools.partial(add, target_modules="all-linear"))
    assert relative_error(logits(LOADERS[loader](base, tmp_path)), expected) < 1e-4


@pytest.mark.parametrize("module", ["experts", "mlp"])
def test_quantized_experts_cannot_be_trained_whole(mixtures, module):
    model = load(mixtures("qwen3_5_moe_text"))
    modules = dict(model.named_modules())
    with pytest.raises(ValueError, match="modules_to_save cannot hold quantized experts"):
        add(model, target_modules=["q_proj"], modules_to_save=[module])
    assert dict(model.named_modules()) == modules


def test_tensors_for_experts_that_the_config_does_not_target_are_refused(mixtures, tmp_path):
    base = load(mixtures("qwen3_5_moe_text"))
    save_adapter(base, tmp_path)
    rename_keys(tmp_path, lambda key: key.replace("shared_expert.", "experts.1."))
    with pytest.raises(ValueError, match=r"has no place for its model\.layers\.0\.mlp\.experts\."):
        PeftModel.from_pretrained(base, tmp_path)
