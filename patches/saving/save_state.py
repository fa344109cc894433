"""Let `save_pretrained` replace a folder's model safely, and let `state_dict=` and a format reach the quantizer.

transformers writes config.json first and the weights in place, and leaves files of the old model that would be loaded
instead of the new ones. It replaces `state_dict` with whatever the quantizer returns, without showing it that argument.
A model that FSDP2 shards is gathered first, since the quantizer needs whole weights. Mapped tables are in no state
dict, and are added to what transformers has written.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import PreTrainedModel
from transformers.utils.hub import convert_file_size_to_int

from hf_exq.disk.scratch import scratch_folder
from hf_exq.formats.writers.choice import FORMATS
from hf_exq.nn.fully_sharded import is_fully_sharded, is_shard, whole_state, without_wrappers
from hf_exq.nn.linear import has_quantized_layers
from hf_exq.nn.mapped import mapped_embeddings
from hf_exq.nn.sharded import is_sharded, refuse_when_sharded
from hf_exq.parallel import ranks
from hf_exq.patching import Patcher
from hf_exq.plugin.quantizer import ExqQuantizer, SaveKeywords
from hf_exq.saving.biases import declaring_biases
from hf_exq.saving.checkpoint import Tensors
from hf_exq.saving.gguf.model import FORMAT as GGUF
from hf_exq.saving.gguf.model import save_gguf
from hf_exq.saving.overwriting import check_kept, tensors_to_keep
from hf_exq.saving.source import source_of
from hf_exq.saving.staging import replacing_model
from hf_exq.saving.tables import add_tables, hashing_as_built, without_fingerprints

_READS = (
    "save_directory",
    "is_main_process",
    "state_dict",
    "push_to_hub",
    "variant",
    "save_original_format",
    "max_shard_size",
)


@contextlib.contextmanager
def _state_to_save(model: Any, given: Tensors | None) -> Iterator[Any]:
    """Yields the model's state with what its checkpoint also needs: the prediction layer and any declared biases."""
    source = source_of(model)
    if model._hf_peft_config_loaded or not (source or mapped_embeddings(model)):
        yield given
        return
    state = model.state_dict() if given is None else given
    if wrapped := next((key.partition(".base_layer.")[0] for key in state if ".base_layer." in key), None):
        raise ValueError(
            f"{wrapped} is wrapped by an adapter, so this model's files could not be read back. Call save_pretrained "
            "on the PeftModel to save the adapter, or on the result of its merge_and_unload()."
        )
    if source is None:
        yield state
        return
    with declaring_biases(model, {f"{name}.bias" for name in source.unbiased} & state.keys()) as zeros:
        yield {**zeros, **state, **source.prediction_tensors}


def _choose_format(model: Any, format: str | None) -> str | None:
    """Checks the format that was asked for. By default, a quantized model that was read from GGUF stays GGUF."""
    if format not in (None, *FORMATS, GGUF):
        raise ValueError(f"quantization_format must be one of {', '.join([*FORMATS, GGUF])}, not {format!r}.")
    is_quantized = isinstance(getattr(model, "hf_quantizer", None), ExqQuantizer)
    if format and (model._hf_peft_config_loaded or not (is_quantized or format == GGUF)):
        raise ValueError("quantization_format is for quantized weights, and this would save none. Leave it out.")
    source = source_of(model)
    return format or (GGUF if is_quantized and source and source.gguf and not model._hf_peft_config_loaded else None)


def _save_as_gguf(model: Any, state: Tensors, folder: Path, call: inspect.BoundArguments) -> None:
    if option := next((name for name in ("variant", "push_to_hub") if call.arguments[name]), None):
        remedy = "Name the file with gguf_file=" if option == "variant" else "Upload the folder with `hf upload`"
        raise ValueError(f"A GGUF save takes no {option}. {remedy}.")
    source: Any = source_of(model)
    if model.should_save_on_this_rank(call.arguments["is_main_process"]):
        save_gguf(model, state, source, folder, call.kwargs.get("gguf_file"), call.kwargs.get("tokenizer"))


