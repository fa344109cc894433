"""Describes and runs a model's layers and last norm. The embedding and the head stay ordinary modules."""

import functools
import itertools
import sys
import weakref
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

from hf_exq import upstream
from hf_exq.engine.model.adapters import LoraLayers
from hf_exq.engine.model.architectures import family_of
from hf_exq.engine.model.inference import feed, mix
from hf_exq.engine.model.mixers.running import SharedQkv
from hf_exq.engine.model.mixtures import expert_terms
from hf_exq.engine.model.parts import StreamMix
from hf_exq.engine.model.reader import Reader
from hf_exq.engine.model.streams import add_ngrams, mix_streams, read_last_norm, start_ngrams
from hf_exq.engine.model.watch import Watch, detach
from hf_exq.engine.step.context import Step
from hf_exq.engine.step.pages import PageFormat
from hf_exq.nn.experts.module import QuantExperts
from hf_exq.nn.linear import QuantLinear
from hf_exq.nn.lora import in_use, is_lora_layer, is_parameter_wrapper
from hf_exq.nn.mapped import MappedEmbedding
from hf_exq.nn.provenance import code_of_function
from hf_exq.nn.stock import NOT_ON_ONE_DEVICE, Unsupported, is_only_placed, require_stock
from hf_exq.ops import streams
from hf_exq.ops.experts.cache import caches_of
from hf_exq.ops.experts.lora import CopyPlan
from hf_exq.ops.launch import library
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.shapes import split_places, tile_blocks
from hf_exq.ops.rowwise import gather, rms_norm

SCRATCH_BYTES = "_exq_scratch_bytes"  # A body has this attribute if a memory plan limits attention's scratch.
# For each attention implementation, the names of transformers' attention function and mask function.
_ATTENTION_FUNCTIONS = {
    "eager": ("eager_attention_forward", "eager_mask"),
    "sdpa": ("sdpa_attention_forward", "sdpa_mask"),
    "flex_attention": ("flex_attention_forward", "flex_attention_mask"),
    "flash": ("flash_attention_forward", "flash_attention_mask"),
}


def require_stock_body(body: Any) -> None:
    """Checks what a watch cannot see: the body's own code, and transformers' attention and mask functions."""
    config = body.config
    require_stock(body, *family_of(config).named("Model"))
    if not getattr(config, "is_causal", True):
        raise Unsupported("attention is not causal")
    implementation = upstream.attention_implementation(config) or "eager"
    names = _ATTENTION_FUNCTIONS.get("flash" if "flash" in implementation else implementation)
    if names is None or "paged" in implementation:
        raise Unsupported(f"attn_implementation is {implementation!r}")
    registries = sys.modules[type(body).__module__].ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    for registry, name in zip(registries, names, strict=True):
        if (function := registry.get(implementation)) and (replaced := code_of_function(function, name).replaced):
            raise Unsupported(f"{replaced} was replaced")


def _has_own_watch(module: Any) -> bool:
    """LoRA layers are watched separately. Adapters on experts are not, as PEFT cannot choose them by row."""
    return is_lora_layer(module) and not is_parameter_wrapper(module)


def watch_body(body: Any, watch: Watch) -> None:
    """Starts watching everything that a `Decoder` reads."""
    watch.lifetime(body)
    watch.config(body.config)
    family = family_of(body.config)
    for name in ("layers", family.member_name(body, "norm")):
        watch.module(watch.member(body._modules, name), stops_at=_has_own_watch)
    # The frequencies are not watched: they are read at each call, and dynamic RoPE changes them by itself.
    if (rotary := watch.member(body._modules, family.member_name(body, "rotary_emb"))) is not None:
        watch.code(rotary, "mrope_section", "rope_type")
        watch.hooks_before(rotary)
    for module in (*body.layers.modules(), *family.member(body, "norm").modules()):
        for name in module._buffers:
            watch.member(module._buffers, name)
        if isinstance(module, QuantLinear) and module.order is not None:
            watch.contents(module.order)  # Linears share a matmul only while their input orders are equal.
        elif isinstance(module, QuantExperts):
            watch.class_attribute(module.form.stock_class, upstream.GATE_METHOD)
        elif isinstance(module, MappedEmbedding):
            watch.member(vars(module), "table")
        elif is_parameter_wrapper(module):
            watch.values(module.scaling, *module.scaling)
    watch.start()


class Partition(NamedTuple):
    """Consecutive layers on one device."""

    kernels: Library
    layers: range


def _kernels_of(module: Any) -> Library:
    if (kernels := library.find(next(module.parameters()).device)) is None:
        raise Unsupported(NOT_ON_ONE_DEVICE)
    return kernels


def _partitions(layers: list[Any]) -> tuple[Partition, ...]:
    runs = itertools.groupby(range(len(layers)), lambda index: _kernels_of(layers[index]))
    return tuple(Partition(kernels, range((own := list(run))[0], own[-1] + 1)) for kernels, run in runs)


@functools.cache
def _repeating(size: int, width: int, device: torch.device) -> torch.Tensor | None:
    """Returns the order of columns that repeats a row. Graphs hold its address, so it lives for good."""
    with torch.inference_mode(False):
        return (torch.arange(width, dtype=torch.int32, device="cpu") % size).to(device) if width > size else None


