"""The comparison with the dense twin notices if any one part of the backward is switched off."""

import pytest
import torch

from hf_exq.ops.launch.queue import Queue
from hf_exq.training.parts import attention, blocks, delta, experts, linears, mixtures
from tests.training.models import LIMITS, adapted_case, errors, gradients, padded


def changing(kernel, **fields):
    """Changes fields of a kernel's arguments. A dotted name is a field of a field."""

    def install(monkeypatch):
        real = Queue.run

        def run(queue, name, arguments):
            if name == kernel and (name != "exq_rotate" or arguments.grads[0]) and getattr(arguments, "is_backward", 1):
                for path, value in fields.items():
                    *outer, last = path.split("__")
                    setattr(getattr(arguments, outer[0]) if outer else arguments, last, value)
            real(queue, name, arguments)

        monkeypatch.setattr(Queue, "run", run)

    return install


def replacing(owner, name, change):
    """Passes a function's result through `change`."""

    def install(monkeypatch):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: change(real(*arguments), *arguments))

    return install


def zeroed(field):
    return lambda grads, *_: grads._replace(**{field: torch.zeros_like(getattr(grads, field))})


def with_backward(owner, name, make):
    """Replaces the backward that a part returns last by `make(backward)`."""
    return replacing(owner, name, lambda results, *_: (*results[:-1], make(results[-1])))


def without_adapters_input_gradient(monkeypatch):
    real = linears.input_gradient
    monkeypatch.setattr(linears, "input_gradient", lambda *arguments: real(*arguments[:4]))


def without_shared_gradient(monkeypatch):
    real = attention._with_shared
    monkeypatch.setattr(
        attention, "_with_shared", lambda own, *others: (setattr(own, "kv_grad", None), real(own, *others))[1]
    )


def without_branch_scale(monkeypatch):
    real = blocks._add_branch

    def add_branch(own, hidden, norm, run, post_norm, *scales):
        return real(own, hidden, norm, run, post_norm, *scales)[0], real(own, hidden, norm, run, post_norm)[1]

    monkeypatch.setattr(blocks, "_add_branch", add_branch)


FAULTS = {
    "the residual stream": ("llama", changing("exq_norm_backward", addend=None)),
    "a norm's offset": ("gemma2 sdpa", changing("exq_norm_backward", norm_offset=0)),
    "RoPE": ("llama", changing("exq_rotate", pairs=0)),
    "adjacent pairs": ("glm", changing("exq_rotate", adjacent=0)),
    "the queries' growth": ("ministral3", changing("exq_rotate", query_scales=None)),
    "the queries' norm": ("qwen3", changing("exq_rotate", heads__query_norm=None)),
    "the keys' norm": ("qwen3", changing("exq_rotate", heads__key_norm=None)),
    "the values' norm": ("gemma4_unified", changing("exq_rotate", normalises_values=0)),
    "the gate's limit": ("gpt_oss", changing("exq_gated", gating__limit=1e9)),
    "the up projection's offset": ("gpt_oss", changing("exq_gated", gating__up_offset=0)),
    "the adapters' share of an input's gradient": ("llama", without_adapters_input_gradient),
    "shared keys and values": ("gemma4 small", without_shared_gradient),
    "a branch's scale": ("granite", without_branch_scale),
    "beta": ("qwen3_5", replacing(delta.delta, "backward", zeroed("beta"))),
    "the decay": ("qwen3_5", replacing(delta.delta, "backward", zeroed("log_decay"))),
    "the experts' weights": ("mixtral", replacing(experts, "combine_backward", lambda grads, *_: 0 * grads)),
    "the router's share of the input's gradient": (
        "mixtral",
        with_backward(mixtures, "_scores", lambda real: lambda grad, total: (real(grad, total.clone()), total)[1]),
    ),
    "the shared expert": (
        "qwen2_moe",
        with_backward(mixtures, "_shared_expert", lambda real: lambda grad: 0 * real(grad)),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_missing_part_is_noticed(kernels, monkeypatch, fault):
    case, install = FAULTS[fault]
    pair = adapted_case(kernels, case)
    batch = padded(pair.model, (19, 12), left=(0, 3))
    install(monkeypatch)
    found = errors(gradients(pair.model, batch), gradients(pair.twin, batch))
    assert found.pop("loss") < LIMITS[torch.float16] / 10  # The forward is still right.
    assert max(found.values()) > 2 * LIMITS[torch.float16]
