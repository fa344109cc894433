"""Imports run one way. This reads every import statement, those inside functions too."""

import ast
import graphlib
import importlib.util
import os
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# The parts of hf_exq, from the lowest to the highest. Each may import only those before it.
LAYERS = (
    "log", "upstream", "patching", "disk", "corpus", "formats", "build", "ops", "quantize", "config", "nn",
    "engine", "training", "capture", "scheduler", "parallel", "loading", "calibration", "placement", "saving", "plugin",
    "merging", "patches", "__init__", "serve", "cli", "__main__",
)  # fmt: skip
MODULES = sorted(
    Path(folder, name).relative_to(ROOT)
    for folder, _, names in os.walk(ROOT / "hf_exq", followlinks=True)
    for name in names
    if name.endswith(".py")
)


def imported_names(module, source):
    """Dotted and absolute: `from a import b` gives "a.b"."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(module.parent.parts))
            yield from (f"{base}.{alias.name}" for alias in node.names)


def module_named(name):
    """The parts of the path of the module that holds a dotted name. A package's own module ends in "__init__"."""
    parts = name.split(".")
    while not ((path := ROOT.joinpath(*parts)).is_dir() or path.with_suffix(".py").is_file()):
        parts.pop()
    return (*parts, "__init__") if path.is_dir() else tuple(parts)


def sibling_imports(module, source):
    """For each import, the two files or folders with a common parent that it connects."""
    own = module.with_suffix("").parts
    for name in imported_names(module, source):
        if name.split(".")[0] == "hf_exq" and (other := module_named(name)) != own:
            depth = next(at for at, pair in enumerate(zip(own, other, strict=False), 1) if pair[0] != pair[1])
            yield own[:depth], other[:depth]


def upward_imports(edges):
    return {(own, other) for own, other in edges if len(own) == 2 and LAYERS.index(other[1]) > LAYERS.index(own[1])}


@pytest.fixture(scope="module")
def edges():
    assert any("patches" in module.parts for module in MODULES)
    return {edge for module in MODULES for edge in sibling_imports(module, (ROOT / module).read_bytes())}


def test_imports_run_down_the_layers(edges):
    assert upward_imports(edges) == set()


def test_no_files_or_folders_import_each_other(edges):
    sorter = graphlib.TopologicalSorter()
    for own, other in edges:
        sorter.add(own, other)
    assert len(list(sorter.static_order())) > len(LAYERS)  # It raises for a cycle, and names it.


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("ops/rowwise.py", "import hf_exq.nn.linear"),
        ("ops/rowwise.py", "def late():\n    from ..nn import linear"),
        ("formats/__init__.py", "from hf_exq import ops"),
        ("nn/linear.py", "from hf_exq import ExqConfig"),
    ],
)
def test_each_spelling_of_a_wrong_import_is_caught(module, source):
    assert upward_imports(sibling_imports(Path("hf_exq", module), source))


def test_private_names_of_upstream_are_read_in_one_file():
    def mentioned(module):
        nodes = list(ast.walk(ast.parse((ROOT / module).read_bytes())))
        strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        return strings | {node.attr for node in nodes if isinstance(node, ast.Attribute)}

    own = Path("hf_exq/upstream.py")
    private = {name for name in mentioned(own) if name.startswith("_")}
    assert "_hf_hook" in private
    others = [module for module in MODULES if module != own and "patches" not in module.parts]
    assert {str(module): names for module in others if (names := mentioned(module) & private)} == {}


def test_each_folder_states_its_job():
    packages = [module for module in MODULES if module.name == "__init__.py"]
    assert {module.parent for module in MODULES} == {package.parent for package in packages}
    assert [package for package in packages if not ast.get_docstring(ast.parse((ROOT / package).read_bytes()))] == []


def test_other_imports_are_declared_dependencies():
    """Also keeps out `patches` and `tests`, which import from a checkout but not from a wheel."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["serve"]
    known = {
        "hf_exq",
        "PIL",  # pillow
        *sys.stdlib_module_names,
        *(re.match(r"[\w-]+", line)[0].replace("-", "_") for line in requirements),
    }
    names = {(str(module), name) for module in MODULES for name in imported_names(module, (ROOT / module).read_bytes())}
    assert {(module, name) for module, name in names if name.split(".")[0] not in known} == set()
