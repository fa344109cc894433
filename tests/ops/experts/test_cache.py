"""The experts' cache: the same bits as resident weights give, and the traffic of a least-recently-used list."""

import random
import threading

import pytest
import torch

from hf_exq.ops.experts.cache import LONG_EVICTIONS, ExpertCache, home_of
from hf_exq.ops.experts.layout import join
from hf_exq.ops.experts.matmul import GatedExperts, Gating, Stack, Stacks
from hf_exq.ops.launch import lending, pinned
from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import to_kernel
from hf_exq.ops.rowwise import SILU
from tests.kernels import on_both_matmuls, randn
from tests.ops.experts.test_experts import chosen, integers, stack_of
from tests.weights import random_blocks, random_floats, random_weight

HIDDEN, INNER = 256, 32
pytestmark = pytest.mark.cuda_sources  # Only a GPU keeps experts on the host, behind a cache.


class Layer:
    """A mixture twice: on the device, and pinned behind a cache with room for some slots."""

    def __init__(self, kernels, stacks, slots):
        self.kernels, self.count = kernels, len(stacks[0].records)
        self.whole, self.records = stacks, [self.pin(each.records) for each in stacks]
        self.pinned = [each._replace(records=own) for each, own in zip(stacks, self.records, strict=True)]
        self.expert_bytes = sum(each[0].nbytes for each in self.records)
        self.cache = ExpertCache(kernels, lending.Terms(1, 0, 0), [self.records.copy])
        self.resize(slots)

    def pin(self, records):
        return pinned.copy_to(pinned.reserve(self.kernels.device, records.nbytes), records)

    def resize(self, slots):
        with lending.lock:
            self.cache.resize(slots * (self.expert_bytes + 255))

    def run(self, stacks, queue, x, experts, weights):
        gate_up = Stacks(tuple(map(Stack, stacks[:-1])), gating=Gating(SILU))
        return GatedExperts(gate_up, Stacks((Stack(stacks[-1]),))).run(queue, x, experts, weights)

    def inputs(self, experts):
        x = randn(len(experts), self.whole[0].layout.in_features, dtype=torch.float16, device=self.kernels.device)
        return x, experts, torch.ones_like(experts, dtype=torch.float32)

    def check(self, experts):
        """Compares the results, and returns the step's hits and misses, and how many experts crossed the bus."""
        experts = torch.as_tensor(experts, dtype=torch.int32, device=self.kernels.device)
        before, queue, inputs = self.cache.statistics(), Queue(self.kernels, overlap=True), self.inputs(experts)
        assert torch.equal(self.run(self.pinned, queue, *inputs), self.run(self.whole, queue, *inputs))
        hits, misses, bus_bytes, _ = (a - b for a, b in zip(self.cache.statistics(), before, strict=True))
        return hits, misses, bus_bytes / self.expert_bytes


@pytest.fixture(autouse=True)
def sized_by_hand(monkeypatch):
    monkeypatch.setattr(lending, "make_room", lambda device, need: None)


def plain(kernels, count, slots, hidden=HIDDEN, inner=INNER):
    sizes = [(hidden, inner), (hidden, inner), (inner, hidden)]
    stacks = [
        join([to_kernel(random_weight(inputs, count * outputs, 32, seed=at, device=kernels.device))], outputs)
        for at, (inputs, outputs) in enumerate(sizes)
    ]
    return Layer(kernels, stacks, slots)


def test_it_replaces_the_least_recently_used(kernels):
    layer, rng, recent = plain(kernels, 8, 3, hidden=32), random.Random(0), []
    for _ in range(24):
        expert = rng.choice([0, 0, 1, 1, 2, 3, 4, 5, 6, 7])
        assert layer.check([[expert]]) == ((1, 0, 0) if expert in recent else (0, 1, 1))
        recent = [*(each for each in recent if each != expert), expert][-3:]


def test_a_step_keeps_its_own_experts_and_reads_the_rest_from_the_host(kernels):
    layer = plain(kernels, 8, 2, hidden=32)
    assert layer.check([[6, 7]]) == (0, 2, 2)
    for _ in range(2):
        assert layer.check([[0, 1, 6, 7, -1]]) == (2, 2, 2)
    layer.resize(0)
    assert layer.check([[6, 7]]) == (0, 2, 2)
    layer.resize(8)
    assert [layer.check([range(8)]) for _ in range(2)] == [(0, 8, 8), (8, 0, 0)]
    layer.resize(5)
    assert layer.check([range(8)]) == (5, 3, 3)


