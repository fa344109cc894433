"""How a calibration divides its work, given a GPU's spare memory. That changes its result only by rounding."""

from typing import Any, NamedTuple

from hf_exq.calibration.own_text import LONGEST, ROWS
from hf_exq.calibration.texts import BATCH_TOKENS

MOST_BATCH_TOKENS, MOST_ROWS = 16384, 128
WIDEST_MLP = 8  # times the hidden size
ACTIVATION_BYTES = 20  # for each token and each column of the widest input


class Room(NamedTuple):
    rows: int = ROWS  # texts that are written at once
    batch_tokens: int = BATCH_TOKENS
    holds_streams: bool = False  # whether the hidden states stay on the GPU

    @classmethod
    def of(cls, config: Any, tokens: int, spare: int) -> "Room":
        """Each of the three takes up to half of the `spare` bytes, and the text is written before the rest."""
        hidden, layers = getattr(config, "hidden_size", None), getattr(config, "num_hidden_layers", None)
        if not (hidden and layers):
            return cls()
        rows = spare // 2 // (4 * layers * hidden * LONGEST)
        batch_tokens = spare // 2 // (ACTIVATION_BYTES * WIDEST_MLP * hidden)
        fitted = _doubled(ROWS, min(rows, MOST_ROWS)), _doubled(BATCH_TOKENS, min(batch_tokens, MOST_BATCH_TOKENS))
        return cls(*fitted, spare // 2 > 2 * 4 * tokens * hidden)


def _doubled(least: int, most: int) -> int:
    return least << (max(most // least, 1).bit_length() - 1)
