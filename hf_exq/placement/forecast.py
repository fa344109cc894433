"""Forecasts how a model will run on a GPU and what memory it needs, from its config and its files' headers."""

from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.conversion_mapping import get_model_conversion_mapping

from hf_exq import upstream
from hf_exq.capture.rules import require_capturable_class
from hf_exq.config import ExqConfig
from hf_exq.engine.calls.forward import CACHE
from hf_exq.engine.model.architectures import family_of, find_family
from hf_exq.engine.model.decoder import require_stock_body
from hf_exq.engine.model.outer import OuterLayers, body_of
from hf_exq.engine.model.reader import Reader
from hf_exq.loading.files.repository import Checkpoint
from hf_exq.loading.plan import plan_load
from hf_exq.nn.stock import Unsupported
from hf_exq.placement.preview import Preview, preview

ENGINE, CAPTURE, STOCK = "the engine", "a captured graph", "transformers' own layers"


class Forecast(NamedTuple):
    path: str
    reason: str  # the words after "because"
    weight_bytes: int
    is_quantized: bool  # whether the checkpoint is already quantized
    cache_bytes: int | None  # the cache of one sequence; None if the forward cannot run on the meta device
    places: Preview


def forecast(model_class: Any, config: Any, checkpoint: Checkpoint, dtype: torch.dtype, tokens: int) -> Forecast:
    """Forecast a load with `ExqConfig()`. Raise what the load would raise, if the headers show the problem."""
    with torch.device("meta"):
        model = upstream.config_constructor(model_class)(config, dtype=dtype).eval()
    cache_bytes = _cache_bytes(model, tokens)
    with torch.device("meta"):
        plan = plan_load(model, checkpoint, ExqConfig(), get_model_conversion_mapping(model), False)
    weight_bytes = sum(
        each.nbytes
        for name, each in model.named_parameters(remove_duplicate=False)
        if name not in model.all_tied_weights_keys
    )
    return Forecast(*_path(model, dtype), weight_bytes, not plan.is_from_dense, cache_bytes, preview(model, plan))


def _path(model: Any, dtype: torch.dtype) -> tuple[str, str]:
    text_config = model.config.get_text_config()
    try:
        if find_family(text_config) is None:
            require_capturable_class(model)
            return CAPTURE, f"the engine has no description of {text_config.model_type}"
        if dtype == torch.float32:
            raise Unsupported("the model is float32; load it with dtype=torch.bfloat16")
        body = body_of(model)
        require_stock_body(body)
        Reader(family_of(body.config), body, dtype, torch.device("meta")).blocks(body.layers)
    except Unsupported as reason:
        return STOCK, str(reason)
    described = f"it has a description of {text_config.model_type}"
    try:
        OuterLayers(model)
    except Unsupported:
        return ENGINE, f"{described}. Any loop around a {type(model).__name__} is transformers' own"
    return ENGINE, described


@torch.no_grad()
def _cache_bytes(model: Any, tokens: int) -> int | None:
    ids = torch.zeros(1, 2, dtype=torch.long, device="meta")
    try:
        cache = DynamicCache(config=model.config)
        body_of(model)(input_ids=ids, use_cache=True, **{CACHE: cache})
    except Exception:  # On the meta device, a forward can fail in any way.
        return None
    total = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            held = min(tokens, getattr(layer, "sliding_window", tokens))
            total += held * (layer.keys[:, :, :1].nbytes + layer.values[:, :, :1].nbytes)
        states = [*getattr(layer, "conv_states", {}).values(), *getattr(layer, "recurrent_states", {}).values()]
        total += sum(state.nbytes for state in states if state is not None)
    return total or None
