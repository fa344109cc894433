"""Saves a model into a folder as one GGUF file, with a Modelfile for Ollama."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME

from hf_exq.calibration.texts import open_tokenizer
from hf_exq.formats.errors import DoesNotFit
from hf_exq.formats.gguf import modelfile
from hf_exq.formats.gguf.families import Entry, InHeader, table_to_write, with_fused_parts
from hf_exq.formats.gguf.file import PART_NAME, GgufFile
from hf_exq.formats.gguf.file_writer import FileWriter, Metadata
from hf_exq.formats.gguf.prediction import prediction_to_write, with_one_more_block
from hf_exq.log import warn_once
from hf_exq.saving.checkpoint import Tensors, resident
from hf_exq.saving.gguf.header import Header, file_type, kept_header, new_header, reopened, stored_tokenizer
from hf_exq.saving.gguf.tensors import convert, copied, dense_tensors, unwritten
from hf_exq.saving.overwriting import check_holds_no_adapter
from hf_exq.saving.source import SourceCheckpoint
from hf_exq.saving.staging import replacing_files
from hf_exq.saving.state_fit import check_same_layers

FORMAT = "gguf"
DEFAULT_NAME = "model.gguf"
_NAME = re.compile(r"\w[\w.+-]*\.gguf", re.ASCII)  # A Modelfile takes these without quotes.


def _name_of(model: Any, module: Any) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def _table(model: Any, state: Tensors, source: GgufFile | None) -> list[Entry]:
    """Returns the tensors to write, under the model's own names. Raises if that would leave out part of it."""
    if (head := model.get_output_embeddings()) is None:
        raise DoesNotFit(f"GGUF is written for causal language models, and this is a {type(model).__name__}.")
    config, head_name = model.config.get_text_config(), _name_of(model, head)
    embedding = _name_of(model, model.get_input_embeddings())
    body = embedding.rpartition(".")[0]
    table = []
    for entry in table_to_write(config, source):
        first, _, rest = entry.parameter.partition(".")
        own = entry.parameter if config is model.config else f"{body if first == 'model' else head_name}.{rest}"
        table.append(dataclasses.replace(entry, parameter=own))
    others = unwritten(model, table, state)
    for key in [key for key in others if key.rpartition(".")[0] == head_name]:  # The head may be tied.
        value, shared = others[key], state.get(embedding + key.removeprefix(head_name))
        if shared is not None and (value.is_meta or shared.is_meta or torch.equal(value, shared.to(value.device))):
            del others[key]
    if lost := [key for key in others if key.startswith((f"{body}.", f"{head_name}.")) or config is model.config]:
        raise DoesNotFit(f"llama.cpp's {config.model_type} has no place for {lost[0]}. Save in another format.")
    if others:
        warn_once(f"the GGUF file holds only the language model, and so lacks {min(others)} and the rest of its tower.")
    return table


def _check_destination(folder: Path, name: str | None, source: GgufFile | None) -> None:
    check_holds_no_adapter(folder)
    if name is not None and (not isinstance(name, str) or not _NAME.fullmatch(name) or PART_NAME.fullmatch(name)):
        raise ValueError(
            f"gguf_file must be a plain name such as {DEFAULT_NAME!r}, of letters, digits and ._+- and not that of a "
            f"split file's part. It is {name!r}."
        )
    path = folder / DEFAULT_NAME
    if name is None and source and source.path.exists() and path.exists() and path.samefile(source.path):
        raise ValueError(
            f"{path} is the file that this model was read from. Save to another folder, or pass "
            f"gguf_file={DEFAULT_NAME!r} to replace it."
        )


def _source_tokenizer(source: SourceCheckpoint) -> Any:
    if source.gguf:
        return stored_tokenizer(source.gguf)
    problem = f"GGUF holds the tokenizer, and {source.name} has none. Pass save_pretrained(..., tokenizer=tokenizer)."
    return open_tokenizer(source.name, problem, (OSError, ValueError), **source.location)


def _write(
    path: Path, model: Any, state: Tensors, table: list[Entry], header: Header, source: GgufFile | None,
    prediction: list[tuple[Entry, torch.Tensor]],
) -> None:  # fmt: skip
    entries = [*table, *(entry for entry, _ in prediction)]
    shapes: dict[str, tuple[int, ...]] = {name: shape for entry in entries for name, shape in entry.parts.items()}
    shapes |= {name: tuple(values.shape) for name, values in header.computed.items()}
    shapes |= {name: source.tensors[name].shape for name in header.copied if source}
    with path.open("wb") as file:
        writer, numbers = FileWriter(file, header.metadata, shapes), Metadata()
        for entry in table:
            if isinstance(entry, InHeader):
                numbers |= entry.keys(resident(model, entry.parameter, state))
                continue
            for name, tensor in convert(model, state, entry, source).items():
                writer.add(name, *tensor)
        for entry, values in prediction:
            for name, tensor in dense_tensors(entry, values, None).items():
                writer.add(name, *tensor)
        for name, values in header.computed.items():
            writer.add(name, Type.F32, values)
        if source:
            for name in header.copied:
                writer.add(name, *copied(source, name))
        writer.finish(numbers | file_type(writer.types, shapes, source))


def _is_users_own(path: Path) -> bool:
    return path.exists() and not path.read_bytes().startswith(modelfile.FIRST_LINE.rstrip().encode())


@torch.no_grad()
def save_gguf(
    model: Any, state: Mapping[str, torch.Tensor], source: SourceCheckpoint, folder: Path, name: str | None = None,
    tokenizer: Any = None,
) -> None:  # fmt: skip
    """Writes `name` and a Modelfile. Without a `tokenizer`, the file gets that of the model's source."""
    check_same_layers(model, state)
    _check_destination(folder, name, source.gguf)
    config, on_disk = model.config.get_text_config(), reopened(source.gguf) if source.gguf else None
    generation = getattr(model, "generation_config", None) or GenerationConfig()
    if source.gguf:
        header = kept_header(config, source.gguf_config, source.gguf, on_disk, tokenizer, generation)
    tokenizer = _source_tokenizer(source) if tokenizer is None else tokenizer
    prediction = []  # A GGUF source's own is copied.
    if not source.gguf:
        header = new_header(config, source.name, tokenizer, generation)
        if prediction := prediction_to_write(config, source.prediction_tensors):
            header.metadata.update(with_one_more_block(header.metadata))
        if unloaded := source.unloaded.difference(source.prediction_tensors if prediction else ()):
            warn_once(f"the GGUF file lacks {min(unloaded)} and any other tensor that was not loaded.")
    predicting = set(source.prediction_tensors)
    tensors = {key: value for key, value in state.items() if key not in predicting}
    table, name = _table(model, tensors, source.gguf), name or DEFAULT_NAME
    on_disk = on_disk and with_fused_parts(source.gguf_config, on_disk)
    with replacing_files(folder) as staging:
        _write(staging / name, model, tensors, table, header, on_disk, prediction)
        if _is_users_own(folder / modelfile.NAME):
            warn_once(f"{folder / modelfile.NAME} is left as it is. To import the new file, make it say FROM ./{name}.")
        else:
            (staging / modelfile.NAME).write_text(modelfile.modelfile(name, tokenizer, generation), "ascii")
    if (folder / CONFIG_NAME).exists():
        warn_once(f"{folder} also holds another model, so load the new one with gguf_file={name!r}.")