@on_both_matmuls
@pytest.mark.parametrize("tokens", [20, 50])
def test_a_prompt_fills_empty_slots_and_replaces_few(kernels, tokens):
    layer = plain(kernels, 12, 5, hidden=32)
    assert layer.check([[0, 1, 2, 3]]) == (0, 4, 4)
    assert layer.check(4 + torch.arange(2 * tokens).view(-1, 2) % 8) == (0, 8, 8)
    assert layer.check([[0, 1, 2, 3]])[0] == 4 - LONG_EVICTIONS


@on_both_matmuls
@pytest.mark.parametrize("kind", ["act-order", "nvfp4", "blocks", "no gate"])
def test_other_formats(kernels, kind):
    def stack(at, inputs, outputs):
        seeds, device = range(9 * at, 9 * at + 4), kernels.device
        if kind == "nvfp4":
            return stack_of([random_floats("nvfp4", inputs, outputs, seed=seed, device=device) for seed in seeds])[0]
        if kind == "blocks" and inputs == HIDDEN:
            return stack_of([random_blocks("q4_k", inputs, outputs, seed=seed, device=device) for seed in seeds])[0]
        return integers(kernels, 4, inputs, outputs, 32, seed=9 * at, act_order=kind == "act-order", bits=4 << at % 2)[
            0
        ]

    sizes = [(HIDDEN, INNER), (HIDDEN, INNER), (INNER, HIDDEN)][kind == "no gate" :]
    layer = Layer(kernels, [stack(at, *size) for at, size in enumerate(sizes)], 2)
    steps = [layer.check(chosen(kernels, tokens, 4, seed=tokens)) for tokens in (1, 3, 18)]
    assert steps[-1] == (2, 2, 2)


def test_a_graph_follows_writes_replacements_and_new_sizes(kernels):
    layer = plain(kernels, 4, 2, hidden=32)
    graph, inputs = Graph(kernels), layer.inputs(chosen(kernels, 1, 4))
    with graph.building():
        out = layer.run(layer.pinned, graph, *inputs)

    def replayed_hits():
        before = layer.cache.statistics().hits
        graph.replay()
        assert torch.equal(out, layer.run(layer.whole, Queue(kernels), *inputs))
        return layer.cache.statistics().hits - before

    assert [replayed_hits(), replayed_hits()] == [0, 2]
    for records in (layer.records[2], layer.whole[2].records):
        records.copy_(records.roll(1, 0))
    assert [replayed_hits(), replayed_hits()] == [0, 2]
    layer.resize(1)
    assert replayed_hits() == 1

    # A step may run once more on weights that have been replaced, and must then leave the cache alone.
    wider = integers(kernels, 4, INNER, 32, 32, bits=8)[0]
    home, layer.records[2] = home_of(layer.records[2]), layer.pin(wider.records)
    home.adopt(layer.records[2])
    layer.resize(4)
    assert [replayed_hits(), replayed_hits()] == [0, 0]
    stale = layer.pinned
    layer.whole, layer.pinned = [*layer.whole[:2], wider], [*stale[:2], wider._replace(records=layer.records[2])]
    assert [layer.check(inputs[1])[0] for _ in range(2)] == [0, 2]


@pytest.mark.parametrize("count", [40, 300])
def test_streams_take_turns_while_it_is_resized(gpu, count):
    layer, failures = plain(gpu, count, 6, hidden=1024, inner=128), []
    torch.cuda.synchronize()

    def work(seed):
        rng = random.Random(seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            steps = [
                layer.inputs(chosen(gpu, rng.choice([1, 1, 1, 4, 30, 700]), count, 4, seed + at)) for at in range(90)
            ]
            outs = []
            for at, inputs in enumerate(steps):
                outs.append(layer.run(layer.pinned, Queue(gpu, overlap=True), *inputs))
                if at % 30 == 29:
                    layer.resize(rng.randrange(count))
            pairs = zip(outs, steps, strict=True)
            failures.append(sum(not out.equal(layer.run(layer.whole, Queue(gpu), *inputs)) for out, inputs in pairs))

    threads = [threading.Thread(target=work, args=(100 * seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == [0, 0, 0] and layer.cache.statistics().hits
