import os
import secrets
import subprocess
from dataclasses import replace

import pytest

from guardrail import Policy
from guardrail.attempts import Attempt, Context
from guardrail.guard import verifiers_for
from guardrail.util.log import RunLog
from guardrail.verdicts import running
from guardrail.verdicts.check import Tests
from guardrail.workspace import RunFiles

OFFLINE = {"GOPROXY": "off", "GOTOOLCHAIN": "local", "CARGO_NET_OFFLINE": "true"}


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            path.unlink()
        else:
            path.write_text(text)


class Project:
    """A folder under a real workspace, and the tests' verifier for one request in it."""

    def __init__(self, folder, check, runs, where=None, runner=None, when="regression", **policy):
        self.folder = folder
        self.runs = runs  # the test files that each run of the check was given
        rules = [{"when": {when: when != "check_passes"}, "do": "nudge"}]
        self.files = RunFiles(where or folder)
        self.files.attach("test", snapshots=True, own=())
        policy = Policy.load({"check": check, "rules": rules, "check_sandbox": True, **policy})
        self.context = Context(policy, self.files, RunLog(), None, check_runner=runner)
        self.tests = Tests(self.context, "tests", check)
        self.start = Attempt(files=self.files, snapshot=self.files.workspace.snapshot())

    def begin(self):
        """Test the start, as happens while an agent works."""
        self.tests.begin(self.start)
        self.tests._start.wait(self.tests._project(self.start))
        return self

    def edited(self, files, task=""):
        write(self.folder, files)
        snapshot = self.files.workspace.snapshot()
        return replace(self.start, snapshot=snapshot, environment=secrets.token_hex(4), task=task)

    def after(self, files, task=""):
        return self.tests(self.edited(files, task), self.start)

    def verdict(self, files):
        """That of all the policy's checks, with its linters."""
        return verifiers_for(self.context).verify_all(self.edited(files), self.start).verdict

    def close(self):
        self.tests.close()
        self.files.release(keep=False)


@pytest.fixture(scope="session")
def go_cache(tmp_path_factory):
    """A user's build cache. Without one, each check compiles and vets Go's own library first."""
    folder = tmp_path_factory.mktemp("go")
    test = 'package warm\nimport "testing"\nfunc TestWarm(t *testing.T) {}\n'
    write(folder, {"go.mod": "module warm\n", "warm_test.go": test})
    variables = {**os.environ, **OFFLINE, "GOCACHE": str(folder / "cache")}
    subprocess.run("go test; go vet", shell=True, cwd=folder, env=variables, capture_output=True, check=True)
    return folder / "cache"


@pytest.fixture
def project(request, tmp_path, monkeypatch, small_python):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    runs = []
    run_steps = running.run_steps

    def counted(place, steps, files, seconds_left):
        runs.append(list(files))
        return run_steps(place, steps, files, seconds_left)

    monkeypatch.setattr(running, "run_steps", counted)
    opened = []

    def make(files, check, **options):
        """A new request in the same folder ends the last."""
        if opened:
            opened.pop().close()
        if "go.mod" in files:
            monkeypatch.setenv("GOCACHE", str(request.getfixturevalue("go_cache")))
        write(tmp_path / "work", files)
        opened.append(Project(tmp_path / "work", check, runs, **options))
        return opened[-1]

    yield make
    for each in opened:
        each.close()
