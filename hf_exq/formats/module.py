"""Describes one packed linear layer of a checkpoint, with the checks of shapes and values that all formats share."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hf_exq.formats import evidence
from hf_exq.formats.errors import CheckpointError, ShapeError, bad_tensor
from hf_exq.formats.packed import Encoding, PackedWeight, consecutive_groups
from hf_exq.formats.settings import Scheme, Settings
from hf_exq.log import warn_once

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)


class TensorInfo(NamedTuple):
    """What a file's header says about a tensor."""

    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    gguf: Any = None  # in a GGUF file, the GgufParameter that reads it

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def is_dense_float(self) -> bool:
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    @property
    def is_gguf_blocks(self) -> bool:
        """Whether it is packed in one of GGUF's types. `shape` then counts weights, not bytes."""
        return self.gguf is not None and self.dtype == torch.uint8


def group_count(in_features: int, group_size: int) -> int:
    return 1 if group_size == -1 else -(-in_features // group_size)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Headers:
    """The tensors that a checkpoint has for one linear layer of the model."""

    settings: Settings
    name: str
    in_features: int
    out_features: int
    tensors: Mapping[str, TensorInfo]  # by suffix, such as "qweight"

    def error(self, suffix: str, problem: str, kind: type[CheckpointError] = CheckpointError) -> CheckpointError:
        file = self.tensors.get(suffix, next(iter(self.tensors.values()))).file
        return bad_tensor(file, f"{self.name}.{suffix}", problem, kind)

    def require(self, suffix: str, dtypes: Collection[torch.dtype], dimensions: int = 2) -> TensorInfo:
        if suffix not in self.tensors:
            raise self.error(suffix, f"is missing, though the module has {', '.join(self.tensors)}")
        info = self.tensors[suffix]
        if info.dtype not in dtypes:
            expected = " or ".join(map(dtype_name, dtypes))
            raise self.error(suffix, f"has dtype {dtype_name(info.dtype)}, where {expected} is expected")
        if len(info.shape) != dimensions or 0 in info.shape:
            raise self.wrong_shape(suffix, f"a {dimensions}-dimensional tensor that is not empty")
        return info

    def wrong_shape(self, suffix: str, expected: object) -> CheckpointError:
        return self.error(
            suffix,
            f"has shape {list(self.tensors[suffix].shape)}, but a {self.settings.format} layer with "
            f"{self.in_features} inputs and {self.out_features} outputs needs {expected}",
            ShapeError,
        )

    def require_shape(self, suffix: str, dtypes: Collection[torch.dtype], *shape: int) -> None:
        if self.require(suffix, dtypes, len(shape)).shape != shape:
            raise self.wrong_shape(suffix, list(shape))

    def only_width(self, suffix: str, widths: Iterable[int], fits: Callable[[int], bool]) -> int | None:
        """Return the one bit width that fits the shapes, or None. If several fit, the layer is refused."""
        fitting = [bits for bits in widths if fits(bits)]
        if len(fitting) > 1:
            raise self.error(suffix, f"has a shape that fits each of the widths {fitting}, which is ambiguous")
        return fitting[0] if fitting else None

    def declared_group_sizes(self, groups: int) -> tuple[int, ...]:
        """Return the group sizes in the settings that give this many groups."""
        sizes = tuple(size for size in self.settings.group_sizes if group_count(self.in_features, size) == groups)
        return sizes[:1] if groups == 1 else sizes

    def shared_group_sizes(self, scales: str, zeros: str) -> tuple[int, ...]:
        """Return the possible group sizes of a layer whose scales and zero points have one row for each group."""
        groups, zero_groups = self.tensors[scales].shape[0], self.tensors[zeros].shape[0]
        if groups != zero_groups:
            wrong, right = (scales, zeros) if self.declared_group_sizes(zero_groups) else (zeros, scales)
            raise self.wrong_shape(wrong, f"{self.tensors[right].shape[0]} groups, as in {right}")
        if groups == 1:
            return self.declared_group_sizes(groups) or (-1,)
        even = -(-self.in_features // groups)
        usual = [1 << (even - 1).bit_length()] + [even] * (self.in_features % groups == 0)
        undeclared = tuple(size for size in dict.fromkeys(usual) if group_count(self.in_features, size) == groups)
        if sizes := self.declared_group_sizes(groups) or undeclared:
            return sizes
        raise self.wrong_shape(scales, f"one row for each group of {self.settings.group_size or 'its'} inputs")


@dataclass(frozen=True)
class PackedModule(Headers):
    """A packed linear layer whose tensors have the right names, shapes and dtypes."""

    stored_bits: int
    group_sizes: tuple[int, ...]  # the sizes that fit the shapes; only a group map can choose among several
    encoding: Encoding = Encoding.INTEGER
    block_rows: int = 1  # the number of outputs that share a stored scale

    @classmethod
    def of(
        cls, headers: Headers, bits: int, group_sizes: tuple[int, ...], encoding: Encoding = Encoding.INTEGER,
        block_rows: int = 1,
    ) -> "PackedModule":  # fmt: skip
        return cls(**vars(headers), stored_bits=bits, group_sizes=group_sizes, encoding=encoding, block_rows=block_rows)

    @property
    def keys(self) -> list[str]:
        return [f"{self.name}.{suffix}" for suffix in self.tensors]

    @property
    def gguf(self) -> Any:
        """The GgufParameter that reads the layer, if it is in a GGUF file."""
        return self.tensors["weight"].gguf if "weight" in self.tensors else None

    @property
    def bits(self) -> int:
        """The bit width after loading, since integers have kernels only for 4 and 8 bits."""
        return self.encoding.traits.bits or (4 if self.stored_bits <= 4 else 8)

    @property
    def group_size(self) -> int:
        return self.group_sizes[0]

    def consecutive_group_size(self, scales: str) -> int:
        if len(self.group_sizes) > 1:
            raise CheckpointError(
                f"{self.tensors[scales].file}: tensor {self.name}.{scales} fits groups of "
                f"{' or '.join(map(str, self.group_sizes))} inputs, and no group map tells which. "
                "Declare the right one, and only that, as `group_size` in the quantization settings."
            )
        return self.group_size

    def check_scales(self, suffix: str, scales: torch.Tensor) -> None:
        if not torch.isfinite(scales).all():
            raise self.error(suffix, "has values that are not finite (NaN or infinity)")

    def is_among(self, schemes: Iterable[Scheme]) -> bool:
        own = self.stored_bits, group_count(self.in_features, self.group_size)
        return any((bits, group_count(self.in_features, size)) == own for bits, size in schemes)

    def _check_order(self, suffix: str, size: int, codes: torch.Tensor, zeros: torch.Tensor) -> None:
        """Refuse a layer whose group map was lost. Old files may declare unused act-order, so the codes decide."""
        is_in_order = evidence.is_in_order(evidence.Sample.of(codes, zeros, self.stored_bits), size)
        if is_in_order is False or not (is_in_order or self.is_among(self.settings.in_order)):
            raise self.error(
                suffix,
                "is missing or unset, though the checkpoint has act-order, and the codes do not show that this "
                "layer's groups are in order",
            )

    def grouping(
        self, suffix: str, stored: torch.Tensor | None, scales: str, codes: torch.Tensor, zeros: torch.Tensor
    ) -> tuple[torch.Tensor, int]:
        """Return the group map and the group size. Both that map and the checkpoint's, `stored`, are on the CPU."""
        groups = group_count(self.in_features, self.group_size)
        if stored is None or not stored.any():  # Some producers write zeros in place of a map.
            size = self.consecutive_group_size(scales)
            if self.settings.act_order and groups > 1 and not codes.is_meta:
                self._check_order(suffix, size, codes, zeros)
            return consecutive_groups(self.in_features, size, "cpu"), size
        lowest, highest = map(int, stored.aminmax())
        if lowest < 0 or highest >= groups:
            raise self.error(suffix, f"is out of range: it holds {lowest} to {highest}, and there are {groups} groups")
        largest = int(torch.bincount(stored).max())
        return stored.int(), largest if group_count(self.in_features, largest) == groups else self.group_size

    def weight(
        self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, group_map: torch.Tensor, group_size: int
    ) -> PackedWeight:
        """Build the weight from its unpacked parts, widening the codes if no kernel has the stored width."""
        if self.bits != self.stored_bits:
            warn_once(
                f"{self.stored_bits}-bit layers are widened to {self.bits} bits without loss, so their codes take "
                f"{self.bits / self.stored_bits:.2f} times as much memory as on disk."
            )
            # Moving the middle code to the new middle keeps a symmetric weight symmetric.
            offset = (1 << (self.bits - 1)) - (1 << (self.stored_bits - 1))
            codes, zeros = codes.add_(offset), zeros + offset
        return PackedWeight(
            codes.contiguous(), scales.contiguous(), zeros.contiguous(), group_map.to(scales.device),
            self.bits, group_size,
        )  # fmt: skip


class Origin(NamedTuple):
    """What is needed, besides the weight, to save a layer in the format that it was read from."""

    module: PackedModule
    kept: Mapping[str, torch.Tensor]  # the layer's small tensors by suffix, such as its activation scale
