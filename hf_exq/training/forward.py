"""Runs the forward of a model's body with gradients, from tokens to the last hidden states."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from hf_exq.engine.calls.forward import CACHE, BodyCall
from hf_exq.engine.model.decoder import require_stock_body
from hf_exq.engine.model.parts import Attention, BesideMlp
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.launch.queue import Queue
from hf_exq.training.autograd import BlockFunction, BlockRun, NormFunction, without_autocast
from hf_exq.training.batch import PACKING_ARGUMENTS, Batch
from hf_exq.training.description import Description, autocast_dtype, run_described
from hf_exq.training.layers import draw_seed, has_dropout
from hf_exq.training.parts.ngrams import embed_ngrams
from hf_exq.training.step import Step

LOGIT_BYTES = 14  # A caller's own loss may hold each logit and its gradient, in 16 bits and in fp32, and its softmax.


class DeferredCache(DynamicCache):
    """The cache that a config asks for by default, and that training never reads. Stock code fills it on first use."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_compute" not in vars(self):
            raise AttributeError(name)
        cache = self._compute()
        self.__dict__, self.__class__ = vars(cache), type(cache)
        return getattr(self, name)


def forward(body: Any, arguments: dict[str, Any], stock: Callable[..., Any], scored: np.ndarray | None) -> Any:
    """Returns the body's output, with zeros for padding. If it raises `Unsupported`, at most the embedding has run.

    `stock` runs the stock forward on these arguments. `scored` marks the positions of the loss, if that is ours.
    """
    call = BodyCall.read(body, arguments, {"output_router_logits", *PACKING_ARGUMENTS})
    wants_cache = call.option("use_cache") and not (body.training and _is_checkpointed(body))
    if call.cache is not None or (wants_cache and not body.training and scored is None):
        raise Unsupported("gradients are on with a cache; use torch.no_grad(), model.train() or use_cache=False")
    require_stock_body(body)
    seed_on = functools.cache(draw_seed)  # A call draws once, even if it has to start again.
    batch, states, routers = run_described(
        body, autocast_dtype(call.given.device), functools.partial(_compute, body, call, arguments, scored, seed_on)
    )
    more: dict[str, Any] = {}
    if wants_cache:
        more[CACHE] = DeferredCache(
            lambda: getattr(stock(**arguments | {"use_cache": True, "return_dict": True}), CACHE)
        )
    if call.option("output_router_logits") and "router_logits" in body.can_record_outputs:
        more["router_logits"] = tuple(batch.with_padding(each).flatten(0, 1) for each in routers)
    return call.output(body, states, **more)


