"""Tiny models that the engine covers, and ways to compare it with the stock path."""

import contextlib
import dataclasses

import torch

from hf_exq.engine.runtime.state import enable_engine
from hf_exq.nn.linear import QuantLinear
from hf_exq.ops.layout import to_kernel
from tests.models import dense_model, logits, quant_layers, quantized_model
from tests.weights import random_weight

SIZES = {"hidden_size": 128, "intermediate_size": 160, "num_attention_heads": 4, "head_dim": 64}
# The relative error allowed in logits, against the dense fp32 twin. The stock path's own is about half of this.
LIMITS = {torch.float16: 0.006, torch.bfloat16: 0.05}


def fused_model(kernels, model_type="llama", dtype=torch.float16, **settings):
    return quantized_model(model_type, dtype=dtype, device=kernels.device, **(SIZES | settings))


def random_model(**settings):
    """Builds a quantized model directly on the GPU, for widths that would take long to save and load."""
    with torch.device("cuda"):
        model = dense_model(initializer_range=0.01, **settings).half()
    for name, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.set_submodule(name, QuantLinear.from_linear(module))
    model.config.quantization_config = None
    enable_engine(model, True)
    return model


def use_act_order(model, shared):
    """Gives the model act-order weights. If `shared`, linears of one width have one order, as in real checkpoints."""
    for seed, layer in enumerate(quant_layers(model).values()):
        order = random_weight(layer.in_features, 1, 32, act_order=True, seed=0 if shared else seed, device=model.device)
        weight = random_weight(layer.in_features, layer.out_features, 32, seed=seed, device=model.device)
        layer.set_kernel_weight(
            to_kernel(dataclasses.replace(weight, group_map=order.group_map, scales=3 * weight.scales))
        )


@contextlib.contextmanager
def stock_path(model):
    enable_engine(model, False)
    try:
        yield
    finally:
        enable_engine(model, True)


def unfused_logits(model, input_ids=None):
    """Returns the logits of transformers' own code around the quantized layers, as an offloaded model runs."""
    with stock_path(model):
        return logits(model, input_ids)


def prompts(model, lengths, seed=0):
    """Returns a left-padded batch of random prompts with these lengths."""
    longest = max(lengths)
    ids = torch.randint(2, 90, (len(lengths), longest), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(model.device), "attention_mask": mask.to(model.device)}


def traced(model, inputs, tokens, **options):
    return model.generate(**inputs, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **options)


@torch.no_grad()
def teacher_forced(model, inputs, output, **options):
    """Returns the logits of every generated position, from one forward over the whole text."""
    steps = len(output.logits)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    text = {"input_ids": output.sequences[:, :-1], "attention_mask": mask, "position_ids": positions}
    return model(**text, **options).logits[:, -steps:].float()


def worst_row_error(actual, expected):
    return ((actual - expected).norm(dim=2) / expected.norm(dim=2)).nan_to_num(torch.inf).max().item()


def worst_error(output, expected):
    """Returns the largest relative error in the logits of any step and row."""
    return worst_row_error(torch.stack(output.logits, dim=1), expected)


def slow_path_lines(caplog):
    return [message for message in caplog.messages if "slower code" in message]
