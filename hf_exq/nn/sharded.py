"""One rank's share of a quantized layer under tensor parallelism."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import pad

from hf_exq.formats.encodings import SUPER_GROUP
from hf_exq.formats.packed import PackedWeight, consecutive_groups
from hf_exq.nn.linear import QuantLinear
from hf_exq.ops.layout import KernelWeight, Layout, ceil_div
from hf_exq.ops.linear.op import linear

MOST_OVERHEAD = 1.1  # the most that a share's bytes may exceed an even split by, as a ratio


def refuse_when_sharded(what: str, remedy: str = "Load the model in one process for that.") -> NoReturn:
    raise ValueError(f"hf-exq does not support {what} under tensor parallelism. {remedy}")


class Share(NamedTuple):
    """The part of a weight that a rank holds: some outputs or, if `by_inputs`, some inputs, as `torch.chunk` cuts."""

    group: dist.ProcessGroup
    whole: Layout
    split_input: bool  # whether the layers around this one pass only this rank's features
    split_output: bool
    by_inputs: bool = False

    @classmethod
    def of(cls, group: dist.ProcessGroup, weight: KernelWeight, split_input: bool, split_output: bool) -> "Share":
        """Chooses the cut. Cutting by inputs saves a collective, but is avoided if the pieces would need much padding,
        as with narrow layers, or with act-order, which scatters each group over all ranks' inputs."""
        share = cls(group, weight.layout, split_input, split_output)
        if not split_input or weight.order is not None:
            return share
        by_inputs = share._replace(by_inputs=True)
        unit = SUPER_GROUP if weight.layout.traits.has_super_scales else weight.layout.span
        cuts_block = weight.layout.traits.is_block and share.width(weight.layout.in_features) % unit
        if cuts_block or by_inputs.layout.pads_groups:
            return share
        most = max(MOST_OVERHEAD * math.prod(weight.layout.shape) / group.size(), math.prod(share.layout.shape))
        return by_inputs if math.prod(by_inputs.layout.shape) <= most else share

    def width(self, features: int) -> int:
        """Returns how many of `features` each rank holds. The last may hold fewer."""
        return ceil_div(features, self.group.size())

    def own(self, features: int) -> slice:
        start = self.group.rank() * self.width(features)
        return slice(start, min(start + self.width(features), features))

    @property
    def layout(self) -> Layout:
        """The layout of the first rank's share, which is the largest."""
        whole = self.whole
        if not self.by_inputs:
            return whole._replace(out_features=self.width(whole.out_features))
        # Where a cut falls inside a group, all groups are divided alike, so that the inputs need no reordering.
        inputs = self.width(whole.in_features)
        group_size = math.gcd(whole.group_size, inputs) if whole.groups > 1 else -1
        cut = Layout.consecutive(inputs, whole.out_features, whole.bits, group_size, encoding=whole.encoding)
        return cut._replace(scale_type=whole.scale_type, has_zeros=whole.has_zeros)

    def take(self, weight: PackedWeight) -> PackedWeight:
        if not self.by_inputs:
            return weight.rows(self.own(self.whole.out_features))
        inputs, size = self.own(self.whole.in_features), self.layout.group_size
        codes, sources = weight.codes[:, inputs], weight.group_map[inputs].long()
        sources = sources[:1] if size == -1 else sources[::size]
        group_map = consecutive_groups(codes.shape[1], size, codes.device)
        supers = slice(inputs.start // SUPER_GROUP, inputs.stop // SUPER_GROUP)
        cuts = {
            "scales": sources,
            "zeros": sources,
            "offsets": sources,
            "super_scales": supers,
            "super_offsets": supers,
        }
        taken = {name: each[:, own] for name, own in cuts.items() if (each := getattr(weight, name)) is not None}
        return dataclasses.replace(weight, codes=codes, group_map=group_map, group_size=size, **taken)

    def gather(self, piece: torch.Tensor, features: int) -> torch.Tensor:
        """Returns all ranks' pieces, concatenated along the last dimension."""
        piece = pad(piece, (0, self.width(features) - piece.shape[-1])).contiguous()
        pieces = list(piece.new_empty(self.group.size(), *piece.shape))
        dist.all_gather(pieces, piece, self.group)
        return torch.cat(pieces, dim=-1)[..., :features].contiguous()

    def whole_input(self, x: torch.Tensor) -> torch.Tensor:
        return self.gather(x, self.whole.in_features) if self.split_input else x


def _refuse_training() -> NoReturn:
    refuse_when_sharded("training", 'Train in one process, with device_map="auto" to use several GPUs.')


class _WithoutGradient(torch.autograd.Function):
    """Raises in backward. The collectives have no gradient, and would otherwise cut the graph silently."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, bias: Any) -> torch.Tensor:
        return run(x).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        _refuse_training()


class ShardedLinear(QuantLinear):
    """One rank's share of a QuantLinear. It reports the whole layer's features. Its bias is as wide as its output."""

    def __init__(self, share: Share, weight: KernelWeight, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        self.share = share
        super().__init__(weight, bias, dtype)

    def set_kernel_weight(self, weight: KernelWeight) -> None:
        super().set_kernel_weight(weight)
        self.in_features, self.out_features = self.share.whole[:2]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return self._run(input)
        if self.training:
            _refuse_training()
        return _WithoutGradient.apply(self._run, input, self.bias)

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        share, weight = self.share, self.kernel_weight
        if share.split_output:
            return linear(x, weight, self.bias)
        if share.by_inputs:
            y = linear(x, weight)
            dist.all_reduce(y, group=share.group)
        else:
            y = share.gather(linear(share.whole_input(x), weight), self.out_features)
        return y if self.bias is None else y.add_(self.bias)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        refuse_when_sharded("reading a layer's dense weight, as dequantize() does,")

    def weight_to_load(self, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]) -> KernelWeight | None:
        if super().weight_to_load(state, prefix, metadata):  # A state dict does not say which rank's share it holds.
            refuse_when_sharded("load_state_dict with packed weights", "Load them with from_pretrained.")
        return None

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, share={self.layout.in_features} -> {self.layout.out_features}"


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, ShardedLinear) for module in model.modules())
