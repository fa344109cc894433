"""Let `save_pretrained(state_dict=...)` reach the quantizer.

transformers replaces that argument with whatever the quantizer returns, without showing it to the quantizer.
"""

import functools
import inspect
from typing import Any

from transformers import PreTrainedModel

from hf_exq.integration.quantizer import ExqQuantizer
from hf_exq.nn.linear import QuantLinear


def install() -> None:
    stock = PreTrainedModel.save_pretrained
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        quantizer = getattr(model, "hf_quantizer", None)
        if not isinstance(quantizer, ExqQuantizer):
            if not model._hf_peft_config_loaded and any(isinstance(each, QuantLinear) for each in model.modules()):
                raise ValueError(
                    f"This {type(model).__name__} has QuantLinear layers but was not itself loaded with ExqConfig, so "
                    "its files could not be read back. Save the model that from_pretrained returned."
                )
            return stock(model, *args, **kwargs)
        quantizer.state_to_save = signature.bind(model, *args, **kwargs).arguments.get("state_dict")
        try:
            return stock(model, *args, **kwargs)
        finally:
            quantizer.state_to_save = None

    PreTrainedModel.save_pretrained = save_pretrained
