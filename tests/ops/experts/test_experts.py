"""The experts' kernels, against dense products in fp64."""

import dataclasses
import math
import random

import pytest
import torch

from hf_exq.nn.activation import RELU
from hf_exq.ops.experts import routing
from hf_exq.ops.experts.layout import dequantize_stack, join
from hf_exq.ops.experts.lora import Copies, CopyPlan, ExpertTerm
from hf_exq.ops.experts.matmul import Choices, GatedExperts, Gating, Stack, Stacks, project
from hf_exq.ops.experts.routing import RouterLogits, Rule, Scorer
from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import DTYPES, to_kernel
from hf_exq.ops.rowwise import SILU, Activation, Norm
from tests import emulator
from tests.kernels import LIMITS, error, on_both_matmuls, randn
from tests.weights import FLOATS, random_blocks, random_floats, random_weight

# Tokens, each with two choices among 4 experts, for: no sorting, and batches of 8 rows and of more.
TOKENS = [1, 11, 40, 150]


def stack_of(weights):
    dense = torch.stack([each.dequantize() for each in weights]).double()
    return join([to_kernel(each) for each in weights], dense.shape[1]), dense


def integers(kernels, count, inputs, outputs, *options, seed=0, **more):
    weights = [
        random_weight(inputs, outputs, *options, seed=seed + at, device=kernels.device, **more) for at in range(count)
    ]
    return stack_of(weights)


def chosen(kernels, tokens, count, k=2, seed=0):
    return randn(tokens, count, seed=seed).topk(k).indices.to(kernels.device, torch.int32)


