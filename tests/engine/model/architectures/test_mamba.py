"""Tests Mamba-2's kernels against their definition, and what only Nemotron-H and Granite 4 have."""

import math
import random

import pytest
import torch
from torch.nn import functional

from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.states import states_after
from hf_exq.engine.step.batch import Batch, Segment
from hf_exq.engine.step.pages import PageFormat, Sequence
from hf_exq.ops import mamba
from hf_exq.ops.attention.paged import UNQUANTIZED, KvShape
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.rowwise import Norm
from tests.engine.model.architectures.models import LIMITS, stock_logits, text_model
from tests.engine.model.architectures.test_mixtures import adapted
from tests.engine.model.architectures.test_text import check
from tests.engine.models import prompts, slow_path_lines, traced, worst_error
from tests.kernels import LIMITS as KERNEL_LIMITS
from tests.kernels import error, randn
from tests.models import dense_twin


def random_rule(heads, norm_groups, like):
    """The heads forget from next to nothing to nearly everything."""
    decay_log = torch.linspace(-9, 1, heads.heads, device=like["device"])
    taps, bias = randn(heads.channels, 1, 4, **like) / 2, randn(heads.channels, seed=5, **like) / 2
    time_bias, skip = randn(2, heads.heads, seed=2, **like)
    norm = Norm(1 + randn(heads.values, seed=1, **like) / 3, 0.5)
    return mamba.MambaRule(heads, taps, decay_log, time_bias, skip, norm, bias, norm_groups)


