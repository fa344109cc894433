import pytest

from hf_exq.build import toolchain
from hf_exq.build.cuda_build import library_path
from tests.build.compilers import write_nvcc


@pytest.mark.parametrize(
    ("release", "driver", "target", "expected"),
    [
        ("12.0", (12, 8), "sm_90", ["nvcc 12.0 serializes wgmma", "nvcc 12.0 cannot overlap"]),
        ("12.0", (12, 8), "compute_90", ["nvcc 12.0 cannot overlap"]),
        ("12.1", (12, 8), "sm_90", ["nvcc 12.1 cannot overlap"]),
        ("12.8", (12, 2), "sm_90", ["a driver for CUDA 12.2 cannot overlap"]),
        ("12.3", (12, 3), "sm_90", []),
        ("12.0", (12, 0), "sm_86", []),
    ],
)
def test_what_an_old_compiler_or_driver_costs_is_said_once(
    nvcc, monkeypatch, caplog, release, driver, target, expected
):
    write_nvcc(nvcc, release)
    monkeypatch.setattr(toolchain, "driver_release", lambda: driver)
    assert library_path(target) == library_path(target)
    for message, start in zip(caplog.messages, expected, strict=True):
        assert message.startswith(f"hf-exq: {start}") and message.endswith("12.3 or later.")
