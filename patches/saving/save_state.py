"""Let `save_pretrained(state_dict=...)` reach the quantizer.

transformers replaces that argument with whatever the quantizer returns, without showing it to the quantizer. It also
leaves an earlier model.safetensors beside new shards, where it would be loaded in their place, with their settings.
"""

import functools
import inspect
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_exq.integration.quantizer import ExqQuantizer
from hf_exq.nn.linear import QuantLinear
from hf_exq.nn.sharded import is_sharded, refuse_when_sharded
from hf_exq.patches.groups import Patcher


def _modified(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.is_file() else None


def install(patch: Patcher) -> None:
    stock = PreTrainedModel.save_pretrained
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        quantizer = getattr(model, "hf_quantizer", None)
        if not isinstance(quantizer, ExqQuantizer):
            if not model._hf_peft_config_loaded and any(isinstance(each, QuantLinear) for each in model.modules()):
                raise ValueError(
                    f"This {type(model).__name__} has QuantLinear layers but was not itself loaded with ExqConfig, so "
                    "its files could not be read back. Save the model that from_pretrained returned."
                )
            return stock(model, *args, **kwargs)
        if is_sharded(model):  # an adapter too, which transformers would gather on one rank alone
            refuse_when_sharded("save_pretrained", "Save from one process, or with `hf-exq quantize`.")
        arguments = signature.bind(model, *args, **kwargs).arguments
        index = Path(arguments["save_directory"], SAFE_WEIGHTS_INDEX_NAME)
        earlier_index = _modified(index)
        quantizer.state_to_save = arguments.get("state_dict")
        try:
            stock(model, *args, **kwargs)
        finally:
            quantizer.state_to_save = None
        if _modified(index) != earlier_index:
            index.with_name(SAFE_WEIGHTS_NAME).unlink(missing_ok=True)

    patch(PreTrainedModel, "save_pretrained", save_pretrained, reads=("save_directory", "state_dict"))
