"""The context in which one layer runs forwards and backwards, and in which its gradients collect."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hf_exq.ops.launch.queue import Queue
from hf_exq.training.layers import Layer

# Takes the gradient of a forward's output, and returns that of its input. It never writes to its argument, but it uses
# up what the forward kept, so it can be called only once.
Backward = Callable[[torch.Tensor], torch.Tensor]


class Step:
    def __init__(self, queue: Queue, layer: Layer, seed: torch.Tensor | None, batch: Any = None) -> None:
        """The `seed` is for dropout, and is on the device."""
        self.queue, self.layer, self.seed, self.batch = queue, layer, seed, batch
        self.packed: Any = layer.factors.pack(queue) if layer.factors.size else None
        self.rows = slice(0, None)  # the tokens that the forward is given now
        # These pass between a block and the rest of the model, beside the hidden states.
        self.extra: Any = None  # the layer's own embedding, of tokens or of n-grams
        self.kv: Any = None  # shared keys and values, which the layer either takes or gives
        self.router_logits: list[torch.Tensor] = []
        self.start_backward()

    def start_backward(self, kv_grad: torch.Tensor | None = None, router_grad: torch.Tensor | None = None) -> None:
        self.kv_grad, self.router_grad = kv_grad, router_grad
        self.extra_grads: list[torch.Tensor] = []
        self._grads: dict[int, torch.Tensor] = {}  # by the parameter's id
        self._factor_grads: Any = None
        self._written: set[int] = set()

    def add_gradient(self, parameter: torch.Tensor, grad: torch.Tensor) -> None:
        earlier = self._grads.get(id(parameter))
        self._grads[id(parameter)] = grad if earlier is None else earlier.add_(grad)

    def factor_gradients(self, launches: list[bytes]) -> tuple[torch.Tensor, bool]:
        """Returns the flat gradients of all factors, and whether those launches have run for an earlier chunk."""
        if self._factor_grads is None:
            self._factor_grads = self.queue.empty((self.layer.factors.grads_size,), torch.float32)
        is_written = id(launches) in self._written
        self._written.add(id(launches))
        return self._factor_grads, is_written

    def pull_back(
        self, function: Callable[..., Any], inputs: Sequence[Any], parameters: Sequence[Any], grads: Any
    ) -> Sequence[torch.Tensor]:
        """Returns the gradients of a small function's inputs, by autograd, and adds those of its parameters."""
        trained = [each for each in parameters if each is not None and each.requires_grad]
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in inputs]
            copies = {id(each): each.detach().requires_grad_() for each in trained}
            outputs = function(*leaves, *[copies.get(id(each), each) for each in parameters])
        found = torch.autograd.grad(outputs, [*leaves, *copies.values()], grads)
        for parameter, grad in zip(trained, found[len(leaves) :], strict=True):
            self.add_gradient(parameter, grad.float())
        return found[: len(leaves)]

    def gradients(self) -> list[torch.Tensor | None]:
        """Returns a gradient for each of the layer's `trained`."""
        factors = self.layer.factors
        of_factors = factors.split(self._factor_grads) if factors.trained else ()
        return [*of_factors, *[self._grads.get(id(each)) for each in self.layer.others]]
