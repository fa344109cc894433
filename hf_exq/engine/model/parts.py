"""The parts from which a family describes its layers. They are plain data, which inference.py and training/ run."""

from typing import Any, NamedTuple, Protocol

import torch

from hf_exq.ops.attention.paged import Heads, KvShape, TiledHeads, TokenShape
from hf_exq.ops.experts.matmul import GatedExperts
from hf_exq.ops.experts.routing import Rule, Scorer
from hf_exq.ops.linear.matmul import Part
from hf_exq.ops.ngrams import Hashes, NgramGate
from hf_exq.ops.recurrence import StateShape
from hf_exq.ops.rowwise import Activation, Norm


class Projection(NamedTuple):
    """Linears that read the same input. Their outputs lie side by side."""

    parts: tuple[Part, ...]
    first_linear: int  # the first part's index among the model's linears
    together: bool  # whether their formats let one matmul take them all


class Mixer(Protocol):
    """A part through which tokens see earlier ones. One that attends also has `heads`, which are `TiledHeads`."""

    @property
    def output(self) -> Projection: ...

    @property
    def cached(self) -> TokenShape | StateShape:
        """What it keeps of a sequence."""


class Attention(NamedTuple):
    qkv: Projection  # It computes only queries if the layer reuses earlier keys and values.
    heads: Heads
    output: Projection
    whole_norms: tuple[Norm, ...] = ()  # one norm over all query heads, and one over all key heads
    is_shared: bool = False  # whether later layers with the same window reuse its keys and values
    gates: Projection | None = None  # Their sigmoids multiply the heads' outputs.
    gate_order: torch.Tensor | None = None  # each column's gate, if there is one for each head

    @property
    def cached(self) -> KvShape:
        return self.heads.cached


class GatedMlp(NamedTuple):
    """Computes output(activation(gate(x)) * up(x))."""

    gate_up: Projection
    output: Projection
    activation: Activation


class Mixture(NamedTuple):
    """Computes the routed experts' output plus sigmoid(shared_gate(x)) * shared(x)."""

    scorer: Scorer
    rule: Rule
    experts: GatedExperts
    shared: "FeedForward | None" = None
    shared_gate: torch.Tensor | Projection | None = None  # The router's kernel applies a plain weight itself.


class BesideMlp(NamedTuple):
    """An MLP and routed experts side by side, as in Gemma 4. Each has its own norms, and so does the router."""

    mlp: GatedMlp
    mlp_post_norm: Norm
    router_norm: Norm
    router: Projection
    rule: Rule
    experts_norm: Norm
    experts: GatedExperts
    experts_post_norm: Norm


FeedForward = Any  # one of the parts above, or any other that `run_feed_forward` has a function for


class LayerInput(NamedTuple):
    """Gemma 4's per-layer embedding. It adds norm(output(activation(gate(x)) * this layer's extra columns))."""

    gate: Projection
    activation: Activation
    output: Projection
    norm: Norm


class StreamMix(NamedTuple):
    """Qwen4's stand-in for a norm. It mixes several residual streams into one input.

    With each stream normalised, that is mean(sigmoid(up(silu(down(normed) / streams))) * normed). The part's output is
    then added to each stream, times 2 sigmoid(inject(normed) / streams).
    """

    streams: int
    norm: Norm
    down: Projection
    up: Projection
    inject: Projection | None  # The mix after the last layer has none.


class NgramLayer(NamedTuple):
    """Qwen4's embedding of each token's last n-grams, which is gated into the streams."""

    hashes: Hashes
    table: Any  # the `table` of a MappedEmbedding
    inputs: Projection  # It gives a key for each stream, and then the value.
    gate: NgramGate


class Block(NamedTuple):
    """A decoder layer. For the mixer and then the feed-forward, x += branch_scale * post_norm(part(norm(x))).

    Then `layer_input` is added, and x *= stream_scale. Without one, extra columns are added to the first layers'
    outputs.
    """

    mixer_norm: Norm | StreamMix | None
    mixer: Mixer | None
    feed_forward_norm: Norm | StreamMix | None
    feed_forward: FeedForward | None
    mixer_post_norm: Norm | None = None
    feed_forward_post_norm: Norm | None = None
    branch_scale: float = 1.0
    layer_input: LayerInput | None = None
    stream_scale: torch.Tensor | None = None
    ngrams: NgramLayer | None = None  # They are added before a recurrent mixer, and share its state.

    @property
    def cached(self) -> TokenShape | StateShape | None:
        own: Any = None if self.mixer is None else self.mixer.cached
        if self.ngrams is None:
            return own
        return own._replace(windows=(*own.windows, self.ngrams.gate.window, self.ngrams.hashes.window))

    @property
    def heads(self) -> TiledHeads | None:
        return getattr(self.mixer, "heads", None)
