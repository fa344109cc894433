"""A mixture's quantized experts, as a module that replaces transformers' own and is called in the same way."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from torch import nn

from hf_exq import upstream
from hf_exq.nn.experts.form import ROLES, Form
from hf_exq.nn.experts.fusion import LoraUpdate, fused
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.stock import Unsupported
from hf_exq.nn.weight import ReadOnlyWeight
from hf_exq.ops.experts.op import Groups, dense_grouped_linear
from hf_exq.ops.launch import library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.linear.op import is_plain_inference


def _take_contents(module: nn.Module, source: nn.Module) -> None:
    """Gives `module` the parameters, children, hooks and attributes of `source`, in copies of their containers."""
    own = {name: copy.copy(each) if isinstance(each, dict | set) else each for name, each in vars(source).items()}
    vars(module).update({name: own[name] for name in own if name not in ("forward", upstream.UNHOOKED_FORWARD)})


class QuantExperts(nn.Module):
    """The stock experts module with an `ExpertStack` for each projection. It borrows the stock class's methods.

    The stock weights can be read under their names, as a `QuantLinear`'s can.
    """

    _is_hf_initialized = True

    def __init__(self, stock: nn.Module, form: Form, stacks: Mapping[str, ExpertStack], names: Mapping[str, str]):
        """`stacks` and `names` are keyed by role. The names are those of an expert's layers in a checkpoint."""
        super().__init__()
        _take_contents(self, stock)
        self.form, self.saved_names = form, dict(names)
        for weight in form.weights:
            del self._parameters[weight]
        for role, stack in stacks.items():
            self.add_module(f"{role}_stack", stack)

    def stack(self, role: str) -> ExpertStack:
        return self._modules[f"{role}_stack"]  # type: ignore[return-value]

    @property
    def stacks(self) -> list[ExpertStack]:
        """In the order in which they multiply."""
        return [self.stack(role) for weight in self.form.weights for role in self.form.roles_in(weight)]

    def __getattr__(self, name: str) -> Any:
        if (form := vars(self).get("form")) and name in form.weights:
            stack = self.stack(form.roles_in(name)[0])
            read = functools.partial(self.dequantize, name)
            return ReadOnlyWeight(read, form.shape(name), stack.compute_dtype, stack.qweight.device)
        return super().__getattr__(name)

    def dequantize(self, weight: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns the dense value of one of the stock module's two weight parameters."""
        dense = self.form.join_outputs([self.stack(role).dequantize(dtype) for role in self.form.roles_in(weight)], 1)
        return (dense.mT if self.form.is_transposed else dense).contiguous()

    def to_dense(self, dtype: torch.dtype | None = None) -> nn.Module:
        """Returns the stock module, which shares everything but its two weights with this one."""
        stock = self.form.stock_class.__new__(self.form.stock_class)
        _take_contents(stock, self)
        del stock.form, stock.saved_names
        for role in ROLES:
            stock._modules.pop(f"{role}_stack", None)
        parameters = self._parameters | {name: nn.Parameter(self.dequantize(name, dtype)) for name in self.form.weights}
        stock._parameters = {name: parameters[name] for name in self.form.parameters}
        if hook := vars(stock).pop(upstream.HOOK, None):
            add_hook_to_module(stock, hook)
        return stock

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
        updates: Sequence[LoraUpdate] = (),
    ) -> torch.Tensor:
        """Returns the [tokens, hidden] weighted sum of each token's experts, given [tokens, k] indices and weights.

        An index that is out of range adds nothing.
        """
        x, device_type = hidden_states, hidden_states.device.type
        if not x.is_meta and torch.is_autocast_enabled(device_type):
            x = x.to(torch.get_autocast_dtype(device_type))
        if not self.form.is_routed:
            x = x.reshape(-1, self.form.hidden)
            experts = torch.arange(self.form.experts, device=x.device).repeat_interleave(len(x) // self.form.experts)
            top_k_index = experts.where(x.any(1), -1)[:, None]  # Rows of zeros go to no expert.
            top_k_weights = torch.ones_like(top_k_index, dtype=torch.float32)
        if top_k_index is None or top_k_weights is None or not _fit(x, top_k_index, top_k_weights):
            shapes = [each is not None and list(each.shape) for each in (x, top_k_index, top_k_weights)]
            raise ValueError(
                "Experts take [tokens, hidden] states, and [tokens, k] integer indices and weights on the same "
                "device. They got {}, {} and {}.".format(*shapes)
            )
        if not top_k_index.numel():
            return torch.zeros_like(hidden_states)
        arguments = (x, top_k_index, top_k_weights, updates)
        out = self._fused_forward(*arguments) if is_plain_inference(x) else None
        return (self._unfused_forward(*arguments) if out is None else out).to(hidden_states.dtype)

    def _fused_forward(
        self, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor, updates: Sequence[LoraUpdate]
    ) -> torch.Tensor | None:
        kernels = library.find(x.device)
        if kernels is None or x.dtype not in kernels.dtypes or x.shape[1] != self.form.hidden:
            return None
        try:
            experts = fused(self, updates, x.dtype, x.device)
        except Unsupported as reason:
            reason.report()
            return None
        return experts.run(Queue(kernels), x.contiguous(), choices.int().contiguous(), weights.float().contiguous())

    def _unfused_forward(
        self, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor, updates: Sequence[LoraUpdate]
    ) -> torch.Tensor:
        """Runs one op at a time, on a row for each choice, sorted by expert. It supports autograd and any gate."""
        form, stock = self.form, self.form.stock_class
        groups, pairs = Groups.sort(choices.flatten(), form.experts)
        has_post_norm = getattr(self, "has_post_expert_norm", False)
        experts = groups.experts.clamp(max=form.experts - 1) if form.has_bias or has_post_norm else None

        def project(rows: torch.Tensor, weight: str) -> torch.Tensor:
            out = form.join_outputs([self.stack(role)(rows, groups) for role in form.roles_in(weight)], 1)
            for _, a, b, scale, _ in (each for each in updates if each.weight == weight):
                low = dense_grouped_linear(rows, a.to(rows.dtype).mT, groups)
                by_expert = b.to(rows.dtype, memory_format=torch.contiguous_format)
                out = out.add(dense_grouped_linear(low, by_expert.mT, groups), alpha=scale)
            return out + getattr(self, f"{weight}_bias")[experts].to(out.dtype) if form.has_bias else out

        # Rows are scattered, not gathered, because the gradient of a gather would sort again.
        places = pairs.argsort().view(choices.shape)
        inner = project(x.new_empty(len(pairs), x.shape[1]).index_put_((places,), x[:, None]), form.weights[0])
        if not form.has_gate:
            inner = self.act_fn(inner)
        elif form.is_routed:
            inner = getattr(stock, upstream.GATE_METHOD)(self, inner)
        else:
            inner = self.act_fn(inner[:, : form.inner]) * inner[:, form.inner :]
        out = project(inner.to(x.dtype), form.weights[1])
        if has_post_norm:
            out = getattr(stock, upstream.POST_NORM_METHOD)(self, out, experts)
        out = torch.empty_like(out).index_put_((pairs,), out.masked_fill(groups.is_unchosen, 0))
        return (out.unflatten(0, choices.shape) * weights[..., None]).sum(1)


def _fit(x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> bool:
    shapes_fit = x.ndim == choices.ndim == 2 and choices.shape == weights.shape and len(x) == len(choices)
    return shapes_fit and x.device == choices.device == weights.device and not choices.is_floating_point()