def each_product(x, dense, experts):
    rows = x.double().repeat_interleave(experts.numel() // len(x), 0)
    return (dense[experts.flatten().long()] @ rows[..., None])[..., 0]


def check_product(kernels, dtype, stack, dense, experts):
    x, queue = randn(len(experts), dense.shape[2], dtype=dtype, device=kernels.device), Queue(kernels)
    out = [project(queue, x, Stacks((Stack(stack),)), Choices(queue, experts, len(dense))) for _ in range(2)]
    assert error(out[0], each_product(x, dense, experts)) <= LIMITS[dtype]
    assert torch.equal(*out)


@on_both_matmuls
@pytest.mark.parametrize("seed", range(16))
def test_any_format_and_size(kernels, seed):
    rng = random.Random(seed)
    sizes = rng.choice([8, 70, 128, 200, 704]), rng.choice([1, 32, 45, 168])
    options = {"bits": rng.choice([4, 4, 8]), "scale_dtype": rng.choice(DTYPES)}
    options |= {name: rng.random() < 0.4 for name in ("symmetric", "act_order")}
    stack, dense = integers(kernels, 4, *sizes, rng.choice([-1, 32, 48, 64, 128]), **options)
    assert error(dequantize_stack(stack, torch.float32), dense) < 1e-6
    check_product(kernels, rng.choice(kernels.dtypes), stack, dense, chosen(kernels, TOKENS[seed % 4], 4))


@on_both_matmuls
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("kind", FLOATS)
def test_floats(kernels, kind, tokens):
    weights = [random_floats(kind, 192, 40, seed=seed, device=kernels.device) for seed in range(4)]
    stack, dense = stack_of([dataclasses.replace(each, table=weights[0].table) for each in weights])
    check_product(kernels, torch.float16, stack, dense, chosen(kernels, tokens, 4))


def test_tables_that_differ_are_not_stacked():
    with pytest.raises(ValueError, match="what their codes stand for"):
        stack_of([random_floats("nf4", 64, 32, seed=seed) for seed in range(2)])


@on_both_matmuls
@pytest.mark.parametrize("tokens", TOKENS)
def test_all_tokens_choose_one_expert_of_many(kernels, tokens):
    stack, dense = integers(kernels, 6, 64, 32, 32)
    check_product(kernels, torch.float16, stack, dense, torch.full((tokens, 1), 4, device=kernels.device).int())


@on_both_matmuls
def test_batches_of_every_height_over_several_blocks(kernels):
    heights = torch.tensor([1, 32, 33, 0, 64, 65, 96, 97, 128, 129])
    experts = torch.arange(10).repeat_interleave(heights)[randn(int(heights.sum())).argsort(), None]
    stack, dense = integers(kernels, 10, 136, 330, 128, symmetric=True)
    check_product(kernels, kernels.dtypes[-1], stack, dense, experts.to(kernels.device, torch.int32))


def test_long_rows_and_many_experts(kernels):
    check_product(kernels, torch.float16, *integers(kernels, 2, 2880, 32, 64), chosen(kernels, 1, 2))
    check_product(kernels, torch.float16, *integers(kernels, 300, 32, 8, 32), chosen(kernels, 40, 300, 3))


def test_the_largest_blocks_fit_a_small_card(monkeypatch):
    emulator.install(monkeypatch, shared_bytes=64 << 10)
    kernels = emulator.library.find(torch.device("cpu"))
    stack, dense = integers(kernels, 2, 256, 96, 32, bits=8, scale_dtype=torch.float32)
    check_product(kernels, torch.float16, stack, dense, chosen(kernels, 40, 2))


def random_term(count, inputs, outputs, rank, **options):
    """Laid out as PEFT's are. Also the dense update."""
    a = randn(count, rank, inputs, seed=rank, **options) / inputs**0.5
    b = (randn(outputs, rank, count, seed=rank, **options) / 4).permute(2, 0, 1)
    return ExpertTerm(a, b, a.stride(), b.stride(), *b.shape, 0.5), 0.5 * b.double() @ a.double()


@on_both_matmuls
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("is_adapted", [False, True])
def test_blocks(kernels, gguf_type, tokens, is_adapted):
    if kernels.device.type == "cpu" and not kernels.limits.is_cpu and gguf_type not in ("q4_k", "q6_k")[is_adapted:]:
        pytest.skip("the emulator builds the experts' kernels for two types")
    weights = [random_blocks(gguf_type, 256, 40, seed=seed, device=kernels.device) for seed in range(4)]
    stack, dense = stack_of([dataclasses.replace(each, table=weights[0].table) for each in weights])
    term, update = random_term(4, 256, 40, 4, device=kernels.device)
    parameter, experts = Stacks((Stack(stack),), terms=(term,) * is_adapted), chosen(kernels, tokens, 4)
    for dtype in kernels.dtypes:
        x, queue = randn(tokens, 256, dtype=dtype, device=kernels.device), Queue(kernels)
        out = project(queue, x, parameter, Choices(queue, experts, 4))
        assert error(out, each_product(x, dense + update * is_adapted, experts)) <= (1 + is_adapted) * LIMITS[dtype]


@on_both_matmuls
@pytest.mark.parametrize("seed", range(24))
def test_any_adapters_give_the_same_bits_in_place_and_from_copies(kernels, seed):
    rng, device = random.Random(seed), kernels.device
    dtype, count = rng.choice(kernels.dtypes), rng.choice([3, 4, 70] if seed % 4 < 2 else [3, 4])
    inputs, outputs = rng.choice([64, 192, 2240] if seed % 4 < 2 else [64, 192]), rng.choice([8, 46, 136])
    if seed % 3:
        inputs -= rng.choice([0, 0, 3, 8])
        stack, dense = integers(kernels, count, inputs, outputs, 64, act_order=rng.random() < 0.3)
    else:
        kind = rng.choice([each for each in FLOATS if each != "nf4"])
        stack, dense = stack_of([random_floats(kind, inputs, outputs, seed=at, device=device) for at in range(count)])
    terms = []
    for rank in rng.sample([1, 4, 7, 16, 32, 41], rng.choice([1, 2])):
        options = {"dtype": rng.choice([dtype, torch.float32]), "device": device}
        term, update = random_term(count, inputs, outputs, rank, **options)
        if rng.random() < 0.25:  # as for Llama 4
            a = term.a.mT.contiguous().mT
            term = term._replace(a=a, a_strides=a.stride())
        terms.append(term), dense.add_(update)
    plan, address_at = CopyPlan(terms), torch.zeros(1, dtype=torch.int64, device=device)
    parameter = Stacks((Stack(stack),), terms=tuple(map(Copies(address_at.data_ptr(), plan.offsets).attach, terms)))
    experts, graph = chosen(kernels, TOKENS[seed % 4], count), Graph(kernels)
    x = randn(len(experts), inputs, dtype=dtype, device=device)
    with graph.building():
        out = project(graph, x, parameter, choices := Choices(graph, experts, count))
    graph.replay()
    in_place = out.clone()
    assert error(in_place, each_product(x, dense, experts)) <= 2 * LIMITS[dtype]
    with plan.carried_out(kernels, address_at, dtype):
        for term in terms:
            term.b.zero_()
        graph.replay()
        assert torch.equal(out, in_place)
    graph.replay()
    assert torch.equal(out, project(Queue(kernels), x, Stacks((Stack(stack),)), choices))


@on_both_matmuls
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("case", ["plain", "gpt-oss", "act-order", "two adapters"])
def test_whole_experts_in_a_graph(kernels, case, tokens):
    for dtype in {torch.float16, torch.float32}.intersection(kernels.dtypes):
        check_whole_experts(kernels, case, tokens, dtype)


def check_whole_experts(kernels, case, tokens, dtype):
    count, hidden, inner = 4, 72, 44
    options, is_oss = {"dtype": dtype, "device": kernels.device}, case != "plain"
    (gates, dense_gates), (ups, dense_ups), (downs, dense_downs) = (
        integers(kernels, count, *sizes, 32, seed=10 * at, act_order=case == "act-order")
        for at, sizes in enumerate([(hidden, inner), (hidden, inner), (inner, hidden)])
    )
    first = torch.stack([dense_gates, dense_ups], 2).flatten(1, 2)
    gating = Gating(Activation(1.702), 0.4, 1.0) if is_oss else Gating(SILU)
    biases = [0.2 * randn(count, size, **options) * is_oss for size in (2 * inner, hidden)]
    terms = [], []
    for rank, kind in [(3, dtype), (9, torch.float32)] if case == "two adapters" else ():
        for own, dense in zip(terms, (first, dense_downs), strict=True):
            term, update = random_term(count, dense.shape[2], dense.shape[1], rank, dtype=kind, device=kernels.device)
            own.append(term), dense.add_(update)
    experts = GatedExperts(
        Stacks((Stack(gates, 0, 2), Stack(ups, 1, 2)), biases[0] if is_oss else None, tuple(terms[0]), gating),
        Stacks((Stack(downs),), biases[1] if is_oss else None, tuple(terms[1])),
    )
    x, shared, residual = (randn(tokens, hidden, seed=seed, **options) / (1 + 9 * seed) for seed in range(3))
    weights, gate = (randn(tokens, size, device=kernels.device) for size in (2, 1))
    choices, graph = torch.zeros_like(chosen(kernels, tokens, count)), Graph(kernels)
    with graph.building():
        out = experts.run(graph, x, choices, weights, shared, gate, residual)

    choices.copy_(picked := chosen(kernels, tokens, count))
    choices[0, 0], choices[-1, 1] = -1, count if tokens > 1 else picked[0, 1]  # these choose none
    graph.replay()
    both = each_product(x, first, picked) + biases[0][picked.flatten().long()]
    gates, ups = both[:, ::2].clamp(max=gating.limit), both[:, 1::2].clamp(-gating.limit, gating.limit)
    inside = gates * (gates * gating.activation.linear).sigmoid() * (ups + gating.up_offset)
    results = each_product(inside, dense_downs, picked) + biases[1][picked.flatten().long()]
    routed = (results.view(tokens, 2, -1) * (weights * (choices == picked))[..., None]).sum(1)
    assert error(out, residual + routed + gate.sigmoid() * shared) <= 2 * LIMITS[dtype]


@on_both_matmuls
@pytest.mark.parametrize("tokens", TOKENS)
def test_experts_without_a_gate(kernels, tokens):
    dtype, queue, picked = kernels.dtypes[-1], Queue(kernels), chosen(kernels, tokens, 4)
    (ups, dense_ups), (downs, dense_downs) = integers(kernels, 4, 72, 44, 32), integers(kernels, 4, 44, 72, 32, seed=9)
    experts = GatedExperts(Stacks((Stack(ups),), gating=Gating(RELU)), Stacks((Stack(downs),)))
    x = randn(tokens, 72, dtype=dtype, device=kernels.device)
    expected = each_product(each_product(x, dense_ups, picked).relu() ** 2, dense_downs, picked)
    assert error(experts.products(queue, x, Choices(queue, picked, 4)), expected) <= 2 * LIMITS[dtype]


@pytest.mark.parametrize(("tokens", "count", "inputs"), [(1, 16, 2200), (7, 12, 328), (2200, 36, 72)])
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("ranks", [(), (5,), (16, 37)])
def test_scores(kernels, dtype, tokens, count, inputs, is_wide, ranks):
    check_scores(kernels, dtype, tokens, count, inputs, is_wide, ranks)


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("tokens", [1, 70])
def test_scores_in_fp32(kernels, tokens):
    check_scores(kernels, torch.float32, tokens, 36, 328, True, (16, 37))


def check_scores(kernels, dtype, tokens, count, inputs, is_wide, ranks):
    options = {"dtype": torch.float32 if is_wide else dtype, "device": kernels.device}
    x, (gate, gains) = (randn(rows, inputs, seed=rows, dtype=dtype, device=kernels.device) for rows in (tokens, 2))
    weight, bias = randn(count, inputs, seed=9, **options), randn(count, **options)
    adapters = [random_term(1, inputs, count, rank, **options) for rank in ranks]
    scorer, queue = Scorer(weight, bias, tuple(term for term, _ in adapters)), Queue(kernels)
    normed, scores, gates = routing.score(queue, x, scorer, gate, Norm(gains, 1e-6))
    assert error(normed, torch.rms_norm(x.double(), [inputs], gains.double(), 1e-6)) <= LIMITS[dtype]
    assert error(scores.logits, normed.double() @ weight.double().T + bias) < 1e-5
    assert error(gates, normed.double() @ gate.double()) < 1e-5
    if ranks:  # with no other logits, all the experts' weights show the adapters' own
        scores = scores._replace(logits=torch.zeros_like(scores.logits[-7:]))
        experts, weights = routing.route(queue, scores, Rule(count, normalises=False, sigmoid=True), dtype)
        expected = normed[:7].double() @ sum(update[0] for _, update in adapters).T
        assert error(weights.double().logit(), expected.gather(1, experts.long())) <= 2 * LIMITS[dtype]


def stated_route(logits, rule):
    scores = logits.double() * rule.logit_scale
    scores = scores.sigmoid() if rule.sigmoid else scores.softmax(1)
    liked = (scores + (0 if rule.preferences is None else rule.preferences)).unflatten(1, (rule.groups, -1))
    places = liked.topk(2).values.sum(2).argsort(descending=True, stable=True).argsort()
    liked = liked.masked_fill(places[..., None] >= rule.kept_groups, -math.inf).flatten(1)
    experts = liked.argsort(descending=True, stable=True)[:, : rule.k]
    weights = scores.gather(1, experts)
    weights = weights / weights.sum(1, keepdim=True) if rule.normalises else weights
    return experts, weights * rule.weight_scale * (1 if rule.expert_scales is None else rule.expert_scales[experts])


@pytest.mark.parametrize("seed", range(10))
def test_routes_with_ties(kernels, seed):
    rng, device = random.Random(seed), kernels.device
    count = rng.choice([8, 24, 128, 160, 1024])
    rule = Rule(rng.choice([1, 2, 4]), rng.random() < 0.5, logit_scale=rng.choice([1, 0.5]), weight_scale=1.5)
    if seed % 2:
        preferences = (randn(count, device=device) > 1) / 8
        rule = rule._replace(sigmoid=True, groups=4, kept_groups=rng.choice([2, 4]), preferences=preferences)
    else:
        rule = rule._replace(expert_scales=randn(count, dtype=torch.float16, device=device))
    logits = (3 * randn(3, count + 1, seed=seed, device=device)).round().clamp(max=5)[:, 1:]
    logits[0] = 0
    experts, weights = routing.route(Queue(kernels), RouterLogits(logits), rule, torch.float16)
    expected = stated_route(logits, rule)
    assert experts.tolist() == expected[0].tolist() and error(weights, expected[1]) < 1e-5


def test_rows_of_nans_choose_real_experts_and_fillers_none(kernels):
    logits = torch.full((2, 8), math.nan, dtype=torch.float16, device=kernels.device)
    slots = torch.tensor([3, -1], dtype=torch.int32, device=kernels.device)
    experts, weights = routing.route(
        Queue(kernels), RouterLogits(logits), Rule(3), torch.float16, (slots.data_ptr(), 1)
    )
    assert experts.tolist() == [[0, 1, 2], [-1] * 3] and weights.isnan().all()


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("tokens", [1, 400])
def test_no_bit_depends_on_the_number_of_threads(kernels, tokens, monkeypatch):
    gates, ups, downs = (Stack(integers(kernels, 6, 512, 512, 64, seed=seed)[0]) for seed in (0, 10, 20))
    terms = [(random_term(*sizes, 16)[0],) for sizes in [(1, 512, 6), (6, 512, 1024), (6, 512, 512)]]
    experts = GatedExperts(
        Stacks((gates, ups._replace(first=512)), None, terms[1], Gating(SILU)), Stacks((downs,), None, terms[2])
    )
    x, scorer, results = (
        randn(tokens, 512, dtype=torch.bfloat16),
        Scorer(randn(6, 512, seed=1) / 20, None, terms[0]),
        [],
    )
    for threads in (1, 2, 5):
        monkeypatch.setattr(kernels, "thread_count", lambda threads=threads: threads)
        queue = Queue(kernels)
        routed = routing.route(queue, routing.score(queue, x, scorer, None)[1], Rule(3), x.dtype)
        results.append(experts.run(queue, x, *routed, residual=x))
    assert results[0].isfinite().all() and all(torch.equal(each, results[0]) for each in results)
