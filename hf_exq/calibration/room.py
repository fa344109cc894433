"""How a calibration divides its work, given a GPU's spare memory. That changes its result only by rounding."""

from typing import Any, NamedTuple

from hf_exq.calibration.own_text import ROWS, Budget
from hf_exq.calibration.texts import BATCH_TOKENS
from hf_exq.nn.stock import residual_streams

MOST_BATCH_TOKENS, MOST_ROWS = 16384, 128
WIDEST_MLP = 8  # times the hidden size
ACTIVATION_BYTES = 20  # for each token and each column of the widest input


class Memory(NamedTuple):
    """The bytes that a calibration finds. Of several GPUs, the tightest counts."""

    free: int  # beside the model
    spare: int  # beside the model and the solver; negative if the solver does not fit
    parkable: int  # packed weights that can wait on the host while one block is solved
    host: int  # what the host has beside the recorded activations

    @property
    def to_park(self) -> int:
        """Twice the shortfall if possible, since the allocator cannot use all the gaps that parked layers leave."""
        return max(min(-2 * self.spare, self.parkable, self.host), 0)

    @property
    def missing(self) -> int:
        return max(-self.spare - self.to_park, -self.host, 0)


class Room(NamedTuple):
    rows: int = ROWS  # texts that are written at once
    batch_tokens: int = BATCH_TOKENS
    holds_streams: bool = False  # whether the hidden states stay on the GPU
    parked_bytes: int = 0

    @classmethod
    def of(cls, config: Any, budget: Budget, memory: Memory | None) -> "Room":
        """The KV cache may take half of the free memory. Later, a batch and the streams each take half the spare."""
        hidden, layers = getattr(config, "hidden_size", None), getattr(config, "num_hidden_layers", None)
        if not (memory and hidden and layers):
            return cls(parked_bytes=memory.to_park if memory else 0)
        heads, head_size = getattr(config, "num_key_value_heads", None), getattr(config, "head_dim", None)
        keys = heads * head_size if isinstance(heads, int) and isinstance(head_size, int) else hidden
        rows = memory.free // 2 // (4 * layers * keys * budget.length)
        batch_tokens = memory.spare // 2 // (ACTIVATION_BYTES * WIDEST_MLP * hidden)
        fitted = _doubled(1, min(rows, MOST_ROWS)), _doubled(BATCH_TOKENS, min(batch_tokens, MOST_BATCH_TOKENS))
        streams = residual_streams(config)
        state_bytes = 4 * budget.tokens * hidden * streams
        return cls(*fitted, memory.spare // 2 > 2 * state_bytes, memory.to_park)


def _doubled(least: int, most: int) -> int:
    return least << (max(most // least, 1).bit_length() - 1)
