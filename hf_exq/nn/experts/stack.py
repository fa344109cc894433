"""A stack: one projection of all a mixture's experts, as one packed tensor."""

from collections.abc import Mapping
from typing import Any

import torch

from hf_exq.nn.fully_sharded import gathered
from hf_exq.nn.linear import PackedLayer
from hf_exq.nn.state import LAYOUT_KEY
from hf_exq.ops.experts.cache import home_of
from hf_exq.ops.experts.layout import dequantize_stack, expert_of
from hf_exq.ops.experts.op import Groups, grouped_linear
from hf_exq.ops.launch import pinned
from hf_exq.ops.layout import KernelWeight
from hf_exq.ops.linear.checks import check_arguments, check_weight


class ExpertStack(PackedLayer):
    """Works like a `QuantLinear` without a bias, but its tensors have a leading dimension of experts."""

    def __init__(self, weight: KernelWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self.set_kernel_weight(weight)
        self.experts, self.compute_dtype = len(weight.records), dtype

    def set_kernel_weight(self, weight: KernelWeight) -> None:
        """Replaces the packed tensors. A stack that was cached stays so."""
        old = self._parameters.get("qweight")
        home = home_of(old) if pinned.allocations and old is not None else None
        super().set_kernel_weight(weight)
        if home:
            home.adopt(self.qweight)

    @property
    def weight_count(self) -> int:
        return self.experts * super().weight_count

    def check(self, x: torch.Tensor | None = None) -> None:
        """Raises unless the packed tensors, and `x` if given, are as the kernels assume."""
        records, order, _ = weight = self.kernel_weight
        tensors = (records,) if order is None else (records, order)
        if any(each.ndim != 3 or len(each) != self.experts or not each.is_contiguous() for each in tensors):
            raise ValueError("The packed tensors of a mixture's experts were replaced. Load the model again.")
        if x is None:
            check_weight(expert_of(weight, 0))
        elif not (x.is_meta or torch.compiler.is_compiling()):
            check_arguments(x, expert_of(weight, 0), None)

    def forward(self, x: torch.Tensor, groups: Groups) -> torch.Tensor:
        self.check(x)
        return grouped_linear(x, self.kernel_weight, groups)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns the dense [experts, out, in] weights."""
        return dequantize_stack(gathered(self.kernel_weight), dtype or self.compute_dtype)

    def stored_weight(self, state: Mapping[str, Any], prefix: str) -> KernelWeight | None:
        tensors = {key: state[key] for key in (f"{prefix}qweight", f"{prefix}order") if key in state}
        if not tensors:
            return None
        is_whole = {f"{prefix}qweight", prefix + LAYOUT_KEY} <= state.keys()
        if not is_whole or any(each.shape[:1] != (self.experts,) for each in tensors.values()):
            raise ValueError(
                f"state_dict does not hold the packed tensors of {prefix.removesuffix('.')}, with their layout, for "
                f"{self.experts} experts. Pass a whole state_dict() of the same model, as it is."
            )
        return super().stored_weight(state, prefix)

    def extra_repr(self) -> str:
        sizes = f"experts={self.experts}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bits={self.layout.bits}, group_size={self.layout.group_size}"
