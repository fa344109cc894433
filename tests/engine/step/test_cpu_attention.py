"""What only the CPU's attention has: fp32, its own splits and layouts of queries, its own sines, and threads."""

import pytest
import torch

from hf_exq.engine.calls.history import History
from hf_exq.engine.step.batch import Batch, Segment
from hf_exq.engine.step.pages import Sequence
from hf_exq.ops.attention import kv_entry, paged
from hf_exq.ops.attention.paged import UNQUANTIZED
from hf_exq.ops.launch.queue import Queue
from tests.engine.step import test_sparse_attention as sparse_tests
from tests.engine.step.attending import ROPE_SCALE, AttentionChecker, make_heads
from tests.engine.step.test_attention import ALL_BITS, checker_for
from tests.kernels import LIMITS, error

pytestmark = pytest.mark.parametrize("kernels", ["cpu"], indirect=True)


@pytest.mark.parametrize("bits", ALL_BITS)
@pytest.mark.parametrize(("query_heads", "kv_heads", "size", "window"), [(9, 3, 64, None), (2, 2, 80, 150)])
def test_fp32_keeps_its_accuracy(kernels, bits, query_heads, kv_heads, size, window):
    checker = checker_for(kernels, torch.float32, bits, query_heads, kv_heads, size, window)
    sequences = [checker.filled(1100, 7), checker.filled(0)]
    for counts in ([1, 1], [5, 300], [1, 1]):
        sequences = checker.step(sequences, counts)


def test_each_count_of_queries_in_a_tile(kernels):
    checker = checker_for(kernels, torch.float32, UNQUANTIZED, 1, 1, 48)
    checker.step([checker.filled(37)] * 64, list(range(1, 65)))


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize("scale", [1e-3, 2.0, 30.0])
def test_scores_that_are_close_together_or_far_apart(kernels, count, scale):
    heads = make_heads(4, 2, 32)._replace(score_scale=scale)
    checker = AttentionChecker(kernels, torch.float32, UNQUANTIZED, [heads])
    checker.step([checker.filled(900)], [count])


def test_rope_is_exact_at_far_positions(kernels):
    checker = checker_for(kernels, torch.float32, UNQUANTIZED, 2, 2, 128)
    positions = [-3, *(int(1.5**power) for power in range(39))]  # up to five million
    segment = Segment(Sequence().grown(checker.format, len(positions)), positions, 0, len(positions))
    batch, heads = Batch([segment], checker.format), checker.layers[0]
    offsets = batch.offsets(batch.rows, 0)
    data, qkv = kernels.upload(batch.pack(offsets)), checker.random(batch.rows, 6 * 128)
    expected = checker.rotated(qkv, heads, positions)[0].transpose(0, 1).flatten(1)
    tokens = offsets.tokens(data.data_ptr(), checker.frequencies.data_ptr(), ROPE_SCALE)
    paged.append(Queue(kernels), qkv, heads, checker.format.describe(0, data.data_ptr() + offsets.table), tokens)
    assert max(map(error, qkv[:, : heads.query_width], expected)) <= 2e-7


@pytest.mark.parametrize("bits", kv_entry.BITS)
def test_a_transfer_unpacks_entries_as_torch_does(kernels, bits):
    checker = checker_for(kernels, torch.float32, bits, 2, 2, 96)
    filled, both = checker.filled(70), torch.empty(2, 1, 2, 65, 96)
    with History(checker.format, [filled.sequence]).pages_of(0) as (queue, pages, sequences):
        paged.transfer(queue, paged.UNPACKED_FROM_PAGES, pages, sequences, 5, *both)
    assert error(both[:, 0], filled.dense[0][:, :, 5:]) <= LIMITS[torch.float32]


def attend_in_pages(kernels, bits):
    checker = checker_for(kernels, torch.float32, bits, 9, 3, 64)
    sequences = [checker.filled(1500), checker.filled(40)]
    for counts in ([1, 1], [7, 1], [1, 130]):
        sequences = checker.step(sequences, counts)
    return checker.outputs


def attend_sparsely(kernels, _):
    checker = sparse_tests.Checker(kernels, torch.float32, heads=(8, 1, 64), budget=1200, group=2)
    checker.step(checker.step([sparse_tests.filled(checker, 2500)], [1]), [70])
    return checker.outputs


@pytest.mark.parametrize(
    ("attend", "bits"), [(attend_in_pages, UNQUANTIZED), (attend_in_pages, 4), (attend_sparsely, UNQUANTIZED)]
)
def test_no_bit_depends_on_the_number_of_threads(kernels, monkeypatch, attend, bits):
    results = []
    for threads in (1, 2, 5):
        monkeypatch.setattr(kernels, "thread_count", lambda threads=threads: threads)
        results.append(torch.cat(attend(kernels, bits)))
    assert all(torch.equal(result, results[0]) for result in results[1:])
