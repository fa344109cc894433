"""What each rank does. Outside a process group, the same functions give one process's results."""

import contextlib
import logging
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import hf_exq
from hf_exq import ExqConfig, QuantLinear  # noqa: F401  the ranks fork with the patches installed
from hf_exq.log import logger, warn_once
from hf_exq.ops.launch.backend import Library
from tests import emulator
from tests.adapters.files import ENTRY_POINTS
from tests.models import load, logits, quant_layers, token_ids


class Report(NamedTuple):
    logits: torch.Tensor
    quantized_bytes: int
    cut_by_inputs: set[str]


def _sharding(tp_plan=None):
    if not dist.is_initialized():
        return {}
    return {"distributed_config": DistributedConfig(tp_size=dist.get_world_size(), tp_plan=tp_plan)}


def own(value):
    """A list has a value for each rank."""
    return value[dist.get_rank()] if isinstance(value, list) else value


def load_shard(folder, adapter=None, entry="PeftModel", tp_plan=None, dtype=torch.float32, **options):
    options |= _sharding(tp_plan) | {"dtype": dtype}
    return ENTRY_POINTS[entry](own(folder), own(adapter), **options) if adapter else load(own(folder), **options)


def _storage(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage()


def report(folder, ids=None, **options):
    model = load_shard(folder, **options)
    layers = quant_layers(model)
    held = {_storage(each).data_ptr(): _storage(each).nbytes() for x in layers.values() for each in x.parameters()}
    cut = {name.rpartition(".")[2] for name, layer in layers.items() if layer.layout.in_features < layer.in_features}
    return Report(logits(model, ids), sum(held.values()), cut)


def generate(folder, settings, seed=None, cache_bits=None, **options):
    """The tokens and each step's logits. The first rank has the seed, and the others have others."""
    model = load_shard(folder, **options)
    ids = token_ids(model)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    if cache_bits:
        cache = hf_exq.QuantizedKVCache(model.config, bits=cache_bits)
        settings = settings | {"past_key_values": cache}
    if seed is not None:
        torch.manual_seed(seed + (dist.get_rank() if dist.is_initialized() else 0))
    settings = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True} | settings
    output = model.generate(input_ids=ids, attention_mask=mask, **settings)
    return output.sequences.cpu(), torch.stack(output.logits).cpu()


def on_kernels(function, *args, **kwargs):
    """The function's result, the kernels that ran and what was logged. Without a GPU they are emulated."""
    warn_once.cache_clear()
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            emulator.install(patch)
        calls = stack.enter_context(mock.patch.object(Library, "call", autospec=True, side_effect=Library.call))
        logged = stack.enter_context(mock.patch.object(logger, "handle"))
        result = function(*args, **kwargs)
    records = [call.args[0] for call in logged.call_args_list]
    messages = [record.getMessage() for record in records if record.levelno >= logging.WARNING]
    return result, {call.args[1] for call in calls.call_args_list}, messages


def use(folder, action, *args, **options):
    return action(load_shard(folder, **options), *args)
