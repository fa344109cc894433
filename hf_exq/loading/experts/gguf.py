"""Reads the packed experts of a GGUF file, which stacks those of each projection in one tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hf_exq.formats.errors import ShapeError, bad_tensor
from hf_exq.formats.module import PackedModule
from hf_exq.formats.packed import PackedWeight
from hf_exq.formats.readers import gguf
from hf_exq.loading.experts.stacked import StoredStacks
from hf_exq.loading.files.repository import Checkpoint
from hf_exq.loading.files.tensors import TensorReader
from hf_exq.nn.experts.form import Form


@dataclass(frozen=True)
class GgufExperts:
    keys: tuple[str, ...]
    modules: tuple[PackedModule, ...]

    def read(self, reader: TensorReader, experts: slice, device: Any) -> Iterator[PackedWeight]:
        yield self.modules[0].gguf.read_packed(reader.fetcher(device), experts)


def gguf_sources(form: Form, checkpoint: Checkpoint, stored: StoredStacks | None) -> dict[str, Any]:
    """Return each role's source, or nothing unless the stacks are GGUF's blocks. The roles may differ in type."""
    if not (stored and all(checkpoint.index[key].is_gguf_blocks for key in stored.keys.values())):
        return {}
    sources = {}
    for role in form.roles:
        key, shape, (inputs, outputs) = (
            stored.keys[weight := form.weight_of(role)],
            form.shape(weight),
            form.features(role),
        )
        if (info := checkpoint.index[key]).shape != shape:
            raise bad_tensor(info.file, key, f"is {list(info.shape)}, but the model needs {list(shape)}", ShapeError)
        one = info._replace(shape=(outputs, inputs), gguf=info.gguf.outputs(form.outputs_of(role)))
        sources[role] = GgufExperts((key,), (gguf.describe(key, one, inputs, outputs),) * form.experts)
    return sources
