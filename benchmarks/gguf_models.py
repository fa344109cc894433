"""Benchmarks on random GGUF files: of hf-exq, and of llama.cpp by its own programs."""

import json
import shutil
import subprocess
from typing import Any

from benchmarks import models
from benchmarks.gguf_files import random_file, write_gguf
from benchmarks.options import Options, Table, figure, skip
from benchmarks.shapes import LLAMA, MIXTURE, config_of
from benchmarks.timing import PROMPT, STEPS, first_token_seconds, now, prompt, rate, reset_memory

SHAPES = (LLAMA, "gemma-3-12b", "qwen3.6-27b", MIXTURE, "qwen3.6-35b-a3b", "gpt-oss-20b")
PROGRAMS = ("llama-bench", "llama-batched-bench")
CASES = (f"{LLAMA}:Q4_K_M", f"{LLAMA}:Q3_K_M", f"{LLAMA}:Q4_0", "qwen3.6-35b-a3b:Q4_K_M")


def _figures(options: Options, name: str) -> tuple[str, ...]:
    path = random_file(options, name)
    reset_memory()
    started = now()
    model = models.load(path.parent, gguf_file=path.name)
    loaded, held = now() - started, sum(each.nbytes for each in model.parameters()) / path.stat().st_size
    rates = (f"{rate(options, model, prompt(options, rows)):,.0f}" for rows in (1, 32))
    return *rates, figure(1e3 * first_token_seconds(options, model, 2048)), f"{loaded:.1f}", f"{held:.2f}"


def gguf(options: Options) -> Table:
    """GGUF files on hf-exq. Its --shapes are such as llama-3-8b:Q4_K_M."""
    yield "File", "Batch 1, tokens/s", "Batch 32", "Prefill of 2,048, ms", "Load, s", "Memory over the file's size"
    for name in options.shapes or CASES:
        yield name, *_figures(options, name)


def run_program(*command: object) -> str:
    done = subprocess.run([str(each) for each in command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout


def _records(*command: object) -> list[dict[str, Any]]:
    """Runs one of llama.cpp's programs, and returns the JSON lines that it prints."""
    return [json.loads(line) for line in run_program(*command).splitlines() if line.startswith("{")]


def llama_cpp(options: Options) -> Table:
    """llama.cpp at Q4_0. It needs llama-bench and llama-batched-bench on the PATH."""
    yield "Shape", "Batch 1, tokens/s", "Batch 32", "Prefill of 2,048, ms"
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        skip("llama.cpp", f"{missing[0]} is not on the PATH")
    else:
        length, steps = options.size(2048), options.size(STEPS)
        for shape in options.shapes or SHAPES:
            path = write_gguf(options.folder / f"{shape}.gguf", config_of(shape, options.tiny))
            prefill, single = _records(PROGRAMS[0], "-m", path, "-fa", 1, "-p", length, "-n", steps, "-o", "jsonl")
            sizes = "-c", 16384, "-npp", options.size(PROMPT), "-ntg", steps, "-npl", options.size(32)
            (batch,) = _records(PROGRAMS[1], "-m", path, "-fa", "on", *sizes, "--output-format", "jsonl")
            path.unlink()
            yield shape, f"{single['avg_ts']:,.0f}", f"{batch['speed_tg']:,.0f}", f"{prefill['avg_ns'] / 1e6:,.0f}"