def defined(projected, rule, real=slice(None)):
    """Returns one sequence's outputs and the matrices after each token, in fp64. Tokens outside `real` are padding."""
    heads, mask = rule.heads, torch.zeros_like(projected[:, :1])
    mask[real] = 1
    gates, inputs, times = (projected * mask).double().split([heads.values, heads.channels, heads.heads], dim=1)
    padded = functional.pad(inputs.T, (3, 0))
    mixed = functional.silu(functional.conv1d(padded, rule.taps.double(), rule.bias.double(), groups=len(padded)).T)
    values, *shared = (mixed * mask).split([heads.values, heads.groups * 128, heads.groups * 128], dim=1)
    keys, queries = (each.unflatten(1, (-1, 128)).repeat_interleave(heads.heads // heads.groups, 1) for each in shared)
    values, times = values.unflatten(1, (heads.heads, -1)), functional.softplus(times + rule.time_bias.double())
    states = [values.new_zeros(heads.heads, heads.size, 128)]
    for value, key, time in zip(values, keys, times[..., None, None], strict=True):
        decay = (-rule.decay_log.double().exp()[:, None, None] * time).exp()
        states.append(states[-1] * decay + time * value[:, :, None] * key[:, None])
    outputs = torch.stack(
        [(state @ query[..., None])[..., 0] for state, query in zip(states[1:], queries, strict=True)]
    )
    gated = (outputs + rule.skip.double()[:, None] * values).flatten(1) * functional.silu(gates)
    grouped = gated.unflatten(1, (rule.norm_groups, -1))
    normed = functional.rms_norm(grouped, grouped.shape[2:], eps=rule.norm.eps).flatten(1)
    return normed * rule.norm.weight.double(), states


def run_step(kernels, format, rule, segments, projected):
    """Runs the format's second layer, with two more rows that only pad the batch."""
    batch = Batch(segments, format)
    data = kernels.upload(batch.pack(offsets := batch.offsets(batch.rows + 2, 0)))
    states, decodes = offsets.states_at(data.data_ptr()), batch.rows == len(segments)
    padded = functional.pad(projected, (0, 0, 0, 2), value=math.nan)
    return mamba.run(Queue(kernels), padded, rule, states, format.layers[1].offset, decodes)[:-2]


def format_of(kernels, dtype, heads):
    return PageFormat.of(dtype, UNQUANTIZED, (kernels, [heads.state, heads.state, KvShape(1, 16)]))


@pytest.mark.parametrize(
    "counts",
    [
        pytest.param([1] * 2000, id="2000 steps"),
        pytest.param([1000, 1, 999], id="long prompts", marks=pytest.mark.both_backends),
    ],
)
def test_the_kernels_do_not_drift_from_the_definition(kernels, counts):
    heads, dtype = mamba.MambaHeads(4, 8, 1), kernels.dtypes[-1]
    like, format = {"dtype": dtype, "device": kernels.device}, format_of(kernels, dtype, heads)
    rule, projected = random_rule(heads, 1, like), randn(sum(counts), heads.projected, seed=3, **like)
    sequence, outputs = Sequence(), []
    for own in projected.split(counts):
        sequence = sequence.trimmed(format, (0,)).grown(format, len(own))
        outputs.append(run_step(kernels, format, rule, [Segment(sequence, range(len(own)), 0, sequence.length)], own))
    expected, states = defined(projected, rule)
    assert max(map(error, torch.cat(outputs).split(50), expected.split(50))) <= KERNEL_LIMITS[dtype]
    last_inputs, matrices = states_after(History(format, [sequence]), 1, len(projected))
    assert error(matrices[0], states[-1]) <= 2e-5
    assert torch.equal(last_inputs[0], projected[-4:, heads.values : -heads.heads].T)


@pytest.mark.parametrize(
    ("sizes", "norm_groups", "dtype"),
    [
        pytest.param((8, 24, 2), 2, torch.bfloat16, id="heads across blocks", marks=pytest.mark.both_backends),
        pytest.param((4, 80, 2), 1, torch.float16, id="one norm", marks=pytest.mark.both_backends),
        pytest.param((12, 88, 1), 1, torch.float16, id="a wide norm", marks=pytest.mark.both_backends),
        pytest.param((8, 24, 2), 16, torch.float32, id="norms of 12 values"),
        pytest.param((64, 64, 8), 8, torch.bfloat16, id="Nemotron 3 Nano"),
        pytest.param((128, 64, 1), 1, torch.float16, id="Granite 4 Small"),
    ],
    indirect=["dtype"],
)
def test_padded_sequences_keep_the_state_after_any_token(kernels, sizes, norm_groups, dtype):
    heads, rng = mamba.MambaHeads(*sizes), random.Random(sum(sizes))
    length = 12 if kernels.device.type == "cpu" and heads.values > 500 else 70
    like, format = {"dtype": dtype, "device": kernels.device}, format_of(kernels, dtype, heads)
    rule, projected = random_rule(heads, norm_groups, like), randn(3, length, heads.projected, seed=3, **like)
    reals = [slice(0, length), slice(5, length), slice(0, length - 3)]
    expected = [defined(own, rule, real) for own, real in zip(projected, reals, strict=True)]
    sequences = [Sequence()] * 3
    while rows := [row for row, each in enumerate(sequences) if each.length < length]:
        longest, segments = rng.choice([1, 3, 50]), []
        for row in rows:
            past = sequences[row].length
            end = min(length, past + rng.randint(1, longest))
            kept_from = max(past + 1, end - rng.choice([0, 4]))
            sequences[row] = sequences[row].trimmed(format, (0,)).grown(format, end - past, states_from=kept_from)
            segments.append(Segment(sequences[row], range(past, end), reals[row].start, reals[row].stop))
        inputs = [projected[row, each.positions] for row, each in zip(rows, segments, strict=True)]
        outputs = run_step(kernels, format, rule, segments, torch.cat(inputs)).split([len(each) for each in inputs])
        for row, segment, output in zip(rows, segments, outputs, strict=True):
            wanted, states = expected[row]
            assert (output - wanted[segment.positions]).abs().max() <= KERNEL_LIMITS[dtype] * wanted.abs().max()
            for at, _ in segment.sequence.states:
                matrices = states_after(History(format, [segment.sequence]), 1, at)[1][0]
                assert (matrices - states[at]).norm() <= 1e-5 * states[at].norm()


@pytest.mark.both_backends
@pytest.mark.usefixtures("fused_throughout")
def test_the_time_is_limited_in_prompts_alone_as_in_transformers(kernels):
    model = text_model(kernels, "granitemoehybrid", time_step_limit=(0.5, 0.7), num_local_experts=0)
    inputs, twin = prompts(model, [9, 4]), dense_twin(model)
    output = traced(model, inputs, 4)
    assert worst_error(output, stock_logits(twin, inputs, output)) <= LIMITS[model.dtype]
    for limit in ((0.0, 0.7), (0.5, math.inf)):
        twin.model.layers[0].mamba.time_step_limit = limit
        assert worst_error(output, stock_logits(twin, inputs, output)) > 2 * LIMITS[model.dtype]


@pytest.mark.parametrize(
    "settings",
    [
        {"position_embedding_type": "nope", "mamba_n_groups": 2, "mamba_conv_bias": False},
        {"layer_types": ["attention"] * 2},
    ],
    ids=["no RoPE", "no Mamba"],
)
@pytest.mark.usefixtures("fused_throughout")
def test_other_granites(kernels, fused_calls, settings):
    model = text_model(kernels, "granitemoehybrid", num_local_experts=0, **settings)
    check(model, dense_twin(model), [9, 3], 3)
    assert fused_calls


@pytest.mark.parametrize("latent", [None, 32])
@pytest.mark.usefixtures("fused_throughout")
def test_adapters_on_nemotrons_experts(kernels, fused_calls, latent):
    base = text_model(kernels, "nemotron_h", moe_latent_size=latent)
    twin, model = adapted(base, parameters=["experts.up_proj", "experts.down_proj"], r=3, strength=0.04)
    check(model, twin, [19, 4], 3)
    assert fused_calls


@pytest.mark.parametrize(
    ("settings", "reason"), [({"ssm_state_size": 16}, "a state of 128"), ({"use_bias": True}, "a bias on its inputs")]
)
def test_other_mambas_are_left_to_transformers(kernels, caplog, settings, reason):
    model = text_model(kernels, "nemotron_h", **settings)
    check(model, dense_twin(model), [5], 2)
    assert reason in slow_path_lines(caplog)[0]
