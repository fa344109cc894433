"""`hf-exq`, on the emulated kernels where it sees no GPU, and with a line on stdout for each call of the fused loop.

The model's own process, where transformers starts one, imports this module too.
"""

import sys

import pytest
import torch

from hf_exq.cli import main
from hf_exq.engine import loop
from tests import emulator

fused_generate = loop.generate


def announced_generate(*arguments):
    print("fused", flush=True)
    return fused_generate(*arguments)


loop.generate = announced_generate
if not torch.cuda.is_available():
    emulator.install(pytest.MonkeyPatch())

if __name__ == "__main__":
    sys.exit(main())
