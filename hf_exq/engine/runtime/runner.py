"""Runs one step of the engine: any sequences, each with any number of new tokens."""

import bisect
import contextlib
import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.engine.model.adapters import AdapterTable
from hf_exq.engine.model.decoder import Decoder
from hf_exq.engine.model.rotary import MAX_TABLES
from hf_exq.engine.step.batch import Batch, Offsets, Segment
from hf_exq.engine.step.context import QueryTiles, Step
from hf_exq.engine.step.pages import PageFormat
from hf_exq.ops.attention import long_runs
from hf_exq.ops.attention.paged import MAX_HEAD_SIZE, TOKEN_BYTES
from hf_exq.ops.experts.lora import Copies
from hf_exq.ops.launch import abi, lending
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.launch.queue import Queue, SideStream
from hf_exq.ops.linear import lora
from hf_exq.ops.rowwise import Norm, rms_norm

MAX_GRAPHS = 48
FIRST_BATCH_BYTES = 256 << 10


class StepModel(NamedTuple):
    """Everything that a step needs except its batch."""

    decoder: Decoder
    adapters: AdapterTable
    format: PageFormat


class BuiltStep(NamedTuple):
    graph: Graph
    embedded: torch.Tensor
    normed: torch.Tensor


def _past_copy_bytes(model: StepModel, segments: Sequence[Segment]) -> int:
    """Estimates the memory that a long run needs, as it attends to a copy of one layer's past."""
    format, longest = model.format, max(each.sequence.length for each in segments)
    return 2 * sum(format.page_bytes) * longest // (len(model.decoder.attention_heads) * format.page_tokens)


