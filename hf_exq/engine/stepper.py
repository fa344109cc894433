"""Advances one call's sequences by a token at a time, on a stream of its own."""

import torch

from hf_exq.engine.decoder import Decoder
from hf_exq.engine.request import Request
from hf_exq.engine.workspace import Workspace


class Stepper:
    """Between `start` and `finish` the layers run beside whatever the caller does on the current stream."""

    def __init__(self, decoder: Decoder, workspace: Workspace, request: Request) -> None:
        """The request's cache must hold the prompt."""
        self._decoder, self._workspace = decoder, workspace
        self._stream = decoder.kernels.current_stream()
        self._step = workspace.step(decoder, request.cache_bits, len(request.input_ids))
        self.length: int = request.cache.get_seq_length()
        self.running = False
        workspace.storage.load(request.cache, keep=request.cache_is_returned)

        # Cursors point at the prompt's last token, and `start` moves them on.
        index, first, position = self._step.positions.cursors.unbind(1)
        mask, position_ids = request.inputs.get("attention_mask"), request.inputs.get("position_ids")
        index.fill_(self.length - 1)
        first.zero_() if mask is None else first.copy_((mask == 0).sum(1))
        position.copy_(index if position_ids is None else position_ids[:, -1])
        self._one_token = (torch.arange(3, dtype=torch.int32, device=index.device) != 1).int()
        self._step.positions.frequencies.copy_(decoder.rotary.inv_freq)
        self._rescales_from = self._first_rescaled_length(position)

    def _first_rescaled_length(self, positions: torch.Tensor) -> float:
        """Dynamic and long RoPE change their frequencies once a position passes the trained context."""
        rotary = self._decoder.rotary
        if "dynamic" in rotary.rope_type:
            trained = rotary.original_max_seq_len
        elif rotary.rope_type == "longrope":
            trained = rotary.config.rope_parameters["original_max_position_embeddings"]
        else:
            return torch.inf
        return self.length + trained - int(positions.max()) - 1

    def start(self, tokens: torch.Tensor) -> None:
        decoder, step, storage = self._decoder, self._step, self._workspace.storage
        if not storage.has_room_after(self.length):
            storage.grow(self.length, self._stream)
        cursors = step.positions.cursors.add_(self._one_token)
        if self.length >= self._rescales_from:
            decoder.rotary(step.embedded, cursors[:, 2:].long())
            step.positions.frequencies.copy_(decoder.rotary.inv_freq)
        step.embedded.copy_(decoder.embedding(tokens.to(cursors.device)[:, None])[:, 0])
        step.graph.replay(self._workspace.stream, after=self._stream)
        self.running = True

    def finish(self) -> torch.Tensor:
        """The logits, [rows, 1, vocabulary]. The host does not wait for them."""
        self._stream.wait_stream(self._workspace.stream)
        self.running = False
        self.length += 1
        return self._decoder.head(self._step.normed[:, None])
