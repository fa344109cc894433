"""Keeps weights in pinned host memory, as tensors of the GPU that reads them there.

To torch, transformers and PEFT such a model is on one device, so nothing needs a hook, and a graph only holds another
address. A few rows read a weight over the bus as they multiply. More rows would read it repeatedly, so they copy it.
"""

import ctypes
import weakref

import torch

from hf_exq.ops.launch import abi, library
from hf_exq.ops.launch.cuda import CudaLibrary
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import KernelWeight

_MARK = "_exq_pinned"
allocations: "set[int | None]" = set()  # the addresses. Without any, no weight needs to be fetched.


def _release(kernels: CudaLibrary, address: ctypes.c_void_p) -> None:
    allocations.discard(address.value)
    kernels.call("exq_unpin", address)


class _Allocation:
    def __init__(self, kernels: CudaLibrary, size: int) -> None:
        address = ctypes.c_void_p()
        kernels.call("exq_pin", ctypes.byref(address), ctypes.c_int64(size))
        allocations.add(address.value)
        weakref.finalize(self, _release, kernels, address).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }


def reserve(device: torch.device, size: int) -> torch.Tensor:
    """Returns `size` bytes of pinned memory as a tensor of `device`. Raises a RuntimeError if that fails."""
    if (kernels := library.find_cuda(device)) is None:
        raise RuntimeError(f"the kernels do not run on {device}")
    allocation = _Allocation(kernels, size)
    with torch.inference_mode(False):  # Inference tensors do not count writes, which the experts' cache must see.
        memory = kernels.alias(allocation)
    if memory.device != kernels.device:
        raise RuntimeError(f"memory that was pinned for {kernels.device} belongs to {memory.device}")
    setattr(memory.untyped_storage(), _MARK, True)
    return memory


def holds(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _MARK)


def copy_to(memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor into reserved `memory`, or into newly reserved memory if the size differs. Returns the copy."""
    memory = memory if memory.nbytes == tensor.nbytes else reserve(memory.device, tensor.nbytes)
    with torch.inference_mode(False):
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def fetched(queue: Queue, weight: KernelWeight) -> KernelWeight:
    """Returns the weight in the device's own memory. A pinned one is copied, for as long as the result is held."""
    if not holds(records := weight.records):
        return weight
    copy = queue.empty(records.shape, records.dtype)
    queue.run("exq_fetch", abi.Fetch(records.data_ptr(), copy.data_ptr(), records.nbytes))
    return weight._replace(records=copy)
