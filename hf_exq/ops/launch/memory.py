"""How much memory a GPU has left."""

import psutil
import torch

_OWN_SEGMENT_BYTES, _SEGMENT_STEP = 10 << 20, 2 << 20  # torch gives a tensor this large a segment of its own.


def shares_host_memory(device: torch.device | int) -> bool:
    """True for a GPU that has no memory of its own, as in a DGX Spark or a Jetson."""
    return bool(torch.cuda.get_device_properties(device).is_integrated)


def _is_gpu(device: torch.device | int) -> bool:
    return isinstance(device, int) or device.type == "cuda"


def held_bytes(device: torch.device | int) -> tuple[int, int]:
    """Returns what torch has reserved and allocated. Its functions for these sort all statistics, which is slow."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device) if _is_gpu(device) else None
    reserved, allocated = (
        statistics[each]["all"]["current"] if statistics else 0 for each in ("reserved_bytes", "allocated_bytes")
    )
    return reserved, allocated


def free_bytes(device: torch.device | int) -> int:
    """Returns the free bytes, including what torch's allocator holds unused.

    On a GPU that shares the host's memory, CUDA counts the page cache as used, although Linux gives it up on demand.
    Reading a checkpoint fills that cache, so the host's own figure is used there.
    """
    reserved, allocated = held_bytes(device)
    free = psutil.virtual_memory().available if shares_host_memory(device) else torch.cuda.mem_get_info(device)[0]
    return free + reserved - allocated


def allowed_of(free: int, device: torch.device) -> int:
    """Returns how many of the `free` bytes torch may still allocate under `set_per_process_memory_fraction`."""
    if not _is_gpu(device):
        return free
    limit = torch.cuda.get_per_process_memory_fraction(device) * torch.cuda.get_device_properties(device).total_memory
    return min(free, int(limit) - held_bytes(device)[1])


def with_padding(size: int) -> int:
    """Returns the bytes that a large tensor takes from the driver."""
    return size if size < _OWN_SEGMENT_BYTES else -(-size // _SEGMENT_STEP) * _SEGMENT_STEP


def keep_driver_room(device: torch.device, size: int) -> None:
    """Frees torch's unused blocks if the driver has fewer bytes left. cuBLAS and graphs cannot use those blocks."""
    if _is_gpu(device) and torch.cuda.mem_get_info(device)[0] < size:
        return_unused(device)


def return_unused(device: torch.device) -> None:
    """Gives the blocks that torch's allocator holds unused back to the driver."""
    if _is_gpu(device):
        torch.cuda.empty_cache()
