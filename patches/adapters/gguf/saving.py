"""Save a LoRA as a GGUF file with `quantization_format="gguf"`, and as PEFT's files on a base that is one."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from hf_exq.formats.errors import DoesNotFit
from hf_exq.formats.gguf.adapters import FILE_NAME, Factors, can_be_adapted, is_adapter, write_adapter
from hf_exq.formats.gguf.families import Entry, Kind, architecture_of, tensor_table
from hf_exq.formats.gguf.file import GgufFile, is_gguf
from hf_exq.nn.adapter_fit import PREFIX, base_model_of, unwrapped
from hf_exq.nn.fully_sharded import is_fully_sharded
from hf_exq.nn.sharded import is_sharded
from hf_exq.patches.adapters.gguf.layout import factor_keys, from_peft, naming_in
from hf_exq.patches.adapters.loading.records import records_of
from hf_exq.patching import Patcher
from hf_exq.saving.source import source_of
from hf_exq.saving.staging import replacing_files

FORMAT = "gguf"
_WITHOUT_A_PLACE = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "trainable_token_indices")
_REWRITING_STARTS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def _refusal(adapter: str, what: str) -> DoesNotFit:
    return DoesNotFit(
        f"A GGUF adapter cannot hold {what}, which the adapter {adapter!r} has. Save it in PEFT's format, or call "
        "merge_and_unload() and save the model as GGUF."
    )


def _check_config(adapter: str, config: Any) -> None:
    if config.peft_type != "LORA":
        raise _refusal(adapter, f"the method {config.peft_type.value}")
    for option in (*_WITHOUT_A_PLACE, "modules_to_save"):
        if getattr(config, option, None):
            raise _refusal(adapter, option)
    if config.bias != "none":
        raise _refusal(adapter, f"bias={config.bias!r}")
    if str(config.init_lora_weights).lower().startswith(_REWRITING_STARTS):
        raise _refusal(adapter, f"the base that init_lora_weights={config.init_lora_weights!r} rewrites")


def _base_file(base: Any) -> GgufFile | None:
    return source.gguf if (source := source_of(base)) else None


def _is_resized(base: Any, file: GgufFile) -> bool:
    return base.config.get_text_config().vocab_size != file.tensors["token_embd.weight"].shape[0]


def _adapter_state(model: Any, adapter: str, given: Any) -> dict[str, torch.Tensor]:
    """Returns the adapter's tensors, with the embedding if the base's vocabulary was resized."""
    base = base_model_of(model)
    if (file := _base_file(base)) and _is_resized(base, file):
        raise _refusal(adapter, "added tokens")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(save_embedding_layers|Could not find a config file)")
        state = get_peft_model_state_dict(model, given, adapter, save_embedding_layers=False if file else "auto")
    return {key.removeprefix(PREFIX): tensor for key, tensor in state.items()}


def _updates(model: Any, adapter: str, given: Any) -> Iterator[tuple[Entry, Factors]]:
    base, state = base_model_of(model), _adapter_state(model, adapter, given)
    name_of, table = naming_in(base), tensor_table(base.config.get_text_config(), _base_file(base))
    entries = {name_of(entry): entry for entry in table if can_be_adapted(entry)}
    is_tied = "lm_head.weight" not in entries
    for path, layer in base.named_modules():
        if not (isinstance(layer, LoraLayer) and adapter in layer.r):
            continue
        name = f"{unwrapped(path)}.{getattr(layer, 'parameter_name', 'weight')}"
        if adapter in layer.lora_variant:
            raise _refusal(adapter, f"the variant {type(layer.lora_variant[adapter]).__name__}")
        if (entry := entries.get(name)) is None:
            # A tower's factors stay zero while the adapter is trained on text.
            if (b := state.pop(f"{path}.lora_B.weight", None)) is not None and not b.any():
                del state[f"{path}.lora_A.weight"]
                continue
            raise _refusal(adapter, f"a LoRA on {'the tied ' * (name == 'lm_head.weight')}{unwrapped(path)}")
        if entry.kind is Kind.EMBEDDING and is_tied:  # llama.cpp would apply it to the head too, and fail.
            raise _refusal(adapter, f"a LoRA on the tied {unwrapped(path)}")
        a, b = (state.pop(f"{path}.{key}").detach().to("cpu", torch.float32) for key in factor_keys(entry))
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"The adapter {adapter!r} has a NaN or an infinity in {unwrapped(path)}. Train it anew.")
        yield entry, from_peft(entry, a, b, layer.scaling[adapter])
    # If the embedding or the head is a target, PEFT adds copies of both, whether or not they have changed.
    ends = name_of(table[0]), "lm_head.weight"
    has_copies = any(unwrapped(key) in ends and ".base_layer." in key for key in state)
    for key in state:
        if not (has_copies and unwrapped(key) in ends):
            raise _refusal(adapter, f"the whole tensor {key}")


def _save(model: Any, arguments: Mapping[str, Any], adapters: list[str], name: Any) -> None:
    if is_sharded(model) or is_fully_sharded(model):
        raise ValueError("A GGUF adapter is saved from one process. Save in PEFT's format, and load that in one.")
    if arguments.get("push_to_hub"):
        raise ValueError("push_to_hub does not upload a GGUF adapter. Save it, and upload the file with `hf upload`.")
    if not isinstance(name, str) or Path(name).name != name or not name.endswith(".gguf"):
        raise ValueError(f"gguf_file must be a plain name such as {FILE_NAME!r}, not {name!r}.")
    if unknown := [each for each in adapters if each not in model.peft_config]:
        raise ValueError(f"The model has no adapter {unknown[0]!r}, only {', '.join(model.peft_config)}.")
    base, root = base_model_of(model), Path(arguments["save_directory"]).absolute()
    architecture, converted = architecture_of(base.config.get_text_config()), {}
    for adapter in adapters:
        # As in PEFT, each of a PeftModel's adapters but "default" has a subfolder.
        folder = root if adapter == "default" or model is base else root / adapter
        if is_gguf(folder / name) and not is_adapter(GgufFile.open(folder / name)):
            raise ValueError(f"{folder / name} is a model. Give the adapter another gguf_file, or another folder.")
        _check_config(adapter, model.peft_config[adapter])
        if not (updates := list(_updates(model, adapter, arguments.get("state_dict")))):
            raise DoesNotFit(f"The adapter {adapter!r} changes no layer of the language model, so it is not saved.")
        converted[folder] = model.peft_config[adapter].lora_alpha, updates
    for folder, (alpha, updates) in converted.items() if arguments.get("is_main_process", True) else ():
        with replacing_files(folder) as staging:
            write_adapter(staging / name, architecture, updates, alpha, base.name_or_path)


def _wrap_peft(stock: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def save_pretrained(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        base, format = base_model_of(self), kwargs.get("quantization_format")
        if format is None and not (file := _base_file(base)):
            return stock(self, *args, **kwargs)
        arguments = signature.bind(self, *args, **kwargs).arguments
        if format == FORMAT:
            adapters = arguments.get("selected_adapters") or list(self.peft_config)
            return _save(self, arguments | kwargs, adapters, kwargs.get("gguf_file") or FILE_NAME)
        if format is not None:
            raise ValueError(f"An adapter's quantization_format can only be {FORMAT!r}, not {format!r}.")
        # PEFT would look for the base's config.json, to see whether tokens were added, and assume that none were.
        if file and "save_embedding_layers" not in arguments:
            came_with_layers = any(".lora_" not in key for each in records_of(base).values() for key in each.shapes)
            kwargs["save_embedding_layers"] = _is_resized(base, file) or ("auto" if came_with_layers else False)
        return stock(self, *args, **kwargs)

    return save_pretrained


def _wrap_transformers(stock: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def save_pretrained(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("quantization_format") != FORMAT or not self._hf_peft_config_loaded:
            return stock(self, *args, **kwargs)
        if len(adapters := self.active_adapters()) > 1:
            raise ValueError(f"The adapters {', '.join(adapters)} are all active. Choose one with set_adapter.")
        arguments = signature.bind(self, *args, **kwargs).arguments
        return _save(self, arguments | kwargs, adapters, kwargs.get("gguf_file") or FILE_NAME)

    return save_pretrained


def install(patch: Patcher) -> None:
    patch(PeftModel, "save_pretrained", _wrap_peft(PeftModel.save_pretrained), reads=["save_directory"])
    patch(PreTrainedModel, "save_pretrained", _wrap_transformers(PreTrainedModel.save_pretrained))
