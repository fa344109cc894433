"""Finds each device's backend, and builds its kernels at their first use."""

import torch

from hf_exq.ops.launch import cpu
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.cuda import CudaLibrary

_opened: dict[torch.device, CudaLibrary] = {}


def load(device: torch.device) -> CudaLibrary:
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if device not in _opened:
        _opened[device] = CudaLibrary.open(device)
    return _opened[device]


def find_cuda(device: torch.device) -> CudaLibrary | None:
    """The device's backend if it is CUDA's, for what only that one does."""
    return _opened.get(device) or (load(device) if device.type == "cuda" and not torch.version.hip else None)


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % getattr(find(tensor.device), "alignment", 1) == 0


def find(device: torch.device) -> Library | None:
    """The device's backend, or None if it has none."""
    return find_cuda(device) or (cpu.find() if device.type == "cpu" else None)
