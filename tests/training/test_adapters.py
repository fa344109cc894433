"""Adapters of every shape on weights of every format, and models that change between steps."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

from hf_exq import ExqConfig
from hf_exq.ops.launch import abi
from hf_exq.ops.layout import to_kernel
from hf_exq.training import description, memory
from hf_exq.training.parts.lora import LowRank
from tests.blocks import in_blocks
from tests.engine.model.architectures.models import text_model
from tests.engine.models import slow_path_lines, use_act_order
from tests.kernels import on_both_matmuls
from tests.models import quant_layers, quantized_model
from tests.ops.training.test_factors import dropout_mask
from tests.training.models import (
    adapted,
    adapted_case,
    assert_close,
    assert_trains_like_twin,
    errors,
    gradients,
    lora_config,
    padded,
    randomize_adapters,
)
from tests.weights import FLOATS, random_floats, random_weight

fused = pytest.mark.usefixtures("fused_throughout")

SETTINGS = {
    "rsLoRA": {"use_rslora": True},
    "mixed ranks": {"rank_pattern": {"k_proj": 1, "up_proj": 19}, "alpha_pattern": {"v_proj": 20}},
    "queries and values": {"target_modules": ["q_proj", "v_proj"]},
    "the last layer's MLP": {"target_modules": r".*\.1\.mlp\.(up|down)_proj"},
    "the head too": {"target_modules": ["o_proj", "lm_head"]},
    "the embeddings too": {"target_modules": ["o_proj", "embed_tokens"]},
    "saved modules": {"modules_to_save": ["embed_tokens", "lm_head", "norm", "input_layernorm"]},
    "biases": {"bias": "all"},
}


@fused
@pytest.mark.parametrize("name", SETTINGS)
def test_settings(kernels, name):
    pair = adapted_case(kernels, **SETTINGS[name])
    assert_trains_like_twin(pair, padded(pair.model))


@fused
@pytest.mark.parametrize("case", ["llama", "mixtral"])
def test_16_bit_adapters_and_frozen_factors(kernels, case):
    pair = adapted_case(kernels, case)
    pair.model.half()
    for name, parameter in (each for model in pair for each in model.named_parameters()):
        parameter.requires_grad &= "lora_A" not in name
    assert_trains_like_twin(pair, padded(pair.model))


@fused
def test_tied_embeddings_get_both_gradients(kernels):
    pair = adapted_case(kernels, sizes={"tie_word_embeddings": True, "vocab_size": 101})
    for model in pair:
        model.get_input_embeddings().requires_grad_()
    assert_trains_like_twin(pair, padded(pair.model))


def with_weights(make):
    def change(model):
        for seed, layer in enumerate(quant_layers(model).values()):
            layer.set_kernel_weight(
                to_kernel(make(layer.in_features, layer.out_features, seed=seed, device=model.device))
            )

    return change


WEIGHTS = {
    "act-order": lambda model: use_act_order(model, shared=True),
    "an order for each linear": lambda model: use_act_order(model, shared=False),
    "mixed bits": with_weights(
        lambda *shape, seed, device: random_weight(*shape, 32, bits=4 << seed % 2, seed=seed, device=device)
    ),
    **{kind: with_weights(functools.partial(random_floats, kind)) for kind in FLOATS},
}


@fused
@on_both_matmuls
@pytest.mark.parametrize("name", WEIGHTS)
def test_weight_formats(kernels, name):
    """With a bias beside these small weights, all values would be alike, and the scores' gradients only rounding."""
    model = text_model(kernels, "llama", attention_bias=False)
    WEIGHTS[name](model)
    pair = adapted(model)
    assert_trains_like_twin(pair, padded(pair.model))


@fused
@on_both_matmuls
@pytest.mark.parametrize("case", ["llama", "qwen3_moe"])
def test_blocks_of_two_types_in_a_projection_and_a_packed_tied_head(kernels, case):
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "tie_word_embeddings": True, "attention_bias": False}
    sizes |= {"moe_intermediate_size": 128, "mlp_only_layers": [], "decoder_sparse_step": 1} if "moe" in case else {}
    pair = adapted(in_blocks(text_model(kernels, case, **sizes)))
    assert_trains_like_twin(pair, padded(pair.model))


@fused
def test_dense_layers_a_quantized_head_and_cublas_in_slices(kernels, monkeypatch):
    options = ExqConfig(calibration=None, quantize_head=True, modules_to_not_convert=["k_proj", "down_proj"])
    pair = adapted(text_model(kernels, "llama", options=options, intermediate_size=288))
    monkeypatch.setattr(type(kernels.limits), "cublas_rows", lambda *_: 17)
    monkeypatch.setattr("hf_exq.ops.linear.matmul.DENSE_SLICE_BYTES", 1)
    for multiprocessors in (0, 1000):  # With many, a small product is summed in fp32.
        if kernels.device.type == "cpu":
            monkeypatch.setattr(kernels, "limits", kernels.limits._replace(multiprocessors=multiprocessors))
        assert_trains_like_twin(pair, padded(pair.model))


