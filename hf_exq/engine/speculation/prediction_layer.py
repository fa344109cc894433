"""Loads Qwen's multi-token prediction layer, which transformers drops from the model.

Its tensors stay outside the module tree, so that PEFT does not adapt them. They stay memory-mapped until needed.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from hf_exq.config import ExqConfig
from hf_exq.disk.scratch import scratch_folder
from hf_exq.engine.model.outer import OuterLayers
from hf_exq.engine.runtime.state import engine_of
from hf_exq.formats.index import open_safetensors
from hf_exq.formats.module import SCALE_DTYPES, TensorInfo
from hf_exq.log import warn_once
from hf_exq.nn.linear import QuantLinear
from hf_exq.nn.stock import residual_streams
from hf_exq.ops.launch import lending
from hf_exq.ops.layout import STAGE, to_kernel
from hf_exq.quantize.rounding import round_to_nearest

PREFIX = "mtp."
MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen4_text", "qwen4_moe_text", "qwen4_exp_text")
_HEAD_ROWS = 8192  # The head is rounded this many rows at a time, to save memory. They must be whole tiles.


def _join_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Names the tensors that join an embedding and a hidden state: their two norms, and then any projections."""
    size, streams = config.hidden_size, residual_streams(config)
    shapes: dict[str, tuple[int, ...]] = {"pre_fc_norm_embedding": (size,), "pre_fc_norm_hidden": (streams * size,)}
    shapes |= {"fc": (size, 2 * size)} if streams == 1 else dict.fromkeys(("fc_embedding", "fc_hidden"), (size, size))
    return {f"{PREFIX}{name}.weight": shape for name, shape in shapes.items()}


def is_dense(info: TensorInfo) -> bool:
    """Whether a tensor is an unquantized one in a safetensors file, which `map_tensors` can read."""
    return info.dtype in SCALE_DTYPES and info.file.suffix == ".safetensors"


def map_tensors(index: Mapping[str, TensorInfo]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for path in {each.file for each in index.values()}:
        with open_safetensors(path) as file:
            tensors |= {name: file.get_tensor(name) for name, each in index.items() if each.file == path}
    return tensors


def read_tensors(config: Any, index: Mapping[str, TensorInfo]) -> dict[str, torch.Tensor]:
    own = {name: each for name, each in index.items() if name.startswith(PREFIX)}
    if config.get_text_config().model_type not in MODEL_TYPES or not own:
        return {}
    if not (all(map(is_dense, own.values())) and own.keys() > _join_shapes(config.get_text_config()).keys()):
        warn_once(f"{PREFIX}* is left out, as it is no whole and dense layer in safetensors files.")
        return {}
    return map_tensors(own)


def prediction_tensors(model: Any) -> Any:
    """Returns the tensors that `read_tensors` gave when the model loaded, if any."""
    return getattr(getattr(model, "hf_quantizer", None), "prediction_tensors", None)


class PredictionLayer(NamedTuple):
    body: Any  # a model with only that layer and its last norm
    embedding_norm: torch.Tensor
    hidden_norm: torch.Tensor  # [streams, hidden size]
    projection: torch.Tensor
    head: QuantLinear | None  # a 4-bit copy of the model's head, as reading the head is most of a draft's cost

    def join(self, embedded: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Returns the layer's input, from the rows of `embed` and of a step. Each stream is joined alike."""
        (streams, size), eps = self.hidden_norm.shape, self.body.config.rms_norm_eps
        tokens = torch.rms_norm(embedded[:, None, :size], [size], self.embedding_norm, eps).expand(-1, streams, -1)
        states = torch.rms_norm(hidden[:, -streams * size :].unflatten(1, (-1, size)), [size], None, eps)
        return torch.nn.functional.linear(
            torch.cat([tokens, states * self.hidden_norm], dim=2), self.projection
        ).flatten(1)


def _rounded_head(head: Any, like: torch.Tensor) -> QuantLinear | None:
    if type(head) is not torch.nn.Linear or head.weight.device != like.device:
        return None
    parts = [to_kernel(round_to_nearest(rows, 4, STAGE, symmetric=True)) for rows in head.weight.split(_HEAD_ROWS)]
    layout = parts[0].layout._replace(out_features=head.out_features)
    weight = parts[0]._replace(records=torch.cat([part.records for part in parts]), layout=layout)
    return QuantLinear(weight, None, like.dtype)


def _load(tensors: Mapping[str, torch.Tensor], config: Any, head: Any, like: torch.Tensor) -> PredictionLayer:
    """Loads the layer as a small checkpoint of its own, so that it is checked and rounded like any other."""
    hidden, config, join = config.hidden_size, copy.deepcopy(config), _join_shapes(config)
    if any(tensors[name].shape != shape for name, shape in join.items()):
        raise ValueError(f"The shapes of {', '.join(join)} do not fit a hidden size of {hidden}. Download it again.")
    vars(config).pop("quantization_config", None)
    attention = next(each for each in config.layer_types if each != "linear_attention")
    config.update({"num_hidden_layers": 1, "layer_types": [attention], "vocab_size": 1})
    config.update({"ple_layer_ids": []} if hasattr(config, "ple_layer_ids") else {})
    config.update(dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")) | {"tie_word_embeddings": True})
    layer = {name.replace(PREFIX, "model.", 1): each for name, each in tensors.items() if name not in join}
    with scratch_folder() as folder, torch.random.fork_rng([like.device] if like.is_cuda else []):
        config.save_pretrained(folder)
        save_file(layer | {"model.embed_tokens.weight": torch.zeros(1, hidden)}, folder / "model.safetensors")
        options = {"quantization_config": ExqConfig(calibration=None), "dtype": like.dtype, "device_map": like.device}
        body = AutoModelForCausalLM.from_pretrained(folder, **options).model
        for parameter in body.parameters():
            parameter.data = parameter.data.clone()  # On a CPU it may still be mapped from the file.
    embedding_norm, hidden_norm, *projections = (tensors[name].to(like.device, torch.float32) for name in join)
    norms = (1 + embedding_norm).to(like), (1 + hidden_norm).to(like).view(-1, hidden)
    return PredictionLayer(body, *norms, torch.cat(projections, dim=1).to(like), _rounded_head(head, like))


def prediction_layer(tensors: Mapping[str, torch.Tensor], outer: OuterLayers) -> PredictionLayer:
    """Returns the layer on the body's device, and keeps it in the body's engine state."""
    engine, like = engine_of(outer.body), next(outer.family.member(outer.body, "norm").parameters())
    known = engine.prediction_layer
    if known is None or (known.projection.device, known.projection.dtype) != (like.device, like.dtype):
        lending.release(like.device)  # The experts' cache may have filled the card.
        with torch.inference_mode(False):  # A later call may be outside inference mode.
            engine.prediction_layer = _load(tensors, outer.body.config, outer.head, like)
    return engine.prediction_layer
