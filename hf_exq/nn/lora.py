"""Turn a PEFT LoRA layer into low-rank terms that the kernels add to its base layer's matmul.

Terms point at PEFT's own tensors, so PEFT stays the source of truth and no second copy of an adapter is kept.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hf_exq.nn.linear import QuantLinear, change_stamp
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops.launch import library
from hf_exq.ops.layout import DTYPES
from hf_exq.ops.linear import lora
from hf_exq.ops.linear.lora import Adapters, Term
from hf_exq.ops.linear.op import linear

NOT_NAMEABLE = "adapter_names does not fit the batch, or names a DoRA adapter"
_MERGED = "a merged adapter is being disabled or chosen by row"  # PEFT's own forward then unmerges it, or raises.
_dora_scales = WeakIdKeyDictionary()


def is_lora_layer(module: Any) -> bool:
    return type(module).__module__ == "peft.tuners.lora.layer"


def is_parameter_wrapper(module: Any) -> bool:
    """Whether the module is PEFT's layer for `target_parameters`."""
    return is_lora_layer(module) and type(module).__name__ == "ParamWrapper"


def base_of(layer: Any) -> Any:
    """Checks a LoRA layer and returns its base. Pre-hooks change with each call, so `row_names` checks those."""
    require_stock(layer, "Linear", understood_hooks=layer._forward_pre_hooks.values())
    return layer.base_layer


def row_names(layer: Any) -> Any:
    """Returns the call's `adapter_names`, which PEFT passes to its layers through hooks, or None."""
    names = None
    for hook in layer._forward_pre_hooks.values():
        if (names := getattr(hook, "keywords", {}).get("adapter_names")) is None:
            raise Unsupported("a LoRA layer has a forward hook")
    return names


def active_names(layer: Any) -> tuple[str, ...]:
    """Returns the adapters that a call without `adapter_names` applies. The layer may lack some of them."""
    if layer.merged and layer.disable_adapters:
        raise Unsupported(_MERGED)
    return () if layer.merged or layer.disable_adapters else tuple(layer.active_adapters)


def require_nameable(layer: Any, names: Sequence[str], sequences: int, named: int) -> None:
    if layer.merged:
        raise Unsupported(_MERGED)
    if named != sequences or any(layer.use_dora.get(name) for name in names):
        raise Unsupported(NOT_NAMEABLE)


def innermost(module: Any) -> Any:
    """Returns the base model's own module, inside any of PEFT's wrappers."""
    while hasattr(module, "original_module") or "base_layer" in module._modules:
        module = module.base_layer if "base_layer" in module._modules else module.original_module
    return module


def in_use(module: Any) -> Any:
    """Returns the module or, for one of an adapter's `modules_to_save`, the copy that would run."""
    if type(module).__name__ != "ModulesToSaveWrapper":
        return module
    require_stock(module, "ModulesToSaveWrapper")
    active = module.active_adapters
    if module.disable_adapters or not active or any(name not in module.modules_to_save for name in active):
        return module.original_module
    return module.modules_to_save[active[0]]


def fold(layer: Any, names: Sequence[str]) -> Adapters:
    """Returns the layer's named adapters as the kernels take them, in the order of `names`."""
    alone = []
    for name in names:
        term, variant = term_of(layer, name), type(layer.lora_variant.get(name)).__name__
        if dropout_rate(layer, name):
            raise Unsupported("LoRA dropout is on; call model.eval()")
        if name not in layer.lora_variant:
            alone.append(Adapters((term,)))
        elif variant == "DoraLinearVariant" and isinstance(layer.base_layer, QuantLinear):
            alone.append(Adapters((term,), _dora_scale(layer.base_layer, layer.lora_magnitude_vector[name], term)))
        else:
            raise Unsupported(f"an adapter is a {variant}, and only plain LoRA, or DoRA on a quantized layer, is fused")
    return combine(alone)


def combine(alone: Sequence[Adapters]) -> Adapters:
    """Joins single adapters into one set, in order. An empty entry keeps its index, with None as its term."""
    present = [each for each in alone if each.terms]
    if len(present) > 1 and any(each.output_scale is not None for each in present):
        raise Unsupported("a DoraLinearVariant is active beside another adapter")
    terms = tuple([each.terms[0] if each.terms else None for each in alone])
    return Adapters(terms, present[0].output_scale) if present else Adapters()


def adapted_linear(layer: Any, x: torch.Tensor, names: Sequence[str] | None) -> torch.Tensor:
    """Runs PEFT's layer around a `QuantLinear`. `names` gives each sequence of the batch its adapter."""
    base = layer.base_layer
    require_stock(base, "QuantLinear")
    if names is not None:
        require_nameable(layer, names, len(x), len(names))
    wanted = active_names(layer) if names is None or layer.disable_adapters else sorted(set(names))
    chosen = [name for name in wanted if name in layer.lora_A]
    if not chosen:
        return base(x)
    adapters, rows = fold(layer, chosen), x.reshape(-1, base.in_features)
    runs = [(index, range(len(rows))) for index in range(len(chosen))]
    if names is not None:
        runs, first = [], 0
        for name, run in itertools.groupby(names):
            end = first + len(rows) // len(names) * len(list(run))
            runs += [(chosen.index(name), range(first, end))] if name in chosen else []
            first = end
    product = linear(x, base.kernel_weight)
    lora.finish(product.view(-1, base.out_features), rows, adapters, runs, base.bias)
    return product


def dropout_rate(layer: Any, name: str) -> float:
    require_stock(dropout := layer.lora_dropout[name], "Identity", "Dropout")
    return getattr(dropout, "p", 0.0) if dropout.training else 0.0


def term_of(layer: Any, name: str) -> Term:
    down, up, base = layer.lora_A[name], layer.lora_B[name], layer.base_layer
    for factor in (down, up):
        require_stock(factor, "Linear" if type(factor) is torch.nn.Linear else "torch.nn.Linear")
    a, b, bias, scale = down.weight, up.weight, up.bias, layer.scaling[name]
    expected: list[tuple[Any, Any]] = [(a, (len(a), base.in_features)), (b, (base.out_features, len(a)))]
    expected += [] if bias is None else [(bias, (base.out_features,))]
    device = next(base.parameters()).device
    if a.dtype not in DTYPES or down.bias is not None or not isinstance(scale, int | float):
        raise Unsupported(f"the adapter {name!r} is {a.dtype}, or has an unusual bias or scale")
    for tensor, shape in expected:
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, a.dtype, device):
            raise Unsupported(f"a tensor of the adapter {name!r} differs from its layer in shape, dtype or device")
    # Weighted and SVD merges of adapters leave views, which PEFT computes with just as well once they are dense.
    for tensor, _ in expected:
        if not tensor.is_contiguous() or (tensor is a and not library.is_aligned(a)):
            with torch.inference_mode(False):
                tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    return Term(a, b, bias, scale)


def _dora_scale(base: QuantLinear, magnitude: Any, term: Term) -> torch.Tensor:
    """Returns DoRA's scale for each output. It is cached by a checksum, since a write to `.data` leaves no trace."""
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
