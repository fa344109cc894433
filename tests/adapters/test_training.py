"""Training on a quantized base."""

import functools
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import Trainer, TrainingArguments

from tests.adapters.cases import add
from tests.models import dense_model, dense_twin, load, logits, quant_layers, relative_error, token_ids

SETTINGS = {
    "LoRA": {},
    "DoRA with dropout": {"use_dora": True, "lora_dropout": 0.1},
    "biases and a saved head": {"lora_bias": True, "bias": "all", "modules_to_save": ["lm_head"]},
}


def loss_of(model):
    torch.manual_seed(0)  # for dropout
    return model.train()(token_ids(model), labels=token_ids(model), use_cache=False).loss


def gradients(model, autocast=False):
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = loss_of(model)
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def largest_error(actual, expected):
    assert actual.keys() == expected.keys()
    return max(relative_error(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("kind", SETTINGS)
def test_gradients_match_the_dense_twin(base_folder, device, kind, reentrant):
    base = load(base_folder, device_map=device)
    expected = gradients(add(dense_twin(base), **SETTINGS[kind]))
    if reentrant is not None:
        prepare_model_for_kbit_training(base, gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert largest_error(gradients(add(base, **SETTINGS[kind])), expected) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_under_autocast(base_folder, device, dtype):
    base = load(base_folder, dtype=dtype, device_map=device)
    expected = gradients(add(dense_twin(base)))
    assert largest_error(gradients(add(prepare_model_for_kbit_training(base)), autocast=True), expected) < 0.06


def test_preparing_turns_checkpointing_on_and_keeps_the_kernels_dtype(base_folder):
    base = prepare_model_for_kbit_training(load(base_folder, dtype=torch.bfloat16))
    inputs = []
    for layer in quant_layers(base).values():
        layer.register_forward_pre_hook(lambda layer, arguments: inputs.append(arguments[0].dtype))
    gradients(add(base))
    assert inputs == [torch.bfloat16] * 2 * 14  # each runs again for backward


def test_preparing_a_dense_model_is_left_to_peft():
    assert prepare_model_for_kbit_training(dense_model().bfloat16()).dtype == torch.float32


@pytest.mark.parametrize("kind", SETTINGS)
def test_no_dense_weight_is_kept_for_backward(base_folder, device, kind):
    model = add(load(base_folder, device_map=device), **SETTINGS[kind])
    alive = weakref.WeakSet()

    def keep(tensor):
        holder = functools.partial(tensor.detach().clone)
        alive.add(holder)
        return holder

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda holder: holder()):
        loss = loss_of(model)
    saved = [sorted(holder().shape) for holder in alive]
    loss.backward()
    assert [8, 128] in saved
    assert not [layer for layer in quant_layers(model).values() if sorted(layer.weight.shape) in saved]


@pytest.mark.parametrize("through", ["get_peft_model", "add_adapter"])
@pytest.mark.slow
def test_trainer_learns_resumes_and_saves_an_adapter_that_reloads(base_folder, tmp_path, through):
    def train(resume=None):
        model, config = load(base_folder), LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        torch.manual_seed(0)
        if through == "get_peft_model":
            model = get_peft_model(prepare_model_for_kbit_training(model), config)
        else:
            model.add_adapter(config)
        arguments = TrainingArguments(tmp_path, max_steps=4, save_steps=2, learning_rate=0.01, use_cpu=True)
        rows = [{"input_ids": ids, "labels": ids} for ids in token_ids(model)]
        Trainer(model, arguments, train_dataset=rows).train(resume)
        return model

    model = train()
    assert loss_of(model) < loss_of(load(base_folder)) - 0.5
    trained = logits(model.eval())
    assert relative_error(logits(load(tmp_path / "checkpoint-4")), trained) < 1e-4
    if through == "get_peft_model":  # Trainer resumes no other, dense or not
        assert relative_error(logits(train(str(tmp_path / "checkpoint-2")).eval()), trained) < 1e-3
