"""Load the quantized layers ourselves, and let transformers load the rest as it would for a dense model.

The public way, a `WeightConverter`, prefetches every packed tensor to the GPU at once, swallows the errors that name a
bad tensor, and casts scales. With any quantizer present, transformers 5.17 also skips shape checks and leaves renamed
tensors in the checkpoint's dtype. So `convert_and_load_state_dict_in_model` is wrapped.
"""

import dataclasses
import functools
from typing import Any

from transformers import modeling_utils

from hf_exq.loading.files.tensors import TensorReader
from hf_exq.loading.loader import Loader
from hf_exq.loading.tables import dense_load, open_tables, plan_tables
from hf_exq.parallel import ranks
from hf_exq.patching import Patcher
from hf_exq.plugin.quantizer import ExqQuantizer


def install(patch: Patcher) -> None:
    stock = modeling_utils.convert_and_load_state_dict_in_model

    def load_dense(model: Any, state_dict: dict[str, Any], load_config: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads a model that hf-exq does not quantize. Its tables stay in the files too, if that was asked for."""
        checkpoint = dense_load.get()
        if not (checkpoint and (tables := plan_tables(model, checkpoint, load_config.weight_mapping or []))):
            return stock(model, state_dict, load_config, *args, **kwargs)
        with TensorReader(checkpoint, state_dict) as reader:
            filled = open_tables(model, tables, reader)
        taken = {key for table in tables.values() for key in table.keys}
        others = {key: value for key, value in state_dict.items() if key not in taken}
        report, offload_index = stock(model, others, load_config, *args, **kwargs)
        report.missing_keys.difference_update(filled)
        return report, offload_index

    @functools.wraps(stock)
    def load(model: Any, state_dict: dict[str, Any], load_config: Any, *args: Any, **kwargs: Any) -> Any:
        quantizer = load_config.hf_quantizer
        if not isinstance(quantizer, ExqQuantizer):
            return load_dense(model, state_dict, load_config, *args, **kwargs)
        dense_config = dataclasses.replace(load_config, hf_quantizer=None)
        plan, quantizer.plan = quantizer.plan, None
        if plan is None:  # The model is loaded already, so these are an adapter's weights.
            return stock(model, state_dict, dense_config, *args, **kwargs)
        if (disk := kwargs.get("disk_offload_index")) is not None:
            dense_config = dataclasses.replace(dense_config, disk_offload_folder=disk.folder)
        with Loader(plan, state_dict) as loader:
            report, offload_index = stock(model, loader.other_tensors(model, state_dict), dense_config, *args, **kwargs)
            if disk is not None:
                disk.adopt(model.all_tied_weights_keys)
            report.missing_keys.difference_update(loader.fill(model, load_config.device_map, disk))
        ranks.barrier()  # Tying and initialising the weights may take collectives.
        quantizer.loader = loader  # Calibration reads the dense weights again, once the model runs.
        return report, offload_index

    patch(modeling_utils, "convert_and_load_state_dict_in_model", load)
