"""The package's logger."""

import functools
import logging

logger = logging.getLogger("hf_exq")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("hf-exq: %s", message)
