"""GGUF files with random weights, in the shapes of shapes.py and with the types that llama.cpp would choose."""

import functools
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from benchmarks.models import EMBEDDING_DEVIATION
from benchmarks.options import Options
from benchmarks.shapes import LLAMA, config_of
from hf_exq.formats.gguf.families import Kind, tensor_table, write_settings
from hf_exq.formats.gguf.file_writer import FileWriter

RECIPES = ("Q4_0", "Q4_K_M", "Q3_K_M")
DEVIATION = 0.005
BLOCKS = 10007  # A prime number of blocks is repeated, so that rows differ.
# The gguf package cannot quantize to these. Their bytes are random, but for fp16 scales that give a deviation near 1.
SUPER_SCALES = {
    Type.Q3_K: (108, [0.02]), Type.Q4_K: (0, [0.004, 0.03]), Type.Q5_K: (0, [0.002, 0.031]), Type.Q6_K: (208, [0.0007]),
}  # fmt: skip


def _type_of(name: str, shape: tuple[int, ...], config: Any, recipe: str) -> Type:
    """gpt-oss is as published, whatever the recipe."""
    if name == "output.weight":
        return Type.Q8_0 if shape[-1] % 256 else Type.Q6_K
    if config.model_type == "gpt_oss":
        return Type.MXFP4 if len(shape) == 3 else Type.Q8_0
    if recipe == "Q4_0" or shape[-1] % 256:
        return Type.Q4_0
    layers, layer = config.num_hidden_layers, int(name.split(".")[1]) if name.startswith("blk.") else 0
    is_value, is_down = ".attn_v." in name or ".attn_qkv." in name, ".ffn_down" in name
    if recipe == "Q4_K_M":
        gets_more = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        return Type.Q6_K if (is_value or is_down) and gets_more else Type.Q4_K
    if is_value or is_down:
        return Type.Q5_K if layer < (2 if is_value else layers // 16) else Type.Q4_K
    return Type.Q4_K if ".attn_output." in name else Type.Q3_K


def write_gguf(path: Path, config: Any, recipe: str = "Q4_0") -> Path:
    rng, (architecture, metadata, fixed) = np.random.default_rng(0), write_settings(config)
    texts = {"general.architecture": architecture, "tokenizer.ggml.model": "none"}
    metadata |= {key: gguf.GGUFValue(text, gguf.GGUFValueType.STRING) for key, text in texts.items()}
    metadata[f"{architecture}.vocab_size"] = gguf.GGUFValue(config.vocab_size, gguf.GGUFValueType.UINT32)
    parts = {name: (entry.kind, shape) for entry in tensor_table(config) for name, shape in entry.parts.items()}
    has_experts = any(kind is Kind.EXPERTS for kind, _ in parts.values())

    @functools.cache
    def packed(shape: tuple[int, ...], kind: Type, deviation: float) -> np.ndarray:
        width, size = gguf.GGML_QUANT_SIZES[kind]
        if kind in SUPER_SCALES:
            (start, scales), blocks = SUPER_SCALES[kind], rng.integers(256, size=(BLOCKS, size), dtype=np.uint8)
            blocks[:, start : start + 2 * len(scales)] = (
                (deviation * np.array(scales)).astype(np.float16).view(np.uint8)
            )
        else:
            blocks = gguf.quantize(deviation * rng.standard_normal((BLOCKS, width), np.float32), kind)
        return np.resize(blocks, gguf.quant_shape_to_byte_shape(shape, kind))

    with path.open("wb") as file:
        shapes = {name: shape for name, (_, shape) in parts.items()} | {
            name: each.shape for name, each in fixed.items()
        }
        writer = FileWriter(file, metadata, shapes)
        for name, (kind, shape) in parts.items():
            if kind in (Kind.VECTOR, Kind.MATRIX):
                mean = -1 if name.endswith("ssm_a") else int("norm" in name)
                fixed[name] = torch.from_numpy(mean + 0.02 * rng.standard_normal(shape, np.float32))
                continue
            own = _type_of(name, shape, config, recipe)
            deviation = DEVIATION if kind is not Kind.EMBEDDING else EMBEDDING_DEVIATION if has_experts else 1.0
            writer.add(name, own, torch.from_numpy(packed(shape, own, deviation)))
        for name, tensor in fixed.items():
            writer.add(name, Type.F32, tensor)
        writer.finish({})
    return path


def random_file(options: Options, name: str) -> Path:
    """Returns the file of a shape and a recipe, which is written on first use."""
    shape, _, recipe = name.partition(":")
    if recipe not in RECIPES:
        raise ValueError(f"Name a shape and one of {', '.join(RECIPES)}, as in {LLAMA}:Q4_K_M.")
    path = options.folder / f"{shape}{'-tiny' * options.tiny}-{recipe}.gguf"
    if not path.exists():
        write_gguf(path.with_suffix(".partial"), config_of(shape, options.tiny), recipe).rename(path)
    return path
