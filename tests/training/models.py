"""A quantized model beside its dense fp32 twin, with the same adapters, and their gradients."""

import copy
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model

from tests.engine.model.architectures.models import text_model
from tests.models import dense_twin, mixtures

# The relative error allowed in each gradient, against the dense fp32 twin.
LIMITS = {torch.float16: 0.015, torch.bfloat16: 0.12}


class Pair(NamedTuple):
    model: Any
    twin: Any


def lora_config(model, **settings):
    """Adapts every linear of the layers and of the streams' last mix, and any experts with their router."""
    inner = {name: module for name, module in model.named_modules() if ".layers." in name and "vis" not in name}
    inner |= {name: module for name, module in model.named_modules() if ".hyper_connection_mixer." in name}
    routers = [f"{name}.weight" for name, module in inner.items() if type(module).__name__.lower().endswith("ssrouter")]
    routers += [f"{name}.weight" for name, module in inner.items() if type(module).__name__.lower().endswith("krouter")]
    experts = [f"{name}.{weight}" for name, each in mixtures(model).items() for weight in each.form.weights]
    linears = [name for name, module in inner.items() if isinstance(module, torch.nn.Linear)]
    targets = {"target_modules": linears, "target_parameters": experts + routers}
    return LoraConfig(**{"r": 4, "lora_alpha": 6, **targets} | settings)


@torch.no_grad()
def randomize_adapters(pair, seed=1):
    generator, twins = torch.Generator().manual_seed(seed), dict(pair.twin.named_parameters())
    for name, parameter in pair.model.named_parameters():
        if "lora_" in name:
            parameter.copy_(0.06 * torch.randn(parameter.shape, generator=generator) + 0.6 * ("magnitude" in name))
            twins[name].copy_(parameter)
    return pair


def adapted(model, **settings):
    config = lora_config(model, **settings)
    pair = Pair(*(get_peft_model(each, copy.deepcopy(config)).train() for each in reversed((dense_twin(model), model))))
    return randomize_adapters(pair)


def adapted_case(kernels, case="llama", dtype=torch.float16, sizes=None, **settings):
    return adapted(text_model(kernels, case, dtype, **sizes or {}), **settings)


def in_dtype(twin, dtype):
    """Returns the twin as stock code trains it: dense weights in that dtype, and adapters in fp32."""
    rounded = copy.deepcopy(twin)
    for name, parameter in rounded.named_parameters():
        parameter.data = parameter.data if "lora_" in name else parameter.data.to(dtype)
    return rounded


def padded(model, lengths=(19, 12), left=(0, 0), seed=0):
    """Returns a batch with labels, whose rows have that much padding on the left and the rest on the right."""
    columns = torch.arange(max(map(sum, zip(lengths, left, strict=True))))
    firsts = torch.tensor(left)[:, None]
    mask = (firsts <= columns) & (columns < firsts + torch.tensor(lengths)[:, None])
    ids = torch.randint(2, 90, mask.shape, generator=torch.Generator().manual_seed(seed)) * mask
    labels = ids.where(mask & (columns > firsts), -100)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return {name: each.to(model.device) for name, each in batch.items()}


def gradients_of(model, loss, scale=1024):
    """Returns each trained parameter's gradient. The `scale` keeps small ones from vanishing in fp16."""
    model.zero_grad()
    (scale * loss).backward()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return {name: each.grad.float() / scale for name, each in trained.items() if each.grad is not None}


def gradients(model, batch, **options):
    loss = model(**batch, **options).loss
    return {"loss": loss.detach(), **gradients_of(model, loss)}


def errors(actual, expected):
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    relative = {name: (actual[name] - each).norm() / each.norm().clamp(min=1e-12) for name, each in expected.items()}
    return {name: each.nan_to_num(torch.inf).item() for name, each in relative.items()}


def assert_close(actual, expected, limit=LIMITS[torch.float16]):
    wrong = {name: error for name, error in errors(actual, expected).items() if error > limit}
    assert not wrong, wrong


def assert_trains_like_twin(pair, batch, **options):
    assert_close(gradients(pair.model, batch, **options), gradients(pair.twin, batch, **options))
