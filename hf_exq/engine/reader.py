"""Turns transformers' modules into parts, or says why one of them cannot be stood in for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hf_exq.engine.parts import Attention, GatedMlp
from hf_exq.engine.projection import Projection
from hf_exq.nn.linear import QuantLinear, change_stamp
from hf_exq.nn.lora import base_of, in_use, is_lora_layer
from hf_exq.nn.stock import NOT_ON_ONE_DEVICE, Unsupported, require_stock, runs_liger
from hf_exq.ops.attention import MAX_HEAD_SIZE, QUERY_TILE, Heads
from hf_exq.ops.checks import check_weight
from hf_exq.ops.matmul import Part, dense_weight, shared_format
from hf_exq.ops.rowwise import Norm

ATTENTION_IMPLEMENTATIONS = ("sdpa", "eager", "flex_attention")

_compared_orders = WeakIdKeyDictionary()


class Reader:
    """`family` is how the names of the model's classes start."""

    def __init__(self, family: str, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.family, self.config, self.dtype, self.device = family, config, dtype, device
        self.lora_layers: list[Any] = []  # for each linear that was read, PEFT's layer around it, or None

    def vector(self, tensor: torch.Tensor, size: int, what: str) -> torch.Tensor:
        return self._tensor(tensor, (size,), what)

    def _tensor(self, tensor: torch.Tensor, shape: tuple[int, ...], what: str) -> torch.Tensor:
        if type(tensor) is not torch.nn.Parameter:
            raise Unsupported(f"a {what} is a {type(tensor).__name__}, not a Parameter")
        if (tensor.dtype, tensor.device) != (self.dtype, self.device):
            raise Unsupported(f"a {what} is {tensor.dtype} on {tensor.device} in a {self.dtype} model on {self.device}")
        if tensor.shape != shape or not tensor.is_contiguous() or tensor.data_ptr() % 16:
            raise Unsupported(f"a {what} is not an aligned tensor of shape {shape}")
        return tensor

    def norm(self, module: Any, size: int | None = None) -> Norm:
        module = in_use(module)
        require_stock(module, f"{self.family}RMSNorm", liger="LigerRMSNorm")
        if runs_liger(module, "LigerRMSNorm") and module.offset:
            raise Unsupported("a LigerRMSNorm has an offset")
        return Norm(self.vector(module.weight, size or self.config.hidden_size, "norm"), module.variance_epsilon)

    def projection(self, modules: Sequence[Any], inputs: int, widths: Sequence[int]) -> Projection:
        if inputs % 8 or any(width % 8 for width in widths):
            raise Unsupported("a hidden or MLP size is no multiple of 8")
        first_linear = len(self.lora_layers)
        parts = tuple(self._part(module, inputs, width) for module, width in zip(modules, widths, strict=True))
        first = parts[0].weight
        together = all(
            shared_format(weight.layout) == shared_format(first.layout) and _same_order(weight.order, first.order)
            for weight, *_ in parts[1:]
        )
        return Projection(parts, first_linear, together)

    def _part(self, module: Any, inputs: int, outputs: int) -> Part:
        self.lora_layers.append(module if is_lora_layer(module) else None)
        layer = base_of(module) if is_lora_layer(module) else in_use(module)
        require_stock(layer, "Linear" if type(layer) is torch.nn.Linear else "QuantLinear")  # PEFT has Linears too
        if isinstance(layer, QuantLinear):
            weight = layer.kernel_weight
            if weight.records.device != self.device:
                raise Unsupported(NOT_ON_ONE_DEVICE)
            if weight.layout[:2] != (inputs, outputs):
                raise Unsupported("a linear's size differs from the model's config")
            check_weight(weight)
        else:
            weight = dense_weight(self._tensor(layer.weight, (outputs, inputs), "dense weight"))
        return Part(weight, None if layer.bias is None else self.vector(layer.bias, outputs, "bias"))

    def _require_attention(self, module: Any) -> None:
        require_stock(module, f"{self.family}Attention")
        if module.config is not self.config:
            raise Unsupported("an attention layer has another config than the model")

    def window_by_layer_type(self, module: Any) -> int | None:
        """Masks follow the config, and FlashAttention the module."""
        self._require_attention(module)
        slides = self.config.layer_types[module.layer_idx] == "sliding_attention"
        if module.sliding_window != (self.config.sliding_window if slides else None):
            raise Unsupported("an attention layer has another window than the config gives it")
        return module.sliding_window

    def attention(self, module: Any, window: int | None = None, head_norms: bool = False) -> Attention:
        """From `q_proj`, `k_proj`, `v_proj` and `o_proj`, and with `head_norms` from `q_norm` and `k_norm`."""
        self._require_attention(module)
        config, size = self.config, module.head_dim
        implementation = config._attn_implementation or "eager"
        if not (implementation in ATTENTION_IMPLEMENTATIONS or "flash" in implementation) or "paged" in implementation:
            raise Unsupported(f"attn_implementation is {implementation!r}")
        if module.training and module.attention_dropout:
            raise Unsupported("attention dropout is on; call model.eval()")
        if not module.is_causal:
            raise Unsupported("attention is not causal")
        heads = Heads(config.num_attention_heads, config.num_key_value_heads, size, module.scaling, window)
        if size % 16 or size > MAX_HEAD_SIZE:
            raise Unsupported(f"heads have size {size}, and only multiples of 16 up to {MAX_HEAD_SIZE} are fused")
        if heads.group > QUERY_TILE:
            raise Unsupported(f"more than {QUERY_TILE} query heads share a kv head")
        if head_norms:
            query, key = self.norm(module.q_norm, size), self.norm(module.k_norm, size)
            heads = heads._replace(query_norm=query.weight, key_norm=key.weight, norm_eps=query.eps)
        hidden, queries, keys = config.hidden_size, heads.query_heads * size, heads.kv_heads * size
        qkv = self.projection([module.q_proj, module.k_proj, module.v_proj], hidden, [queries, keys, keys])
        return Attention(qkv, heads, self.projection([module.o_proj], queries, [hidden]))

    def gated_mlp(self, module: Any) -> GatedMlp:
        require_stock(module, f"{self.family}MLP", liger="LigerSwiGLUMLP")
        if not runs_liger(module, "LigerSwiGLUMLP"):
            require_stock(module.act_fn, "SiLUActivation", "SiLU")
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        gate_up = self.projection([module.gate_proj, module.up_proj], hidden, [inner, inner])
        return GatedMlp(gate_up, self.projection([module.down_proj], inner, [hidden]))


def _same_order(order: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    """Remembered until either changes, since comparing waits for the device."""
    if order is None or other is None:
        return order is other
    state = (change_stamp(order), change_stamp(other))
    known_state, same = _compared_orders.get(order, (None, False))
    if known_state != state:
        same = torch.equal(order[0], other[0])
        _compared_orders[order] = state, same
    return same
