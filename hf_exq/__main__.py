"""`python -m hf_exq`, the same as the `hf-exq` command."""

import sys

from hf_exq.cli import main

if __name__ == "__main__":
    sys.exit(main())
