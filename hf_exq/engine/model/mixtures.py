"""Reads a mixture of experts from transformers' modules."""

from collections.abc import Sequence
from typing import Any

import torch

from hf_exq.engine.model.parts import Block, Mixture
from hf_exq.engine.model.reader import Reader
from hf_exq.nn.experts.fusion import fused, terms_of
from hf_exq.nn.experts.lora import unwrap
from hf_exq.nn.experts.module import QuantExperts
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops.experts.lora import ExpertTerm
from hf_exq.ops.experts.matmul import GatedExperts
from hf_exq.ops.experts.routing import Rule, Scorer


def expert_terms(blocks: Sequence[Block]) -> list[ExpertTerm]:
    parameters = [each for block in blocks for each in getattr(block.feed_forward, "experts", ())]
    return [term for parameter in parameters for term in parameter.terms]


def read_experts(read: Reader, module: Any, rule: Rule, width: int | None = None) -> tuple[GatedExperts, int]:
    """Returns the experts and their number. `width` is that of their inputs, if it is not the hidden size."""
    module, updates = unwrap(module)
    if not isinstance(module, QuantExperts):
        raise Unsupported("a mixture's experts are dense, or differ in how they are quantized")
    require_stock(module, "QuantExperts")
    count, size = module.form.experts, module.form.experts // rule.groups
    fits = count % rule.groups == 0 and 0 < rule.k <= size * rule.kept_groups and (size > 1 or rule.groups == 1)
    if not fits or module.form.hidden != (width or read.config.hidden_size):
        raise Unsupported("a router does not fit its experts")
    return fused(module, updates, read.dtype, read.device), count


def router_of(read: Reader, module: Any, role: str = "TopKRouter") -> Any:
    router, _ = unwrap(module)
    require_stock(router, *read.family.named(role))
    return router


def grouped_sigmoid_rule(read: Reader, module: Any) -> Rule:
    """Reads the router that DeepSeek V3 brought in, whose bias counts for choosing alone."""
    router = router_of(read, module, "TopkRouter")
    return Rule(
        router.top_k,
        bool(router.norm_topk_prob),
        sigmoid=True,
        groups=router.num_group,
        kept_groups=router.topk_group,
        weight_scale=router.routed_scaling_factor,
        preferences=read.exact(router.e_score_correction_bias, len(router.weight), "router's bias"),
    )


def read_mixture(read: Reader, router: Any, experts: Any, rule: Rule, width: int | None = None) -> Mixture:
    """The `router` module has a `weight`, and may have a `bias`."""
    (router, updates), (experts, count) = unwrap(router), read_experts(read, experts, rule, width)
    shape, bias = (count, read.config.hidden_size), getattr(router, "bias", None)
    if any(update.weight != "weight" for update in updates):
        raise Unsupported("an adapter is on another of a router's parameters than its weight")
    scorer = Scorer(
        read.parameter(router.weight, shape, "router", may_be_fp32=True),
        None if bias is None else read.exact(bias, count, "router's bias"),
        terms_of(updates, (1, *shape), read.dtype, read.device),
    )
    return Mixture(scorer, rule, experts)


def sparse_block(read: Reader, module: Any) -> Mixture | None:
    """Reads Mixtral's or Qwen's softmax-routed block, with any gated shared expert. Returns None for a plain MLP."""
    if not hasattr(module, "experts"):
        return None
    require_stock(module, *read.family.named("SparseMoeBlock"))
    if module.training and getattr(module, "jitter_noise", 0):
        raise Unsupported("the router's noise is on; call model.eval()")
    router = router_of(read, module.gate)
    rule = Rule(router.top_k, bool(getattr(router, "norm_topk_prob", True)))
    mixture = read_mixture(read, module.gate, module.experts, rule)
    if not hasattr(module, "shared_expert"):
        return mixture
    gate = read.projection([module.shared_expert_gate], read.config.hidden_size, [1], step=1)
    is_plain = type(module.shared_expert_gate) is torch.nn.Linear and module.shared_expert_gate.bias is None
    shared_gate = module.shared_expert_gate.weight if is_plain else gate
    return mixture._replace(shared=read.gated_mlp(module.shared_expert), shared_gate=shared_gate)
