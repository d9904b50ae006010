import os
import sys
from pathlib import Path

import pytest

from guardrail import Policy
from guardrail.util.log import RunLog
from guardrail.verdicts.check import Checker
from guardrail.workspace.run_files import RunFiles


class Project:
    """A folder under a real workspace and checker. `runs` counts the runs of its check."""

    def __init__(self, folder, files, check, where=None, **policy):
        self.folder, self.runs = folder, 0
        self.write(files)
        rules = [{"when": {"regression": True}, "do": "nudge"}]
        self.files = RunFiles(where or folder)
        self.checker = Checker(Policy.load({"check": check, "rules": rules, **policy}), self.files, RunLog())
        self.checker.prepare()
        self.files.attach("test", snapshots=True, own=())
        self.start = self.files.workspace.snapshot()
        run = self.files.workspace.run

        def counted(command, timeout):
            self.runs += 1
            return run(command, timeout)

        self.files.workspace.run = counted

    def write(self, files):
        for name, text in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)

    def after(self, files):
        self.write(files)
        return self.checker.result(self.files.workspace.snapshot(), self.start)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name, value in {"GOPROXY": "off", "GOTOOLCHAIN": "local", "CARGO_NET_OFFLINE": "true"}.items():
        monkeypatch.setenv(name, value)
    opened = []

    def make(files, check, **options):
        opened.append(Project(tmp_path / "work", files, check, **options))
        return opened[-1]

    yield make
    for each in opened:
        each.files.release(keep=False)
