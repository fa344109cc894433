"""Control groups' limits, from files as Linux writes them."""

import sys

import pytest

from hf_exq.ops.launch import container

V1, V2 = "4:memory:/pod/box\n3:cpu,cpuacct:/pod/box\n", "0::/pod/box\n"


@pytest.fixture
def groups(tmp_path, monkeypatch):
    def write(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(container, "GROUPS", tmp_path)
    monkeypatch.setattr(container, "OWN_GROUPS", tmp_path / "own")
    return write


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        (V2, {"pod/box/cpu.max": "max 100000\n"}, sys.maxsize),
        (V2, {"pod/box/cpu.max": "800000 100000\n", "pod/cpu.max": "300000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "25000 100000\n"}, 1),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 2),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, sys.maxsize),
    ],
)
def test_the_tightest_quota_counts(groups, own, files, cores):
    groups(own, files)
    assert container.core_quota.__wrapped__() == cores


def test_cached_files_count_as_free_memory(groups):
    statistics = "anon 500\nactive_file 100\ninactive_file 200\n"
    groups(V2, {"pod/memory.max": "1000\n", "pod/memory.current": "800\n", "pod/memory.stat": statistics})
    assert container.free_bytes() == 500
