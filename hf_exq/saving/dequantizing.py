"""Turn a model that we loaded into the one that transformers builds, so that it saves as transformers reads it."""

from collections.abc import Collection
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_exq import upstream
from hf_exq.loading.experts.mixture import STACKS
from hf_exq.loading.selection import is_plain_linear
from hf_exq.nn.activation import scaled_inputs
from hf_exq.nn.embedding import has_packed_tie, record_tie
from hf_exq.nn.experts.module import QuantExperts
from hf_exq.nn.experts.separate import Expert, Experts
from hf_exq.nn.fully_sharded import refuse_if_fully_sharded
from hf_exq.nn.linear import PackedMatrix, QuantLinear
from hf_exq.nn.lora import innermost
from hf_exq.nn.sharded import is_sharded, refuse_when_sharded


def check_dequantizable(model: Any) -> None:
    """Raises if `dequantize_model` would fail midway."""
    if is_sharded(model):
        refuse_when_sharded("dequantize()")
    refuse_if_fully_sharded(model, "dequantize()")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError('An offloaded model cannot be dequantized. Load it with device_map="cpu" for that.')
    experts = ((name, module) for name, module in model.named_modules() if isinstance(module, Expert))
    projections = [f"{name}.{projection}" for name, expert in experts for projection in expert.names]
    for name in [*projections, *scaled_inputs(model)]:
        if not (isinstance(layer := model.get_submodule(name), QuantLinear) or is_plain_linear(layer)):
            raise ValueError(
                f"dequantize() has to stack or rescale the weight of {name}, and cannot do so inside a "
                f"{type(layer).__module__}.{type(layer).__name__}. Merge or unload the adapter first."
            )
    if biased := next((name for name in projections if model.get_submodule(name).bias is not None), None):
        raise ValueError(f"{biased} has a bias, which transformers' experts cannot hold. Keep the model quantized.")


def replace_module(model: nn.Module, name: str, new: nn.Module) -> None:
    old = model.get_submodule(name)
    if hasattr(old, upstream.HOOK):
        add_hook_to_module(new, upstream.accelerate_hook(old))
    model.set_submodule(name, new.train(old.training))


def as_conv1d(dense: nn.Linear) -> nn.Module:
    with torch.device("meta"):
        conv = Conv1D(*dense.weight.shape)
    conv.weight, conv.bias = nn.Parameter(dense.weight.detach().T.contiguous()), dense.bias
    return conv


def _make_dense(model: Any, name: str, activation: str | None, is_conv1d: bool, dtype: torch.dtype) -> None:
    """Replaces a layer with a dense one, and folds in the scales of the activation that it reads, if any."""
    layer = model.get_submodule(name)
    if isinstance(layer, PackedMatrix):
        dense = layer.to_dense(torch.float32 if activation else dtype)
        layer = as_conv1d(dense) if is_conv1d else dense
        replace_module(model, name, layer)
    if activation:
        scaled = model.get_submodule(activation)
        scales = scaled.scales.detach().to(layer.weight.device, torch.float32)
        layer.weight.data = layer.weight.data / (scales[:, None] if isinstance(layer, Conv1D) else scales)
        layer.to(dtype)
        model.set_submodule(activation, scaled.act)


def dequantize_model(model: Any, dtype: torch.dtype, transposed: Collection[str]) -> None:
    """Makes every quantized layer dense, in place. `transposed` names the layers that were a Conv1D."""
    check_dequantizable(model)
    mixtures = [name for name, module in model.named_modules() if isinstance(module, Experts)]
    with torch.device("meta"):
        stock: Any = type(model)(model.config) if mixtures else None
    activations = scaled_inputs(model)
    layers = [name for name, each in model.named_modules() if isinstance(each, PackedMatrix) or name in activations]
    is_tied = has_packed_tie(model)
    for name in layers:
        _make_dense(model, name, activations.get(name), name in transposed, dtype)
    if is_tied:
        embedding, head = innermost(model.get_input_embeddings()), innermost(model.get_output_embeddings())
        if head.weight.device == embedding.weight.device:
            head.weight = embedding.weight
        record_tie(model, True)
    for name in [name for name, module in model.named_modules() if isinstance(module, QuantExperts)]:
        model.set_submodule(name, model.get_submodule(name).to_dense(dtype))
    for name in mixtures:
        stack = stock.get_submodule(name)
        for suffix in STACKS:
            setattr(stack, suffix, nn.Parameter(getattr(model.get_submodule(name), suffix).read().to(dtype)))
        replace_module(model, name, stack)
