"""Gives a random mixture routers whose choices recur as often as a benchmark asks. Only their weights change."""

import contextlib
import statistics
from collections.abc import Callable
from typing import Any

import torch

from hf_exq.nn.experts.module import QuantExperts
from hf_exq.nn.stock import unfused_on_purpose

POPULAR_SHARE = 3 / 16  # These experts are favoured. All others are equally likely, which is a cache's worst case.


def recent_share(logits: torch.Tensor, k: int) -> float:
    """Returns the share of a text's choices that go to the quarter of the experts that were last used before them."""
    tokens, experts = logits.shape
    chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, logits.topk(k).indices, True)
    last_use = (chosen * torch.arange(1, tokens + 1, device=logits.device)[:, None]).cummax(0).values
    hits = chosen[1:].gather(1, last_use[:-1].topk(max(1, experts // 4)).indices).sum(1)
    return hits[tokens // 8 :].float().mean().item() / k  # The first tokens have no past to speak of.


@torch.no_grad()
def _visit_routers(model: Any, ids: torch.Tensor, visit: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Runs the model on one text, and calls `visit` with each router's weight and input before the router runs."""
    with contextlib.ExitStack() as hooks, unfused_on_purpose():
        for module in model.modules():
            if isinstance(getattr(module, "experts", None), QuantExperts):
                hook = module.gate.register_forward_pre_hook(
                    lambda router, given: visit(router.weight, given[0].flatten(0, -2).float())
                )
                hooks.enter_context(hook)
        model(ids, use_cache=False, logits_to_keep=1)


def set_routing(model: Any, ids: torch.Tensor, share: float | None) -> None:
    """Makes the last-used quarter of the experts get that share of the choices on texts like `ids`. None is uniform."""
    k = model.config.get_text_config().num_experts_per_tok

    def fit(weight: torch.Tensor, x: torch.Tensor) -> None:
        rows, common = torch.randn(weight.shape, device=x.device), torch.nn.functional.normalize(x.mean(0), dim=0)
        rows -= (rows @ common)[:, None] * common  # What all tokens share would favour some experts.
        rows /= rows.norm(dim=1, keepdim=True) * x.std()
        is_popular = torch.randperm(len(rows), device=x.device) < POPULAR_SHARE * len(rows)
        logits, low, high = x @ rows.T, 1.0, 16.0
        for _ in range(10 if share else 0):  # A row with a larger norm is among the top k more often.
            middle = (low * high) ** 0.5
            is_enough = recent_share(logits * torch.where(is_popular, middle, 1), k) >= (share or 0)
            low, high = (low, middle) if is_enough else (middle, high)
        weight.copy_(rows * torch.where(is_popular, 1, 1 / low)[:, None])

    _visit_routers(model, ids, fit)


def measured_share(model: Any, ids: torch.Tensor) -> float:
    """Returns `recent_share` for a text, as a mean over the layers."""
    k, shares = model.config.get_text_config().num_experts_per_tok, []
    _visit_routers(model, ids, lambda weight, x: shares.append(recent_share(x @ weight.float().T, k)))
    return statistics.mean(shares)