class Decoder:
    """The description of a model's body. It refers to the tensors weakly, and is valid only while its watch holds."""

    def __init__(self, body: Any, watch: Watch) -> None:
        self.watch = watch
        config, family = body.config, family_of(body.config)
        norm = family.member(body, "norm")
        require_stock(in_use(norm), *family.named("RMSNorm"), *family.named("GatedResidual"), liger="LigerRMSNorm")
        self.norm_kernels, self.dtype = _kernels_of(norm), next(norm.parameters()).dtype
        self.partitions = _partitions(list(body.layers)[: config.num_hidden_layers])
        if not self.partitions:
            raise Unsupported("the model has no layers")
        self.partition_kernels = tuple(partition.kernels for partition in self.partitions)
        self.kernels, self.hidden_size = self.partition_kernels[0], config.hidden_size
        self.is_spread = len({*self.partition_kernels, self.norm_kernels}) > 1
        for each in {*self.partition_kernels, self.norm_kernels}:
            if self.dtype not in each.dtypes:
                raise Unsupported(f"the model is {self.dtype}; load it with dtype={each.dtypes[-1]}")
        if len({type(each) for each in (*self.partition_kernels, self.norm_kernels)}) > 1:
            raise Unsupported("some of the model's layers are on the CPU, and others on a GPU")
        if self.is_spread and not all(
            is_only_placed(body.layers[partition.layers[0]]) for partition in self.partitions
        ):
            raise Unsupported("the model's layers are on several devices, but not by a device_map")

        read = Reader(family, body, self.dtype, self.kernels.device)
        blocks = read.blocks(body.layers, [partition.layers[0] for partition in self.partitions])
        read.device = self.norm_kernels.device
        (self.blocks, self.norm), self.signature = detach((blocks, read_last_norm(read, norm)))
        self.residual_size = self.hidden_size * getattr(self.norm, "streams", 1)
        self._to_streams = _repeating(self.hidden_size, self.residual_size, self.kernels.device)
        self.norm_is_apart = self.norm_kernels != self.partition_kernels[-1]
        if self.norm_is_apart and isinstance(self.norm, StreamMix):
            raise Unsupported("the streams' last mix is on another device than the last layer")
        self.family, self.rotary, self.lora_layers = family, read.rotary, LoraLayers(read.lora_layers)
        self.linears = [weakref.ref(each) for each in read.linears]
        self.tables = [block.ngrams.table for block in self.blocks if block.ngrams]
        self.expert_caches = weakref.WeakSet(caches_of(body.layers.parameters()))
        self.copy_plans = [CopyPlan(expert_terms(self.blocks[own.start : own.stop])) for _, own in self.partitions]
        self._cached = [block.cached for block in self.blocks]
        self.attention_heads = [heads for block in self.blocks if (heads := block.heads)]
        self.tile_tokens = min(heads.tile_tokens for heads in self.attention_heads)
        self.tile_blocks = tile_blocks(self.kernels.limits, max(heads.kv_heads for heads in self.attention_heads))
        split_bytes = max(heads.split_bytes for heads in self.attention_heads)
        self.split_places = split_places(self.tile_blocks, split_bytes, vars(body).get(SCRATCH_BYTES, torch.inf))
        self._formats: dict[int, tuple[PageFormat, bool]] = {}

    def page_format(self, bits: int) -> PageFormat:
        if bits not in self._formats:
            partitions = [(kernels, self._cached[layers.start : layers.stop]) for kernels, layers in self.partitions]
            format = PageFormat.of(self.dtype, bits, *partitions)
            self._formats[bits] = format, all(heads.can_decode(bits) for heads in self.attention_heads)
        return self._formats[bits][0]

    def can_decode(self, format: PageFormat) -> bool:
        return self._formats[format.bits][1]

    def split_input(self, given: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Splits a step's input into its embedding or its streams, and the family's extra columns or None."""
        size = self.residual_size if given.shape[1] >= self.residual_size else self.hidden_size
        return (given, None) if given.shape[1] == size else (given[:, :size], given[:, size:])

    def run(
        self,
        step: Step,
        given: torch.Tensor,
        inputs: list[torch.Tensor] | None = None,
        wanted: tuple[Step, torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Runs the layers of the step's partition, and then the last norm unless that is on another device.

        `given` is as `split_input` takes it. Each layer's input is appended to `inputs`. If only some rows are
        `wanted`, the others skip the last feed-forward. Several streams follow their last mix in the result, as a
        prediction layer reads them.
        """
        size, (given, extras) = self.residual_size, self.split_input(given)
        if given.shape[1] < size:  # Each stream starts from the embedding.
            given = gather(step.queue, given, size, self._to_streams, None)
        elif extras is not None and not isinstance(self.norm, StreamMix):
            given = gather(step.queue, given, size, None, None)
        hidden, layers = streams.Sum(given), self.partitions[step.partition].layers
        shared: SharedQkv = {}
        lookups = {at: start_ngrams(step, part, at, extras) for at in layers if (part := self.blocks[at].ngrams)}
        for layer in layers:
            block = self.blocks[layer]
            if inputs is not None:
                hidden = streams.Sum(streams.add(step.queue, hidden))
                inputs.append(hidden.values)
            if block.ngrams:
                hidden = add_ngrams(step, block.ngrams, layer, hidden, lookups.pop(layer))
            hidden = mix(step, block, layer, hidden, shared)
            if wanted is not None and block is self.blocks[-1]:
                step, hidden = wanted[0], streams.Sum(streams.add(step.queue, hidden).index_select(0, wanted[1]))
                extras = None if extras is None else extras.index_select(0, wanted[1])
            hidden = feed(step, block, layer, hidden, extras)
        if layers.stop < len(self.blocks) or self.norm_is_apart:
            return streams.add(step.queue, hidden)
        if not isinstance(self.norm, StreamMix):
            return rms_norm(step.queue, hidden.values, self.norm)
        out = step.queue.empty((len(hidden.values), self.hidden_size + size), self.dtype)
        mix_streams(step, self.norm, hidden, out)
        return out
