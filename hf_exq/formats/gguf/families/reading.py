"""Builds a model's config from a GGUF file, and refuses what the config would leave out."""

from collections.abc import Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_exq.formats.errors import unsupported
from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import ANOTHER_FILE, Source
from hf_exq.formats.gguf.families.registry import ARCHITECTURES, FAMILIES, usual_family
from hf_exq.formats.gguf.file import GgufFile

# Keys that any architecture may have, with the values at which they change nothing.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "pooling_type": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
}
_DESCRIPTIVE = ("general.", "tokenizer.", "split.", "quantize.")  # keys that do not describe the computation
_TOWERS = ("v.", "mm.", "a.")  # the tensors of vision and audio encoders
_TEXT_ONLY = "Use the file of the language model alone, or the model's safetensors release"


def read_config(file: GgufFile) -> PreTrainedConfig:
    """Returns the model's config. Every tensor of its table is in the file, in the right shape."""
    _check_is_a_model(file)
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    source = Source(file.name, file.metadata["general.architecture"], file.metadata, shapes, file.read_floats)
    _check_other_keys(file, source.architecture)
    family, config = config_from(source, file.metadata)
    expected = {name: shape for entry in family.table(config, shapes) for name, shape in entry.parts.items()}
    if unknown := sorted(shapes.keys() - expected.keys() - source.used_tensors):
        more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
        what = (
            f"the tensor {unknown[0]:.100}{more} in a {source.architecture} model of {config.num_hidden_layers} layers"
        )
        raise unsupported(file.name, what, ANOTHER_FILE)
    for name, shape in expected.items():
        source.check_shape(name, shape)
    return config


def config_from(source: Source, metadata: Mapping[str, Any]) -> tuple[Family, PreTrainedConfig]:
    family = next(each for each in FAMILIES if each.architecture == source.architecture and each.fits(source))
    if family.model_type not in CONFIG_MAPPING:
        raise unsupported(source.name, f"{family.model_type} models with this transformers", "Upgrade transformers")
    fields: dict[str, Any] = (
        {} if family.wrapper else {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family.model_type]]}
    )
    for setting in family.settings:
        setting.read(source, fields)
    for key, value in source.values.items():
        if key not in source.used_keys and value not in _NEUTRAL.get(key, ()):
            raise source.refuse(key)
    for own, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = metadata.get(f"tokenizer.ggml.{theirs}_token_id")
        fields.setdefault(
            f"{own}_token_id", token if type(token) is int and 0 <= token < fields["vocab_size"] else None
        )
    try:
        config = AutoConfig.for_model(family.model_type, **fields)
    except (ValueError, StrictDataclassError) as error:
        raise source.damaged(f"transformers refuses its settings ({' '.join(str(error).split())})") from error
    if family is not usual_family(config):
        config.gguf_architecture = family.architecture
    return family, config


def _check_is_a_model(file: GgufFile) -> None:
    architecture, kind = file.metadata.get("general.architecture"), file.metadata.get("general.type", "model")
    if architecture == "clip" or kind in ("mmproj", "projector"):
        raise unsupported(file.name, "vision towers (mmproj files) from GGUF", _TEXT_ONLY)
    if tower := next((name for name in file.tensors if name.startswith(_TOWERS)), None):
        raise unsupported(file.name, f"vision towers from GGUF, and {tower:.100} belongs to one", _TEXT_ONLY)
    if kind in ("adapter", "imatrix"):
        raise unsupported(file.name, f"an {kind} as a model", "Give the file of the model that it was made for")
    if architecture not in ARCHITECTURES:
        remedy = f"It reads {', '.join(ARCHITECTURES)}. {ANOTHER_FILE}"
        raise unsupported(file.name, f"the GGUF architecture {architecture!r:.60}", remedy)


def _check_other_keys(file: GgufFile, architecture: str) -> None:
    """Publishers add notes as text. Any other foreign key may be a setting for a fork of llama.cpp."""
    for key, value in file.metadata.items():
        if key.startswith("prism."):
            raise unsupported(file.name, f"rotated weights, which the key {key:.100} declares", ANOTHER_FILE)
        if not key.startswith((*_DESCRIPTIVE, f"{architecture}.")) and not isinstance(value, str):
            remedy = "If the key is only a note, remove it with gguf-new-metadata. Otherwise use another file"
            raise unsupported(file.name, f"models with the key {key:.100}, which may change the answer", remedy)
