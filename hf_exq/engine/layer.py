"""A decoder layer as four matmuls with everything else fused around them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hf_exq.engine.projection import Batch, Projection, require_vector
from hf_exq.nn.lora import in_use
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops.attention import Heads
from hf_exq.ops.library import Library
from hf_exq.ops.queue import Queue
from hf_exq.ops.rowwise import Norm

# Model types, and the start of their classes' names.
FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
ATTENTION_IMPLEMENTATIONS = ("sdpa", "eager", "flex_attention")
MAX_HEAD_SIZE = 128


class FusedLayer(NamedTuple):
    """It holds the module's own tensors, and is made anew for each call, so it never outlives a change to them."""

    attention_norm: Norm
    qkv: Projection
    heads: Heads
    output: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection

    @classmethod
    def of(cls, layer: Any, batch: Batch) -> "FusedLayer":
        attention, mlp = layer.self_attn, layer.mlp
        config = attention.config
        family = family_of(config)
        require_stock(attention, f"{family}Attention")
        require_stock(mlp, f"{family}MLP")
        require_stock(mlp.act_fn, "SiLUActivation", "SiLU")
        implementation = config._attn_implementation or "eager"
        if not (implementation in ATTENTION_IMPLEMENTATIONS or "flash" in implementation) or "paged" in implementation:
            raise Unsupported(f"attn_implementation is {implementation!r}")
        if attention.training and attention.attention_dropout:
            raise Unsupported("attention dropout is on; call model.eval()")
        hidden, inner, size = config.hidden_size, config.intermediate_size, attention.head_dim
        if hidden % 8 or inner % 8 or size % 8 or size > MAX_HEAD_SIZE:
            raise Unsupported(f"a hidden, MLP or head size is no multiple of 8, or heads exceed {MAX_HEAD_SIZE}")

        window = config.sliding_window if family == "Mistral" else getattr(attention, "sliding_window", None)
        heads = Heads(config.num_attention_heads, config.num_key_value_heads, size, attention.scaling, window)
        if family == "Qwen3":
            query, key = (norm_of(norm, family, size, batch) for norm in (attention.q_norm, attention.k_norm))
            heads = heads._replace(query_norm=query.weight, key_norm=key.weight, norm_eps=query.eps)
        queries, keys = heads.query_heads * size, heads.kv_heads * size
        return cls(
            norm_of(layer.input_layernorm, family, hidden, batch),
            Projection.of([attention.q_proj, attention.k_proj, attention.v_proj], hidden, [queries, keys, keys], batch),
            heads,
            Projection.of([attention.o_proj], queries, [hidden], batch),
            norm_of(layer.post_attention_layernorm, family, hidden, batch),
            Projection.of([mlp.gate_proj, mlp.up_proj], hidden, [inner, inner], batch),
            Projection.of([mlp.down_proj], inner, [hidden], batch),
        )

    def run(self, queue: Queue, hidden: torch.Tensor, attend: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """`hidden` is [rows, size]. `attend` takes the qkv projection to the attention's output."""
        attended = attend(self.qkv.run(queue, hidden, "qkv", self.attention_norm))
        hidden = self.output.run(queue, attended, "after attention", residual=hidden)
        del attended
        gated = self.gate_up.run(queue, hidden, "gated", self.mlp_norm, gated=True)
        return self.down.run(queue, gated, "after mlp", residual=hidden)


def family_of(config: Any) -> str:
    if config.model_type not in FAMILIES:
        raise Unsupported(f"only {', '.join(FAMILIES)} are fused, and this model is {config.model_type}")
    return FAMILIES[config.model_type]


def norm_of(module: Any, family: str, size: int, batch: Batch) -> Norm:
    module = in_use(module)
    require_stock(module, f"{family}RMSNorm")
    return Norm(require_vector(module.weight, size, batch, "norm"), module.variance_epsilon)


def require_kernel_dtype(kernels: Library, dtype: torch.dtype) -> None:
    device_type = kernels.device.type
    if dtype not in kernels.dtypes:
        raise Unsupported(f"the model is {dtype}; load it with dtype={kernels.dtypes[-1]}")
    if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) != dtype:
        raise Unsupported("autocast is on, to another dtype than the model's")
