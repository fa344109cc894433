"""How every command loads a model: quantized, on the devices at hand, and with no code from its repository."""

from typing import Any

from peft import PeftModel
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

from hf_exq import ExqConfig
from hf_exq.cli.inputs import adapter_weights_name
from hf_exq.formats.index import index_checkpoint


def _add_tokens(model: Any, adapter: str) -> None:
    """An adapter that was trained with more tokens holds the whole embedding."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    keys = (f"base_model.model.{name}.weight", f"base_model.model.{name}.base_layer.weight")
    index = index_checkpoint(cached_file(adapter, adapter_weights_name(adapter)))
    tokens = max((index[key].shape[0] for key in keys if key in index), default=0)
    if tokens > len(embedding.weight):
        model.resize_token_embeddings(tokens, mean_resizing=False)


def load_model(name: str, adapter: str | None = None, options: ExqConfig | None = None, **placement: Any) -> Any:
    model = AutoModelForCausalLM.from_pretrained(
        name, quantization_config=options or ExqConfig(), device_map="auto", trust_remote_code=False, **placement
    )
    if adapter is None:
        return model
    _add_tokens(model, adapter)
    return PeftModel.from_pretrained(model, adapter)
