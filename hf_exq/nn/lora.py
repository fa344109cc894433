"""A PEFT LoRA layer around a `QuantLinear`, folded into terms of the quantized matmul.

Terms are read afresh for each call and point at PEFT's own tensors, so PEFT stays the source of truth and no
second copy of an adapter is kept.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hf_exq.nn.linear import QuantLinear, change_stamp
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops import lora
from hf_exq.ops.layout import DTYPES
from hf_exq.ops.linear import linear
from hf_exq.ops.lora import Adapters, Term

_NO_ADAPTER = "__base__"
_dora_scales = WeakIdKeyDictionary()


def unwrap(module: Any, sequences: int) -> tuple[QuantLinear, Adapters]:
    """The quantized layer that `module` is or adapts, and what calling it on a batch of that size would add."""
    if type(module).__module__ != "peft.tuners.lora.layer":
        require_stock(module, "QuantLinear")
        return module, Adapters()
    # PEFT passes generate()'s `adapter_names` to its layers through hooks.
    naming = [hook for hook in module._forward_pre_hooks.values() if "adapter_names" in getattr(hook, "keywords", ())]
    require_stock(module, "Linear", understood_hooks=naming)
    return module.base_layer, fold(module, naming[-1].keywords["adapter_names"] if naming else None, sequences)


def in_use(module: Any) -> Any:
    """The module itself, or for one of an adapter's `modules_to_save`, the copy that would run."""
    if type(module).__name__ != "ModulesToSaveWrapper":
        return module
    require_stock(module, "ModulesToSaveWrapper")
    active = module.active_adapters
    if module.disable_adapters or not active or any(name not in module.modules_to_save for name in active):
        return module.original_module
    return module.modules_to_save[active[0]]


def fold(layer: Any, names: Sequence[str] | None, sequences: int) -> Adapters:
    """`names` gives each sequence of the batch its adapter; None gives all of them the active ones."""
    require_stock(layer.base_layer, "QuantLinear")
    # PEFT's own forward unmerges, or raises, in these cases.
    if layer.merged and (layer.disable_adapters or names is not None):
        raise Unsupported("a merged adapter is being disabled or chosen by row")
    if names is not None and (len(names) != sequences or any(layer.use_dora.get(name) for name in names)):
        raise Unsupported("adapter_names does not fit the batch, or names a DoRA adapter")
    if layer.merged or layer.disable_adapters:
        return Adapters()

    chosen = layer.active_adapters if names is None else sorted(set(names) - {_NO_ADAPTER})
    chosen = [name for name in chosen if name in layer.lora_A]
    terms = tuple([_term(layer, name, names) for name in chosen])
    variants = [type(layer.lora_variant[name]).__name__ for name in chosen if name in layer.lora_variant]
    if not variants:
        return Adapters(terms)
    if variants != ["DoraLinearVariant"] or len(terms) > 1:
        raise Unsupported(f"an adapter is a {variants[0]}, and only plain LoRA, or DoRA on its own, is fused")
    return Adapters(terms, _dora_scale(layer.base_layer, layer.lora_magnitude_vector[chosen[0]], terms[0]))


def adapted_linear(base: QuantLinear, adapters: Adapters, x: torch.Tensor) -> torch.Tensor:
    product = linear(x, base.kernel_weight)
    lora.finish(product.view(-1, base.out_features), x.reshape(-1, base.in_features), adapters, base.bias)
    return product


def _term(layer: Any, name: str, names: Sequence[str] | None) -> Term:
    down, up, dropout, base = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name], layer.base_layer
    require_stock(down, "Linear")
    require_stock(up, "Linear")
    require_stock(dropout, "Identity", "Dropout")
    if dropout.training and getattr(dropout, "p", 0):
        raise Unsupported("LoRA dropout is on; call model.eval()")
    a, b, bias, scale = down.weight, up.weight, up.bias, layer.scaling[name]
    expected: list[tuple[torch.Tensor, tuple[int, ...]]] = [
        (a, (len(a), base.in_features)),
        (b, (base.out_features, len(a))),
    ]
    expected += [] if bias is None else [(bias, (base.out_features,))]
    device = base.qweight.device
    if a.dtype not in DTYPES or down.bias is not None or not isinstance(scale, int | float):
        raise Unsupported(f"the adapter {name!r} is {a.dtype}, or has an unusual bias or scale")
    for tensor, shape in expected:
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, a.dtype, device):
            raise Unsupported(f"a tensor of the adapter {name!r} differs from its layer in shape, dtype or device")
    # Weighted and SVD merges of adapters leave views, which PEFT computes with just as well once they are dense.
    for tensor, _ in expected:
        if not tensor.is_contiguous() or (tensor is a and a.data_ptr() % 16):
            with torch.inference_mode(False):
                tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    return Term(a, b, bias, scale, None if names is None else tuple([other == name for other in names]))


def _dora_scale(base: QuantLinear, magnitude: Any, term: Term) -> torch.Tensor:
    """Computed once for the adapter's present values. They are checksummed, as a write to `.data` leaves no trace."""
    records = base.qweight
    if records.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unsupported("a DoRA adapter is being captured in a CUDA graph")
    tensors = (term.a, term.b, magnitude.weight)
    checksums = torch.stack(
        [tensor.detach().flatten().view(torch.int16).sum().to(records.device) for tensor in tensors]
    )
    state = (checksums.tolist(), term.scale, change_stamp(records))
    known_records, known_state, scale = _dora_scales.get(magnitude, (None, None, None))
    if known_state != state or known_records() is not records:
        adapted = base.dequantize(torch.float32).addmm_(term.b.float(), term.a.float(), alpha=term.scale)
        scale = magnitude.weight.to(adapted) / adapted.norm(dim=1)
        _dora_scales[magnitude] = weakref.ref(records), state, scale
    return scale
