"""Reads csrc/libraries.toml, which lists the CUDA libraries, and writes the units that instantiate their templates."""

import re
import tomllib
from typing import Any, NamedTuple

from hf_exq.build.cache import Sources


class Unit(NamedTuple):
    """One run of the compiler."""

    path: str  # relative to csrc/
    text: bytes
    wgmma: bool | None = None  # True if only targets with wgmma compile it, and False if only the others do


class Manifest:
    def __init__(self, sources: Sources) -> None:
        listed = tomllib.loads(sources["libraries.toml"].decode())
        self.abi_headers: list[str] = listed["abi"]
        self.libraries: dict[str, list[Unit]] = {}
        self.gguf_types: dict[str, str] = {}  # the type that a library is for, if it is for one
        for pattern, entries in listed["libraries"].items():
            for kind in listed["gguf_types"] if "{type}" in pattern else [""]:
                self.libraries[name := _filled(pattern, kind)] = [
                    Unit(each, sources[each])
                    if isinstance(each, str)
                    else _instantiate(each, listed["templates"], kind)
                    for each in (*entries, *listed["in_every_library"])
                ]
                self.gguf_types |= {name: kind} if kind else {}

    def unit_sources(self) -> Sources:
        """Returns the text of every unit, including those that no file of csrc/ holds."""
        return {unit.path: unit.text for units in self.libraries.values() for unit in units}

    def function_homes(self) -> dict[str, str]:
        """Maps each exported function to the first library that defines it."""
        return {
            function: name
            for name, units in reversed(self.libraries.items())
            for unit in units
            for function in exported_functions(unit.text)
        }


def exported_functions(unit: bytes) -> list[str]:
    return re.findall(r"^\w.*? (exq_\w+)\(", unit.decode(), re.MULTILINE)


def _filled(text: str, kind: str) -> str:
    return text.replace("{type}", kind.lower()).replace("{Type}", kind)


def _instantiate(patterns: dict[str, str], templates: dict[str, Any], kind: str) -> Unit:
    """Writes a unit that exports each function as a call of its instantiation."""
    functions = {_filled(function, kind): _filled(call, kind) for function, call in patterns.items()}
    includes, definitions = [], []
    for function, call in functions.items():
        used = [templates[name] for name in re.findall(r"[\w:]+", call) if name in templates]
        launcher = templates[call.partition("<")[0]]
        includes += [f'#include "{template["header"]}"' for template in used]
        signature = f"EXQ_API int {function}(const ExqQueue* queue, const {launcher['arguments']}* args)"
        definitions.append(f"{signature} {{ return {call}(*queue, *args); }}")
    text = "\n".join([*includes, "using namespace exq;", *definitions, ""])
    return Unit(f"{next(iter(functions))}.cu", text.encode(), launcher.get("wgmma"))
