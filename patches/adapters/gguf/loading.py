"""Load a GGUF adapter by converting it to PEFT's files in a scratch folder, so that it loads as any other does."""

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME, hotswap
from safetensors.torch import save_file
from torch import nn
from transformers.integrations import PeftAdapterMixin

from hf_exq.disk.scratch import scratch_folder
from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.adapters import GgufAdapter
from hf_exq.formats.gguf.families import Kind
from hf_exq.nn.adapter_fit import PREFIX, base_model_of, unwrapped
from hf_exq.patches.adapters.gguf.layout import factor_keys, naming_in, to_peft
from hf_exq.patches.adapters.gguf.sources import find_gguf_adapter
from hf_exq.patching import Patcher


def outline_config(adapter: GgufAdapter) -> LoraConfig:
    """Returns what is known of the adapter's config without its base, which is all but its targets."""
    alpha: Any = int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha
    return LoraConfig(
        task_type="CAUSAL_LM", base_model_name_or_path=adapter.base_name, r=adapter.rank, lora_alpha=alpha
    )


def convert_to_peft(adapter: GgufAdapter, model: Any, folder: Path) -> None:
    """Writes the adapter's config and weights for `model` into `folder`."""
    base, config = base_model_of(model), outline_config(adapter)
    name_of = naming_in(base)
    updates = {name_of(entry): (entry, update) for entry, update in adapter.read(base.config.get_text_config())}
    # An inner module comes after its wrapper, and so wins.
    modules = {unwrapped(name): each for name, each in base.named_modules()}
    layers, parameters, state = list[str](), list[str](), {}
    wrappers = Counter(name.rpartition(".")[0] for name in updates)
    for name, (entry, update) in updates.items():
        if (path := name.rpartition(".")[0]) not in modules:
            raise CheckpointError(
                f"{adapter.file.name} adapts {path}, which a {type(base).__name__} lacks. Use AutoModelForCausalLM."
            )
        is_bare = entry.kind is Kind.EXPERTS or (entry.kind is Kind.MATRIX and not isinstance(modules[path], nn.Linear))
        (parameters if is_bare else layers).append(target := name if is_bare else path)
        if update.rank != config.r:
            config.rank_pattern[re.escape(target)] = update.rank
        wrappers[path] -= 1  # PEFT wraps a module once for each adapted parameter, with the first innermost.
        for key, factor in zip(factor_keys(entry), to_peft(entry, update), strict=True):
            state[f"{PREFIX}{path}{'.base_layer' * wrappers[path]}.{key}"] = factor.contiguous()
    config.target_modules, config.target_parameters = layers, parameters or None
    config.task_type = config.task_type if base.can_generate() else None
    config.save_pretrained(str(folder))
    save_file(state, folder / SAFETENSORS_WEIGHTS_NAME)


def _taking_gguf(stock: Callable[..., Any], model_at: int, source_name: str) -> Callable[..., Any]:
    """Wraps a call whose argument number `model_at` is the model, and whose next is the adapter's name."""
    model_name = list(inspect.signature(stock).parameters)[model_at]

    @functools.wraps(stock)
    def load(*args: Any, **kwargs: Any) -> Any:
        model = args[model_at] if len(args) > model_at else kwargs.get(model_name)
        is_in_order = len(args) > model_at + 1
        source = args[model_at + 1] if is_in_order else kwargs.get(source_name)
        if (adapter := find_gguf_adapter(source, kwargs | (kwargs.get("adapter_kwargs") or {}))) is None:
            return stock(*args, **kwargs)
        for found in ("gguf_file", "subfolder", "adapter_kwargs"):
            kwargs.pop(found, None)
        with scratch_folder() as folder:
            convert_to_peft(adapter, model, folder)
            if is_in_order:
                return stock(*args[: model_at + 1], str(folder), *args[model_at + 2 :], **kwargs)
            return stock(*args, **kwargs | {source_name: str(folder)})

    return load


def install(patch: Patcher) -> None:
    calls = (
        (PeftModel, "load_adapter", "model_id"),
        (PeftAdapterMixin, "load_adapter", "peft_model_id"),
        (hotswap, "hotswap_adapter", "model_name_or_path"),
    )
    for owner, name, source in calls:
        patch(owner, name, _taking_gguf(getattr(owner, name), 0, source), reads=[source])
    from_pretrained = _taking_gguf(PeftModel.from_pretrained.__func__, 1, "model_id")
    patch(PeftModel, "from_pretrained", classmethod(from_pretrained), reads=["model_id"])
