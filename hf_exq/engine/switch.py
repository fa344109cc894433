"""The mark by which the patches know a model whose layers and loop are ours to fuse."""

from torch import nn

_MARK = "_exq_fuses"


def set_fusing(model: nn.Module, on: bool) -> None:
    for module in model.modules():
        if hasattr(module, "generate") or type(module).__name__.endswith("DecoderLayer"):
            setattr(module, _MARK, on)


def is_fusing(module: nn.Module) -> bool:
    return module.__dict__.get(_MARK, False)
