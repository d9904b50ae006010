"""A small project, an agent that is a program of its own, and the command line in this process."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from guardrail.cli.main import main

FILES = {
    ".gitignore": "__pycache__\n",
    "Makefile": "test:\n\tpython -m unittest\n",  # it starts far quicker than pytest
    "shop.py": "def total(prices):\n    return sum(prices)\n",
    "test_shop.py": (
        "import unittest\nimport shop\n\n\nclass Shop(unittest.TestCase):\n"
        "    def test_total(self):\n        self.assertEqual(shop.total([1, 2]), 3)\n"
    ),
}
# It gives the model its attempt's number, so that one scripted provider can serve them all.
AGENT = """
import json, os, subprocess, sys, urllib.request
messages = [{"role": "system", "content": "Attempt " + os.environ.get("GUARDRAIL_ATTEMPT", "0")}]
messages.append({"role": "user", "content": sys.argv[1] if sys.argv[1:] else "Add count."})
while True:
    body = json.dumps({"model": "gpt-5", "messages": messages}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
    reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
    messages.append(reply)
    if not reply.get("tool_calls"):
        print(reply["content"])
        break
    for call in reply["tool_calls"]:
        output = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output or "ok"})
"""


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@dataclass
class Shop:
    """A committed project with one test, which passes. It is the present folder."""

    path: Path
    capture: pytest.CaptureFixture

    GOOD = "echo 'def count(prices): return len(prices)' >> shop.py"
    BAD = "echo 'def count(prices): return len(prices)' > shop.py"

    @property
    def agent(self):
        return [sys.executable, "-S", "-c", AGENT]

    def shell(self, command):
        return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout

    def text(self, name="shop.py"):
        return (self.path / name).read_text()

    def outside(self, name, text):
        """Write a program or a policy beside the project."""
        path = self.path.parent / name
        path.write_text(text)
        path.chmod(0o755)
        return path

    def guardrail(self, *words):
        self.capture.readouterr()
        with pytest.raises(SystemExit) as end:
            main(list(map(str, words)))
        return Ran(end.value.code, *self.capture.readouterr())


@pytest.fixture
def shop(tmp_path, monkeypatch, capfd, small_python):
    project = Shop(tmp_path / "shop", capfd)
    project.path.mkdir()
    for name, text in FILES.items():
        (project.path / name).write_text(text)
    monkeypatch.chdir(project.path)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.com")
    project.shell("git init -qb main && git add -A && git commit -qm Start")
    return project
