"""Processes in one gloo group on loopback, which run a test's functions side by side."""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import pickle
import tempfile
import traceback
from collections.abc import Iterator
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

TIMEOUT = 300  # seconds after which a rank counts as hanging
IMPORTS = ["tests.parallel.jobs"]

needs_sharded_adapters = pytest.mark.skipif(peft.__version__ == "0.21.0", reason="needs peft 0.21.1 or later")


class Failure(NamedTuple):
    message: str
    traceback: str


class Ranks:
    """With "cuda" all share the first GPU, which NCCL would refuse."""

    def __init__(self, size, device):
        self.size, self.device, self.processes = size, device, []

    def _start(self):
        # Forking saves each rank its imports, but CUDA does not survive it.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        multiprocessing.set_forkserver_preload(IMPORTS)
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, ends = zip(*(context.Pipe() for _ in range(self.size)), strict=True)
        with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {}):
            for rank, end in enumerate(ends):
                arguments = (rank, self.size, self.device, self.folder.name, end)
                self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
                self.processes[-1].start()
                end.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes = []

    @contextlib.contextmanager
    def _reporting_crash(self, rank: int) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            (process := self.processes[rank]).join(TIMEOUT)
            file = _stacks_file(self.folder.name, rank)
            stacks = file.read_text() if file.exists() else ""
            pytest.fail(f"rank {rank} died with exit code {process.exitcode}\n{stacks}")

    def outcomes(self, function, *args, **kwargs):
        """Each rank's result, or its Failure."""
        if not self.processes:
            self._start()
        try:
            for rank, pipe in enumerate(self.pipes):
                with self._reporting_crash(rank):
                    pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            results, waiting = {}, {pipe: rank for rank, pipe in enumerate(self.pipes)}
            while waiting:  # All are watched at once, since a rank may wait for one that has crashed.
                if not (ready := wait(list(waiting), TIMEOUT)):
                    pytest.fail(f"ranks {list(waiting.values())} hang; the others gave {results}")
                for pipe in ready:
                    with self._reporting_crash(rank := waiting.pop(pipe)):
                        results[rank] = pickle.loads(pipe.recv_bytes())
        except BaseException:
            self.stop()
            raise
        return [results[rank] for rank in range(self.size)]

    def run(self, function, *args, **kwargs):
        results = self.outcomes(function, *args, **kwargs)
        if failures := [result for result in results if isinstance(result, Failure)]:
            self.stop()
            pytest.fail(failures[0].traceback)
        return results

    def errors(self, function, *args, **kwargs):
        """Each rank's message, where all must fail."""
        results = self.outcomes(function, *args, **kwargs)
        assert all(isinstance(result, Failure) for result in results), results
        return [result.message for result in results]


def stay_on_the_cpu():
    """transformers shards over the accelerator that torch was built for, even where there is none."""
    torch._C._get_accelerator = lambda *args: torch.device("cpu")


def _gather_through_host(piece, size, group_name):
    pieces = list(piece.new_empty(size, *piece.shape, device="cpu"))
    dist.all_gather(pieces, piece.cpu().contiguous(), dist.distributed_c10d._resolve_process_group(group_name))
    return torch.cat(pieces).to(piece.device)


def _give_gloo_one_worker() -> None:
    """Avoids a race in torch that frees memory twice.

    A gloo group has two workers. After a collective, each assigns its name to one shared string without a lock
    (`lastCompletedWorkName` in `ProcessGroupGloo::runLoop`). The name of DTensor's all-gather is long enough to be on
    the heap. torch ignores `pg_options` for gloo, so the constructor is wrapped.
    """
    gloo = dist.ProcessGroupGloo
    stock = gloo.__init__

    def init(self: dist.ProcessGroupGloo, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        options = gloo._Options()
        options._devices, options._threads, options._timeout = [gloo.create_device(interface="lo")], 1, timeout
        stock(self, store, rank, size, options)

    gloo.__init__ = init


def _stacks_file(folder: str, rank: int) -> Path:
    return Path(folder, f"stacks-{rank}")


def _serve(rank, size, device, folder, pipe):
    faulthandler.enable(_stacks_file(folder, rank).open("w"))
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size))
    _give_gloo_one_worker()
    torch.set_num_threads(1)
    if device == "cpu":
        stay_on_the_cpu()
    else:  # DTensor's all-gather, which a dense head uses, crashes in gloo on CUDA tensors
        operators = torch.library.Library("_c10d_functional", "IMPL")
        operators.impl("all_gather_into_tensor", _gather_through_host, "CUDA")
    # Plain "gloo" would have a device mesh make itself an NCCL group.
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    # Or each load would leave eight more groups behind, with their threads and sockets.
    dist.init_device_mesh = functools.cache(dist.init_device_mesh)
    while True:
        function, args, kwargs = pickle.loads(pipe.recv_bytes())
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            result = Failure(str(error), traceback.format_exc())
        pipe.send_bytes(pickle.dumps(result))
