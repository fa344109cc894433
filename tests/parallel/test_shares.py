"""How a weight is cut, without any processes."""

import dataclasses
import random
from types import SimpleNamespace

import pytest
import torch

from hf_exq.nn.sharded import Share
from hf_exq.ops.layout import from_kernel, to_kernel
from hf_exq.quantize.rounding import round_to_nearest
from tests.weights import BLOCKS, random_blocks


def shares(weight, ranks, split_input=True):
    groups = [SimpleNamespace(size=lambda: ranks, rank=lambda rank=rank: rank) for rank in range(ranks)]
    return [Share.of(group, to_kernel(weight), split_input, not split_input) for group in groups]


def weight_of(inputs, outputs, group_size, bits=4, act_order=False):
    generator = torch.Generator().manual_seed(inputs)
    weight = round_to_nearest(torch.randn(outputs, inputs, generator=generator), bits, group_size)
    order = torch.randperm(inputs, generator=generator) if act_order else slice(None)
    return dataclasses.replace(weight, group_map=weight.group_map[order])


@pytest.mark.parametrize("seed", range(40))
def test_the_shares_make_up_the_whole_and_have_the_planned_size(seed):
    rng = random.Random(seed)
    inputs, outputs = rng.choice([96, 250, 512, 1001, 1280, 1536, 2944]), rng.choice([33, 64, 100])
    weight = weight_of(inputs, outputs, rng.choice([-1, 32, 48, 128, 256]), rng.choice([4, 8]), rng.random() < 0.2)
    all_shares = shares(weight, rng.choice([2, 3, 4]), split_input=rng.random() < 0.8)
    pieces = [to_kernel(share.take(weight)) for share in all_shares]
    dense = [from_kernel(piece).dequantize() for piece in pieces]
    assert torch.equal(torch.cat(dense, dim=int(all_shares[0].by_inputs)), weight.dequantize())
    assert max(piece.records.shape for piece in pieces) == all_shares[0].layout.shape


@pytest.mark.parametrize(
    ("inputs", "ranks", "act_order", "by_inputs"),
    [(4096, 8, False, True), (11008, 4, False, True), (11008, 8, False, False), (4096, 2, True, False)],
)
def test_a_row_parallel_layer_is_cut_by_inputs_unless_that_pads_it(inputs, ranks, act_order, by_inputs):
    weight = weight_of(inputs, 256, 128, act_order=act_order)
    for share in shares(weight, ranks):
        assert share.by_inputs == by_inputs
        assert to_kernel(share.take(weight)).records.nbytes <= 1.1 * to_kernel(weight).records.nbytes / ranks


@pytest.mark.parametrize(("inputs", "ranks", "by_inputs"), [(512, 2, True), (1280, 4, False), (256, 3, False)])
@pytest.mark.parametrize("kind", BLOCKS)
def test_blocks_are_cut_only_between_their_stages(kind, inputs, ranks, by_inputs):
    weight = random_blocks(kind, inputs, 384)
    all_shares = shares(weight, ranks)
    pieces = [to_kernel(share.take(weight)) for share in all_shares]
    assert all_shares[0].by_inputs == by_inputs and pieces[0].layout == all_shares[0].layout
    dense = [from_kernel(piece).dequantize() for piece in pieces]
    assert torch.equal(torch.cat(dense, dim=int(by_inputs)), weight.dequantize())
