"""Reads parts for training: with their adapters, and with the parameters that get gradients."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.engine.model.architectures import family_of
from hf_exq.engine.model.mixers.sparse import SparseAttention
from hf_exq.engine.model.parts import Block, Projection
from hf_exq.engine.model.reader import Reader
from hf_exq.nn import lora
from hf_exq.nn.stock import NOT_ON_ONE_DEVICE, Unsupported
from hf_exq.ops.experts.lora import ExpertTerm
from hf_exq.ops.experts.matmul import Stacks
from hf_exq.ops.layout import DTYPES
from hf_exq.ops.linear.matmul import Parts
from hf_exq.ops.training.factors import MAX_SLICES, Factors, Span, TrainedTerm


def walk(part: Any) -> Iterator[Any]:
    """Yields a part and everything in it."""
    yield part
    for each in part if isinstance(part, tuple) else ():
        yield from walk(each)


def _substituted(part: Any, tensors: Mapping[int, torch.Tensor]) -> Any:
    """Returns the part with other tensors, by their ids, and with its projections ready to launch."""
    if not isinstance(part, tuple):
        return tensors.get(id(part), part)
    items = [_substituted(each, tensors) for each in part]
    made = part._make(items) if hasattr(part, "_make") else tuple(items)
    return made._replace(parts=Parts(made.parts)) if isinstance(made, Projection) else made


def stacks_key(parameter: Stacks) -> tuple[int]:
    return (parameter.stacks[0].weight.records.data_ptr(),)


class Layer(NamedTuple):
    """A block, the last norm or the head."""

    part: Any
    factors: Factors  # those of its projections, by `first_linear`, and of its experts, by `stacks_key`
    others: tuple[torch.Tensor, ...]  # the part's own tensors that are trained
    casts: tuple[tuple[torch.Tensor, torch.dtype], ...]  # tensors that the kernels need in another dtype

    @property
    def trained(self) -> list[torch.Tensor]:
        return [*self.factors.trained, *self.others]

    def cast(self, copies_trained: bool = False) -> "Layer":
        """Returns the layer as the kernels take it. Autograd takes the copies' gradients back to the parameters."""
        copies = {id(each): each.clone() for each in self.others} if copies_trained else {}
        copies |= {id(tensor): tensor.to(dtype) for tensor, dtype in self.casts}
        if not copies:
            return self
        return Layer(_substituted(self.part, copies), self.factors, _substituted(self.others, copies), ())


def has_dropout(layers: Sequence[Layer]) -> bool:
    return any(pair.drops for layer in layers for pair in layer.factors.pairs.values())


def draw_seed(device: torch.device) -> torch.Tensor:
    """Draws dropout's seed from the device's generator, which Trainer saves and restores."""
    return torch.randint(1 << 62, (1,), device=device)


class TrainingReader(Reader):
    """Unlike inference, it takes parameters of any float dtype, as autocast does."""

    def __init__(self, body: Any, dtype: torch.dtype, model_dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(family_of(body.config), body, model_dtype, device)
        if not self.family.has_backward:
            raise Unsupported(f"the fused training step lacks some parts of {self.family.name}")
        self._compute_dtype = dtype
        self._needed: dict[int, torch.dtype] = {}  # the dtype that the kernels need, by a tensor's id

    def require_dtype(self, tensor: torch.Tensor, what: str, may_be_fp32: bool) -> None:
        if tensor.dtype not in DTYPES:
            raise Unsupported(f"a {what} is {tensor.dtype}")
        if tensor.device != self.device:
            raise Unsupported(NOT_ON_ONE_DEVICE)
        if tensor.dtype != self._compute_dtype:
            self._needed[id(tensor)] = torch.float32 if may_be_fp32 else self._compute_dtype

    def layer(self, part: Any) -> Layer:
        """Completes a part that this reader has read."""
        pieces = list(walk(part))
        if isinstance(part, Block) and part.stream_scale is not None and part.stream_scale.requires_grad:
            raise Unsupported("a layer's scalar is trained")
        # An indexer only chooses. As in stock code, autograd never reaches its parameters, whose `grad` stays None.
        choosers = [(each.index, each.indexer) for each in pieces if isinstance(each, SparseAttention)]
        idle = set(map(id, walk(tuple(choosers))))
        projections: dict[Any, Any] = {
            each.first_linear: self._terms(each, id(each) in idle) for each in pieces if isinstance(each, Projection)
        }
        for stacks in (each for each in pieces if isinstance(each, Stacks)):
            if stacks.stacks[0].weight.layout.out_features % 8:
                raise Unsupported("the experts' size is no multiple of 8")
            if stacks.bias is not None:
                self.require_dtype(stacks.bias, "bias", False)
            projections[stacks_key(stacks)] = self._expert_terms(stacks)
        factors = Factors(projections, self._compute_dtype)
        packed = set(map(id, factors.trained))
        tensors = {id(each): each for each in pieces if isinstance(each, torch.Tensor) and id(each) not in packed}
        casts = [
            (each, self._needed[key])
            for key, each in tensors.items()
            if self._needed.get(key, each.dtype) != each.dtype
        ]
        trained = [each for key, each in tensors.items() if each.requires_grad and key not in idle]
        return Layer(_substituted(part, {}), factors, tuple(trained), tuple(casts))

    def _require_step_dtype(self, a: torch.Tensor, what: str) -> None:
        if a.dtype not in (self._compute_dtype, torch.float32):
            raise Unsupported(f"{what} is {a.dtype}, and the step {self._compute_dtype}")

    def _expert_terms(self, parameter: Stacks) -> tuple[int, int, list[TrainedTerm]]:
        inputs, width, *_ = parameter.stacks[0].weight.layout
        spans = tuple(
            [Span(index * width, width, each.first, each.step) for index, each in enumerate(parameter.stacks)]
        )
        for term in parameter.terms:
            self._require_step_dtype(term.a, "an adapter on the experts")
        return inputs, len(spans) * width, [TrainedTerm(term, spans) for term in parameter.terms]

    def _terms(self, projection: Projection, is_frozen: bool) -> tuple[int, int, list[TrainedTerm]]:
        """Returns the projection's numbers of inputs and outputs, and the terms of its active adapters."""
        firsts = [0, *itertools.accumulate(part.weight.layout.out_features for part in projection.parts)]
        terms = []
        for layer, first in zip(self.lora_layers[projection.first_linear :], firsts[:-1], strict=False):
            if layer is not None and lora.row_names(layer) is not None:
                raise Unsupported("the rows were given adapter_names")
            names = [name for name in lora.active_names(layer) if name in layer.lora_A] if layer else []
            for number, name in enumerate(names):
                term = lora.term_of(layer, name)
                if name in layer.lora_variant or term.bias is not None:
                    raise Unsupported(f"the adapter {name!r} is no plain LoRA, or has a bias")
                self._require_step_dtype(term.a, f"the adapter {name!r}")
                (outputs, rank), stream = term.b.shape, MAX_SLICES * self.lora_layers.index(layer) + number
                a, b = (term.a.detach(), term.b.detach()) if is_frozen else (term.a, term.b)
                single = ExpertTerm(a, b, (0, term.a.shape[1], 1), (0, rank, 1), 1, outputs, rank, term.scale)
                terms.append(TrainedTerm(single, (Span(first, outputs),), lora.dropout_rate(layer, name), stream))
        if len(terms) > MAX_SLICES and any(each.dropout for each in terms):
            raise Unsupported(f"dropout is on, and over {MAX_SLICES} adapters' terms read the same input")
        return projection.parts[0].weight.layout.in_features, firsts[-1], terms
