"""Qwen4's residual streams and its n-gram layer: how they are read from transformers' modules, and run."""

from typing import Any

import torch

from hf_exq.engine.model.parts import NgramLayer, StreamMix
from hf_exq.engine.model.projection import project
from hf_exq.engine.model.reader import Reader
from hf_exq.engine.step.context import Step
from hf_exq.nn.lora import in_use
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops import mapped, ngrams, streams
from hf_exq.ops.rowwise import Norm
from hf_exq.ops.streams import Sum

ID_BYTES = 16  # A row's extra columns have these bytes, which start with its token's id as an int64.


def first_input(body: Any, embedded: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
    """Appends the tokens' ids as extra columns, if the model has an n-gram layer."""
    if not body.config.ple_layer_ids:
        return embedded
    ids = next((each for name in ("ple_input_ids", "input_ids") if (each := arguments.get(name)) is not None), None)
    if ids is None or ids.shape != embedded.shape[:2]:
        raise Unsupported("the n-gram layer was given no tokens; pass input_ids or ple_input_ids")
    as_bits = ids.to(embedded.device, torch.int64).flatten().contiguous()[:, None].view(embedded.dtype)
    return torch.cat([embedded, *[as_bits.unflatten(0, ids.shape)] * (ID_BYTES // 8)], dim=2)


def _norm_of_streams(read: Reader, module: Any) -> Norm:
    hidden = read.config.hidden_size
    if in_use(module).group_size != hidden:
        raise Unsupported("a norm of the streams takes other values than one stream's")
    return read.norm(module, read.config.hc_count * hidden)


def read_mix(read: Reader, module: Any) -> StreamMix:
    require_stock(module, *read.family.named("GatedResidual"))
    count, hidden, rank = read.config.hc_count, read.config.hidden_size, read.config.hc_lowrank
    if module.hc_count != count or count > streams.MAX_STREAMS or hidden > streams.MAX_WIDTH:
        raise Unsupported(
            f"there are more than {streams.MAX_STREAMS} streams, or they are wider than {streams.MAX_WIDTH}"
        )
    width, inject = count * hidden, module.block_inject_weight
    return StreamMix(
        count,
        _norm_of_streams(read, module.hc_norm),
        read.projection([module.input_mix_weight_down], width, [rank]),
        read.projection([module.input_mix_weight_up], rank, [width]),
        None if inject is None else read.projection([inject], width, [count], step=1),
    )


def read_last_norm(read: Reader, module: Any) -> Norm | StreamMix:
    return read_mix(read, module) if hasattr(module, "hc_norm") else read.norm(module)


def read_ngrams(read: Reader, module: Any) -> NgramLayer:
    read.require_mixer(module, "PLELayer")
    read.require_mixer(embedding := module.ple_embedding, "NGramEmbedding")
    require_stock(table := in_use(embedding.ngram_embedding), "MappedEmbedding")
    if not mapped.can_look_up(table.table):
        raise Unsupported("the n-gram table has rows that the kernels cannot decode")
    require_stock(convolution := in_use(module.conv1d), "Conv1d")
    hidden, width = read.config.hidden_size, read.config.hc_count * read.config.hidden_size
    numbers = embedding.layer_multipliers, embedding.ngram_heads_vocab_sizes, embedding.ngram_heads_offsets
    sizes = embedding.ngram_size, embedding.ngram_heads, embedding.ngram_heads
    expected = [((size,), (1,), torch.int64, read.device) for size in sizes]
    if [(each.shape, each.stride(), each.dtype, each.device) for each in numbers] != expected:
        raise Unsupported("the n-gram layer's hashes are not vectors of int64 on its device")
    norms = [_norm_of_streams(read, each) for each in (module.norm_key, module.norm_query, module.norm_conv)]
    if convolution.bias is not None or convolution.kernel_size[0] < 2 or len({norm.eps for norm in norms}) > 1:
        raise Unsupported("the n-gram layer's convolution has a bias or one tap, or its norms differ in their epsilon")
    filters = read.parameter(convolution.weight, (width, 1, convolution.kernel_size[0]), "convolution")
    return NgramLayer(
        ngrams.Hashes(*numbers, embedding.eos_token_id),
        table.table,
        read.projection([module.key_proj, module.value_proj], sizes[1] * table.table.width, [width, hidden]),
        ngrams.NgramGate(norms[0], norms[1], norms[2], filters, convolution.dilation[0]),
    )


def mix_streams(step: Step, mix: StreamMix, given: Sum, into: torch.Tensor | None = None) -> tuple[torch.Tensor, Sum]:
    """Returns a part's input, and the streams that await its output. `into` can take the input and then the streams."""
    queue, (rows, size), dtype = step.queue, given.values.shape, given.values.dtype
    summed: torch.Tensor | None
    if into is not None:
        out, summed = into.tensor_split([size // mix.streams], dim=1)
    else:
        out = queue.empty((rows, size // mix.streams), dtype)
        summed = None if given.branch is None else queue.empty((rows, size), dtype)
    parts = mix.down.parts[0], mix.up.parts[0], mix.inject.parts[0] if mix.inject else None
    adapters = step.adapters[mix.down.first_linear : (mix.inject or mix.up).first_linear + 1]
    saves_launches = not queue.library.limits.is_cpu and streams.takes_narrow(rows, mix.streams, *parts)
    if saves_launches and not any(each.terms for each in adapters):
        logits = streams.mix_narrow(queue, given, mix.norm, parts, summed, out)
    else:
        normed = streams.add_and_norm(queue, given, mix.streams, mix.norm, summed)
        logits, low = project(step, mix.inject, normed) if mix.inject else None, project(step, mix.down, normed)
        streams.gated_mean(queue, project(step, mix.up, streams.activate(queue, low, mix.streams, low)), normed, out)
    return out, Sum(given.values if summed is None else summed, None, logits)


def start_ngrams(step: Step, part: NgramLayer, layer: int, ids: torch.Tensor) -> mapped.Lookup:
    """Asks for the tokens' rows, which the host reads while the earlier layers run."""
    rows = ngrams.find_rows(step.queue, ids, part.hashes, step.states, _window_offset(step, layer, -1))
    return mapped.Lookup(step.queue, part.table, rows.view(-1), ids.dtype)


def add_ngrams(step: Step, part: NgramLayer, layer: int, given: Sum, lookup: mapped.Lookup) -> Sum:
    summed = streams.add(step.queue, given)
    projected = project(step, part.inputs, lookup.rows().view(len(summed), -1))
    return Sum(ngrams.add(step.queue, summed, projected, part.gate, step.states, _window_offset(step, layer, -2)))


def _window_offset(step: Step, layer: int, window: int) -> int:
    """The n-gram layer's two windows come last in its block's state."""
    place = step.format.layers[layer]
    return place.offset + place.shape.starts[:-1][window]
