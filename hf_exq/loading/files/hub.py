"""Detects that the Hub is down, so that a cached model loads without delay.

huggingface_hub retries for about 20 s for each file that the cache does not know, even for one that may not exist.
"""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from hf_exq import upstream
from hf_exq.log import warn_once

PATIENCE = 3.0  # seconds that the Hub has to answer
QUIET_PERIOD = 30.0  # seconds for which the Hub is not asked again after a failure
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_failures: dict[str, float] = {}  # when each host last failed


def pinned_commit(options: Mapping[str, Any]) -> str | None:
    """Return the commit that transformers resolved the revision to. Its releases pass that on in different ways."""
    return options.get(upstream.COMMIT_OPTION) or getattr(options.get("revision"), "resolved", None)


def look_in_cache(name: str, filename: str, options: Mapping[str, Any]) -> object:
    """Return a cached file's path as a string, None if it is unknown, or a sentinel if it is known not to exist."""
    path, revision = os.path.join(options.get("subfolder") or "", filename), options.get("revision")
    try:
        return try_to_load_from_cache(name, path, options.get("cache_dir"), pinned_commit(options) or revision)
    except HFValidationError:  # The name is not a Hub id.
        return None


def _cached_config(name: str, options: Mapping[str, Any]) -> Path | None:
    """Return the path of a model's or an adapter's cached config, if its weights are cached too."""
    found = (look_in_cache(name, filename, options) for filename in _CONFIGS)
    config = next((Path(path) for path in found if isinstance(path, str)), None)
    return config if config and any(file.suffix in _WEIGHT_SUFFIXES for file in config.parent.iterdir()) else None


def answers(name: str, filename: str, options: Mapping[str, Any]) -> bool:
    url = hf_hub_url(name, filename, subfolder=options.get("subfolder"), revision=options.get("revision"))
    host = url.partition(f"/{name}/resolve/")[0]
    if host in _failures and time.monotonic() < _failures[host] + QUIET_PERIOD:
        return False
    try:
        get_hf_file_metadata(url, token=options.get("token"), timeout=PATIENCE)
    except EntryNotFoundError:
        pass
    except Exception as error:  # The type of the error depends on huggingface_hub's HTTP client.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            return False  # The Hub is up, but does not let us see this repository.
        _failures[host] = time.monotonic()
        warn_once(f"the Hub does not answer ({type(error).__name__}), so cached files are used as they are.")
        return False
    return True


def folder_while_down(name: str, options: Mapping[str, Any]) -> Path | None:
    """Return the cached folder of a model or adapter if it holds the weights and the Hub cannot be asked."""
    if os.path.isdir(name) or options.get("force_download") or not (config := _cached_config(name, options)):
        return None
    may_ask = not (options.get("local_files_only") or is_offline_mode())
    if may_ask and answers(name, config.name, options):
        return None
    return config.parents[len(Path(options.get("subfolder") or "").parts)]
