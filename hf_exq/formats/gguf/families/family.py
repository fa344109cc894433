"""The record that ties one of llama.cpp's architectures to one of transformers' model types."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

from hf_exq.formats.gguf.families.entry import Change, Entry, Kind
from hf_exq.formats.gguf.families.header import Source
from hf_exq.formats.gguf.families.settings import EMBEDDING, HEAD, Setting
from hf_exq.formats.gguf.families.tensors import Tensors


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
    last_norm: tuple[str, str] = ("model.norm", "output_norm")  # its names in transformers and in the file

    def table(self, config: Any, stored: Container[str] | None = None) -> list[Entry]:
        outer, shape = Tensors(config, None, stored, self.norm_change), (config.vocab_size, config.hidden_size)
        outer.add("model.embed_tokens.weight", Kind.EMBEDDING, {EMBEDDING: shape})
        outer.norm(*self.last_norm)
        if not config.tie_word_embeddings:
            outer.add("lm_head.weight", Kind.LINEAR, {HEAD: shape})
        self.outer(outer)
        entries = outer.entries
        for index in range(config.num_hidden_layers):
            self.layer(layer := Tensors(config, index, stored, self.norm_change))
            entries += layer.entries
        return entries
