"""LoRA through PEFT's own layer, against PEFT on the dense twin."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import Trainer, TrainingArguments

from tests.models import dense_twin, load, logits, relative_error, token_ids


def save_adapter(base, folder, seed=0, **settings):
    """A random adapter on the dense twin of `base`, and that model's logits."""
    twin = dense_twin(base)
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    adapted = get_peft_model(twin, LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    adapted.peft_config["default"].base_model_name_or_path = base.name_or_path
    adapted.save_pretrained(folder)
    expected = logits(adapted)
    assert relative_error(logits(base), expected) > 0.05
    return expected


@pytest.fixture(scope="module")
def adapter(gptq_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, save_adapter(load(gptq_folder), folder)


def through_load_adapter(base, folder, **kwargs):
    model = load(base, **kwargs)
    model.load_adapter(folder)
    return model


ENTRY_POINTS = {
    "PeftModel": lambda base, folder, **kwargs: PeftModel.from_pretrained(load(base, **kwargs), folder),
    "load_adapter": through_load_adapter,
    "from_pretrained": lambda base, folder, **kwargs: load(folder, **kwargs),
    "AutoPeft": lambda base, folder, **kwargs: load(folder, auto=AutoPeftModelForCausalLM, **kwargs),
}


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)], ids=str)
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_every_entry_point_gives_the_right_logits(gptq_folder, adapter, device, entry, dtype, limit):
    folder, expected = adapter
    model = ENTRY_POINTS[entry](gptq_folder, folder, dtype=dtype, device_map=device)
    assert relative_error(logits(model), expected) < limit


def test_an_adapter_folder_over_a_dense_base(dense_folder, tmp_path):
    expected = save_adapter(load(dense_folder), tmp_path)
    assert relative_error(logits(load(tmp_path)), expected) < 1e-4


def test_dora(gptq_folder, tmp_path):
    expected = save_adapter(load(gptq_folder), tmp_path, use_dora=True)
    assert relative_error(logits(PeftModel.from_pretrained(load(gptq_folder), tmp_path)), expected) < 1e-4


def test_hot_swap(gptq_folder, adapter, tmp_path):
    expected = save_adapter(load(gptq_folder), tmp_path, seed=1)
    model = through_load_adapter(gptq_folder, adapter[0])
    model.load_adapter(tmp_path, "default", hotswap=True)
    assert relative_error(logits(model), expected) < 1e-4


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_and_loses_nothing(gptq_folder, gptq_logits, tmp_path, safe_merge, use_dora):
    expected = save_adapter(load(gptq_folder), tmp_path, use_dora=use_dora)
    model = PeftModel.from_pretrained(load(gptq_folder), tmp_path)
    with pytest.raises(RuntimeError, match="cannot be merged"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert relative_error(logits(model), expected) < 1e-4
    assert torch.equal(logits(model.unload()), gptq_logits)


def test_a_dequantized_model_merges(gptq_folder, adapter):
    folder, expected = adapter
    merged = PeftModel.from_pretrained(load(gptq_folder).dequantize(), folder).merge_and_unload()
    assert relative_error(logits(merged), expected) < 1e-4


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_initialisations_that_change_the_base_weight_are_refused(gptq_folder, method):
    with pytest.raises(RuntimeError, match="read-only"):
        get_peft_model(load(gptq_folder), LoraConfig(r=4, init_lora_weights=method))


def test_gradients_match_the_dense_twin(gptq_folder, adapter, device):
    base = load(gptq_folder, device_map=device)
    gradients = []
    for each in (dense_twin(base), base):
        model = PeftModel.from_pretrained(each, adapter[0], is_trainable=True)
        model(token_ids(model), labels=token_ids(model)).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert relative_error(*gradients) < 1e-4


def test_trainer_saves_an_adapter_that_reloads(gptq_folder, gptq_logits, tmp_path):
    model = load(gptq_folder)
    model.add_adapter(LoraConfig(r=4, target_modules="all-linear"))
    arguments = TrainingArguments(tmp_path, max_steps=2, learning_rate=0.01, use_cpu=True, report_to=[])
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in token_ids(model)])
    trainer.train()
    trainer.save_model(tmp_path / "trained")
    trained = logits(model.eval())
    assert relative_error(trained, gptq_logits) > 0.05
    assert relative_error(logits(load(tmp_path / "trained")), trained) < 1e-4
