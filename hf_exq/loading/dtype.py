"""Chooses the dtype for a bf16 checkpoint when the caller names none."""

from collections.abc import Mapping
from typing import Any

import torch

from hf_exq.loading.selection import nested_configs
from hf_exq.log import warn_once
from hf_exq.ops.launch import library

# Model types with these prefixes have activations beyond fp16's maximum of 65504.
_OVERFLOW_IN_FP16 = ("gemma2", "gemma3", "gemma4", "t5", "mt5", "umt5", "longt5", "glm4", "gpt_oss", "plamo2")
_PROBE_TOKENS = 8


def _card_without_bf16(device_map: Any, max_memory: Mapping[Any, Any] | None) -> torch.device | None:
    """Return a device that the model may run on and whose kernels lack bf16, or None."""
    # Without a map, the model may be moved to the GPU later. Ask torch, since asking the kernels would build them.
    if device_map is None and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        return torch.device("cuda")
    places: set[Any]
    if isinstance(device_map, str):
        places = {index for index in range(torch.cuda.device_count()) if not max_memory or max_memory.get(index)}
    else:
        places = set((device_map or {}).values()) - {"disk"}
    for place in places or {"cpu"}:
        kernels = library.find_cuda(torch.device("cuda", place) if isinstance(place, int) else torch.device(place))
        if kernels and torch.bfloat16 not in kernels.dtypes:
            return kernels.device
    return None


def dtype_for_bf16(config: Any, device_map: Any, max_memory: Mapping[Any, Any] | None) -> torch.dtype:
    """Return fp16 if some card's kernels lack bf16, as a T4's do, unless the model would overflow. Else return bf16."""
    device = _card_without_bf16(device_map, max_memory)
    if device is None:
        return torch.bfloat16
    fact = f"the checkpoint is bfloat16, which the kernels on {device} do not run"
    kinds = (each.model_type for each in nested_configs(config))
    if kind := next((each for each in kinds if each.startswith(_OVERFLOW_IN_FP16)), None):
        warn_once(
            f"{fact}. It stays bfloat16, on a slow path, because {kind} models overflow in float16. "
            "Pass dtype=torch.float16 to try that anyway."
        )
        return torch.bfloat16
    warn_once(f"{fact}, so it is loaded as float16. Pass dtype=torch.bfloat16 to keep it, on a slow path.")
    return torch.float16


@torch.no_grad()
def refuse_overflow(model: Any) -> None:
    """Refuse a bf16 model that overflows in fp16. Activations peak at the first token, so a few tokens show it."""
    if not model.can_generate() or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return
    config, embedding = model.config.get_text_config(), model.get_input_embeddings().weight
    ids = torch.linspace(0, len(embedding) // 2, _PROBE_TOKENS, dtype=torch.long, device="cpu")
    ids[0] = first if isinstance(first := getattr(config, "bos_token_id", None), int) and first < len(embedding) else 0
    ids = ids.clamp(min=0)[None].to("cpu" if model.device.type == "meta" else model.device)
    if (logits := model(input_ids=ids, use_cache=False).logits).isnan().any() or logits.isposinf().any():
        raise ValueError(
            f"{model.name_or_path} overflows in float16, and this card's kernels do not run its own bfloat16. "
            "Pass dtype=torch.bfloat16, which is slow here, or use a newer card."
        )
