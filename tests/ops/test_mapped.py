"""Lookups in a table that stays in its files, against indexing in torch and against gguf's own decoders."""

import gc
import os

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.table import MappedTable, Shard
from hf_exq.ops import mapped, rowwise
from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.launch.queue import Queue
from tests.formats.gguf.test_blocks import random_blocks

ROWS = 301
BLOCKS = (Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.IQ4_NL, Type.MXFP4)


def stored(format, width):
    """Returns random rows as bytes, and their values."""
    if isinstance(format, Type):
        data = random_blocks(format, ROWS, width)
        return data, torch.from_numpy(gguf.quants.dequantize(data.numpy(), format))
    values = (torch.randn(ROWS, width) * torch.logspace(-3, 1.5, width)).to(format)
    return values.view(torch.uint8), values.float()


def table_of(folder, data, width, format, scale=1.0):
    """Writes uneven shards to two files, out of order and at odd offsets."""
    shards = {}
    for number, rows in reversed(list(enumerate(data.split([100, 1, 0, 150, 50])))):
        with (path := folder / f"{number % 2}").open("ab") as file:
            file.write(b"odd")
            shards[number] = Shard(path, file.tell(), len(rows))
            file.write(rows.numpy().tobytes())
    return MappedTable([shards[number] for number in sorted(shards)], width, format, scale)


def test_every_format_gives_its_exact_values_on_the_device_and_on_the_host(kernels, tmp_path):
    floats = [(torch.bfloat16, 128), (torch.float16, 5), (torch.float32, 1100), (torch.float8_e4m3fn, 160)]
    for number, (format, width) in enumerate([*floats, *((each, 160) for each in BLOCKS)]):
        (folder := tmp_path / str(number)).mkdir()
        scale = 0.37 if format == torch.float8_e4m3fn else 1.0
        data, values = stored(format, width)
        table, values = table_of(folder, data, width, format, scale), values * scale
        ids = torch.cat([torch.tensor([0, 99, 100, 101, 250, 251, 300, 100]), torch.randint(ROWS, (29,))])
        for dtype in {torch.float32, *kernels.dtypes}:
            found = mapped.lookup(Queue(kernels), table, ids.to(kernels.device), dtype)
            assert torch.equal(found.cpu(), values[ids].to(dtype)), (format, dtype)
            assert torch.equal(table.decode(table.read(ids), dtype), values[ids].to(dtype)), (format, dtype)
        assert torch.equal(torch.cat(list(table.pieces(50, 260))), data[50:260])


def test_many_rows_from_cold_and_deleted_files_with_zeros_for_negative_ids(kernels, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "LEAST_STREAM_ROWS", 700)
    data, values = stored(torch.float16, 16)
    table, ids = table_of(tmp_path, data, 16, torch.float16), torch.randint(-40, ROWS, (3, 1500))
    for path, file in table.files.items():
        os.fsync(file.descriptor)
        file.advise(0, 0, "DONTNEED")
        path.unlink()
    mapped.Lookup(Queue(kernels), table, ids[2].to(kernels.device), torch.float32)  # as in a step that fails
    lookups = [mapped.Lookup(Queue(kernels), table, each, torch.float32) for each in ids.to(kernels.device)]
    found = [each.rows() for each in lookups]
    assert mapped.lookup(Queue(kernels), table, ids[0, :0], torch.float32).shape == (0, 16)
    del table, file, lookups  # The reads may still be queued.
    assert torch.equal(torch.stack(found).cpu(), values[ids] * (ids >= 0)[..., None])


def test_a_graph_awaits_the_rows_of_each_replay_and_outlives_the_table(kernels, tmp_path):
    data, values = stored(torch.bfloat16, 24)
    table, graph = table_of(tmp_path, data, 24, torch.bfloat16), Graph(kernels)
    ids, all_ids = torch.zeros(2, 16, dtype=torch.int64, device=kernels.device), torch.randint(ROWS, (20, 2, 16))
    with graph.building():
        lookups = [mapped.Lookup(graph, table, each, torch.float16) for each in ids]
        outputs = [rowwise.blend(graph, rows := each.rows(), rows, residual=rows) for each in reversed(lookups)]
    del table, lookups
    gc.collect(0)
    found = []
    for each in all_ids.to(kernels.device):
        ids.copy_(each)
        graph.replay()
        found.append(torch.stack(outputs[::-1]))
    assert torch.equal(torch.stack(found).cpu(), 2 * values[all_ids].half())


def test_a_row_that_cannot_be_read_is_nan_and_the_next_lookup_says_why(kernels, tmp_path):
    data, values = stored(torch.float16, 8)
    table, ids = table_of(tmp_path, data, 8, torch.float16), torch.tensor([ROWS, 0], device=kernels.device)
    found = mapped.lookup(Queue(kernels), table, ids, torch.float32).cpu()
    assert found[0].isnan().all()
    assert torch.equal(found[1], values[0])
    with pytest.raises(CheckpointError, match="could not read a row.*past the end"):
        mapped.lookup(Queue(kernels), table, ids, torch.float32)

    os.utime(tmp_path / "0", (1, 1))
    graph, first = Graph(kernels), ids[1:]
    with graph.building():
        found = mapped.lookup(graph, table, first, torch.float32)
    os.truncate(tmp_path / "0", 10)
    graph.replay()
    assert found.isnan().all()
    with pytest.raises(CheckpointError, match="0 was overwritten"):
        mapped.lookup(Queue(kernels), table, first, torch.float32)


def test_thousands_of_queued_steps_each_get_their_own_rows(gpu, tmp_path):
    data, values = stored(torch.float16, 128)
    table, graph, stream = table_of(tmp_path, data, 128, torch.float16), Graph(gpu), Queue(gpu, overlap=True)
    ids, values = torch.zeros(512, dtype=torch.int64, device="cuda"), values.cuda()
    with graph.building():
        replayed = [mapped.lookup(graph, table, each, torch.float32) for each in (ids[:16], ids)]
    wrong = torch.zeros((), device="cuda")
    for step in range(2000):
        ids.random_(ROWS)
        graph.replay()
        many = torch.randint(ROWS, (40000 if step % 100 == 0 else 48,), device="cuda")
        found = torch.cat([*replayed, mapped.lookup(stream, table, many, torch.float32)])
        wrong += (found != values[torch.cat([ids[:16], ids, many])]).sum()
    assert wrong.item() == 0