class Runner:
    """Holds the graphs of steps, and the memory that they share. Only one call uses a runner at a time."""

    def __init__(self, kernels: Library, *later: Library) -> None:
        """`kernels` are the first partition's. Each `later` partition gets a runner of its own."""
        self._later = [Runner(each) for each in later]
        self.kernels, self.side = kernels, SideStream(kernels)
        self._graphs: dict[Any, BuiltStep] = {}  # the most recently used last
        self._arena: list[torch.UntypedStorage] = []
        self._batch = self._allocate(FIRST_BATCH_BYTES, torch.uint8)
        self._frequencies = self._allocate(MAX_TABLES * MAX_HEAD_SIZE // 2, torch.float32)
        self._rope_scales: tuple[float, ...] = ()
        self._copies_at = self._allocate(1, torch.int64).zero_()

    def _allocate(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):  # A later call may be outside inference mode.
            return torch.empty(size, dtype=dtype, device=self.kernels.device)

    def serves(self, *partitions: Library) -> bool:
        """Whether it was made for these devices' current streams, on which its last kernels may still be running."""
        own = [(runner.kernels, runner.side.caller.cuda_stream) for runner in (self, *self._later)]
        return own == [(kernels, kernels.stream_handle()) for kernels in partitions]

    def drain(self) -> None:
        for runner in (self, *self._later):
            runner.side.stream.synchronize()
            runner.side.caller.synchronize()

    @contextlib.contextmanager
    def with_copies(self, decoder: Decoder) -> Iterator[None]:
        """Makes steps read the experts' adapters from faster copies. These end with the call, so none goes stale."""
        with contextlib.ExitStack() as stack:
            for runner, plan in zip((self, *self._later), decoder.copy_plans, strict=True):
                if plan.offsets:
                    stack.enter_context(plan.carried_out(runner.kernels, runner._copies_at, decoder.dtype))
            yield

    def set_rope(self, tables: Sequence[tuple[torch.Tensor, float]]) -> None:
        """Uploads the RoPE tables. Each has its frequencies, and a factor for its sines and cosines."""
        for own, (frequencies, _) in zip(self._frequencies.view(MAX_TABLES, -1), tables, strict=False):
            own[: len(frequencies)] = frequencies
        self._rope_scales = tuple([scale for _, scale in tables])
        for runner in self._later:
            runner.set_rope(tables)

    def step(
        self,
        model: StepModel,
        segments: Sequence[Segment],
        embedded: torch.Tensor,
        last_only: bool = False,
        layer_inputs: list[torch.Tensor] | None = None,
        aside: bool = False,
    ) -> torch.Tensor:
        """Returns the last norm's output for the segments' tokens, whose embeddings are the rows of `embedded`.

        The result is valid until the next step. With `last_only` it has one row for each segment. With `aside`, the
        step may run on the side stream, which the caller must then wait for.
        """
        decoder = model.decoder
        if not decoder.is_spread:
            return self._run(model, 0, segments, embedded, last_only, layer_inputs, aside)
        hidden, extras = decoder.split_input(embedded)
        for partition, runner in enumerate((self, *self._later)):  # torch's copies order the devices' streams.
            given = torch.cat([each.to(runner.kernels.device) for each in (hidden, extras) if each is not None], dim=1)
            hidden = runner._run(
                model, partition, segments, given, last_only and partition == len(self._later), layer_inputs
            )
        if decoder.norm_is_apart:
            assert isinstance(decoder.norm, Norm)
            hidden = rms_norm(Queue(decoder.norm_kernels), hidden.to(decoder.norm_kernels.device), decoder.norm)
        return hidden.to(self.kernels.device)

    def _run(
        self,
        model: StepModel,
        partition: int,
        segments: Sequence[Segment],
        embedded: torch.Tensor,
        last_only: bool,
        layer_inputs: list[torch.Tensor] | None,
        aside: bool = False,
    ) -> torch.Tensor:
        batch = Batch(segments, model.format, partition)
        decodes = all(segment.decodes for segment in segments)
        buckets = self.kernels.decode_buckets if decodes else self.kernels.prompt_buckets
        blocks = model.decoder.tile_blocks
        lending.start_step(self.kernels.device, 0 if decodes else _past_copy_bytes(model, segments), batch.rows)
        if batch.rows > buckets[-1] or layer_inputs is not None:
            return self._launch(model, batch, embedded, decodes, last_only, layer_inputs)

        rows = buckets[bisect.bisect_left(buckets, batch.rows)]
        if has_tiles := not (decodes and model.decoder.can_decode(model.format)):
            batch.cut(model.decoder.tile_tokens, model.decoder.split_places, torch.inf)
        bands = model.adapters.mix_bands(rows)
        offsets = batch.offsets(rows, rows + blocks if has_tiles else 0, bands)
        mix = lora.pack_mix(batch.adapter_runs(), model.adapters.first_ranks, rows, bands) if bands else b""
        data = batch.pack(offsets, mix)
        if len(data) > len(self._batch):
            self.drain()
            self._graphs.clear()
            self._batch = self._allocate(2 * len(data), torch.uint8)

        shape = (rows, embedded.shape[1], decodes, batch.is_spatial)
        key = (model.decoder.signature, model.adapters.signature, model.format.bits, self._rope_scales, shape)
        built = self._graphs.pop(key, None)
        built = self._graphs[key] = built or self._build(model, rows, embedded.shape[1], offsets, decodes, partition)
        side = self.side if aside else None
        self.kernels.upload(data, self._batch, side.stream if side else None)  # This overlaps the head and sampler.
        is_full = batch.rows == rows
        (built.embedded if is_full else built.embedded[: batch.rows]).copy_(embedded)
        built.graph.replay(side)
        if last_only:
            return built.normed.index_select(0, self._last_rows(batch))
        return built.normed if is_full else built.normed[: batch.rows]

    def _last_rows(self, batch: Batch) -> torch.Tensor:
        ends = itertools.accumulate(len(segment.positions) for segment in batch.segments)
        return self.kernels.upload(array("q", [end - 1 for end in ends]).tobytes()).view(torch.int64)

    def _describe(self, queue: Queue, model: StepModel, data: torch.Tensor, offsets: Offsets, **more: Any) -> Step:
        address, tables = data.data_ptr(), self._frequencies.view(MAX_TABLES, -1)
        tokens = [offsets.tokens(address, tables[at].data_ptr(), scale) for at, scale in enumerate(self._rope_scales)]
        adapters, states = model.adapters.linears, offsets.states_at(address)
        if copied := model.decoder.copy_plans[more["partition"]].offsets:
            more["copies"] = Copies(self._copies_at.data_ptr(), copied)
        return Step(queue, model.format, tokens, address + offsets.table, adapters=adapters, states=states, **more)

    def _build(
        self, model: StepModel, rows: int, width: int, offsets: Offsets, decodes: bool, partition: int
    ) -> BuiltStep:
        if len(self._graphs) >= MAX_GRAPHS:
            self.drain()
            del self._graphs[next(iter(self._graphs))]
        graph, bands = Graph(self.kernels, self._arena), model.adapters.mix_bands(rows)
        mix = lora.Mix(self._batch.data_ptr() + offsets.mix, bands, model.adapters.is_named) if bands else None
        tiles = QueryTiles(model.decoder.tile_blocks, model.decoder.split_places)
        step = self._describe(
            graph, model, self._batch, offsets, partition=partition, decodes=decodes, tiles=tiles, mix=mix
        )
        step = step._replace(slots=(step.tokens[0].tokens + abi.Token.slot.offset, TOKEN_BYTES // 4))
        with graph.building():
            embedded = graph.empty((rows, width), model.decoder.dtype)
            return BuiltStep(graph, embedded, model.decoder.run(step, embedded))

    def _launch(
        self,
        model: StepModel,
        batch: Batch,
        embedded: torch.Tensor,
        decodes: bool,
        last_only: bool,
        layer_inputs: list[torch.Tensor] | None,
    ) -> torch.Tensor:
        queue = Queue(self.kernels, overlap=True)  # The batch's upload waits for any earlier write to a weight.
        decoder, uploads = model.decoder, []  # The uploads must outlive the launches.

        def described(batch: Batch, long_tokens: float) -> Step:
            if not (decodes and decoder.can_decode(model.format)):
                batch.cut(decoder.tile_tokens, decoder.split_places, long_tokens)
            offsets = batch.offsets(batch.rows, batch.tile_count)
            uploads.append(self.kernels.upload(batch.pack(offsets)))
            tiles = QueryTiles(batch.tile_count, decoder.split_places) if batch.tile_count else None
            runs = {"partition": batch.partition, "adapter_runs": batch.adapter_runs(), "long_runs": batch.long_runs}
            return self._describe(queue, model, uploads[-1], offsets, decodes=decodes, tiles=tiles, **runs)

        if not embedded.is_contiguous() or embedded.data_ptr() % 16:
            embedded = embedded.clone(memory_format=torch.contiguous_format)
        taken = [heads.takes_long_runs for heads in decoder.attention_heads]
        has_long_runs = any(taken) and long_runs.is_available(queue)
        step = described(batch, long_runs.FEWEST_TOKENS if has_long_runs else torch.inf)
        if step.long_runs and not all(taken):
            step = step._replace(in_tiles=described(Batch(batch.segments, model.format, batch.partition), torch.inf))
        wanted = None
        if last_only:
            wanted = step._replace(adapter_runs=batch.adapter_runs(last_only=True)), self._last_rows(batch)
        return decoder.run(step, embedded, layer_inputs, wanted)
