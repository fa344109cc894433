"""Describe quantized experts to the fused kernels, with their gate and adapters, or say why they cannot be fused."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hf_exq import upstream
from hf_exq.nn.activation import activation_of, self_gate_of
from hf_exq.nn.provenance import origin_of
from hf_exq.nn.stock import NOT_ON_ONE_DEVICE, Unsupported, require_stock
from hf_exq.ops.experts.lora import MAX_TERMS, ExpertTerm
from hf_exq.ops.experts.matmul import MAX_EXPERTS, GatedExperts, Gating, Stack, Stacks
from hf_exq.ops.rowwise import Activation


class LoraUpdate(NamedTuple):
    """A LoRA on one of a module's parameters: each expert's weight gains scale * b @ a."""

    weight: str
    a: torch.Tensor  # [experts, rank, in]
    b: torch.Tensor  # [experts, out, rank]
    scale: float
    owners: tuple[torch.Tensor, torch.Tensor]  # PEFT's own tensors, of which `a` and `b` are views


def terms_of(
    updates: Sequence[LoraUpdate], shape: Sequence[int], dtype: torch.dtype, device: Any
) -> tuple[ExpertTerm, ...]:
    """Returns LoRA updates as the kernels take them, for a weight whose `shape` is [experts, out, in]."""
    if len(updates) > MAX_TERMS:
        raise Unsupported(f"more than {MAX_TERMS} adapters are active on a mixture")
    for _, a, b, _, _ in updates:
        fits = (*b.shape[:2], a.shape[2]) == tuple(shape) and a.shape[:2] == b.shape[::2]
        has_dtype = a.dtype == b.dtype and a.dtype in (dtype, torch.float32)
        if not (fits and has_dtype) or (a.device, b.device) != (device, device):
            raise Unsupported("an adapter differs from its mixture in shape, dtype or device")
    return tuple(
        ExpertTerm(*owners, a.stride(), b.stride(), len(b), b.shape[1], b.shape[2], scale)
        for _, a, b, scale, owners in updates
    )


def _gating(module: Any) -> Gating:
    form = module.form
    name = ".".join(origin_of(getattr(form.stock_class, upstream.GATE_METHOD, None)))
    if not getattr(module, "has_post_expert_norm", False):
        if not form.has_gate:
            return Gating(self_gate_of(module.act_fn))
        if name == "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate":
            return Gating(Activation(module.alpha), module.limit, 1.0)
        if not form.is_routed or (name.startswith("transformers.integrations.moe.") and not form.is_interleaved):
            return Gating(activation_of(module.act_fn))
    raise Unsupported(f"a {form.stock_class.__name__} gates in its own way")


def _stacks(module: Any, weight: str, updates: Sequence[LoraUpdate], dtype: torch.dtype, device: Any) -> Stacks:
    form, stacks = module.form, []
    for role in form.roles_in(weight):
        stack, outputs = module.stack(role), form.outputs_of(role)
        require_stock(stack, "ExpertStack")
        if stack.qweight.device != device:
            raise Unsupported(NOT_ON_ONE_DEVICE)
        stack.check()
        stacks.append(Stack(stack.kernel_weight, outputs.start, outputs.step))
    shape = (form.experts, len(stacks) * stack.out_features, stack.in_features)
    bias: Any = getattr(module, f"{weight}_bias") if form.has_bias else None
    expected = (shape[:2], dtype, device)
    if form.has_bias and ((bias.shape, bias.dtype, bias.device) != expected or not bias.is_contiguous()):
        raise Unsupported("the experts' biases differ from the model in shape, dtype or device")
    own_updates = [each for each in updates if each.weight == weight]
    return Stacks(tuple(stacks), bias, terms_of(own_updates, shape, dtype, device))


def fused(module: Any, updates: Sequence[LoraUpdate], dtype: torch.dtype, device: torch.device) -> GatedExperts:
    """Returns a `QuantExperts` module as the fused kernels take it, or raises `Unsupported`."""
    form, gating = module.form, _gating(module)
    if form.experts > MAX_EXPERTS or form.hidden % 8:
        raise Unsupported(f"a mixture has over {MAX_EXPERTS} experts, or a hidden size that is no multiple of 8")
    gate_up, down = (_stacks(module, weight, updates, dtype, device) for weight in form.weights)
    return GatedExperts(gate_up._replace(gating=gating), down)
