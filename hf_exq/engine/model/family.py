"""Everything that sets one model family apart for the engine. CONTRIBUTING.md shows how to add one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from hf_exq.engine.model.parts import Block
from hf_exq.ops.training.loss import LogitRule

Arguments = dict[str, Any]


def soft_capped(config: Any) -> LogitRule:
    return LogitRule(cap=getattr(config, "final_logit_softcapping", None))


class Images(NamedTuple):
    """Marks image tokens, for a family in which the tokens of an image attend to each other."""

    argument: str  # the forward's argument that holds each token's type
    types: Callable[[Any], tuple[int, ...]]  # Given the text config, it returns the types of image tokens.
    overrides_window: bool = False  # whether an image's tokens see each other from beyond the sliding window


class Family(NamedTuple):
    name: str  # the prefix of its class names in transformers
    describe: Callable[[Any, Any], Block]  # It describes one decoder layer, given the module and a Reader.
    norm_offset: int = 0  # 1 if its norms multiply by 1 + weight
    classes: Mapping[str, str] = {}  # for each role, a class name that lacks the family's prefix
    # Returns the first layer's input and any extra columns, given the body, the embeddings and the body's arguments.
    first_input: Callable[[Any, torch.Tensor, Arguments], torch.Tensor] = lambda body, embedded, arguments: embedded
    arguments: frozenset[str] = frozenset()  # the arguments that its body takes beyond Llama's
    logit_rule: Callable[[Any], LogitRule] = lambda config: LogitRule()  # It is given the model's config.
    placeholders: tuple[str, ...] = ()  # config keys of the tokens that its vision model embeds as padding
    padding_token: Callable[[Any], int] = lambda config: config.pad_token_id  # It is given the text config.
    images: Images | None = None
    # Given the config, returns the length at which generate() computes the whole text again.
    restart_length: Callable[[Any], float] = lambda config: torch.inf
    members: Mapping[str, str] = {}  # its names, in any transformers, for modules that Llama names otherwise
    has_backward: bool = True  # whether the fused training step has all of its parts

    def member_name(self, owner: Any, name: str) -> str:
        return own if hasattr(owner, own := self.members.get(name, name)) else name

    def member(self, owner: Any, name: str) -> Any:
        """Returns the submodule that Llama calls `name`."""
        return getattr(owner, self.member_name(owner, name))

    def named(self, role: str) -> tuple[str, ...]:
        """Returns the names that the family's class for a role such as "MLP" may have."""
        return (self.classes[role],) if role in self.classes else (f"{self.name}{role}", f"{self.name}Text{role}")
