"""Every benchmark runs at a tiny size, and prints the table that the docs show. No test looks at a time."""

import asyncio
import re

import pytest

from benchmarks import serving
from benchmarks.__main__ import BENCHMARKS, main, parse
from benchmarks.chart import published
from benchmarks.timing import HAS_GPU

PUBLISHED = published()
COMMANDS = [command for command in PUBLISHED if "--model" not in command]  # That option would download a model.
NEED_A_SERVER = ("serve", "serve-adapters", "serve-latency", "soak")
# Other pages have these tables, or none has them yet.
OTHER_ROWS = {"perplexity": 6, "kv-quality": 2, "nf4-adapter": 3, "merging": 6, "calibration": 8}
OTHER_ROWS |= {"grpo": 2, "grpo-reward": 4, "resuming": 6, "loss-curve": 4, "agents": 5}
FIGURE = re.compile(r"(-?[\d,]+(\.\d+)?(e-\d+)?%?)?")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmarks")


@pytest.fixture(scope="module")
def client(folder):
    _, options = parse(["serve", "--tiny"], folder)
    with serving.server(options, adapters=serving.ADAPTERS) as client:
        yield client


@pytest.fixture
def run(folder, capsys):
    """Returns a function that runs a benchmark, and gives its header, its rows and the names of the skipped peers."""

    def run(*arguments):
        status = main([*arguments, "--tiny", "--folder", str(folder)])
        out, err = capsys.readouterr()
        assert status == 0, err
        header, rule, *rows = (
            [cell.strip() for cell in line[1:-1].split("|")] for line in out.splitlines() if line.startswith("|")
        )
        assert rule == ["---"] * len(header)
        for row in rows:
            assert len(row) == len(header)
            assert all(FIGURE.fullmatch(cell) or (cell == "nan" and not HAS_GPU) for cell in row[1:]), row
        return header, rows, re.findall(r"^Skipped (\S+):", err, re.MULTILINE)

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_a_benchmark_prints_the_table_in_the_docs(command, run, request):
    arguments = command.partition(" --text")[0].split()
    if arguments[0] in NEED_A_SERVER:
        arguments += ["--port", str(request.getfixturevalue("client").port)]
    header, rows, skipped = run(*arguments)
    shown_header, *shown = PUBLISHED[command]
    # vLLM's and Unsloth's columns come from other scripts, and the compiled column may not have been published.
    expected = [name for name in shown_header if "vLLM" not in name and "Unsloth" not in name]
    assert header in (expected, [*expected, "transformers, compiled"])
    if command == "llama-cpp" and skipped:
        shown = []
    assert [row[0] for row in rows] == [row[0] for row in shown if not any(peer in row[0] for peer in skipped)]


@pytest.mark.parametrize("name", OTHER_ROWS)
def test_another_benchmark_prints_its_rows(name, run):
    _, rows, skipped = run(name)
    assert len(rows) + sum(3 if peer == "llama.cpp" else 1 for peer in skipped) == OTHER_ROWS[name]


def test_no_benchmark_is_left_out():
    assert {command.split()[0] for command in COMMANDS} | {*OTHER_ROWS, "files"} == set(BENCHMARKS)


def test_a_checkpoint_is_written_once(run, tmp_path, capsys):
    assert main(["files", "--tiny", "--checkpoint", str(tmp_path)]) == 0
    assert f"| Checkpoint | {tmp_path} |" in capsys.readouterr().out
    weights = (tmp_path / "model.safetensors").read_bytes()
    assert len(run("generate", "--rows", "1", "--checkpoint", str(tmp_path))[1]) == 3
    assert (tmp_path / "model.safetensors").read_bytes() == weights


def test_a_failure_is_reported_and_the_next_benchmark_runs(capsys):
    assert main(["captured", "cpu-matmul", "--tiny", "--shapes", "no-such-shape"]) == 1
    out, err = capsys.readouterr()
    assert "There is no shape 'no-such-shape'" in err and err.endswith("Failed: captured\n")
    assert "| Dense, bf16 |" in out


@pytest.mark.slow
def test_a_refused_request_is_an_error(client):
    with pytest.raises(RuntimeError, match="/v1/completions failed"):
        asyncio.run(client.complete([8], 1, model="no-such-adapter"))
