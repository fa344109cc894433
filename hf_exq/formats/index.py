"""Lists the names, shapes and dtypes of a checkpoint's tensors, without reading their data."""

import json
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open

from hf_exq.formats.errors import CheckpointError, unsupported
from hf_exq.formats.gguf.file import is_gguf
from hf_exq.formats.module import TensorInfo

_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16, "I16": torch.int16,
    "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64, "I64": torch.int64,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "F4": torch.float4_e2m1fn_x2,
}  # fmt: skip
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_HEADER_LIMIT = 100_000_000  # the limit that safetensors sets, in bytes
_DOWNLOAD_AGAIN = "Download it again; in a git clone, run `git lfs pull`."


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). Correct it or download it again.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(contents := read_json(path), dict):
        raise ValueError(f"{path} must hold an object, not {contents!r:.60}. Correct or delete it.")
    return contents


def tensor_ranges(file: BinaryIO) -> dict[str, range]:
    """Return each tensor's byte range in a freshly opened safetensors file, or nothing if the header is damaged."""
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, _HEADER_LIMIT)))
        offsets = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
        return {name: range(8 + length + first, 8 + length + end) for name, (first, end) in offsets.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def open_safetensors(path: Any, framework: str = "pt", *args: Any, opener: Any = safe_open, **options: Any) -> Any:
    """As `safe_open`, but also for a file larger than the host's memory, which Linux refuses to map for torch."""
    try:
        return opener(path, framework, *args, **options)
    except RuntimeError as error:
        if "unable to mmap" not in str(error):
            raise
        return opener(path, framework, *args, **options | {"backend": "pread"})


def _first_cut_tensor(path: Path) -> str | None:
    """Name the first tensor that reaches past the end of a truncated safetensors file, if its header is whole."""
    with path.open("rb") as file:
        ends, size = [(own.stop, name) for name, own in tensor_ranges(file).items()], path.stat().st_size
    return min((end for end in ends if end[0] > size), default=(0, None))[1]


def _index_safetensors(path: Path) -> dict[str, TensorInfo]:
    try:
        with open_safetensors(path) as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            headers = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except SafetensorError as error:
        cut = _first_cut_tensor(path)
        problem = f"is truncated: it ends before tensor {cut} does" if cut else f"is truncated or damaged ({error})"
        raise CheckpointError(f"{path} {problem}. {_DOWNLOAD_AGAIN}") from error
    return _typed(path, headers)


def _typed(path: Path, headers: Mapping[str, tuple[tuple[int, ...], str]]) -> dict[str, TensorInfo]:
    for name, (_, dtype) in headers.items():
        if dtype not in _DTYPES:
            raise unsupported(str(path), f"tensors of type {dtype}, as {name} is")
    return {name: TensorInfo(path, shape, _DTYPES[dtype]) for name, (shape, dtype) in headers.items()}


def _index_pickle(path: Path) -> dict[str, TensorInfo]:
    try:
        # Only zip archives can be mapped. Files from before torch 1.6 are read whole, which also finds a truncation.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or holds Python objects other than weights, which are never loaded because that "
            f"could run code. Use a safetensors release if there is one. Otherwise: {_DOWNLOAD_AGAIN}"
        ) from error
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise CheckpointError(f"{path} is truncated or damaged ({error}). {_DOWNLOAD_AGAIN}") from error
    if not isinstance(state, Mapping) or not any(isinstance(value, torch.Tensor) for value in state.values()):
        raise CheckpointError(f"{path} does not map tensor names to tensors. Save the model's state_dict() instead.")
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    return {name: TensorInfo(path, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def index_headers(file: str, headers: Mapping[str, Any]) -> dict[str, TensorInfo]:
    """Index a file that stays on the Hub, from the headers that huggingface_hub has parsed."""
    return _typed(Path(file), {name: (tuple(each.shape), each.dtype) for name, each in headers.items()})


def index_tensors(files: Iterable[str | PathLike]) -> dict[str, TensorInfo]:
    """Index every tensor of these safetensors, .bin or .pt files by name."""
    index: dict[str, TensorInfo] = {}
    for path in map(Path, files):
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. {_DOWNLOAD_AGAIN}")
        if is_gguf(path):
            raise CheckpointError(f"{path} is a GGUF file, whatever its extension. Name it in place of its folder.")
        tensors = _index_safetensors(path) if path.suffix == ".safetensors" else _index_pickle(path)
        if name := min(tensors.keys() & index.keys(), default=None):
            raise CheckpointError(f"Tensor {name} is in both {index[name].file} and {path}. Remove the stale file.")
        index |= tensors
    return index


def index_checkpoint(entry: str | PathLike) -> dict[str, TensorInfo]:
    """Index one weight file, or the shards that an `.index.json` lists."""
    entry = Path(entry)
    if entry.suffix != ".json":
        return index_tensors([entry])
    contents = read_json(entry)
    places = contents.get("weight_map") if isinstance(contents, dict) else None
    if not places or not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise CheckpointError(f"{entry} has no `weight_map` from tensor names to files. {_DOWNLOAD_AGAIN}")
    shards = {file: name for name, file in places.items()}
    for file, name in shards.items():
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise CheckpointError(f"{entry} places tensor {name} in {file}, outside the checkpoint's folder.")
        if not (entry.parent / file).is_file():
            raise CheckpointError(f"{entry.parent / file}, the shard with tensor {name}, is missing. {_DOWNLOAD_AGAIN}")
    index = index_tensors(entry.parent / file for file in sorted(shards))
    if name := min(places.keys() - index.keys(), default=""):
        raise CheckpointError(
            f"{entry.parent / places[name]}: tensor {name} is missing, though {entry.name} lists it. {_DOWNLOAD_AGAIN}"
        )
    return index
