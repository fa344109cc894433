"""Let an adapter bring its own copy of a base layer, as it would on the dense model.

PEFT saves a targeted or resized head whole, and loads it by writing to the weight, which a quantized layer does not
have. Trainable tokens write to it too. Such a layer is made dense first. A head that was tied to the embedding before
it was quantized is tied again, as the adapter then changes both at once. So is one that shares a packed embedding.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import align_module_device, has_offloaded_params
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn

from hf_exq.formats.index import index_tensors
from hf_exq.loading.offloading import execution_device
from hf_exq.log import warn_once
from hf_exq.nn.adapter_fit import PREFIX, base_model_of, is_conv1d
from hf_exq.nn.embedding import QuantEmbedding, has_packed_tie, record_tie
from hf_exq.nn.linear import PackedMatrix
from hf_exq.nn.lora import innermost
from hf_exq.nn.sharded import is_sharded, refuse_when_sharded
from hf_exq.patches.adapters.saved_modules import orient_conv1d_copies
from hf_exq.patching import Patcher


def _dense(layer: PackedMatrix) -> Any:
    """Returns a frozen dense copy of the layer, on the device where it runs, even if it is offloaded."""
    if is_sharded(layer):
        refuse_when_sharded("an adapter with its own copy of a quantized layer", "Merge it first, with `hf-exq merge`.")
    with align_module_device(layer):
        dense = layer.to_dense()
    dense.weight.requires_grad_(False)
    if getattr(dense, "bias", None) is not None:
        dense.bias.requires_grad_(layer.bias.requires_grad)
    if hook := getattr(layer, "_hf_hook", None):
        add_hook_to_module(dense, AlignDevicesHook(execution_device(layer), io_same_device=hook.io_same_device))
    return dense


def _name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def _formerly_tied(model: Any) -> tuple[Any, Any] | None:
    """Returns the embedding and the head, if the checkpoint ties them and they are, or were, quantized."""
    if not (getattr(model, "exq_head_was_tied", False) or has_packed_tie(model)):
        return None
    return innermost(model.get_input_embeddings()), innermost(model.get_output_embeddings())


def _set_tied(model: Any, embedding: Any, head: Any, is_tied: bool) -> None:
    head.weight = embedding.weight if is_tied else nn.Parameter(embedding.weight.detach().clone(), False)
    record_tie(model, is_tied)


def _share_dense_weight(embedding: Any, head: Any) -> bool:
    return head.weight is embedding.weight and not isinstance(head, PackedMatrix)


def tie_head_again(model: Any) -> None:
    if not (pair := _formerly_tied(model)) or _share_dense_weight(*pair):
        return
    embedding, head = pair
    if embedding.weight.is_meta or embedding.weight.device != execution_device(head):
        raise ValueError(
            "The adapter changes the embedding and the head that is tied to it, which are offloaded or on two devices. "
            "Put both on one GPU in the device_map, or load the model without quantize_head if it has that."
        )
    if isinstance(embedding, PackedMatrix):
        model.set_submodule(_name_of(model, embedding), embedding := _dense(embedding))
        model.exq_head_was_tied = True
    if isinstance(head, PackedMatrix):
        model.set_submodule(_name_of(model, head), head := _dense(head))
    _set_tied(model, embedding, head, True)
    warn_once("the adapter changes the embedding, so the head is tied to that again and is no longer quantized.")


def needs_tie(model: Any, config: Any, weights: Path | None) -> bool:
    """Whether PEFT would carry this adapter's change to the embedding over to the head, were they still tied.

    The adapter's file of `weights`, if there is one, may show that it was trained with the two apart.
    """
    has_tokens = bool(getattr(config, "trainable_token_indices", None)) or hasattr(config, "token_indices")
    if not (has_tokens or getattr(config, "ensure_weight_tying", False)) or not _formerly_tied(model):
        return False
    if weights is None:
        return True
    head = _name_of(model, model.get_output_embeddings())
    keys = [key.removeprefix(PREFIX) for key in index_tensors([weights])]
    return f"{head}.weight" not in keys if has_tokens else any(key.startswith(f"{head}.") for key in keys)


def _follow_tie(model: Any, state: Mapping[str, torch.Tensor]) -> None:
    base = base_model_of(model)
    if not (pair := _formerly_tied(base)):
        return
    embedding, head = pair
    for_embedding, for_head = (state.get(f"{_name_of(model, each)}.weight") for each in pair)
    if for_embedding is not None and for_head is not None and not torch.equal(for_embedding, for_head):
        if _share_dense_weight(embedding, head):  # The adapter was trained with the two apart.
            _set_tied(base, embedding, head, False)
        record_tie(base, False)
    elif _differs(head, for_head) or _differs(embedding, for_embedding):
        tie_head_again(base)


def _differs(layer: Any, weight: torch.Tensor | None) -> bool:
    if weight is None:
        return False
    if isinstance(layer, QuantEmbedding):  # It is about to be replaced, whatever the values.
        return True
    with align_module_device(layer):
        return not torch.equal(weight.to(layer.weight), layer.weight)


def _drop_offloaded(model: Any, state: dict[str, torch.Tensor]) -> None:
    """Drops the adapter's copies of offloaded base tensors. Raises if one differs, as the change would be lost."""
    for name, module in model.named_modules():
        for tensor in module._parameters if has_offloaded_params(module) else ():
            if (key := f"{name}.{tensor}") in state:
                own = module._hf_hook.weights_map[tensor]
                if not torch.equal(state.pop(key).to(own), own):
                    raise ValueError(
                        f"The adapter replaces {key}, which is offloaded. "
                        "Keep that module on the GPU, in the device_map."
                    )


def prepare_base_layers(model: Any, state: dict[str, torch.Tensor]) -> None:
    """Readies the model for the base tensors in `state`, which uses the model's names and is changed in place."""
    _follow_tie(model, state)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, PackedMatrix) and f"{name}.weight" in state and not is_conv1d(model, name):
            model.set_submodule(name, _dense(layer))
            warn_once(f"the adapter has its own {name.removeprefix(PREFIX)}, which replaces the quantized one.")
    orient_conv1d_copies(model, state)
    _drop_offloaded(model, state)


def install(patch: Patcher) -> None:
    stock = TrainableTokensLayer.update_layer

    @functools.wraps(stock)
    def update_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.base_layer, PackedMatrix):
            self.base_layer = _dense(self.base_layer)
        return stock(self, *args, **kwargs)

    patch(TrainableTokensLayer, "update_layer", update_layer)
