"""Loads a model for any command: quantized, on the available devices, and with no code from its repository."""

import contextlib
from typing import Any

from peft import PeftModel

from hf_exq import ExqConfig
from hf_exq.cli.inputs import Inputs
from hf_exq.cli.model_class import check_no_unused_tensors
from hf_exq.cli.sources import adapter_weights
from hf_exq.formats.gguf.file import is_gguf
from hf_exq.formats.index import index_checkpoint
from hf_exq.loading.files.repository import Checkpoint
from hf_exq.loading.tables import has_tables, mapping_tables

_PREFIX = "base_model.model."  # the prefix of the keys in an adapter's weights
# These are the embedding's tensor names when it is saved alone, under a LoRA, and under trainable tokens.
_EMBEDDING_TENSORS = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")


def _add_tokens(model: Any, index: dict[str, Any]) -> None:
    """Grows the model's embedding to match an adapter that was trained with more tokens."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    names = (name, name.replace(".language_model", ""))  # The second is for training without the vision tower.
    keys = [f"{_PREFIX}{each}.{tensor}" for each in names for tensor in _EMBEDDING_TENSORS]
    tokens = max((index[key].shape[0] for key in keys if key in index), default=0)
    if tokens > len(embedding.weight):
        model.resize_token_embeddings(tokens, mean_resizing=False)


def add_adapter(model: Any, adapter: str) -> Any:
    if is_gguf(weights := adapter_weights(adapter)):
        return PeftModel.from_pretrained(model, str(weights))
    if model.main_input_name == "input_ids":
        _add_tokens(model, index_checkpoint(weights))
    return PeftModel.from_pretrained(model, str(weights.parent))


def load_weights(inputs: Inputs, **options: Any) -> Any:
    """Loads the model without its adapter, and passes the options to `from_pretrained`."""
    if inputs.dtype != "auto":
        options["dtype"] = inputs.dtype
    options = {"device_map": "auto", "trust_remote_code": False, **inputs.repository.options, **options}
    with contextlib.ExitStack() as context:
        if "quantization_config" not in options and has_tables(inputs.config) and not inputs.gguf:
            index = inputs.repository.weights(None, safetensors_only=False)
            context.enter_context(mapping_tables(Checkpoint(inputs.name, None, index, {})))
        model, report = inputs.loading_class.from_pretrained(inputs.name, output_loading_info=True, **options)
    check_no_unused_tensors(inputs.name, inputs.config, inputs.model_class, report["unexpected_keys"])
    # With a quantization config, the loader has checked this itself.
    if "quantization_config" not in options and (missing := report["missing_keys"]):
        raise ValueError(f"{inputs.name} lacks dense weights such as {min(missing)}. Download it again.")
    return model


def load_draft(inputs: Inputs | None) -> Any:
    return inputs and load_model(inputs, ExqConfig(calibration=None))


def load_model(inputs: Inputs, options: ExqConfig | None = None, **placement: Any) -> Any:
    """Loads the quantized model with the adapter in `inputs`."""
    model = load_weights(inputs, quantization_config=options or ExqConfig(), **placement)
    if inputs.generation is not None and model.can_generate():
        model.generation_config = type(model.generation_config).from_dict(dict(inputs.generation))
    if inputs.adapter is not None:
        model = add_adapter(model, inputs.adapter)
    return model
