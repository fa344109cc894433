"""`hf-exq`, on the emulated kernels where it sees no GPU. The model's own process imports this module too."""

import sys

from hf_exq.cli import main

if __name__ == "__main__":
    sys.exit(main())
else:
    import pytest
    import torch

    from tests import emulator

    if not torch.cuda.is_available():
        emulator.install(pytest.MonkeyPatch())
