"""generate() on every rank gives one process's tokens, with each kind of cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_exq.nn.stock import NOT_ON_ONE_DEVICE
from tests.adapters.files import save_adapter
from tests.models import dense_twin, load, logits, relative_error
from tests.parallel import jobs
from tests.parallel.checkpoints import save_dense
from tests.parallel.ranks import TIMEOUT, needs_sharded_adapters

pytestmark = pytest.mark.slow  # the ranks are processes

GREEDY = {"do_sample": False}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return save_dense(tmp_path_factory.mktemp("windowed"), "mistral", sliding_window=5)


def check(ranks, folder, settings, limit=1e-4, **options):
    tokens, scores = jobs.generate(folder, settings, device_map=ranks.device, **options)
    for own_tokens, own_scores in ranks.run(jobs.generate, folder, settings, **options):
        assert torch.equal(own_tokens, tokens) and relative_error(own_scores, scores) < limit


def test_greedy_with_a_sliding_window(ranks, windowed):
    check(ranks, windowed, GREEDY)


def test_ranks_with_different_seeds_sample_the_first_ones_tokens(ranks, act_order):
    check(ranks, act_order, {"do_sample": True, "temperature": 2.0}, seed=3)


def test_beam_search(pair, wide):
    check(pair, wide, GREEDY | {"num_beams": 2})


@pytest.mark.parametrize("kind", ["static", "offloaded"])
def test_transformers_other_caches(pair, wide, kind):
    check(pair, wide, GREEDY | {"cache_implementation": kind, "disable_compile": True})


@pytest.mark.parametrize(("source", "bits"), [("act_order", 8), ("windowed", 4)])
def test_a_quantized_cache(ranks, request, source, bits):
    """A key on the edge between two codes may fall the other way."""
    check(ranks, request.getfixturevalue(source), GREEDY, limit=5e-3, cache_bits=bits)


@needs_sharded_adapters
@pytest.mark.parametrize("source", ["wide", "act_order"])
def test_the_kernels_run_and_the_fused_step_is_declined_once(pair, request, tmp_path, source):
    folder = request.getfixturevalue(source)
    save_adapter(load(folder), tmp_path)
    options = {"adapter": tmp_path, "dtype": torch.float16}
    settings = GREEDY | {"max_new_tokens": 2}
    _, expected = jobs.generate(folder, settings, adapter=tmp_path, device_map=pair.device)
    for (_, scores), kernels, messages in pair.run(jobs.on_kernels, jobs.generate, folder, settings, **options):
        assert relative_error(scores[0], expected[0]) < 6e-3
        assert {"exq_matmul_narrow", "exq_matmul_general"} & kernels
        assert {"exq_matmul_tiled", "exq_matmul_hopper"} & kernels
        assert "exq_graph_create" not in kernels
        assert len(messages) == 1 and NOT_ON_ONE_DEVICE in messages[0]


SCRIPT = """
import os, sys, torch
from tests.models import load, logits
from tests.parallel.ranks import stay_on_the_cpu

stay_on_the_cpu()
torch.save(logits(load(sys.argv[1], tp_plan="auto")), f"{sys.argv[2]}/{os.environ['RANK']}.pt")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_under_torchrun_with_no_process_group_yet(act_order, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    # The ranks fork after these imports.
    torchrun = "from hf_exq import ExqConfig, QuantLinear; import torch.distributed.run as run; run.main()"
    command = [sys.executable, "-c", torchrun, "--nproc-per-node=2", "--start-method=fork", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    command += ["--run-path", tmp_path / "script.py", act_order, tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, timeout=TIMEOUT, check=True)
    expected = logits(dense_twin(load(act_order)))
    assert all(relative_error(torch.load(tmp_path / f"{rank}.pt"), expected) < 1e-4 for rank in range(2))
