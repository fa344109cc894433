"""The backwards of the passes over the residual streams, in ops/streams.py. All tensors are contiguous."""

import torch

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue


def add_backward(queue: Queue, branch: torch.Tensor, logits: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """Replaces the branch by its gradient, and returns that of the logits."""
    logit_grads = torch.empty_like(logits)
    addresses, sizes = map(abi.address, (grad, branch, logits, logit_grads)), (*logits.shape, branch.shape[1])
    queue.run("exq_add_to_streams_backward", abi.StreamsAddBackward(*addresses, *sizes, abi.DTYPE_CODES[grad.dtype]))
    return logit_grads


def gated_mean_backward(queue: Queue, gates: torch.Tensor, normed: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """Replaces the gates by their gradient, and returns that of `normed`."""
    normed_grad, (rows, width) = torch.empty_like(normed), grad.shape
    addresses, sizes = map(abi.address, (grad, gates, normed, normed_grad)), (rows, normed.shape[1] // width, width)
    queue.run("exq_mean_of_streams_backward", abi.StreamsMeanBackward(*addresses, *sizes, abi.DTYPE_CODES[grad.dtype]))
    return normed_grad


def activate_backward(queue: Queue, x: torch.Tensor, count: int, grad: torch.Tensor) -> torch.Tensor:
    """Replaces `grad` by the gradient of x."""
    arguments = abi.StreamsActivation(x.data_ptr(), grad.data_ptr(), x.numel(), count, abi.DTYPE_CODES[x.dtype])
    queue.run("exq_activate_streams_backward", arguments)
    return grad
