"""The read-only tensor that a quantized layer shows as `.weight`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_exq import patching


def refuse_write() -> NoReturn:
    patching.require("adapters.saving.merging")  # If these patches do not fit, a LoRA's merge ends here too.
    raise RuntimeError(
        "The weight of a quantized layer is read-only, so no adapter but a LoRA can be merged into it, and none can "
        "be initialised by changing it. Keep the adapter unmerged, or call model.dequantize() before adding it."
    )


class ReadOnlyWeight(torch.Tensor):
    """A tensor without storage: an op that reads it gets the dense weight, and one that writes it raises.

    A plain dequantized copy would accept writes and lose them, which is how a merged adapter disappears.
    """

    _is_param = True  # PEFT recognises a dense weight by isinstance(weight, nn.Parameter).
    _is_hf_initialized = True  # transformers leaves such a tensor out of weight initialisation.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    read: Callable[[], torch.Tensor]
    read_rows: Callable[[int, int], torch.Tensor] | None = None  # a cheaper way to a range of rows

    def __new__(
        cls, read: Callable[[], torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device,
        strides: tuple[int, ...] | None = None,
    ) -> "ReadOnlyWeight":  # fmt: skip
        weight = torch.Tensor._make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device=device)
        weight.read = read
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                if any(isinstance(leaf, cls) for leaf in tree_leaves(value)):
                    refuse_write()
        if (rows := _rows_alone(func, args)) is not None:
            return _read_only(rows)
        dense_args, dense_kwargs = tree_map_only(cls, lambda weight: weight.read(), (args, kwargs))
        result = func(*dense_args, **dense_kwargs)
        if not func.is_view or tree_leaves(result)[0].untyped_storage() is not dense_args[0].untyped_storage():
            return result
        return tree_map_only(torch.Tensor, _read_only, result)

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:
            refuse_write()

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.read().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyWeight({self.read()})"


def _read_only(view: torch.Tensor) -> ReadOnlyWeight:
    """Wraps a view of the dense weight, since a write through it would be lost too."""
    return ReadOnlyWeight(lambda: view, view.shape, view.dtype, view.device, view.stride())


def _rows_alone(func: Any, args: Any) -> torch.Tensor | None:
    """Returns weight[start:end], if that is the op, without the other rows. TRL's losses read a head in such slices."""
    if func is not torch.ops.aten.slice.Tensor or len(args) != 4 or args[1] != 0 or args[0].read_rows is None:
        return None
    start, end, _ = slice(*args[2:]).indices(args[0].shape[0])
    return args[0].read_rows(start, end) if start < end else None