@contextlib.contextmanager
def _adding_tables(call: inspect.BoundArguments) -> Iterator[None]:
    """Adds the model's tables to what the call writes, before any upload."""
    model, options = call.args[0], call.arguments

    def add() -> None:
        transforms = options["save_original_format"] and getattr(model, "_weight_conversions", None)
        most_bytes = convert_file_size_to_int(options["max_shard_size"])
        add_tables(model, Path(options["save_directory"]), options["variant"], most_bytes, transforms or [])

    def upload(*args: Any, **kwargs: Any) -> Any:
        add()
        return type(model)._upload_modified_files(model, *args, **kwargs)

    if options["push_to_hub"]:
        model._upload_modified_files = upload
    try:
        yield
    finally:
        vars(model).pop("_upload_modified_files", None)
    if not options["push_to_hub"]:
        add()


def install(patch: Patcher) -> None:
    stock = PreTrainedModel.save_pretrained
    signature = inspect.signature(stock)
    patch.needs(PreTrainedModel, "_upload_modified_files")

    def write(call: inspect.BoundArguments, format: str | None, state: Tensors | None, **changes: Any) -> None:
        model, quantizer = call.args[0], getattr(call.args[0], "hf_quantizer", None)
        if has_tables := state is not None and not model._hf_peft_config_loaded and mapped_embeddings(model):
            state = without_fingerprints(model, state)
        call.arguments.update(changes, state_dict=state and dict(state))  # transformers empties the dict.
        if quantizer:
            quantizer.saving = SaveKeywords(state, format, call.arguments["save_original_format"])
        try:
            with _adding_tables(call) if has_tables and call.arguments["is_main_process"] else contextlib.nullcontext():
                stock(*call.args, **call.kwargs)
        finally:
            if quantizer:
                quantizer.saving = SaveKeywords()

    @functools.wraps(stock)
    def save_pretrained(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        quantizer = getattr(self, "hf_quantizer", None)
        if not isinstance(quantizer, ExqQuantizer):
            if not self._hf_peft_config_loaded and has_quantized_layers(self):
                raise ValueError(
                    f"This {type(self).__name__} has QuantLinear layers but was not itself loaded with ExqConfig, so "
                    "its files could not be read back. Save the model that from_pretrained returned."
                )
            if source_of(self) is None and not mapped_embeddings(self):
                return stock(self, *args, **kwargs)
        if self._hf_peft_config_loaded and kwargs.get("quantization_format") == GGUF:
            return stock(self, *args, **kwargs)  # patches/adapters/gguf/ writes an adapter's file.
        format = _choose_format(self, kwargs.pop("quantization_format", None))
        if is_sharded(self):  # This holds for an adapter too, which transformers would gather on one rank only.
            refuse_when_sharded("save_pretrained", "Save from one process, or with `hf-exq quantize`.")
        call = signature.bind(plain := without_wrappers(self), *args, **kwargs)
        call.apply_defaults()
        if not is_fully_sharded(self):
            return save(plain, call, format)
        given = call.arguments["state_dict"]
        is_collective = given is None or any(map(is_shard, given.values()))
        with ranks.fail_together() if is_collective else contextlib.nullcontext():
            if is_collective:
                call.arguments["state_dict"] = whole_state(self, given)
            if dist.get_rank() == 0:
                save(plain, call, format)
        return None

    def save(self: Any, call: inspect.BoundArguments, format: str | None) -> None:
        folder, pushes = Path(call.arguments["save_directory"]).absolute(), call.arguments["push_to_hub"]
        with _state_to_save(self, call.arguments["state_dict"]) as state, hashing_as_built(self):
            if format == GGUF:
                return _save_as_gguf(self, state, folder, call)
            if "gguf_file" in call.kwargs:
                raise ValueError('gguf_file names a GGUF save. Add quantization_format="gguf", or leave it out.')
            if not call.arguments["is_main_process"]:
                return write(call, format, state)
            with replacing_model(folder, call.arguments["variant"]) as staging:
                kept = {} if self._hf_peft_config_loaded else tensors_to_keep(self, folder)
                state = {**state, **kept} if kept else state
                write(call, format, state, save_directory=staging, push_to_hub=False)
                check_kept(self, staging, kept)
            # transformers uploads only what it has just written, and a failed upload must not undo the save.
            if pushes:
                # The system's temporary folder may be in memory, which has no room for a table.
                with scratch_folder(folder if mapped_embeddings(self) else None) as scratch:
                    write(call, format, state, save_directory=Path(scratch, folder.name), push_to_hub=True)

    patch(PreTrainedModel, "save_pretrained", save_pretrained, reads=_READS)
