"""Muse Glimmer, whose files turn its norms of heads, which have no weights, into ordinary ones."""

from typing import Any

import torch

from hf_exq.formats.gguf.families.entry import PLUS_ONE
from hf_exq.formats.gguf.families.family import Family, Wrapper
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.rope import Rope
from hf_exq.formats.gguf.families.settings import MLP_WIDTH, SIZES, SLIDING, Fields, Heads, Number, Setting, Windows
from hf_exq.formats.gguf.families.tensors import Tensors


def glimmer(layer: Tensors) -> None:
    layer.norms(input_layernorm="attn_norm", post_attention_layernorm="post_attention_norm")
    layer.norms(pre_feedforward_layernorm="ffn_norm", post_feedforward_layernorm="post_ffw_norm")
    layer.attention(paired=True)
    gates = layer.config.num_attention_heads * layer.config.head_dim
    layer.linear("self_attn.gate_proj", {"attn_gate": gates}, layer.width)
    layer.mlp()


def _plain_norm(outer: Tensors) -> None:
    outer.vector("model.norm.weight", "output_norm.weight", outer.width)


def _head_norms(layers: int, query_scale: float) -> dict[str, float]:
    scales = {"q": query_scale, "k": 1.0}
    return {f"blk.{index}.attn_{each}_norm.weight": scales[each] for index in range(layers) for each in scales}


class QueryScale(Setting):
    """Every weight of the queries' norms is the scale, and those of the keys' norms are 1."""

    def read(self, source: Source, fields: Fields) -> None:
        scale = source.factors("blk.0.attn_q_norm.weight", size := fields["head_dim"])[0]
        for name, value in _head_norms(fields["num_hidden_layers"], scale.item()).items():
            if not bool((source.factors(name, size) == value).all()):
                raise source.damaged(f"tensor {name} holds other values than {value:g}")
        fields["qk_scale_factor"] = float(str(scale.numpy()))

    def write(self, config: Any, sink: Sink) -> None:
        for name, value in _head_norms(config.num_hidden_layers, config.qk_scale_factor).items():
            sink.tensors[name] = torch.full((config.head_dim,), value, dtype=torch.float32, device="cpu")


class RotatedLayers(Setting):
    """Only the layers with windows have RoPE."""

    def read(self, source: Source, fields: Fields) -> None:
        base = fields["rope_parameters"]["rope_theta"]
        fields["layer_rope_theta"] = [base if kind == SLIDING else 0 for kind in fields["layer_types"]]

    def effective(self, config: Any) -> Fields:
        return {"layer_rope_theta": [bool(base) for base in config.layer_rope_theta]}  # Each has the model's base.


_SETTINGS = (
    *SIZES,
    MLP_WIDTH,
    Heads(),
    Rope(("default",)),
    Windows(None),
    RotatedLayers(),
    QueryScale(),
    Number("logit_scale", "output_multiplier"),
    Number("final_logit_softcapping", "final_logit_softcapping"),
)
_WRAPPER = Wrapper(
    "muse_glimmer",
    "model.language_model",
    ("vision_tower", "vision_adapter", "vision_projection"),
    {"vision_config": {"num_hidden_layers": 0, "hidden_size": 64}, "out_hidden_size": 1, "projector_hidden_size": 1},
)

FAMILIES = (
    Family(
        "muse-glimmer",
        "muse_glimmer_text",
        _SETTINGS,
        glimmer,
        _plain_norm,
        norm_change=PLUS_ONE,
        tied=False,
        last_norm=None,
        wrapper=_WRAPPER,
    ),
)
