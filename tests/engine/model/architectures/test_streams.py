"""Qwen4's residual streams and its n-gram layer."""

import pytest
import torch
from torch.nn.functional import rms_norm, silu
from transformers import DynamicCache

from hf_exq.engine.calls.forward import CACHE
from hf_exq.ops import streams
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import to_kernel
from hf_exq.ops.linear.matmul import Part, dense_weight
from hf_exq.ops.rowwise import Norm
from tests.engine.model.architectures.models import LIMITS, in_every_dtype, text_model
from tests.engine.models import prompts, slow_path_lines, stock_path, worst_row_error
from tests.kernels import LIMITS as KERNEL_LIMITS
from tests.kernels import error, randn
from tests.models import dense_twin
from tests.weights import random_weight


def defined_sum(given, count, norm):
    """Returns the streams with their branch added, and then with each normalised, in fp64."""
    added = given.branch.double()[:, None] * 2 * (given.logits.double() / count).sigmoid()[..., None]
    summed = given.values.double().unflatten(1, (count, -1)) + added
    return summed.flatten(1), rms_norm(summed, summed.shape[2:], eps=norm.eps).flatten(1) * (1 + norm.weight.double())


@in_every_dtype
@pytest.mark.both_backends
def test_the_separate_passes_follow_their_formulas(kernels, dtype):
    like, queue, rows, count, width = {"dtype": dtype, "device": kernels.device}, Queue(kernels), 7, 3, 264
    values, gates = randn(rows, count * width + 8, **like)[:, :-8], 2 * randn(rows, count * width, seed=1, **like)
    given = streams.Sum(values, randn(rows, width, seed=4, **like), 4 * randn(rows, count, seed=5, **like))
    norm = Norm(randn(count * width, seed=6, **like) / 3, 0.5, 1)
    out, kept = torch.empty(rows, (1 + count) * width, **like).tensor_split([width], dim=1)
    summed, normed = defined_sum(given, count, norm)
    pairs = [
        (streams.add(queue, given), summed),
        (streams.add_and_norm(queue, given, count, norm, None), normed),
        (streams.add_and_norm(queue, given, count, norm, kept), normed),
        (kept, summed),
        (own := streams.add_and_norm(queue, streams.Sum(kept), count, norm, None), normed),
        (streams.activate(queue, gates, count, torch.empty_like(gates)), silu(gates.double() / count)),
        (streams.gated_mean(queue, gates, own, out), (gates.double().sigmoid() * own).view(rows, count, -1).mean(1)),
    ]
    assert max(error(*each) for each in pairs) <= KERNEL_LIMITS[dtype]


@pytest.mark.cuda_sources
@pytest.mark.parametrize(
    ("rows", "width", "rank", "bits", "group"),
    [(1, 256, 256, 4, 128), (11, 128, 320, 8, 64), (9, 128, 40, 16, 0), (7, 2176, 128, 4, 32), (2, 2176, 264, 16, 0)],
)
def test_the_fused_mix_follows_its_formula(kernels, dtype, rows, width, rank, bits, group):
    like, count, size = {"dtype": dtype, "device": kernels.device}, 4, 4 * width

    def linear(inputs, outputs, bits, seed):
        if bits == 16:
            weight = randn(outputs, inputs, seed=seed, **like) * 4 * inputs**-0.5
            return Part(dense_weight(weight)), weight.double()
        packed = random_weight(inputs, outputs, group, bits=bits, seed=seed, device=kernels.device)
        return Part(to_kernel(packed)), packed.dequantize().double()

    parts, (down, up, inject) = zip(
        linear(size, rank, bits, 1), linear(rank, size, bits, 2), linear(size, count, 16, 3), strict=True
    )
    values = randn(rows, size + 8, **like)[:, :size] * torch.arange(1, count + 1, **like).repeat_interleave(width)
    given = streams.Sum(values, randn(rows, width, seed=4, **like), 4 * randn(rows, count, seed=5, **like))
    norm = Norm(randn(size, seed=6, **like) / 3, 0.5, 1)
    out, summed = torch.empty(rows, width + size, **like).tensor_split([width], dim=1)
    assert streams.takes_narrow(rows, count, *parts)
    logits = streams.mix_narrow(Queue(kernels), given, norm, parts, summed, out)

    expected, normed = defined_sum(given, count, norm)
    mixed = ((silu(normed @ down.T / count) @ up.T).sigmoid() * normed).unflatten(1, (count, width)).mean(1)
    pairs = (summed, expected), (out, mixed), (logits, normed @ inject.T)
    assert max(error(*each) for each in pairs) <= 3 * KERNEL_LIMITS[dtype]


@pytest.mark.parametrize(
    ("narrow_rows", "dtype"),
    [
        pytest.param(0, torch.float16, id="separate", marks=pytest.mark.both_backends),
        pytest.param(64, torch.float16, id="fused", marks=pytest.mark.cuda_sources),
        pytest.param(0, torch.float32, id="fp32"),
    ],
    indirect=["dtype"],
)
@pytest.mark.usefixtures("fused_throughout")
@torch.no_grad()
def test_ngrams_across_end_tokens_steps_and_turns_with_the_stock_code(kernels, monkeypatch, narrow_rows, dtype):
    monkeypatch.setattr(streams, "NARROW_ROWS", narrow_rows)
    model = text_model(kernels, "qwen4_exp", dtype)
    ids, cache, logits = prompts(model, [20, 20])["input_ids"], DynamicCache(config=model.config), []
    ids[0, [0, 4, 5, 9, 13]] = ids[1, [2, 6, 11, 14, 17]] = model.config.eos_token_id
    for turn, chunk in enumerate(ids.split([1, 1, 3, 1, 1, 11, 2], dim=1)):
        if turn == 3:
            with stock_path(model):
                logits.append(model(chunk, **{CACHE: cache}).logits)
        else:
            logits.append(model(chunk, **{CACHE: cache}).logits)
    assert worst_row_error(torch.cat(logits, dim=1), dense_twin(model)(ids).logits) <= LIMITS[model.dtype]


@torch.no_grad()
def test_embeddings_need_their_tokens_to_stay_on_the_engine(kernels, caplog):
    model = text_model(kernels, "qwen4_exp")
    ids = prompts(model, [5])["input_ids"]
    embedded, expected = model.get_input_embeddings()(ids), dense_twin(model)(ids).logits
    assert error(model(inputs_embeds=embedded, ple_input_ids=ids).logits, expected) <= LIMITS[model.dtype]
    assert not slow_path_lines(caplog)
    assert error(model(inputs_embeds=embedded).logits, expected) <= LIMITS[model.dtype]
    assert "pass input_ids or ple_input_ids" in slow_path_lines(caplog)[0]
