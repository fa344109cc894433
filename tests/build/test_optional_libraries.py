"""The libraries of the manifest. All but the core are built only for the models that need them."""

import ctypes

import pytest
import torch

from hf_exq.build import cuda_build
from hf_exq.build.cache import SOURCES, read_sources
from hf_exq.build.cuda_build import CORE, library_path
from hf_exq.build.manifest import Manifest
from hf_exq.build.toolchain import BuildError
from hf_exq.cli import main
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.graph import Graph
from tests import emulator
from tests.build.compilers import content, steps, write_manifest
from tests.emulator import build

SCALE_AND_ADD_ONE = """
#include "common/launch.cuh"
static __global__ void kernel(ExqGate a) {
  if (int* out = static_cast<int*>(a.out); !threadIdx.x) *out = FACTOR * *out + 1;
}
EXQ_API int NAME(const ExqQueue* queue, const ExqGate* a) { return exq::launch<kernel>(*queue, {1, 32}, *a); }
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def folders(sources):
    write(sources, {f"{name}.cu": f"{name}\n" for name in ("common/launch", "delta/step", "lora/lora")})
    write_manifest(
        sources,
        ["common/launch.cu"],
        'run = { header = "run.cuh", arguments = "ExqGate" }\nFormats = { header = "formats.cuh" }',
        core='["first.cu", "second.cu", "lora/lora.cu"]',
        delta='["delta/step.cu"]',
        experts='[{ exq_one = "run<Formats, 1>", exq_two = "run<Formats, 2>" }]',
        floats='["lora/lora.cu"]',
    )


@pytest.mark.parametrize(
    ("library", "units"),
    [(CORE, {"first", "second", "lora/lora"}), ("delta", {"delta/step"}), ("floats", {"lora/lora"})],
)
def test_a_library_compiles_its_own_units_and_the_launcher(nvcc, folders, library, units):
    assert set(content(library_path("sm_80", library)).split()) == units | {"common/launch"}
    assert len(steps(nvcc)) == len(units) + 2


def test_a_table_of_instantiations_is_one_unit_with_their_headers(nvcc, folders):
    text = content(library_path("sm_80", "experts"))
    assert text.startswith('#include "run.cuh"\n#include "formats.cuh"\n') and len(steps(nvcc)) == 3
    assert "exq_two(const ExqQueue* queue, const ExqGate* args) { return run<Formats, 2>(*queue, *args); }" in text


def test_every_cu_file_is_in_a_library():
    real = read_sources(SOURCES)
    assert {name for name in real if name.endswith(".cu")} <= Manifest(real).unit_sources().keys()


def test_a_cache_built_ahead_of_time_has_every_library(nvcc, folders, capsys):
    assert main(["doctor", "--build", "sm_80"]) == 0
    nvcc.unlink()
    paths = [str(library_path("sm_80", name)) for name in (CORE, "delta", "experts", "floats")]
    assert capsys.readouterr().out.splitlines() == paths and len(set(paths)) == 4


def test_a_library_that_is_missing_without_a_compiler_is_named_with_both_remedies(nvcc, folders):
    library_path("sm_80"), library_path("sm_86", "delta")
    nvcc.unlink()
    with pytest.raises(BuildError, match="lacks the delta CUDA kernels for sm_80.*doctor --build sm_80.*needs nvcc"):
        library_path("sm_80", "delta")
    assert list(cuda_build.built_libraries()) == ["sm_80"]


def test_a_late_library_is_built_from_the_sources_that_the_core_had(nvcc, folders, sources):
    earlier = read_sources(sources)
    (sources / "delta/step.cu").write_text("upgraded\n")
    assert "delta/step" in content(library_path("sm_80", "delta", earlier))


def test_a_library_is_opened_by_its_first_call_and_adds_to_the_cores_graph(sources, monkeypatch):
    write(sources, {"common/launch.cu": (SOURCES / "common/launch.cu").read_text()})
    write_manifest(sources, ["common/launch.cu"], core="[]", delta='["delta/a.cu"]', experts='["experts/a.cu"]')
    for folder, factor in (("delta", 2), ("experts", 3)):
        unit = SCALE_AND_ADD_ONE.replace("NAME", f"exq_{folder}").replace("FACTOR", str(factor))
        write(sources, {f"{folder}/a.cu": unit})
        monkeypatch.setitem(abi.KERNELS, f"exq_{folder}", abi.Gate)
    opened = []

    def compile_library(name, _):
        opened.append(name)
        if name == CORE:
            return build.compiled(CORE)
        return build.kernel_library(name, [sources / name / "a.cu", SOURCES / "common/launch.cu"])

    emulator.require_compiler()
    kernels = emulator.EmulatedLibrary(compile_library, torch.device("cpu"), 1, 0)
    graph, out = Graph(kernels), torch.ones(1, dtype=torch.int32)
    assert opened == [CORE]
    for name in ("exq_delta", "exq_experts", "exq_delta"):
        graph.run(name, abi.Gate(out=out.data_ptr()))
    assert opened == [CORE, "delta", "experts"] and out.item() == 1
    graph.replay()
    assert out.item() == 2 * (3 * (2 * 1 + 1) + 1) + 1


def test_every_function_is_in_the_library_that_the_manifest_names():
    emulator.require_compiler()
    real = read_sources(SOURCES)
    homes = Manifest(real).function_homes()
    assert abi.KERNELS.keys() <= homes.keys()
    built = cuda_build.library_names(real, ["Q4_K"])  # One pattern makes the libraries of all of GGUF's types.
    homes = {name: home for name, home in homes.items() if home in built}
    assert [name for name, home in homes.items() if not hasattr(ctypes.CDLL(build.compiled(home)), name)] == []


def test_ggufs_types_are_built_only_when_they_are_named():
    real = read_sources(SOURCES)
    plain, one, every = (set(cuda_build.library_names(real, types)) for types in ([], ["q6_K"], ["all"]))
    assert one - plain == {name for name in every if name.startswith("q6_k")} and len(every - plain) == 11 * 5
    with pytest.raises(BuildError, match=r"No library is for 'Q4_K_M'. Name any of Q4_1, .*, or all"):
        cuda_build.library_names(real, ["Q4_K_M"])
