"""Convert a quantized model's state to the tensors and settings of a standard checkpoint."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device
from torch import nn
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS
from transformers.pytorch_utils import Conv1D

from hf_exq.formats.errors import DoesNotFit
from hf_exq.formats.module import Origin
from hf_exq.formats.packed import PackedWeight
from hf_exq.formats.writers import gptq_awq
from hf_exq.formats.writers.choice import Layers, Writer, choose_writer
from hf_exq.formats.writers.fused_modules import is_experts
from hf_exq.formats.writers.schemes import as_integers
from hf_exq.loading.names import saved_names
from hf_exq.log import warn_once
from hf_exq.nn.activation import scaled_inputs
from hf_exq.nn.embedding import QuantEmbedding
from hf_exq.nn.linear import PackedLayer, QuantLinear
from hf_exq.nn.state import remove_packed
from hf_exq.ops.layout import KernelWeight, from_kernel
from hf_exq.saving.state_fit import check_same_layers

Tensors = dict[str, torch.Tensor]


class SourceFormat(NamedTuple):
    """How the model's layers were stored in the checkpoint that it came from."""

    format: str | None  # the quantization format, such as "awq"
    transforms: list[Any]
    transposed: Collection[str]
    origins: Mapping[str, Origin]


class StandardCheckpoint(NamedTuple):
    tensors: Tensors
    settings: dict[str, Any] | None  # None if no layer is packed
    vllm_obstacle: str | None = None  # why vLLM refuses the checkpoint, if it does


def _packed_layers(model: Any, state: Tensors) -> dict[str, QuantLinear]:
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, QuantLinear) and f"{name}.qweight" in state}


def weight_to_save(name: str, layer: PackedLayer, state: Tensors) -> KernelWeight:
    """Returns the layer's weight in `state`, which is read in if it is offloaded."""
    weight = layer.stored_weight(state, f"{name}.") or layer.kernel_weight
    return layer.resident_weight() if weight.records.is_meta else weight


def _packed_weight(name: str, layer: PackedLayer, state: Tensors) -> PackedWeight:
    return as_integers(from_kernel(weight_to_save(name, layer, state)))


def _dense_modules(model: Any, state: Tensors) -> list[str]:
    """Names the dense modules that a reader could take for quantized: linear layers, routers and stacked experts."""
    embeddings = {name for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, nn.Embedding)}
    names = []
    for key, tensor in state.items():
        name, _, suffix = key.rpartition(".")
        is_matrix = suffix == "weight" and tensor.ndim == 2 and name not in embeddings
        if is_matrix or (tensor.ndim == 3 and is_experts(name)):
            names.append(name)
    return list(dict.fromkeys(names))


def _layers(model: Any, state: Tensors, loaded: SourceFormat) -> Layers:
    packed, dense = _packed_layers(model, state), _dense_modules(model, state)
    saved = saved_names([*packed, *dense], loaded.transforms)
    head = model.get_output_embeddings()
    # For these model types, transformers expects AWQ to come with activation scales.
    suits_awq = model.config.model_type not in AWQ_SCALES_MAPPINGS and loaded.format != "compressed-tensors"
    return Layers(
        # The settings depend on every layer's zero points. Unpacking twice keeps one layer in memory, not all.
        {saved[name]: gptq_awq.summarize(_packed_weight(name, layer, state)) for name, layer in packed.items()},
        dense=[saved[name] for name in dense],
        head=next((saved[name] for name, each in model.named_modules() if each is head and name in saved), "lm_head"),
        origins={saved[name]: origin for name, origin in loaded.origins.items() if name in saved},
        dtype=model.dtype,
        names_in_model={stored: name for name, stored in saved.items()},
        suits_awq=suits_awq or loaded.format == "awq",
    )


def resident(model: Any, key: str, state: Tensors) -> torch.Tensor:
    if not state[key].is_meta:
        return state[key]
    with align_module_device(model.get_submodule(key.rpartition(".")[0])):
        return model.get_parameter(key).detach().cpu()


