import importlib.metadata
import subprocess
import sys
from pathlib import Path

HELP = """
import contextlib, sys
from hf_exq.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
with contextlib.suppress(SystemExit):
    main(["--version"])
sys.exit(sorted({"torch", "transformers", "peft"} & sys.modules.keys()) or 0)
"""


def run(script):
    return subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_help_and_the_version_import_nothing_slow():
    done = run(HELP)
    assert (done.returncode, done.stderr) == (0, "")
    assert "usage: hf-exq quantize" in done.stdout
    assert done.stdout.endswith(f"\nhf-exq {importlib.metadata.version('hf-exq')}\n")


def test_doctor_reports_a_torch_that_does_not_import():
    done = run("import sys; sys.modules['torch'] = None; from hf_exq.cli import main; sys.exit(main(['doctor']))")
    assert (done.returncode, done.stderr) == (1, "")
    assert "\nCompiler " in done.stdout and "torch does not import" in done.stdout


def test_only_a_first_import_is_hidden_from_the_garbage_collector():
    script = """
import gc, sys
from hf_exq.cli.imports import uncollected
for _ in range(2):
    gc.unfreeze()
    with uncollected():
        print(gc.isenabled(), end=" ")
        sys.modules["torch"] = sys
    print(gc.isenabled(), gc.get_freeze_count() > 0)
"""
    assert run(script).stdout == "False True True\nTrue True False\n"
