"""A GGUF file's blocks, and its packed embedding with a tied head, on two ranks."""

import pytest
from accelerate.utils import compare_versions

from tests.loading.gguf_files import write_gguf
from tests.models import logits, relative_error
from tests.parallel import jobs
from tests.parallel.test_training import RAM_EFFICIENT, largest_error
from tests.parallel.training import by_hand, with_trainer

pytestmark = pytest.mark.slow  # The ranks are processes.


@pytest.fixture
def file(tmp_path):
    write_gguf(tmp_path / "model.gguf", is_tied=True)
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("is_tied", [False, True])
def test_tensor_parallelism_gives_the_dense_logits(pair, tmp_path, is_tied):
    expected = logits(write_gguf(tmp_path / "model.gguf", is_tied=is_tied))
    for report in pair.run(jobs.report, tmp_path / "model.gguf"):
        assert relative_error(report.logits, expected) < 1e-4


def test_fsdp_trains_as_one_process_does(pair, file):
    expected, size = by_hand(file, pair.device)
    for changes, held in pair.run(by_hand, file, pair.device, "fsdp", "not reentrant"):
        assert largest_error(changes, expected) < 1e-3 and held < 0.7 * size


@pytest.mark.skipif(compare_versions("accelerate", "<", "1.16"), reason="test_training.py checks the refusal")
def test_a_trainer_sends_the_tied_tensor_from_the_first_rank(pair, file, tmp_path):
    losses, expected, _ = with_trainer(file, pair.device, tmp_path / "alone")
    for own_losses, parameters, _ in pair.run(with_trainer, file, pair.device, tmp_path / "ranks", RAM_EFFICIENT):
        assert own_losses == pytest.approx(losses, rel=1e-3) and largest_error(parameters, expected) < 1e-2
