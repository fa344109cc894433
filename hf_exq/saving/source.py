"""What a save needs to know of the checkpoint that a model was loaded from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from hf_exq import patching
from hf_exq.formats.gguf.families import read_config
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.loading.names import KeyMap
from hf_exq.loading.plan import Plan
from hf_exq.loading.selection import is_plain_linear
from hf_exq.loading.unused import STORED_CONSTANTS, is_causal_mask
from hf_exq.nn.linear import QuantLinear

_ATTRIBUTE = "_exq_source"  # It is kept on the model, since dequantize() removes the quantizer.
_LOCATION = ("revision", "subfolder", "cache_dir")
_BLOCK = re.compile(r".*?(^|\.)\d+(?=\.)")


@dataclass(frozen=True)
class SourceCheckpoint:
    unloaded: frozenset[str]  # the checkpoint's tensors that the model has no place for
    standalone: frozenset[str]  # the unloaded tensors that lie outside every block and module of the model
    prediction_tensors: Mapping[str, torch.Tensor]  # the unloaded prediction layer, which every save writes
    unbiased: frozenset[str]  # the linear layers that the config builds without a bias
    name: str
    location: Mapping[str, str]  # the Hub options that find its files, but never a token
    gguf: GgufFile | None  # with an absolute path
    gguf_config: Any  # the file's own config, which may take tensors to read and so cannot wait for a save

    def __setstate__(self, state: dict[str, Any]) -> None:
        patching.prepare("saving")  # Nothing else would install these for an unpickled, dequantized model.
        vars(self).update(state)


def _owner(key: str) -> str:
    """Returns the name of the block that holds a tensor, or else that of its module."""
    return match[0] if (match := _BLOCK.match(key)) else key.rpartition(".")[0]


def _unloaded(model: Any, plan: Plan) -> set[str]:
    index, state = plan.checkpoint.index, model.state_dict()
    others = index.keys() - plan.keys - set(plan.unused_biases)
    targets = KeyMap(others, plan.transforms, state, model.base_model_prefix).targets
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}

    def is_constant(key: str) -> bool:
        return is_causal_mask(plan.checkpoint, key) or targets[key] in buffers or bool(re.search(STORED_CONSTANTS, key))

    return {key for key in others if targets[key] not in state and not is_constant(key)}


def record_source(model: Any, plan: Plan, prediction_tensors: Mapping[str, torch.Tensor]) -> None:
    """Notes the checkpoint on the empty model. Call this before layers get biases that only the checkpoint has."""
    unloaded = _unloaded(model, plan)
    built = {_owner(key) for key in plan.checkpoint.index.keys() - unloaded}
    standalone = (key for key in unloaded if _owner(key) not in built)
    bare = ((name, each) for name, each in model.named_modules() if getattr(each, "bias", None) is None)
    unbiased = (name for name, each in bare if isinstance(each, QuantLinear) or is_plain_linear(each))
    checkpoint, gguf = plan.checkpoint, plan.checkpoint.gguf
    location = {key: value for key, value in checkpoint.hub_options.items() if key in _LOCATION and value}
    source = SourceCheckpoint(
        frozenset(unloaded), frozenset(standalone), prediction_tensors, frozenset(unbiased), checkpoint.name, location,
        gguf and replace(gguf, path=gguf.path.absolute()), gguf and read_config(gguf),
    )  # fmt: skip
    setattr(model, _ATTRIBUTE, source)


def source_of(model: Any) -> SourceCheckpoint | None:
    """Returns the model's source, or None unless hf-exq loaded this very module."""
    return vars(model).get(_ATTRIBUTE)
