import pytest

from hf_exq.cli import main


@pytest.fixture
def command(capsys):
    """Runs `hf-exq`, checks its status, and gives what it alone printed."""

    def command(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return command