def _fold_activation_scales(model: Any, state: Tensors, transposed: Collection[str]) -> None:
    """Folds AWQ's activation scales into the layers that read them, which become dense as no group can hold them."""
    for name, activation in scaled_inputs(model).items():
        layer, key = model.get_submodule(name), f"{activation}.scales"
        is_conv1d = name in transposed or isinstance(layer, Conv1D)
        if isinstance(layer, QuantLinear):
            weight = _packed_weight(name, layer, state).dequantize()
        else:
            weight = resident(model, f"{name}.weight", state).float()
            weight = weight.T if is_conv1d else weight
        weight = (weight / resident(model, key, state).to(weight)).to("cpu", model.dtype)
        remove_packed(state, f"{name}.")
        del state[key]
        state[f"{name}.weight"] = weight.T.contiguous() if is_conv1d else weight


def _expand(name: str, layer: PackedLayer, state: Tensors) -> torch.Tensor:
    values = from_kernel(weight_to_save(name, layer, state).to("cpu")).dequantize()
    remove_packed(state, f"{name}.")
    return state.setdefault(f"{name}.weight", values)


def _expand_embeddings(model: Any, state: Tensors) -> None:
    """Makes packed embeddings dense, and a head that is tied to one or is in GGUF's blocks. fp32 holds them exactly."""
    tied = None
    for name, layer in model.named_modules():
        if isinstance(layer, QuantEmbedding) and f"{name}.qweight" in state:
            values = _expand(name, layer, state)
            if layer is model.get_input_embeddings() and model.config.get_text_config().tie_word_embeddings:
                tied = values
    head = model.get_output_embeddings()
    for name, layer in _packed_layers(model, state).items():
        if layer is head and tied is not None:
            remove_packed(state, f"{name}.")
            state[f"{name}.weight"] = tied
        elif layer is head and layer.layout.traits.is_block:
            _expand(name, layer, state)


def _awq_with_scales(layers: Layers, format: str | None) -> Writer | None:
    """Returns an AWQ writer, since only that format has activation scales, or None if it cannot hold the layers."""
    if format not in (None, "awq"):
        raise DoesNotFit(f"Only AWQ holds the scales of this model's activations, so it cannot be saved as {format}.")
    try:
        return choose_writer(layers, "awq")._replace(vllm_obstacle="it does not apply AWQ's activation scales")
    except DoesNotFit:
        if format:
            raise
        return None


def standard_checkpoint(
    model: Any, state: Mapping[str, torch.Tensor], loaded: SourceFormat, format: str | None
) -> StandardCheckpoint:
    """Returns `state` with standard tensors in place of the kernels' layout, and their `quantization_config`."""
    tensors, writer = dict(state), None
    _expand_embeddings(model, tensors)
    layers = _layers(model, tensors, loaded)
    check_same_layers(model, state)
    if scaled_inputs(model) and not (layers.packed and (writer := _awq_with_scales(layers, format))):
        warn_once(
            "AWQ cannot hold this model's layers, so its activation scales are folded into the layers that read "
            "them. Those are saved dense, which takes more room."
        )
        _fold_activation_scales(model, tensors, loaded.transposed)
        layers = _layers(model, tensors, loaded)
    if not (layers.packed or format):
        return StandardCheckpoint(tensors, None)
    writer = writer or choose_writer(layers, format)
    saved = {name: stored for stored, name in layers.names_in_model.items()}
    for name, layer in _packed_layers(model, tensors).items():
        written = writer.write(saved[name], _packed_weight(name, layer, tensors))
        remove_packed(tensors, f"{name}.")
        tensors |= {f"{name}.{suffix}": tensor.cpu() for suffix, tensor in written.items()}
    obstacle = writer.vllm_obstacle
    if model.config.model_type == "gpt_oss" and any(".experts." in name for name in layers.packed):
        obstacle = "it reads the experts of gpt-oss only as stacks"
    return StandardCheckpoint(tensors, writer.settings, obstacle)
