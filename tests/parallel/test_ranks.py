"""The processes in which the other tests run."""

import os
import resource
import signal

import pytest
import torch
import torch.distributed as dist

from tests.parallel.ranks import Ranks


def gloo_workers() -> list[int]:
    groups = dist.group.WORLD, dist.new_group()
    return [group._get_backend(torch.device("cpu")).options._threads for group in groups]


def test_no_group_has_two_workers_that_could_race(pair: Ranks) -> None:
    assert pair.run(gloo_workers) == [[1, 1], [1, 1]]


def gather_many_at_once() -> bool:
    """With two workers, this corrupts the heap. A group of one rank has no network to slow them."""
    group, _ = dist.new_subgroups(1)
    operators, piece = torch.ops._c10d_functional, torch.ones(4)
    for _ in range(200):
        wholes = [operators.all_gather_into_tensor(piece, 1, group.group_name) for _ in range(200)]
        wholes = [operators.wait_tensor(each) for each in wholes]
    return all(torch.equal(each, piece) for each in wholes)


def test_gathers_that_end_together_do_not_crash(pair: Ranks) -> None:
    assert all(pair.run(gather_many_at_once))


def abort_the_second_rank() -> None:
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    signal.pause()


def test_a_crash_shows_its_exit_code_and_stack_while_another_rank_waits(pair: Ranks) -> None:
    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 1 died with exit code -6.* in abort_the_second_rank"):
        pair.run(abort_the_second_rank)
    assert pair.run(dist.get_rank) == [0, 1]
