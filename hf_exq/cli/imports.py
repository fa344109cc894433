"""Keeps Python's garbage collector away from the libraries, which would cost a command over a second."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Wraps a process's first import of torch and transformers, whose objects last until it exits."""
    if "torch" in sys.modules or not gc.isenabled():  # The caller is a program with objects of its own.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)  # The interpreter would otherwise collect several times as it ends.
