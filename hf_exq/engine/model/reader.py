"""Reads transformers' modules into the engine's parts, or raises `Unsupported` with the reason."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hf_exq.engine.model.family import Family
from hf_exq.engine.model.parts import Attention, Block, FeedForward, GatedMlp, Mixer, Projection
from hf_exq.engine.model.rotary import NO_ROTATION, Rotary
from hf_exq.nn.activation import activation_of
from hf_exq.nn.linear import QuantLinear, change_stamp
from hf_exq.nn.lora import base_of, in_use, is_lora_layer
from hf_exq.nn.stock import NOT_ON_ONE_DEVICE, Unsupported, require_stock, runs_liger
from hf_exq.ops.attention.paged import MAX_HEAD_SIZE, PLAIN, Heads, Variant
from hf_exq.ops.launch import library
from hf_exq.ops.layout import TILE
from hf_exq.ops.linear.checks import check_weight
from hf_exq.ops.linear.matmul import Part, dense_weight, shared_format
from hf_exq.ops.rowwise import SILU, Activation, Norm

_compared_orders = WeakIdKeyDictionary()


class Reader:
    """Reads one model's layers, in order, and checks each module and tensor on the way."""

    def __init__(self, family: Family, body: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.family, self.config, self.dtype, self.device = family, body.config, dtype, device
        if (rotary := getattr(body, family.member_name(body, "rotary_emb"), None)) is not None:
            require_stock(rotary, *family.named("RotaryEmbedding"))
        self.rotary = Rotary(rotary)
        self.linears: list[Any] = []  # the modules of the linears that were read
        self.lora_layers: list[Any] = []  # for each of those, PEFT's layer around it, or None
        self.index = 0  # the layer that is being read
        self._last_stored: dict[int | None, Attention] = {}  # for each window, the last layer with its own keys

    def blocks(self, layers: Any, partition_starts: Container[int] = ()) -> tuple[Block, ...]:
        """Describes every layer. Those in `partition_starts` may be on another device than the layer before."""
        blocks = []
        for index, layer in enumerate(list(layers)[: self.config.num_hidden_layers]):
            self.index = index
            if index in partition_starts:
                self.device, self._last_stored = next(layer.parameters()).device, {}
            require_stock(layer, *self.family.named("DecoderLayer"))
            blocks.append(self.family.describe(layer, self))
        if not any(block.heads for block in blocks):
            raise Unsupported("the model has no attention")
        return tuple(blocks)

    def block(self, layer: Any, mixer: Mixer, feed_forward: FeedForward | None = None) -> Block:
        """Returns a Llama-style block around that mixer."""
        norms = self.norm(layer.input_layernorm), self.norm(layer.post_attention_layernorm)
        return Block(norms[0], mixer, norms[1], feed_forward or self.gated_mlp(layer.mlp))

    def require_dtype(self, tensor: torch.Tensor, what: str, may_be_fp32: bool) -> None:
        if tensor.dtype not in (self.dtype, may_be_fp32 and torch.float32) or tensor.device != self.device:
            raise Unsupported(f"a {what} is {tensor.dtype} on {tensor.device} in a {self.dtype} model on {self.device}")

    def vector(self, tensor: torch.Tensor, size: int, what: str) -> torch.Tensor:
        return self.parameter(tensor, (size,), what)

    def exact(self, tensor: torch.Tensor, size: int, what: str) -> torch.Tensor:
        """Checks a vector that kernels read one value at a time, and which may therefore be fp32 or a buffer."""
        self.require_dtype(tensor, what, may_be_fp32=True)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.shape != (size,) or tensor.stride() != (1,):
            raise Unsupported(f"a {what} is not a plain tensor of {size} values")
        return tensor

    def parameter(self, tensor: torch.Tensor, shape: tuple[int, ...], what: str, may_be_fp32: bool = False) -> Any:
        if type(tensor) is not torch.nn.Parameter:
            raise Unsupported(f"a {what} is a {type(tensor).__name__}, not a Parameter")
        self.require_dtype(tensor, what, may_be_fp32)
        if tensor.shape != shape or not tensor.is_contiguous() or not library.is_aligned(tensor):
            raise Unsupported(f"a {what} is not an aligned tensor of shape {shape}")
        return tensor

    def eps(self, norm: Any, has_weight: bool = True, role: str = "RMSNorm") -> float:
        require_stock(norm, *self.family.named(role), liger="LigerRMSNorm")
        if runs_liger(norm, "LigerRMSNorm") and norm.offset != self.family.norm_offset:
            raise Unsupported("a LigerRMSNorm has another offset than the model's norms")
        if getattr(norm, "with_scale", True) != has_weight:
            raise Unsupported("a norm's weight was added or removed")
        return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps

    def norm(self, module: Any, size: int | None = None, role: str = "RMSNorm", offset: int | None = None) -> Norm:
        """`role` and `offset` are for a family with two kinds of norms."""
        module = in_use(module)
        eps, offset = self.eps(module, role=role), self.family.norm_offset if offset is None else offset
        return Norm(self.vector(module.weight, size or self.config.hidden_size, "norm"), eps, offset)

    def projection(self, modules: Sequence[Any], inputs: int, widths: Sequence[int], step: int = 8) -> Projection:
        """Reads linears with one input. Widths must be multiples of `step`, as most kernels need aligned rows."""
        if inputs % 8 or any(width % step for width in widths):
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
        self.linears.append(module)
        self.lora_layers.append(module if is_lora_layer(module) else None)
        layer = base_of(module) if is_lora_layer(module) else in_use(module)
        require_stock(layer, "Linear" if type(layer) is torch.nn.Linear else "QuantLinear")  # PEFT has a Linear too.
        if isinstance(layer, QuantLinear):
            weight = layer.kernel_weight
            if weight.records.device != self.device:
                raise Unsupported(NOT_ON_ONE_DEVICE)
            if weight.layout[:2] != (inputs, outputs):
                raise Unsupported("a linear's size differs from the model's config")
            check_weight(weight)
        else:
            weight = dense_weight(self.parameter(layer.weight, (outputs, inputs), "dense weight"))
        return Part(weight, None if layer.bias is None else self.vector(layer.bias, outputs, "bias"))

    def require_mixer(self, module: Any, role: str) -> None:
        require_stock(module, *self.family.named(role))
        if getattr(module, "config", self.config) is not self.config:
            raise Unsupported("an attention layer has another config than the model")
        if module.layer_idx != self.index:
            raise Unsupported("the model's layers were removed, repeated or reordered")

    def window_by_layer_type(self, module: Any) -> int | None:
        """Returns the layer's window. Masks follow the config and FlashAttention the module, so they must agree."""
        self.require_mixer(module, "Attention")
        slides = self.config.layer_types[module.layer_idx] == "sliding_attention"
        if (window := getattr(module, "sliding_window", None)) != (self.config.sliding_window if slides else None):
            raise Unsupported("an attention layer has another window than the config gives it")
        return window

    def attention(
        self,
        module: Any,
        window: int | None = None,
        *,
        head_norms: bool = False,
        whole_norms: bool = False,
        rotates: bool = True,
        partial_rope: bool = False,
        variant: Variant = PLAIN,
        is_shared: bool = False,
    ) -> Attention:
        """Reads `qkv_proj`, or `q_proj`, `k_proj` and `v_proj`, and then `o_proj`. `k_proj` replaces a missing
        `v_proj`.

        Both kinds of norm are read from `q_norm` and `k_norm`. If it `is_shared`, later layers reuse its keys and
        values.
        """
        heads = self._with_rope(self._heads(module, window, variant), rotates, partial_rope)
        heads = self._with_norms(module, heads) if head_norms else heads
        hidden, queries, keys = self.config.hidden_size, heads.query_width, heads.kv_heads * heads.size
        if variant.shares_kv:
            source = self._last_stored.get(window)
            if source is None or not source.is_shared or source.heads[:3] != heads[:3]:
                raise Unsupported("a layer shares the keys and values of another than the last of its type and device")
            qkv = self.projection([module.q_proj], hidden, [queries])
        elif hasattr(module, "qkv_proj"):
            qkv = self.projection([module.qkv_proj], hidden, [queries + 2 * keys])
        else:
            values = module.k_proj if module.v_proj is None else module.v_proj
            qkv = self.projection([module.q_proj, module.k_proj, values], hidden, [queries, keys, keys])
        norms = (self.norm(module.q_norm, queries), self.norm(module.k_norm, keys)) if whole_norms else ()
        output = self.projection([self.family.member(module, "o_proj")], heads.query_heads * heads.size, [hidden])
        attention = Attention(qkv, heads, output, norms, is_shared)
        if not variant.shares_kv:
            self._last_stored[window] = attention
        return attention

    def _heads(self, module: Any, window: int | None, variant: Variant) -> Heads:
        self.require_mixer(module, "Attention")
        size = module.head_dim
        if module.training and getattr(module, "attention_dropout", 0):
            raise Unsupported("attention dropout is on; call model.eval()")
        if not module.is_causal:
            raise Unsupported("attention is not causal")
        if size % 16 or size > MAX_HEAD_SIZE:
            raise Unsupported(f"heads have size {size}, and only multiples of 16 up to {MAX_HEAD_SIZE} are fused")
        count = self.config.num_attention_heads
        heads = Heads(count, count // module.num_key_value_groups, size, module.scaling, window, variant=variant)
        if not heads.tile_tokens:
            raise Unsupported(f"{heads.group} query heads of size {size} share a kv head")
        return heads

    def _with_rope(self, heads: Heads, rotates: bool, partial: bool) -> Heads:
        types = getattr(self.config, "layer_types", None)
        table, pairs = self.rotary.table(NO_ROTATION if not rotates else types[self.index] if types else "")
        if rotates and 2 * pairs != heads.size:
            if not (partial and 0 < 2 * pairs < heads.size):
                raise Unsupported("the rotary embedding does not cover whole heads")
            heads = heads._replace(variant=heads.variant._replace(pairs=pairs))
        return heads._replace(rope=table, axes=self.rotary.axes(pairs))

    def _with_norms(self, module: Any, heads: Heads) -> Heads:
        variant = heads.variant._replace(norm_offset=self.family.norm_offset)
        query = key = self.norm(self.family.member(module, "q_norm"), heads.size)
        if not variant.shares_kv:
            key = self.norm(self.family.member(module, "k_norm"), heads.size)
            if key.eps != query.eps or (variant.normalises_values and self.eps(module.v_norm, False) != query.eps):
                raise Unsupported("the norms of an attention layer differ in their epsilon")
        return heads._replace(query_norm=query.weight, key_norm=key.weight, norm_eps=query.eps, variant=variant)

    def gated_mlp(self, module: Any) -> GatedMlp:
        """Reads `gate_up_proj`, or `gate_proj` and `up_proj`, and then `down_proj`."""
        require_stock(module, *self.family.named("MLP"), liger="LigerSwiGLUMLP")
        is_fused, hidden = hasattr(module, "gate_up_proj"), self.config.hidden_size
        inner = getattr(module, "intermediate_size", None) or self.config.intermediate_size
        if runs_liger(module, "LigerSwiGLUMLP"):
            activation = SILU
        else:
            activation = activation_of(module.activation_fn if is_fused else module.act_fn)
        if is_fused:
            return self.fused_mlp(module.gate_up_proj, module.down_proj, inner, activation)
        gate_up = self.projection([module.gate_proj, module.up_proj], hidden, [inner, inner])
        return GatedMlp(gate_up, self.projection([module.down_proj], inner, [hidden]), activation)

    def fused_mlp(self, gate_up: Any, down: Any, inner: int, activation: Activation) -> GatedMlp:
        """Reads an MLP whose gates are the first half of one linear's outputs."""
        if inner % TILE:
            raise Unsupported(f"a fused MLP's size is no multiple of {TILE}")
        hidden = self.config.hidden_size
        first, second = self.projection([gate_up], hidden, [2 * inner]), self.projection([down], inner, [hidden])
        return GatedMlp(first, second, activation)


def _same_order(order: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    """Compares two input orders. The answer is cached until either changes, since comparing waits for the device."""
    if order is None or other is None:
        return order is other
    state = (change_stamp(order), change_stamp(other))
    known_state, same = _compared_orders.get(order, (None, False))
    if known_state != state:
        same = order.is_meta or torch.equal(order[0], other[0])  # A model on the meta device has no values.
        _compared_orders[order] = state, same
    return same
