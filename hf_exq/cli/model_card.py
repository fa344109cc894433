"""Works out which other programs read a saved model, and writes a model card that says how to load it."""

import json
import re
import shlex
import textwrap
from pathlib import Path
from typing import Any

_FRONT_MATTER = re.compile(r"---\s*\n(?:.*?\n)??---[ \t\r]*\n", re.DOTALL)
_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "gguf": "GGUF"}
GGUF_READERS = ["llama.cpp", "Ollama"]
_START, _END = "<!-- hf-exq -->", "<!-- /hf-exq -->"


def other_readers(settings: dict[str, Any], has_packed_experts: bool, vllm_obstacle: str | None) -> list[str]:
    """Returns the other programs that read a model saved with these settings. docs/saving.md has the reasons."""
    method, stock, suits_vllm = settings["quant_method"], not has_packed_experts, vllm_obstacle is None
    if method != "gptq":
        return [*["vLLM"] * suits_vllm, *[f"transformers with {'GPTQModel' if method == 'awq' else method}"] * stock]
    stock = stock and not settings["lm_head"] and "dynamic" not in settings
    return [*["vLLM", "SGLang"] * suits_vllm, "GPTQModel", *["transformers with optimum and GPTQModel"] * stock]


def describe_readers(readers: list[str], vllm_obstacle: str | None) -> str:
    refusal = f" vLLM refuses it, because {vllm_obstacle}." if vllm_obstacle else ""
    return f"Read by: {', '.join(['hf-exq', *readers])}.{refusal}"


def without_our_lines(card: bytes) -> bytes:
    """Removes the section that `write_card` added, as it is untrue of a model made from that one."""
    return re.sub(f"{_START}.*?{_END}[\r\n]*".encode(), b"", card, count=1, flags=re.DOTALL)


def write_card(folder: Path, name: str, loading_class: str, method: str, readers: list[str]) -> None:
    """Adds loading instructions to the folder's README.md, right after any front matter."""
    path = folder / "README.md"
    old = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    end = match.end() if (match := _FRONT_MATTER.match(old)) else 0
    arguments = f'{json.dumps(name)}, quantization_config=ExqConfig(), device_map="auto"'
    imports = f"from hf_exq import ExqConfig\nfrom transformers import {loading_class}"
    python = f"{imports}\n\nmodel = {loading_class}.from_pretrained({arguments})"
    commands = {
        "vLLM": f"vllm serve {shlex.quote(name)}",
        "llama.cpp": f"llama-cli -m {shlex.quote(f'{name}/model.gguf')}",
        "Ollama": f"ollama create my-model -f {shlex.quote(f'{name}/Modelfile')}",
    }
    lines = [python, *(command for reader, command in commands.items() if reader in readers)]
    code = "\n\nOr:\n\n".join(textwrap.indent(each, "    ") for each in lines)  # A name could close a fence.
    ours = f"Saved by hf-exq as {_NAMES.get(method, method)}. It is read by {', '.join(['hf-exq', *readers])}."
    path.write_text(f"{old[:end]}{_START}\n{ours}\n\n{code}\n\n{_END}\n\n{old[end:]}", "utf-8")
