"""Gives a loaded model's pinned experts a cache on the GPU, and tells it what the model's other work needs."""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from hf_exq.nn.experts.module import QuantExperts
from hf_exq.nn.stock import residual_streams
from hf_exq.ops.experts.cache import STAGED_ROWS, CacheStatistics, ExpertCache, caches_of
from hf_exq.ops.launch import lending, library, pinned
from hf_exq.ops.launch.shapes import NARROW_ROWS
from hf_exq.ops.linear.op import is_traced
from hf_exq.placement.budget import PINNED_ACTIVATION_SHARE, USUAL_TOP_K

# The rows of the hidden size that a step holds for each token beside its choices' rows, and more for each residual
# stream. They include blocks that torch's allocator keeps for other sizes.
WORK_ROWS, STREAM_ROWS = 12, 6
EMBEDDED_BYTES = 4  # Some families scale their embeddings, which makes a copy.
LOGIT_BYTES, TRAINED_LOGIT_BYTES = 6, 14  # A caller usually makes an fp32 copy, and a loss two more.


def _records(stacks: list[Any]) -> list[torch.Tensor]:
    found = [(stack := reference()) and stack._parameters["qweight"] for reference in stacks]
    return [] if any(each is None for each in found) else found


def _terms(model: Any, mixtures: list[QuantExperts], limit: int) -> lending.Terms:
    device, config = mixtures[0].stacks[0].qweight.device, model.config.get_text_config()
    tensors = (*model.parameters(), *model.buffers())
    weights = sum(each.nbytes for each in tensors if each.device == device and not pinned.holds(each))
    k = getattr(config, "num_experts_per_tok", None) or USUAL_TOP_K
    choice_width = max(2 * each.form.hidden + each.form.inner for each in mixtures)
    rows = WORK_ROWS + STREAM_ROWS * residual_streams(config)
    token_bytes = 2 * (k * choice_width + rows * config.hidden_size)
    staged = max(sum(stack.qweight.nbytes for stack in each.stacks[:-1]) for each in mixtures)
    return lending.Terms(limit, weights, token_bytes, staged, STAGED_ROWS * mixtures[0].form.experts // k)


def _before_block(terms: lending.Terms, is_first: bool, block: nn.Module, arguments: tuple[Any, ...]) -> None:
    """Only transformers' own loop calls a block. What a prompt needs there is unknown, so it gets the plan's room."""
    if arguments and not is_traced(hidden := arguments[0]):
        need = terms.step_bytes(tokens := hidden.shape[:-1].numel())
        if tokens > NARROW_ROWS:
            need = max(need, int(PINNED_ACTIVATION_SHARE * terms.limit))
        (lending.start_step if is_first else lending.make_room)(hidden.device, need)


def _before_embedding(embedding: Any, arguments: tuple[Any, ...]) -> None:
    """A prompt is embedded whole, however many steps it then takes."""
    if arguments and not is_traced(ids := arguments[0]):
        lending.make_room(ids.device, EMBEDDED_BYTES * ids.numel() * getattr(embedding, "embedding_dim", 0))


def _before_head(head: nn.Module, arguments: tuple[Any, ...]) -> None:
    if arguments and not is_traced(hidden := arguments[0]):
        each = TRAINED_LOGIT_BYTES if hidden.requires_grad else LOGIT_BYTES
        lending.make_room(hidden.device, each * hidden.shape[:-1].numel() * getattr(head, "out_features", 0))


def _before_tower(terms: lending.Terms, tower: nn.Module, arguments: tuple[Any, ...]) -> None:
    if not torch.compiler.is_compiling():
        lending.make_room(next(tower.parameters()).device, int(PINNED_ACTIVATION_SHARE * terms.limit))


def _announce_work(model: Any, first_mixture: nn.Module, terms: lending.Terms) -> None:
    """Hooks the modules whose work the engine does not announce."""
    for blocks in (each for each in model.modules() if isinstance(each, nn.ModuleList)):
        if first_mixture in blocks.modules():
            for block in blocks:
                block.register_forward_pre_hook(functools.partial(_before_block, terms, block is blocks[0]))
            break
    model.get_input_embeddings().register_forward_pre_hook(_before_embedding)
    if (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(_before_head)
    for tower in {model.get_encoder(modality) for modality in ("image", "audio")} - {model, model.base_model}:
        tower.register_forward_pre_hook(functools.partial(_before_tower, terms))


def start_cache(model: Any, limit: int | None) -> None:
    """Caches the mixtures that are pinned. `limit` is the model's on its GPU, or None if it is to have no cache."""
    mixtures = [each for each in model.modules() if isinstance(each, QuantExperts)] if limit else []
    mixtures = [each for each in mixtures if all(pinned.holds(stack.qweight) for stack in each.stacks)]
    if limit and mixtures and (kernels := library.find_cuda(mixtures[0].stacks[0].qweight.device)):
        terms = _terms(model, mixtures, limit)
        layers = [functools.partial(_records, list(map(weakref.ref, each.stacks))) for each in mixtures]
        ExpertCache(kernels, terms, layers)  # The stacks keep it alive.
        _announce_work(model, mixtures[0], terms)


def expert_cache_statistics(model: nn.Module) -> CacheStatistics:
    """Return the hits and misses of the model's cache of experts, and the bytes that it has read from the host.

    The totals run from the load on, and are all zero for a model that has no such cache. The call waits for the GPU.
    """
    totals = [cache.statistics() for cache in caches_of(model.parameters())]
    return CacheStatistics(*map(sum, zip(*totals, strict=True)))
