"""A causal language model's loss, a chunk of scored positions at a time, so that it never holds all logits."""

import copy
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from hf_exq.engine.model.decoder import require_stock_body
from hf_exq.engine.model.outer import OuterLayers
from hf_exq.nn.stock import Unsupported, require_unsharded
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.training.loss import LogitRule, cross_entropy
from hf_exq.training.autograd import Tensors, require_first_order, without_autocast
from hf_exq.training.batch import upload
from hf_exq.training.description import autocast_dtype, memory_of, reader_of
from hf_exq.training.layers import draw_seed, has_dropout
from hf_exq.training.logits import DeferredLogits
from hf_exq.training.parts.linears import Product
from hf_exq.training.step import Step

CHUNK_BYTES = 256 << 20  # the most logits that exist at once
FP16_GRAD_SCALE = 1024.0  # The gradients come before a loss scaler's factor is known, and small ones would vanish.
IGNORED = -100


class Loss:
    """The loss of one call. Creating it changes nothing, and raises `Unsupported` if stock code has to run."""

    def __init__(self, model: Any, shape: torch.Size, arguments: dict[str, Any]) -> None:
        """`shape` is the input's rows and columns, and `arguments` are those of the model's forward."""
        outer = OuterLayers(model, may_call_model=True)
        require_stock_body(outer.body)
        require_unsharded(outer.head)
        self.body, self._rule, self._items = outer.body, outer.logit_rule, arguments.get("num_items_in_batch")
        read, self._kernels, self._dtype = reader_of(outer.body, autocast_dtype(model.device))
        config = model.config.get_text_config()
        self._head = read.layer(read.projection([outer.head], config.hidden_size, [config.vocab_size], step=1))

        labels, is_shifted = arguments.get("shift_labels"), arguments.get("shift_labels") is not None
        labels = labels if is_shifted else arguments["labels"]
        if not isinstance(labels, torch.Tensor) or labels.shape != shape or labels.dtype != torch.int64:
            raise Unsupported("labels is not an int64 for each token")
        ignored, targets = arguments.get("ignore_index", IGNORED), labels.cpu().numpy()
        targets = targets if is_shifted else np.pad(targets[:, 1:], [(0, 0), (0, 1)], constant_values=ignored)
        self.scored = targets != ignored
        self._targets = targets[self.scored]
        if len(wrong := self._targets[(self._targets < 0) | (self._targets >= config.vocab_size)]):
            raise IndexError(
                f"labels has the token {wrong[0]}, and the model has {config.vocab_size:,}. "
                f"Use {ignored} for a position that is not scored, or resize the model's embeddings."
            )

    def of(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the loss and the deferred logits, given the body's [rows, columns, width] output."""
        kernels, count = self._kernels, len(self._targets)
        # The logits may be read after an optimizer has changed the head, so they are of a copy.
        head, queue = self._head.cast(copies_trained=torch.is_grad_enabled()), Queue(kernels)
        step = Step(queue, head, draw_seed(kernels.device) if has_dropout([head]) else None)
        hidden = hidden.to(kernels.device, self._dtype)
        # If nothing is scored, one position counts for nothing, so that every parameter still gets a gradient.
        places, targets = (np.flatnonzero(self.scored), self._targets) if count else np.zeros((2, 1))
        places, targets = upload(kernels, np.stack([places, targets]))
        rows = hidden.flatten(0, 1).index_select(0, places)
        with without_autocast(kernels.device):
            needs_grad = torch.is_grad_enabled() and (rows.requires_grad or bool(head.trained))
            run = _LossRun(step, self._rule, targets, needs_grad, memory_of(self.body))
            total = _LossFunction.apply(run, rows, *head.trained)
            logits = _LogitsFunction.apply(step, self._rule, hidden, *head.trained)
        items = count if self._items is None else self._items
        items = items.to(total.device) if isinstance(items, torch.Tensor) else items
        return total / items if count else total * 0 + total.new_zeros(()) / items, logits


class Scoring:
    """Connects a model's forward that has labels with the forward of its body, which leaves its output here."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        self.hidden: Any = None


scoring: ContextVar[Scoring | None] = ContextVar("scoring", default=None)


class _LossRun:
    def __init__(self, step: Step, rule: LogitRule, targets: torch.Tensor, needs_grad: bool, memory: Any) -> None:
        self._step, self._rule, self._targets, self._needs_grad, self._memory = step, rule, targets, needs_grad, memory

    def __call__(self, hidden: torch.Tensor) -> tuple[torch.Tensor, float, Tensors]:
        """Returns the sum of the losses, a factor, and that factor times the gradients."""
        return self._memory.retrying(lambda: self._run(hidden)) if self._memory else self._run(hidden)

    def _run(self, hidden: torch.Tensor) -> tuple[torch.Tensor, float, Tensors]:
        step = copy.copy(self._step)
        step.start_backward()
        head, losses = step.layer.part, hidden.new_empty(len(hidden), dtype=torch.float32)
        scale = (FP16_GRAD_SCALE if hidden.dtype == torch.float16 else 1.0) * self._needs_grad
        hidden_grad = torch.empty_like(hidden) if scale else hidden
        chunk = max(1, CHUNK_BYTES // (2 * head.parts[0].weight.layout.out_features))
        chunk = chunk - chunk % 128 if chunk > 128 else chunk  # cuBLAS then has whole tiles.
        for first in range(0, len(hidden), chunk):
            step.rows = rows = slice(first, first + chunk)
            product = Product(step, head)
            logits = product.forward(hidden[rows])
            cross_entropy(step.queue, logits, self._targets[rows], self._rule, losses[rows], scale)
            if scale:
                hidden_grad[rows] = product.backward(hidden[rows], logits)
            del logits
        return losses.sum(), scale, (hidden_grad, *step.gradients()) if scale else ()


class _LossFunction(torch.autograd.Function):
    """The forward finds the gradients too, while it has each chunk's logits. The backward only scales them."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        total, ctx.scale, grads = inputs[0](inputs[1])
        ctx.save_for_backward(*grads)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        require_first_order()
        factor = (grads[0] / ctx.scale).reshape(1)  # With a dimension, it makes the products fp32.
        return None, *[each * factor for each in ctx.saved_tensors]


class _LogitsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        step, rule, hidden, *_ = inputs
        ctx.set_materialize_grads(False)
        ctx.step, ctx.rule, ctx.hidden = step, rule, (hidden := hidden.detach())
        shape = torch.Size([*hidden.shape[:2], step.layer.part.parts[0].weight.layout.out_features])

        def compute() -> torch.Tensor:
            with without_autocast(hidden.device):
                return rule.apply(Product(_resumed(step), step.layer.part).forward(hidden.flatten(0, 1))).view(shape)

        return DeferredLogits.of(compute, shape, hidden)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        require_first_order()
        step, hidden = _resumed(ctx.step), ctx.hidden.flatten(0, 1)
        with without_autocast(hidden.device):
            product, grad = Product(step, step.layer.part), grads[0].flatten(0, 1).contiguous()
            if ctx.rule != LogitRule():
                [grad] = step.pull_back(ctx.rule.apply, [product.forward(hidden)], [], grad)
            return None, None, product.backward(hidden, grad).view_as(ctx.hidden), *step.gradients()


def _resumed(step: Step) -> Step:
    """Returns a step with the same factors and no gradients, on the stream that is current now."""
    step = copy.copy(step)
    step.queue = Queue(step.queue.library)
    step.start_backward()
    return step