@fused
def test_dropout_is_that_of_peft_with_the_same_masks(kernels, monkeypatch):
    pair, masks, real = adapted_case(kernels, lora_dropout=0.3), {}, LowRank.forward
    batch = padded(pair.model, (40,), left=(0,))

    def forward(lora, x):
        for template in lora.pair.shrinks_input:
            products = abi.ThinProducts.from_buffer_copy(template)
            for each in products.slices[: products.count] if len(x) == 40 else ():
                masks[each.stream] = dropout_mask(lora._step.seed.item(), each.stream, x.shape, 0.3).to(x.device)
        return real(lora, x)

    monkeypatch.setattr(LowRank, "forward", forward)
    torch.manual_seed(5)
    actual = gradients(pair.model, batch)
    for twins, stream in zip([m for m in pair.twin.modules() if hasattr(m, "lora_A")], sorted(masks), strict=True):
        mask = masks[stream]
        twins.lora_dropout.default.forward = lambda x, mask=mask: x * (mask > 0) / 0.7
    expected = gradients(pair.twin, batch)
    assert_close(actual, expected)

    flat = [mask.flatten()[: 40 * 64] > 0 for mask in masks.values()]
    agreements = [(one == other).float().mean() for index, one in enumerate(flat) for other in flat[:index]]
    assert abs(torch.stack(flat).float().mean() - 0.7) < 0.01 and max(agreements) < 0.63  # Chance is 0.58.

    monkeypatch.setattr(memory.Memory, "plan", lambda *_: memory.Plan(kept=0, offloaded=0, chunk=17))
    torch.manual_seed(5)
    assert_close(gradients(pair.model, batch), expected)
    assert max(errors(gradients(pair.model, batch), expected).values()) > 0.3  # The next step has other masks.


@pytest.fixture
def descriptions(monkeypatch):
    made, real = [], description.Description.__init__
    monkeypatch.setattr(description.Description, "__init__", lambda *arguments: made.append(1) or real(*arguments))
    return made


def add_second(model):
    model.add_adapter("second", LoraConfig(r=3, target_modules=["q_proj", "up_proj"]))
    model.base_model.set_adapter(["default", "second"])


def layer_of(model):
    return model.get_decoder().layers[0].self_attn.q_proj


def replace_data(model):
    weight = layer_of(model).lora_B.default.weight
    weight.data = 3 * weight.data


CHANGES = {
    "a second adapter": add_second,
    "a scale": lambda model: layer_of(model).set_scale("default", 4.0),
    "a frozen factor": lambda model: layer_of(model).lora_A.requires_grad_(False),
    "a trained norm": lambda model: model.get_decoder().layers[1].input_layernorm.requires_grad_(),
    "new memory": replace_data,
    "one adapter switched off": lambda model: layer_of(model).enable_adapters(False),
    "a norm's epsilon": lambda model: setattr(model.get_decoder().norm, "variance_epsilon", 1.0),
}


@fused
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_is_followed(kernels, descriptions, name):
    pair = adapted_case(kernels)
    batch = padded(pair.model)
    gradients(pair.model, batch)
    for model in pair:
        CHANGES[name](model)
    if name == "a second adapter":
        randomize_adapters(pair)
    assert_trains_like_twin(pair, batch)
    assert len(descriptions) == 2


@fused
def test_a_trainers_routine_needs_no_new_description(kernels, descriptions):
    model = adapted_case(kernels, lora_dropout=0.1).model
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    for lengths in ((5, 9), (20, 3)):
        model.gradient_checkpointing_enable()
        model.train()(**(batch := padded(model, lengths))).loss.backward()
        optimizer.step()
        model.gradient_checkpointing_disable()
        with torch.no_grad(), model.disable_adapter():
            model.eval()(**batch)
    assert len(descriptions) == 1


def test_a_factor_that_changes_before_the_backward_is_an_error(kernels):
    model = adapted_case(kernels).model
    loss = model(**padded(model)).loss
    with torch.no_grad():
        layer_of(model).lora_A.default.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_description_holds_no_model_and_no_replaced_weight(kernels):
    model = adapted_case(kernels).model
    gradients(model, padded(model))
    factor, weight = weakref.ref(layer_of(model).lora_A.default.weight), weakref.ref(layer_of(model).base_layer.qweight)
    model = model.unload()
    gc.collect()
    assert factor() is None
    model.requires_grad_(False).model.norm.requires_grad_()
    gradients(model, padded(model))
    copied = copy.deepcopy(model)
    del model
    gc.collect()
    assert weight() is None and gradients(copied, padded(copied)).keys() == {"loss", "model.norm.weight"}


def hooked(model):
    model.get_decoder().layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)


@pytest.mark.parametrize(
    ("settings", "change", "reason"),
    [
        ({"use_dora": True}, None, "no plain LoRA"),
        ({"lora_bias": True}, None, "has a bias"),
        ({}, hooked, "forward hook"),
    ],
)
def test_other_models_take_the_stock_path(kernels, caplog, launches, settings, change, reason):
    pair = adapted_case(kernels, **settings)
    for model in pair if change else ():
        change(model)
    assert_trains_like_twin(pair, padded(pair.model))
    assert [line for line in slow_path_lines(caplog) if reason in line] and not launches["exq_rotate"]


def test_other_adapters_and_families_say_why_they_are_slower(kernels, caplog):
    settings = IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    model = get_peft_model(text_model(kernels, "llama"), settings).train()
    assert len(gradients(model, padded(model))) == 3
    quantized_model("gpt_neox", dtype=torch.float16, device=kernels.device).train()
    assert ["ia3" in line for line in slow_path_lines(caplog)] == [True, False]
    assert "no description of gpt_neox" in slow_path_lines(caplog)[1]


def test_it_is_off_without_the_engine(kernels, launches):
    model = text_model(kernels, "llama", options=ExqConfig(calibration=None, fast_decode=False))
    model = get_peft_model(model, lora_config(model)).train()
    assert len(gradients(model, padded(model))) > 1
    assert not launches["exq_rotate"] and not launches["exq_cross_entropy"]


@fused
@pytest.mark.parametrize("rank", [3, 16, 17])
def test_small_ranks_get_their_wide_gradients_from_the_gates_backward(kernels, launches, rank):
    pair = adapted_case(kernels, r=rank, sizes={"intermediate_size": 160})
    assert_trains_like_twin(pair, padded(pair.model, (130, 21)))
    assert bool(launches["exq_gated_outer"]) == (rank <= 16)
