"""A model's keys in a GGUF header: checked on the way in, and typed on the way out."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gguf import GGUFValue, GGUFValueType

from hf_exq.formats.errors import CheckpointError, unsupported
from hf_exq.log import warn_once

ANOTHER_FILE = "Use a file that llama.cpp's converter made, or the model's safetensors release"
_COUNT_LIMIT = 1 << 31
_TYPES = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}


class Source:
    """The keys under an architecture's name. It notes what was asked for, so that the rest can be refused.

    A key without a default is required.
    """

    def __init__(
        self,
        name: str,
        architecture: str,
        metadata: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
        read_floats: Callable[[str], torch.Tensor],
    ) -> None:
        self.name, self.architecture, self.shapes, self._read_floats = name, architecture, shapes, read_floats
        prefix = f"{architecture}."
        self.values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self.used_keys: set[str] = set()
        self.used_tensors: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        self.used_keys.add(key)
        if key not in self and default is None:
            raise self.damaged(f"the key {self.architecture}.{key} is missing")
        return self.values.get(key, default)

    def counts(self, key: str, length: int, default: int | None = None, least: int = 1) -> list[int]:
        """Returns `length` counts, which the file may give as one."""
        values = value if isinstance(value := self.get(key, default), list) else [value] * length
        if len(values) != length or any(type(each) is not int or not least <= each < _COUNT_LIMIT for each in values):
            raise self.bad_value(key, f"a count from {least} up" if length == 1 else f"{length} counts from {least} up")
        return values

    def layer_counts(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """Returns a count for each layer, which may be 0. The file's list goes on through the prediction layers."""
        return self.counts(key, self.count("block_count"), default, least=0)[:layers]

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        """Returns a count, which the file may repeat for each layer."""
        value = self.values.get(key)
        values = self.counts(key, len(value) if value and isinstance(value, list) else 1, default, least)
        if len(set(values)) > 1:
            raise self.refuse(key)
        return values[0]

    def number(self, key: str, default: float | None = None, may_be_zero: bool = False) -> float:
        """Returns a positive number. One from the file becomes the shortest decimal with the same fp32 value."""
        value = self.get(key, default)
        if key not in self:
            return value
        if type(value) not in (int, float) or not (1e-37 < value < 1e38 or (may_be_zero and value == 0)):
            raise self.bad_value(key, "a positive number")
        return float(str(np.float32(value)))

    def flag(self, key: str, default: bool) -> bool:
        if type(value := self.get(key, default)) is not bool:
            raise self.bad_value(key, "true or false")
        return value

    def flags(self, key: str, length: int) -> list[bool]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != length or any(each not in (0, 1) for each in values):
            raise self.bad_value(key, f"a flag for each of {length} layers")
        return [bool(each) for each in values]

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuses the key unless it is absent or has one of these values."""
        if self.get(key, allowed[0]) not in allowed:
            raise self.refuse(key)

    def factors(self, name: str, length: int) -> torch.Tensor:
        """Returns a tensor that holds a setting: `length` positive numbers."""
        self.check_shape(name, (length,))
        self.used_tensors.add(name)
        values = self._read_floats(name).float()
        if not bool(((values > 0) & (values < math.inf)).all()):
            raise self.damaged(f"tensor {name} holds values that are not positive numbers")
        return values

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.shapes:
            raise self.damaged(f"tensor {name} is missing")
        found = tuple(self.shapes[name])
        if (1,) * (len(shape) - len(found)) + found != shape:  # llama-quantize drops outer axes of size 1
            raise self.damaged(f"tensor {name} has the shape {list(found)}, but the file's keys imply {list(shape)}")

    def refuse(self, key: str) -> CheckpointError:
        return unsupported(self.name, f"models with {self._stated(key)}", ANOTHER_FILE)

    def bad_value(self, key: str, wanted: str) -> CheckpointError:
        return self.damaged(f"it has {self._stated(key)}, which should be {wanted}")

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.name} is damaged, or is no whole model: {problem}. {ANOTHER_FILE}.")

    def _stated(self, key: str) -> str:
        return f"{self.architecture}.{key:.100} = {self.values.get(key)!r:.60}"


class Sink:
    """Collects the keys, and the tensors that hold settings, for a file that is to be written."""

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.metadata: dict[str, GGUFValue] = {}
        self.tensors: dict[str, torch.Tensor] = {}

    def put(self, key: str, value: Any, integers: GGUFValueType = GGUFValueType.INT32) -> None:
        """Stores a value in the type that llama.cpp expects of its Python type. `integers` is for those of a list."""
        if isinstance(value, list):
            element = integers if type(value[0]) is int else _TYPES[type(value[0])]
            self.metadata[f"{self.architecture}.{key}"] = GGUFValue(value, GGUFValueType.ARRAY, element)
        else:
            self.metadata[f"{self.architecture}.{key}"] = GGUFValue(value, _TYPES[type(value)])

    def put_unheeded(self, key: str, value: Any) -> None:
        """Stores a key that llama.cpp's converter writes too, but that llama.cpp does not act on."""
        self.put(key, value)
        warn_once(f"llama.cpp ignores {self.architecture}.{key} = {value}, so its answers can differ from this model's")

    def refuse(self, setting: str, value: Any, instead: str) -> ValueError:
        return ValueError(
            f"GGUF cannot express {setting}={value!r:.200} in its {self.architecture} architecture, where {instead}. "
            "Save in another format, or change the config first if the model's answers may change."
        )
