"""Which other programs read a saved model, and a card that says how to load it."""

import json
import re
import shlex
import textwrap
from pathlib import Path
from typing import Any

_FRONT_MATTER = re.compile(r"---\s*\n(?:.*?\n)??---[ \t\r]*\n", re.DOTALL)
_NAMES = {"gptq": "GPTQ", "awq": "AWQ"}
_START, _END = "<!-- hf-exq -->", "<!-- /hf-exq -->"


def other_readers(settings: dict[str, Any], has_packed_experts: bool) -> list[str]:
    """docs/checkpoints.md has the reasons."""
    method, stock = settings["quant_method"], not has_packed_experts
    if method != "gptq":
        return ["vLLM", *[f"transformers with {'GPTQModel' if method == 'awq' else method}"] * stock]
    is_plain = settings["sym"] and not settings["desc_act"]
    stock = stock and not settings["lm_head"] and "dynamic" not in settings
    return [*["vLLM", "SGLang"] * is_plain, "GPTQModel", *["transformers with optimum and GPTQModel"] * stock]


def describe_readers(settings: dict[str, Any], readers: list[str]) -> str:
    remedy = "" if "vLLM" in readers else " For vLLM, quantize with --symmetric or choose another --format."
    return f"Read by: {', '.join(['hf-exq', *readers])}.{remedy}"


def write_card(folder: Path, name: str, loading_class: str, settings: dict[str, Any], readers: list[str]) -> None:
    """Between the front matter and the text of the source's card, if the folder has that."""
    path, method = folder / "README.md", settings["quant_method"]
    old = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    old = re.sub(f"{_START}.*?{_END}\n*", "", old, count=1, flags=re.DOTALL)
    end = match.end() if (match := _FRONT_MATTER.match(old)) else 0
    arguments = f'{json.dumps(name)}, quantization_config=ExqConfig(), device_map="auto"'
    imports = f"from hf_exq import ExqConfig\nfrom transformers import {loading_class}"
    python = f"{imports}\n\nmodel = {loading_class}.from_pretrained({arguments})"
    lines = [python, *[f"vllm serve {shlex.quote(name)}"] * ("vLLM" in readers)]
    code = "\n\nOr:\n\n".join(textwrap.indent(each, "    ") for each in lines)  # no name can end an indented block
    ours = f"Saved by hf-exq as {_NAMES.get(method, method)}. It is read by {', '.join(['hf-exq', *readers])}."
    path.write_text(f"{old[:end]}{_START}\n{ours}\n\n{code}\n\n{_END}\n\n{old[end:]}", "utf-8")
