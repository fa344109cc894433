"""The quantized embedding, and its tie to a quantized head."""

import functools
from typing import Any

import torch
from torch import nn

from hf_exq.nn.linear import PackedMatrix
from hf_exq.ops.layout import KernelWeight
from hf_exq.ops.linear.embedding import embedding


@functools.cache
def _rounded(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(value, dtype=dtype, device="cpu").item()


class QuantEmbedding(nn.Embedding, PackedMatrix):
    """An embedding with a frozen, packed weight. A token is one of the weight's outputs, as it is in a head.

    `stock_class` is what it stands in for. With a `scale`, it multiplies its rows, as Gemma's embeddings do.
    """

    def __init__(
        self, weight: KernelWeight, dtype: torch.dtype, padding_idx: int | None = None, scale: float | None = None,
        stock_class: type[Any] = nn.Embedding,
    ) -> None:  # fmt: skip
        nn.Module.__init__(self)  # nn.Embedding's constructor would allocate a dense weight.
        self.embedding_dim, self.num_embeddings = weight.layout[:2]
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, None, 2.0
        self.scale_grad_by_freq = self.sparse = False
        self.scale, self.stock_class, self.compute_dtype = scale, stock_class, dtype
        self.set_kernel_weight(weight)

    @property
    def embed_scale(self) -> float | None:
        """The scale, rounded to the model's dtype as transformers rounds it. PEFT looks for this name."""
        return None if self.scale is None else _rounded(self.scale, self.compute_dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = embedding(input, self.kernel_weight, self.compute_dtype)
        if self.scale is None:
            return rows
        return rows.mul_(rows.new_full((), self.scale) if torch.compiler.is_compiling() else self.embed_scale or 0)

    def to_dense(self, dtype: torch.dtype | None = None) -> nn.Embedding:
        weight = self.dequantize(dtype)
        scaling = {} if self.scale is None else {"embed_scale": self.scale}
        with torch.device("meta"):
            dense = self.stock_class(self.num_embeddings, self.embedding_dim, self.padding_idx, **scaling)
        dense.weight = nn.Parameter(weight)
        if scaling:
            dense.embed_scale = weight.new_full((), self.embed_scale or 0)
        dense._forward_hooks.update(self._forward_hooks)  # Gradient checkpointing needs the hook that it put here.
        dense._forward_hooks_with_kwargs.update(self._forward_hooks_with_kwargs)
        return dense.train(self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._format_repr()}"


def can_pack(module: nn.Module) -> bool:
    """Whether a `QuantEmbedding` can do all that this module does."""
    kind = type(module)
    is_scaled = kind.__name__.endswith("ScaledWordEmbedding") and kind.__module__.startswith("transformers.")
    is_known = kind is nn.Embedding or (is_scaled and hasattr(module, "scalar_embed_scale"))
    return is_known and module.max_norm is None


def stand_in(module: Any, weight: KernelWeight) -> QuantEmbedding:
    """Returns the embedding that replaces a module for which `can_pack` holds. Either may be on the meta device."""
    scale = getattr(module, "scalar_embed_scale", None)
    return QuantEmbedding(weight, module.weight.dtype, module.padding_idx, scale, type(module)).train(module.training)


def tie_packed(model: Any, head: str, embedding: str) -> None:
    """Makes the named head share the named embedding's packed tensors, and tells transformers that it does."""
    model.get_submodule(head).weight = model.get_submodule(embedding).weight
    model.all_tied_weights_keys.pop(f"{head}.weight", None)
    model.all_tied_weights_keys[f"{head}.qweight"] = f"{embedding}.qweight"


def has_packed_tie(model: Any) -> bool:
    """Whether the model's head is tied to a packed embedding. Offloading hides that from the tensors' identity."""
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return False
    packed = [each for each in model.modules() if isinstance(each, QuantEmbedding)]
    return (
        bool(packed)
        and model.get_output_embeddings() is not None
        and any(each in packed for each in model.get_input_embeddings().modules())
    )


def record_tie(model: Any, is_tied: bool) -> None:
    """Tells transformers whether the head is tied to the embedding, after either was replaced."""
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
