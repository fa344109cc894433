"""A whole model as the fused step sees it."""

from typing import Any, NamedTuple

import torch

from hf_exq.engine.layer import FusedLayer, family_of, norm_of, require_kernel_dtype
from hf_exq.engine.projection import Batch
from hf_exq.nn.stock import NOT_ON_ONE_DEVICE, Unsupported, require_stock
from hf_exq.ops import library
from hf_exq.ops.layout import Layout
from hf_exq.ops.rowwise import Norm


class Decoder(NamedTuple):
    """The embedding and the head stay modules, called outside the graph, so they may be anything."""

    kernels: library.Library
    embedding: Any
    rotary: Any
    layers: tuple[FusedLayer, ...]
    norm: Norm
    head: Any

    @classmethod
    def of(cls, model: Any, sequences: int) -> "Decoder":
        family = family_of(model.config)
        require_stock(model, f"{family}ForCausalLM")
        body = model.model
        require_stock(body, f"{family}Model")
        require_stock(body.rotary_emb, f"{family}RotaryEmbedding")
        first_weight = next(body.layers[0].input_layernorm.parameters())
        batch = Batch(sequences, first_weight.dtype, first_weight.device)
        kernels = library.find(batch.device)
        if kernels is None:
            raise Unsupported(NOT_ON_ONE_DEVICE)
        require_kernel_dtype(kernels, batch.dtype)
        modules = list(body.layers)[: model.config.num_hidden_layers]
        for index, module in enumerate(modules):
            require_stock(module, f"{family}DecoderLayer")
            if module.self_attn.layer_idx != index:
                raise Unsupported("the model's layers were removed, repeated or reordered")
            if module.training and module.gradient_checkpointing:
                raise Unsupported("gradient checkpointing is on; call model.eval()")
        layers = tuple(FusedLayer.of(module, batch) for module in modules)
        if body.rotary_emb.inv_freq.shape != (layers[0].heads.size // 2,):
            raise Unsupported("the rotary embedding does not cover whole heads")
        norm = norm_of(body.norm, family, model.config.hidden_size, batch)
        return cls(kernels, body.embed_tokens, body.rotary_emb, layers, norm, model.lm_head)

    def pin(self) -> tuple[Any, list[torch.UntypedStorage]]:
        """Everything that a graph bakes in, to compare; and the memory it reads, to keep alive while it runs."""
        storages: list[torch.UntypedStorage] = []
        return _describe((self.layers, self.norm, self.rotary.attention_scaling), storages), storages


def _describe(value: Any, storages: list[torch.UntypedStorage]) -> Any:
    if isinstance(value, Layout):
        return value
    if isinstance(value, tuple):
        return tuple([_describe(item, storages) for item in value])
    if isinstance(value, torch.Tensor):
        storages.append(value.untyped_storage())
        return value.data_ptr(), value.dtype, value.shape
    return value
