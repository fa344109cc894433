"""Reports how a model will run and how much memory it needs, for `hf-exq doctor MODEL`."""

import math
from collections.abc import Iterator

import torch

from hf_exq.cli.model_class import choose_class
from hf_exq.cli.sources import adapter_weights, find_model
from hf_exq.disk.scratch import scratch_folder
from hf_exq.formats.gguf.file import GgufFile, is_gguf
from hf_exq.formats.index import index_checkpoint
from hf_exq.loading.files.repository import Checkpoint
from hf_exq.placement.forecast import forecast
from hf_exq.placement.preview import Pinned, Preview
from hf_exq.scheduler.context import context_length

CONTEXT = 8192


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _pinned_parts(pinned: Pinned) -> str:
    parts = {
        "the embedding": pinned.embeddings,
        f"the experts of {pinned.mixtures} of {pinned.all_mixtures} layers": pinned.mixtures,
        f"{pinned.layers} other quantized layers": pinned.layers,
    }
    return ", and ".join(name for name, count in parts.items() if count)


def _places(places: Preview) -> Iterator[tuple[str, str]]:
    """Yields what will live where on this machine. The free memory is named where the model overflows it."""
    limits, weights, pinned = places.limits, places.weights, places.pinned
    gpus = sorted(place for place in weights if isinstance(place, int))

    def share(place: int | str, overflows: bool) -> str:
        return f"{_size(weights[place])} of weights" + f", of {_size(limits[place])} free" * overflows

    for gpu in gpus:
        yield f"On GPU {gpu}", share(gpu, len(weights) > 1)
    if pinned and pinned.cache_bytes:
        held = f"{_size(pinned.cache_bytes)} for the experts last used, {pinned.cache_bytes / pinned.expert_bytes:.0%}"
        yield "Also there", f"up to {held} of those in RAM. It shrinks as the context grows"
    offloaded = "offloaded by accelerate, which is slow" + f", because {places.obstacle}" * bool(places.obstacle)
    if pinned:
        yield "In RAM", f"{share('cpu', True)}, pinned: {_pinned_parts(pinned)}"
    elif "cpu" in weights:
        how = offloaded if gpus else "run on the CPU"
        yield "In RAM", f"{share('cpu', len(weights) > 1)}, {how}"
    if "disk" in weights:
        yield "On disk", f"{_size(weights['disk'])} of weights, {offloaded}"
    if places.mapped_bytes:
        yield "Mapped", f"{_size(places.mapped_bytes)} of n-gram table, which stays in the checkpoint's files"


def report(name: str, dtype_name: str) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each line of the report."""
    with scratch_folder() as headers:
        repository, config, adapter = find_model(name, headers_in=headers)
        model_class, _ = choose_class(repository.name, config, generating=False)
        settings = repository.settings(None)
        checkpoint = Checkpoint(repository.name, settings, repository.headers(settings), repository.hub_options)
    stored = (each.dtype for each in checkpoint.index.values() if each.dtype.is_floating_point)
    dtype = getattr(torch, dtype_name) if dtype_name != "auto" else config.dtype or next(stored, torch.float32)
    tokens = min(CONTEXT, context_length(config))
    found = forecast(model_class, config, checkpoint, dtype, tokens)

    adapter_bytes = 0
    if adapter is not None:  # PEFT keeps the adapter in fp32.
        weights = adapter_weights(adapter)
        tensors = GgufFile.open(weights).tensors if is_gguf(weights) else index_checkpoint(weights)
        adapter_bytes = 4 * sum(math.prod(each.shape) for each in tensors.values())
        yield "Adapter", f"{_size(adapter_bytes)} at most, on {repository.name}"
    yield "Model", f"{model_class.__name__}, in {str(dtype).removeprefix('torch.')}"
    yield "On one GPU", f"{found.path}, because {found.reason}"
    origin = "as stored" if found.is_quantized else "once quantized to 4 bits"
    yield "Weights", f"{_size(found.weight_bytes)}, {origin}"
    yield from _places(found.places)
    if found.cache_bytes is None:
        yield "Cache", "unknown until the model runs"
        return
    yield "Cache", f"{_size(found.cache_bytes)} for each sequence of {tokens:,} tokens"
    total = found.weight_bytes + adapter_bytes + found.cache_bytes
    yield "Needs", f"{_size(total)} for one such sequence, and room for activations"
