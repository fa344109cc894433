"""Fetches only the header of a GGUF file on the Hub, so that a model can be judged before it is downloaded."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.file import HEADER_LIMIT, GgufFile, HeaderOverrun, read_part

FIRST_BYTES = 8 << 20  # The length of a header is not stored. Most fit in this, and the rest take further requests.


def _holds_setting(architecture: Any, name: str) -> bool:
    """Whether a tensor is one of the small ones that the config is read from."""
    is_scale = architecture == "muse-glimmer" and name.endswith(("attn_q_norm.weight", "attn_k_norm.weight"))
    return is_scale or name.startswith("rope_")


def _copy_range(url: str, token: Any, wanted: range, copy: BinaryIO) -> None:
    headers = build_hf_headers(token=token) | {"Range": f"bytes={wanted.start}-{wanted.stop - 1}"}
    headers["Accept-Encoding"] = "identity"
    with get_session().stream("GET", url, headers=headers, timeout=30, follow_redirects=True) as response:
        if response.status_code not in (200, 206):
            raise OSError(f"{url} answers with status {response.status_code}. Download the file, and name its path.")
        copy.seek(wanted.start if response.status_code == 206 else 0)  # A mirror may ignore the range.
        for chunk in response.iter_bytes():
            copy.write(chunk[: wanted.stop - copy.tell()])
            if copy.tell() == wanted.stop:
                return copy.flush()
    raise OSError(f"The download of {url} ended early. Try again.")


def fetch_headers(name: str, filenames: Sequence[str], options: Mapping[str, Any], folder: Path) -> list[Path]:
    """Make sparse files in `folder` that are as long as the Hub's, but hold only their headers and settings."""
    first = _fetch_header(name, filenames[0], options, folder, None)
    architecture = first.metadata.get("general.architecture")  # The later parts of a split file do not state it.
    return [first.path, *(_fetch_header(name, each, options, folder, architecture).path for each in filenames[1:])]


def _fetch_header(name: str, filename: str, options: Mapping[str, Any], folder: Path, architecture: Any) -> GgufFile:
    url = hf_hub_url(name, filename, subfolder=options.get("subfolder"), revision=options.get("revision"))
    token, path = options.get("token"), folder / Path(filename).name
    size = get_hf_file_metadata(url, token=token).size or 0
    most = min(size, HEADER_LIMIT)
    ends = sorted({min(FIRST_BYTES << doublings, most) for doublings in range(HEADER_LIMIT.bit_length())})
    with path.open("wb") as copy:
        copy.truncate(size)
        for start, end in itertools.pairwise([0, *ends]):
            _copy_range(url, token, range(start, end), copy)
            try:
                part = read_part(path, end)
                break
            except CheckpointError as error:
                if end == most or not isinstance(error, HeaderOverrun):
                    raise CheckpointError(str(error).replace(str(path), f"{name}:{filename}")) from None
        architecture = architecture or part.metadata.get("general.architecture")
        for each in (tensor for key, tensor in part.tensors.items() if _holds_setting(architecture, key)):
            _copy_range(url, token, range(each.offset, each.offset + min(each.nbytes, FIRST_BYTES)), copy)
    return part
