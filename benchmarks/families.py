"""`generate()` on the shapes of today's models, beside `fast_decode=False`, with random weights.

A rate is that of benchmarks/calls.py. The floor is the time to read the weights once. llama.cpp's figures are not from
this run: they are of f5e6915c2 at Q4_0 on an H100 80GB HBM3, where it has a 6-bit head and does not sample.
"""

import argparse
from typing import Any

import torch

from benchmarks import calls, shapes
from benchmarks.generate import read_bandwidth
from benchmarks.timing import machine
from hf_exq.engine.switch import set_fusing

ROWS, SHORT_PROMPT, LONG_PROMPT = 32, 100, 2048
IMAGE_PATCHES = 16  # on each side
LLAMA_CPP = {"qwen3.6-27b": "94 / 926 / 611", "gemma-3-12b": "183 / 2,098 / 286"}
LLAMA_CPP |= {"qwen3-30b-a3b": "326 / 1,833 / 153", "qwen3.6-35b-a3b": "266 / 1,503 / 189"}
COLUMNS = (
    "Shape", "Batch 1, tokens/s", "Share of the floor", f"Batch {ROWS}", f"Prefill of {LONG_PROMPT:,}, ms",
    f"First token after {SHORT_PROMPT}, in steps", "Batch 1, `fast_decode=False`", "llama.cpp: 1 / 32 / prefill",
)  # fmt: skip


def with_image(model: Any, ids: torch.Tensor) -> dict[str, Any]:
    """The arguments for an image in each of these prompts, as Qwen2.5-VL's processor gives them."""
    config, vision = model.config, model.config.vision_config
    end = 2 + (IMAGE_PATCHES // vision.spatial_merge_size) ** 2
    ids[:, 2:end] = config.image_token_id
    ids[:, 1], ids[:, end] = config.vision_start_token_id, config.vision_end_token_id
    width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return {
        "pixel_values": torch.randn(len(ids) * IMAGE_PATCHES**2, width, dtype=model.dtype, device=ids.device),
        "image_grid_thw": ids.new_tensor([[1, IMAGE_PATCHES, IMAGE_PATCHES]] * len(ids)),
        "mm_token_type_ids": (ids == config.image_token_id).int(),
    }


def rate(model: Any, rows: int = 1) -> float:
    ids = calls.prompt(rows, 128)
    return calls.rate(model, ids, **(with_image(model, ids) if hasattr(model.config, "vision_config") else {}))


def report(name: str, model: Any, bandwidth: float) -> None:
    single, batch = rate(model), rate(model, ROWS)
    prefill = min(calls.call_seconds(model, calls.prompt(1, LONG_PROMPT), 1) for _ in range(2))
    first_token = calls.first_token_ms(model, SHORT_PROMPT)
    share = single * shapes.weight_bytes(model) / bandwidth
    print(f"| {name} | {single:,.1f} | {share:.0%} | {batch:,.0f} | {1e3 * prefill:.0f} |", end=" ", flush=True)
    set_fusing(model, False)
    print(f"{first_token * single / 1e3:.1f} | {rate(model):,.1f} | {LLAMA_CPP.get(name, '')} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes.CONFIGS, default=list(shapes.CONFIGS))
    names, bandwidth = parser.parse_args().shapes, read_bandwidth()
    print(f"{machine()}; memory reads at {bandwidth / 1e9:,.0f} GB/s. A vision model's rates are after an image.\n")
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for name in names:
        report(name, shapes.build(shapes.CONFIGS[name]()), bandwidth)


if __name__ == "__main__":
    main()
