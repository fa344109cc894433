"""Keep the kernels' layout out of adapters.

PEFT trains and saves a copy of each module in `modules_to_save`, so the copy of a quantized one must be dense. It
also saves a targeted output head whole, which for a quantized head would be its packed tensors.
"""

import copy
import functools
from typing import Any

from peft.utils import save_and_load
from peft.utils.other import ModulesToSaveWrapper

from hf_exq.nn.linear import QuantLinear, has_quantized_layers


def install() -> None:
    stock_update = ModulesToSaveWrapper.update
    stock_name = save_and_load.get_embedding_layer_name

    @functools.wraps(stock_update)
    def update(self: Any, adapter_name: str, tied_module: Any = None, **kwargs: Any) -> None:
        if adapter_name not in self.modules_to_save and tied_module is None:
            layers = (each for each in self.original_module.modules() if isinstance(each, QuantLinear))
            if dense_copies := {id(layer): layer.to_dense() for layer in layers}:
                self.modules_to_save[adapter_name] = copy.deepcopy(self.original_module, dense_copies)
        stock_update(self, adapter_name, tied_module, **kwargs)

    @functools.wraps(stock_name)
    def get_embedding_layer_name(model: Any, layer: Any, *args: Any, **kwargs: Any) -> str | None:
        return None if layer is not None and has_quantized_layers(layer) else stock_name(model, layer, *args, **kwargs)

    ModulesToSaveWrapper.update = update
    save_and_load.get_embedding_layer_name = get_embedding_layer_name
