"""Holds a block's input for its backward, on the device or in pinned host memory."""

from typing import Any

import torch

from hf_exq.ops.launch.backend import Library

PIECE_BYTES = 16 << 20  # Pinning is slow. With pieces of one size, torch's cache serves every length.


class _Transfer:
    """Copies that run beside the caller's stream. It holds their tensors until the caller has waited for them."""

    def __init__(self, kernels: Library, stream: Any, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._caller, self._pairs, self._event = kernels.current_stream(), pairs, kernels.new_event()
        self._event.record(self._caller)
        self._event.wait(stream)
        try:
            with stream:
                for to, source in pairs:
                    to.copy_(source, non_blocking=True)
        finally:
            self._event.record(stream)

    def __del__(self) -> None:
        self._event.wait(self._caller)


class Checkpoint:
    def __init__(self, kernels: Library, stream: Any, tensor: torch.Tensor) -> None:
        """The copies run on `stream`."""
        self._kernels, self._stream, self._shape, self._dtype = kernels, stream, tensor.shape, tensor.dtype
        self._tensor: torch.Tensor | None = tensor
        self._pieces: list[torch.Tensor] = []
        self._transfer: _Transfer | None = None

    @property
    def device_bytes(self) -> int:
        return 0 if self._tensor is None else self._tensor.nbytes

    def _split(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tensor.view(-1).view(torch.uint8).split(PIECE_BYTES)

    def offload(self) -> None:
        """Starts the copy to the host. The device's memory is free after `settle`."""
        tensor, self._transfer = self._tensor, None
        if tensor is not None and not self._pieces:
            sources = self._split(tensor)
            wholes = [
                torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda) for _ in sources
            ]
            self._pieces = [whole[: len(source)] for whole, source in zip(wholes, sources, strict=True)]
            self._transfer = _Transfer(self._kernels, self._stream, list(zip(self._pieces, sources, strict=True)))
        self._tensor = None

    def settle(self) -> None:
        """Makes the caller's stream wait for any copy."""
        self._transfer = None

    def prefetch(self) -> torch.Tensor:
        if self._tensor is None:
            self.settle()
            tensor = torch.empty(self._shape, dtype=self._dtype, device=self._kernels.device)
            pairs = list(zip(self._split(tensor), self._pieces, strict=True))
            self._tensor, self._transfer = tensor, _Transfer(self._kernels, self._stream, pairs)
        return self._tensor

    def read(self) -> torch.Tensor:
        tensor = self.prefetch()
        self.settle()
        return tensor