def _compute(
    body: Any,
    call: BodyCall,
    arguments: dict[str, Any],
    scored: np.ndarray | None,
    seed_on: Callable[..., torch.Tensor],
    description: Description,
) -> tuple[Batch, list[torch.Tensor], list[torch.Tensor]]:
    kernels, family = description.kernels, description.family
    batch = Batch(kernels, family, description.rotary, body.config, call.given.shape[:2], arguments)
    if scored is not None:
        batch.require_computed(scored)
    embedded = body.embed_tokens(call.given) if call.given.ndim == 2 else call.given
    if embedded.shape[2] != body.config.hidden_size or not embedded.is_floating_point():
        raise Unsupported("the embeddings differ from the layers in size or dtype")
    embedded = embedded.to(kernels.device)
    stock_dtype = torch.promote_types(embedded.dtype, description.norm_weight.dtype)
    first = batch.without_padding(family.first_input(body, embedded, call.arguments))
    with without_autocast(kernels.device), _without_collections():
        reserve = 0 if scored is not None else batch.shape[0] * batch.shape[1] * body.config.vocab_size * LOGIT_BYTES
        seed = seed_on(kernels.device) if has_dropout([*description.blocks, description.norm]) else None
        states, routers = _run(description, batch, first, seed, _is_checkpointed(body), reserve, call.every_layer)
    return batch, [batch.with_padding(each.to(stock_dtype, copy=call.every_layer)) for each in states], routers


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """What a forward keeps would count as old to Python's collector, and so start a full pass every few steps."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _is_checkpointed(body: Any) -> bool:
    return getattr(body.layers[0], "gradient_checkpointing", False)


def _run(
    description: Description,
    batch: Batch,
    first: torch.Tensor,
    seed: torch.Tensor | None,
    is_checkpointed: bool,
    reserve: int,
    every_layer: bool,
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Returns each block's input if `every_layer`, then the last norm's output; and the routers' outputs."""
    queue, memory, blocks = Queue(description.kernels), description.memory, description.blocks
    overlapping = Queue(description.kernels, overlap=True)
    width, streams = len(description.norm_weight), getattr(description.norm.part, "streams", 1)
    # The backward reads this copy, whatever the caller does to its embeddings.
    hidden = first[:, : width // streams].to(description.dtype, memory_format=torch.contiguous_format, copy=True)
    hidden = hidden.repeat(1, streams) if streams > 1 else hidden
    extras = _by_block(description, batch, first[:, width // streams :])
    plan = memory.plan(batch.tokens, width, is_checkpointed, reserve)
    states, routers, below = [], [], None
    shared: dict[int | None, torch.Tensor] = {}  # for each window, the keys and values that later blocks reuse
    for index, (layer, extra) in enumerate(zip(blocks, extras, strict=True)):
        # Overlapping kernels read their weights early, so nothing may have just written those.
        own_queue, layer = queue if layer.casts or layer.others else overlapping, layer.cast()
        block, trained = layer.part, layer.trained
        heads = block.mixer.heads if isinstance(block.mixer, Attention) else None
        kv = shared[heads.window] if heads and heads.variant.shares_kv else None
        takes_extra = block.layer_input or block.ngrams
        inputs = hidden, extra if takes_extra else None, kv
        has_backward = bool(trained) or any(each is not None and each.requires_grad for each in inputs)
        held = memory.hold(hidden, has_backward and index >= len(blocks) - plan.kept, plan.chunk)
        if below:
            below.checkpoint.settle()
        if has_backward and index < plan.offloaded:
            held.checkpoint.offload()
        states += [hidden] * every_layer
        hidden, kv, logits = BlockFunction.apply(
            BlockRun(own_queue, layer, batch, seed, memory, held, below), *inputs, *trained
        )
        below = held if has_backward else None
        if heads and kv is not None:
            shared[heads.window] = kv
        if logits is not None:  # Gemma 4 records its router's probabilities.
            is_gemma = isinstance(block.feed_forward, BesideMlp)
            routers.append((logits.float() * block.feed_forward.rule.logit_scale).softmax(1) if is_gemma else logits)
        if extra is not None and not takes_extra:
            hidden = hidden + extra
    norm = description.norm.cast()
    return [*states, NormFunction.apply(Step(queue, norm, seed), memory, hidden, *norm.trained)], routers


def _by_block(description: Description, batch: Batch, extras: torch.Tensor) -> list[torch.Tensor | None]:
    """Splits a family's extra columns. A block without a `layer_input` has them added to its output.

    If there are n-gram layers, the columns hold the tokens' ids, and each such layer gets its table's rows.
    """
    if any(layers := [block.part.ngrams for block in description.blocks]):
        queue, dtype = Queue(description.kernels), description.dtype
        return [each and embed_ngrams(queue, each, extras, batch.segments, dtype) for each in layers]
    extras = extras.to(description.dtype)
    count, has_layer_inputs = len(description.blocks), description.blocks[0].part.layer_input is not None
    width = extras.shape[1] // count if has_layer_inputs else len(description.norm_weight)
    own = extras.split(width, dim=1) if extras.numel() else ()
    return [*own, *[None] * count][:count]
