"""The benchmark of llama.cpp, by its own programs, on random GGUF files in the shapes of shapes.py."""

import functools
import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import build_dense
from benchmarks.options import Options, Table, has_peer, skip
from benchmarks.shapes import LLAMA, MIXTURE, config_of
from benchmarks.timing import PROMPT, STEPS

SHAPES = (LLAMA, "gemma-3-12b", "qwen3.6-27b", MIXTURE, "qwen3.6-35b-a3b", "gpt-oss-20b")
PROGRAMS = ("llama-bench", "llama-batched-bench")
ARCHITECTURES = {
    "llama": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe", "gpt_oss": "gpt-oss",
}  # fmt: skip
SETTINGS = {  # GGUF's key for each of transformers' settings that a model may have
    "num_hidden_layers": "block_count", "max_position_embeddings": "context_length", "vocab_size": "vocab_size",
    "hidden_size": "embedding_length", "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count", "num_key_value_heads": "attention.head_count_kv",
    "sliding_window": "attention.sliding_window", "num_experts_per_tok": "expert_used_count",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel", "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count", "linear_num_value_heads": "ssm.time_step_rank",
}  # fmt: skip


def _experts(config: Any) -> tuple[int, int]:
    """Returns the number of experts, which is 0 in a dense model, and their width."""
    count = getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0)
    return count, getattr(config, "moe_intermediate_size", 0) or config.intermediate_size


def _add_settings(writer: Any, config: Any) -> None:
    values = {key: getattr(config, name, None) for name, key in SETTINGS.items()}
    values |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), config.head_dim)
    if _experts(config)[0]:
        values["expert_count"], values["expert_feed_forward_length"] = _experts(config)
    if values["attention.sliding_window"]:
        values["attention.sliding_window_pattern"] = config.layer_types.index("full_attention") + 1
    if values["ssm.state_size"]:
        values["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        values["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        values["rope.dimension_count"] = config.head_dim // 4
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    for key, value in values.items():
        if value:
            writer.add_uint32(f"{writer.arch}.{key}", value)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")


def _tensors(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields the model's tensors, with the names and shapes that llama.cpp's converter gives them before mapping."""
    (experts, inner), hidden = _experts(config), config.hidden_size
    for name, parameter in build_dense(config, "meta").named_parameters(remove_duplicate=False):
        module, _, own = name.rpartition(".")
        if module.endswith(".experts"):
            parts, shape = (["down"], (hidden, inner)) if "down" in own else (["gate", "up"], (inner, hidden))
            suffix, shape = ("bias", shape[:1]) if own.endswith("bias") else ("weight", shape)
            yield from ((f"{module}.{part}_proj.{suffix}", (experts, *shape)) for part in parts)
        else:
            name = name.replace("dt_bias", "dt_proj.bias").replace("sinks", "sinks.weight")
            yield name, tuple(size for size in parameter.shape if size > 1)


def write_gguf(path: Path, config: Any) -> Path:
    """Writes random weights in Q4_0, with the head that llama.cpp's quantizer would choose. gpt-oss is as published."""
    import gguf

    architecture, kinds, rng = ARCHITECTURES[config.model_type], gguf.GGMLQuantizationType, np.random.default_rng(0)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, writer = gguf.get_tensor_name_map(number, config.num_hidden_layers), gguf.GGUFWriter(path, architecture)
    _add_settings(writer, config)

    @functools.cache
    def packed(shape: tuple[int, ...], kind: Any, deviation: float) -> np.ndarray:
        """Repeats a prime number of blocks, so that rows differ. The gguf package cannot quantize to Q6_K."""
        width, size = gguf.GGML_QUANT_SIZES[kind]
        if kind == kinds.Q6_K:
            blocks = rng.integers(256, size=(10007, size), dtype=np.uint8)
            blocks[:, -2:] = np.float16([1e-5]).view(np.uint8)
        else:
            blocks = gguf.quantize(deviation * rng.standard_normal((10007, width), np.float32), kind)
        return np.resize(blocks, gguf.quant_shape_to_byte_shape(shape, kind))

    for source, shape in _tensors(config):
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        if len(shape) < 2 or name.endswith((".bias", "ffn_gate_inp.weight", "conv1d.weight")):
            mean = -1 if name.endswith("ssm_a") else int("norm" in name)
            writer.add_tensor(name, mean + 0.02 * rng.standard_normal(shape, np.float32))
            continue
        kind = kinds.Q4_0 if architecture != "gpt-oss" else kinds.MXFP4 if len(shape) == 3 else kinds.Q8_0
        if name == "output.weight":
            kind = kinds.Q8_0 if shape[1] % 256 else kinds.Q6_K
        # Large embeddings make the routers spread their choices.
        writer.add_tensor(name, packed(shape, kind, 1.0 if name == "token_embd.weight" else 0.005), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run_program(*command: object) -> str:
    done = subprocess.run([str(each) for each in command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout


def _records(*command: object) -> list[dict[str, Any]]:
    """Runs one of llama.cpp's programs, and returns the JSON lines that it prints."""
    return [json.loads(line) for line in run_program(*command).splitlines() if line.startswith("{")]


def llama_cpp(options: Options) -> Table:
    """llama.cpp at Q4_0. It needs llama-bench and llama-batched-bench on the PATH, and the gguf package."""
    yield "Shape", "Batch 1, tokens/s", "Batch 32", "Prefill of 2,048, ms"
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        skip("llama.cpp", f"{missing[0]} is not on the PATH")
    elif has_peer("llama.cpp", "gguf"):
        length, steps = options.size(2048), options.size(STEPS)
        for shape in options.shapes or SHAPES:
            path = write_gguf(options.folder / f"{shape}.gguf", config_of(shape, options.tiny))
            prefill, single = _records(PROGRAMS[0], "-m", path, "-fa", 1, "-p", length, "-n", steps, "-o", "jsonl")
            sizes = "-c", 16384, "-npp", options.size(PROMPT), "-ntg", steps, "-npl", options.size(32)
            (batch,) = _records(PROGRAMS[1], "-m", path, "-fa", "on", *sizes, "--output-format", "jsonl")
            path.unlink()
            yield shape, f"{single['avg_ts']:,.0f}", f"{batch['speed_tg']:,.0f}", f"{prefill['avg_ns'] / 1e6:,.0f}"
