"""The record that ties one of llama.cpp's architectures to one of transformers' model types."""

import re
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from hf_exq.formats.gguf.families.entry import Change, Entry, Kind
from hf_exq.formats.gguf.families.header import Source
from hf_exq.formats.gguf.families.settings import EMBEDDING, HEAD, Setting
from hf_exq.formats.gguf.families.tensors import Tensors


class Wrapper(NamedTuple):
    """The vision model that a language model is loaded as, if transformers has no class for it alone."""

    model_type: str
    body: str  # the language model's name within it
    tower: tuple[str, ...]  # the modules that it is built without
    settings: Mapping[str, Any]  # They make the tower tiny, as it is built before it is dropped.


class Family(NamedTuple):
    architecture: str
    model_type: str
    settings: tuple[Setting, ...]
    layer: Callable[[Tensors], None]
    outer: Callable[[Tensors], None] = lambda _: None  # tensors outside the layers, besides the usual three
    norm_change: Change | None = None
    fits: Callable[[Source], bool] = lambda _: True  # tells apart the families of one architecture
    also_writes: tuple[str, ...] = ()  # model types that compute the same, and are read back as this one
    tied: bool | None = None  # whether llama.cpp needs the head tied, or untied
    suits: Callable[[Any], bool] = lambda _: True  # tells apart the architectures of one model type, by its config
    embedding: str = "model.embed_tokens"
    last_norm: tuple[str, str] | None = ("model.norm", "output_norm")  # its names in transformers and in the file
    wrapper: Wrapper | None = None
    prediction: Callable[[Tensors], None] | None = None  # what a prediction layer has beyond a layer with attention
    writes_prediction: bool = False  # A llama.cpp from before its architecture had such layers refuses the file.

    def name_of(self, entry: Entry) -> str:
        """Returns the entry's key in the state of the model that a file is loaded as."""
        return re.sub(r"^model\b", self.wrapper.body, entry.parameter) if self.wrapper else entry.parameter

    def table(self, config: Any, stored: Container[str] | None = None) -> list[Entry]:
        outer, shape = Tensors(config, None, stored, self.norm_change), (config.vocab_size, config.hidden_size)
        outer.add(f"{self.embedding}.weight", Kind.EMBEDDING, {EMBEDDING: shape})
        if self.last_norm:
            outer.norm(*self.last_norm)
        if not config.tie_word_embeddings:
            outer.add("lm_head.weight", Kind.LINEAR, {HEAD: shape})
        self.outer(outer)
        entries = outer.entries
        for index in range(config.num_hidden_layers):
            self.layer(layer := Tensors(config, index, stored, self.norm_change))
            entries += layer.entries
        return entries
