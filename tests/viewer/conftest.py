import subprocess

import pytest

from guardrail.cli.main import main


@pytest.fixture
def cli(capsys, monkeypatch):
    """The command line in this process, which saves a second for each call."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr("structlog.configure", lambda **_: None)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    return run
