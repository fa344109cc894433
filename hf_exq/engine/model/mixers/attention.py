"""Attention on keys and values in pages. `Reader.attention` reads it."""

import torch

from hf_exq.engine.model.mixers.running import Place, normed_once, run_mixer
from hf_exq.engine.model.parts import Attention
from hf_exq.engine.model.projection import project
from hf_exq.engine.step.context import Step
from hf_exq.ops import rowwise
from hf_exq.ops.rowwise import Norm


@run_mixer.register
def attend(attention: Attention, step: Step, place: Place, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    heads, gates = attention.heads, None
    if attention.gates:
        x, norm = normed_once(step, x, norm)
        gates = project(step, attention.gates, x, norm)
        if (order := attention.gate_order) is not None:
            gates = rowwise.gather(step.queue, gates, len(order), order, None)
    if heads.variant.shares_kv:
        qkv = place.shared[heads.window]
        project(step, attention.qkv, x, norm, out=qkv[:, : heads.query_width])
    else:
        qkv = project(step, attention.qkv, x, norm)
    if attention.is_shared:
        place.shared[heads.window] = qkv
    first = 0
    for whole in attention.whole_norms:
        own = qkv[:, first : (first := first + len(whole.weight))]
        rowwise.blend(step.queue, own, own, whole)
    out = step.attend(place.layer, qkv, heads, place.upcoming)
    return out if gates is None else rowwise.gate(step.queue, gates, out, out, None)
