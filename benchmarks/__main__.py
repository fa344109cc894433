"""Runs benchmarks, and prints a Markdown table for each. One that fails does not stop the others."""

import argparse
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from benchmarks import (
    agents,
    calibration,
    cpu,
    expert_cache,
    generate,
    gguf_models,
    loading,
    matmul,
    quality,
    serving,
    speculation,
    trainers,
    training,
)
from benchmarks.options import Options, Table
from benchmarks.shapes import SHAPES
from benchmarks.timing import HAS_GPU, reset_memory

_FUNCTIONS: list[Callable[[Options], Table]] = [
    generate.generate, generate.calls, generate.prompts, generate.families, generate.captured, generate.adapters,
    generate.expert_adapters, generate.kv_cache, speculation.speculation, matmul.matmul, matmul.experts,
    loading.loading, loading.floats, loading.quantizing, loading.second_load, loading.large,
    expert_cache.expert_cache, quality.perplexity, calibration.calibration, quality.kv_quality,
    quality.nf4_adapter, quality.merging, quality.loss_curve,
    serving.files, serving.serve, serving.serve_adapters, serving.serve_latency, serving.soak, agents.agents,
    gguf_models.gguf, gguf_models.llama_cpp,
    cpu.cpu, cpu.cpu_gguf, cpu.cpu_uses, cpu.cpu_matmul,
    training.adapter_loading, training.training,
    training.training_peers, trainers.sft, trainers.grpo, trainers.grpo_reward, trainers.resuming,
]  # fmt: skip
BENCHMARKS = {function.__name__.replace("_", "-"): function for function in _FUNCTIONS}


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:17}{function.__doc__}" for name, function in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"benchmarks:\n{listing}\n\nshapes: {', '.join(SHAPES)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="+", choices=[*BENCHMARKS, "all"], metavar="NAME", help="benchmarks from the list below, or all")
    add("--tiny", action="store_true", help="cut every shape and size, to check that a benchmark runs")
    add("--folder", type=Path, help="where checkpoints and adapters are kept and reused; default: a temporary one")
    add("--checkpoint", type=Path, help="a checkpoint to use as llama-3-8b; it is written there if it is missing")
    add("--shapes", nargs="+", metavar="SHAPE", help="other shapes, for a table that has a row for each, or for matmul")
    add("--rows", type=int, nargs="+", help="other batch sizes for generate, or numbers of rows for the matmuls")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="of matmul's activations")
    add("--port", type=int, help="of an OpenAI-compatible server on 127.0.0.1, to measure in place of a new one")
    add("--seconds", type=float, default=60, help="after which the soak starts no new burst; default: %(default)s")
    add("--model", help="a dense model for the benchmarks of quality and of the CPU; default: SmolLM2-135M-Instruct")
    add("--text", type=Path, help="prose to score on, such as WikiText-2's test set")
    add("--train-text", type=Path, help="prose to train on, such as WikiText-2's validation set")
    add("--other-texts", type=Path, nargs="+", default=[], metavar="FILE", help="more to score the calibrations on")
    return parser


def _print_table(table: Table) -> None:
    for index, cells in enumerate(table):
        print("|", " | ".join(cells), "|", flush=True)
        if index == 0:
            print("|---" * len(cells) + "|")


def parse(arguments: list[str] | None, scratch: Path) -> tuple[list[str], Options]:
    """Returns the benchmarks to run and their options. `scratch` stands in for a missing --folder."""
    given = vars(_parser().parse_args(arguments))
    names = given.pop("names")
    return list(BENCHMARKS) if "all" in names else names, Options(**given | {"folder": given["folder"] or scratch})


def main(arguments: list[str] | None = None) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        (names, options), failed = parse(arguments, Path(scratch)), []
        options.folder.mkdir(parents=True, exist_ok=True)
        machine = torch.cuda.get_device_name() if HAS_GPU else f"CPU, {torch.get_num_threads()} threads"
        print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
        if options.tiny:
            print("This is a tiny run: the sizes are not those that the rows name, and the figures mean nothing.")
        for name in names:
            print(f"\n## {name}\n", flush=True)
            try:
                reset_memory()
                _print_table(BENCHMARKS[name](options))
            except Exception:
                traceback.print_exc()
                failed.append(name)
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    sys.exit(main())
