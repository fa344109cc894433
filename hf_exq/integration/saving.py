"""A quantized model's state as the tensors and settings of a standard checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import align_module_device

from hf_exq.formats import export
from hf_exq.formats.module import Origin
from hf_exq.formats.packed import PackedWeight
from hf_exq.formats.writers import DoesNotFit, Layers, Writer, choose_writer
from hf_exq.integration.state_fit import check_places
from hf_exq.loading.names import saved_names
from hf_exq.loading.selection import is_plain_linear
from hf_exq.log import warn_once
from hf_exq.nn.activation import scaled_inputs
from hf_exq.nn.linear import QuantLinear
from hf_exq.nn.state import LAYOUT_KEY, stored_weight
from hf_exq.ops.layout import from_kernel


def _packed_weight(name: str, layer: QuantLinear, state: Mapping[str, torch.Tensor]) -> PackedWeight:
    weight = stored_weight(state, f"{name}.", layer.kernel_weight) or layer.kernel_weight
    if weight.records.is_meta:  # offloaded
        with align_module_device(layer):
            return from_kernel(layer.kernel_weight)
    return from_kernel(weight)


def _writer(model: Any, layers: Layers, format: str | None) -> Writer:
    """Other programs look for scaled activations only in AWQ."""
    if not scaled_inputs(model) or format == "awq":
        return choose_writer(layers, format)
    if format:
        raise DoesNotFit(f"Only AWQ holds the scales of this model's activations, so it cannot be saved as {format}.")
    try:
        return choose_writer(layers, "awq")
    except DoesNotFit:
        warn_once(
            "AWQ cannot hold this model's mix of layers, so it is saved as GPTQ with AWQ's activation scales. "
            "Other programs ignore those: load it only with hf-exq."
        )
        return choose_writer(layers)


def standard_checkpoint(
    model: Any,
    state: Mapping[str, torch.Tensor],
    transforms: list[Any],
    origins: Mapping[str, Origin],
    format: str | None,
    kept: Mapping[str, torch.Tensor],
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """`state` with standard tensors in place of the kernels' layout, and the `quantization_config` for them.

    `kept` are dense tensors of the source that the model has no place for.
    """
    linears = {
        name: each for name, each in model.named_modules() if isinstance(each, QuantLinear) or is_plain_linear(each)
    }
    layers = {
        name: each for name, each in linears.items() if isinstance(each, QuantLinear) and f"{name}.qweight" in state
    }
    saved = saved_names(linears, transforms)
    head = model.get_output_embeddings()
    # The version depends on every layer's zero points. Unpacking twice keeps one layer in memory, not all.
    summaries = Layers(
        {saved[name]: export.summarize(_packed_weight(name, layer, state)) for name, layer in layers.items()},
        dense=[saved[name] for name in linears if name not in layers]
        + [name.removesuffix(".weight") for name, tensor in kept.items() if tensor.ndim > 1],
        head=next((saved[name] for name, module in linears.items() if module is head), "lm_head"),
        origins={saved[name]: origin for name, origin in origins.items() if name in saved},
        dtype=model.dtype,
    )
    writer = _writer(model, summaries, format)
    check_places(model, state)
    tensors = {**state, **kept}
    for name in linears:
        tensors.pop(f"{name}.{LAYOUT_KEY}", None)
    for name, layer in layers.items():
        del tensors[f"{name}.qweight"]
        tensors.pop(f"{name}.order", None)
        written = writer.write(saved[name], _packed_weight(name, layer, state))
        tensors |= {f"{name}.{suffix}": tensor.cpu() for suffix, tensor in written.items()}
    return tensors, writer.settings
