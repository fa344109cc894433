"""Adapters on disk, and the ways to load them."""

from peft import AutoPeftModelForCausalLM, PeftModel
from peft.utils import hotswap
from safetensors.torch import load_file, save_file
from transformers import pipeline

from hf_exq import ExqConfig
from tests.adapters.cases import add
from tests.models import dense_twin, load, logits

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def save_adapter(base, folder, build=add, **options):
    """Saves an adapter made on the dense twin of `base`, and gives that model's logits."""
    adapted = build(dense_twin(base))
    adapted.peft_config["default"].base_model_name_or_path = base.name_or_path
    adapted.save_pretrained(folder, **options)
    return logits(adapted)


def rename_keys(folder, rename):
    """Drops the tensors for which `rename` gives None."""
    tensors = {rename(key): tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    save_file({key: tensor for key, tensor in tensors.items() if key}, folder / WEIGHTS)


def with_load_adapter(model, folder, *arguments, **options):
    model.load_adapter(folder, *arguments, **options)
    return model


def with_hot_swap(model, folder):
    hotswap.hotswap_adapter(model, str(folder), "default")
    return model


def through_pipeline(base, folder, dtype=None, device_map=None):
    options = {"quantization_config": ExqConfig()}
    return pipeline(
        "text-generation", str(folder), tokenizer=str(base), model_kwargs=options, dtype=dtype, device_map=device_map
    ).model


# name: a function of the base's folder, the adapter's folder and options of `from_pretrained`
ENTRY_POINTS = {
    "PeftModel": lambda base, folder, **options: PeftModel.from_pretrained(load(base, **options), folder),
    "load_adapter": lambda base, folder, **options: with_load_adapter(load(base, **options), folder),
    "from_pretrained": lambda base, folder, **options: load(folder, **options),
    "AutoPeft": lambda base, folder, **options: load(folder, auto=AutoPeftModelForCausalLM, **options),
    "pipeline": through_pipeline,
}
