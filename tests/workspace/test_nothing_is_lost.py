"""A scripted agent, a second writer, commits, checks, rollbacks, forks and kills, mixed at random.

Every write has bytes of its own. In the end each must be on disk or in a save, unless a writer replaced it.
Each commit must be on a branch or come back from a save, and a person's must never leave its branch.
"""

import itertools
import os
import random
import signal
import sys
from pathlib import Path

import pytest
from scripts import TASK, bash, guard_with, rule
from workspace.folders import git, in_child, kept, put, repository, saved, sh, texts, through_shell

from guardrail.testing import ScriptedModel
from guardrail.workspace import Ran
from guardrail.workspace.saves import undo
from guardrail.workspace.sweep import list_saves

FILES = ["app", "notes", "src/a", "src/deep/b", "tests/test_a", ".env", "build/out"]
# The guard's calls to the system and to SQLite, before which the second writer or a kill may come.
CALLS = {"execute", "fsync", "listdir", "mkdir", "pread", "write"}
# A script of the guard's may outlive it by a moment, and hold the lock.
WAIT_FOR_GIT = "while [ -e .git/index.lock ]; do sleep 0.01; done"


class Writers:
    """All who write in one run. They keep their ledger in a file, which outlives a kill."""

    def __init__(self, root, seed):
        self.root = root
        self.seed = seed
        self.rng = random.Random(seed)
        self.ledger = os.open(root.parent / "ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.log = os.open(root / "server.out", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.numbers = itertools.count()
        self.run = None

    def note(self, verb, text):
        os.write(self.ledger, f"{verb} {text.strip()}\n".encode())

    def new_text(self, who):
        text = f"{who}-{self.seed}-{next(self.numbers)}\n"
        self.note("wrote", text)
        return text

    def write(self, who):
        file = self.root / self.rng.choice(FILES)
        if file.exists():
            self.note("replaced", file.read_text())
        if self.rng.random() < 0.15:
            file.unlink(missing_ok=True)
        else:
            put(file.parent, {file.name: self.new_text(who)})

    def commit(self, who, folder):
        name = f"{who}-{self.seed}-{next(self.numbers)}"
        branch = f"git checkout -qb {name}; " if who == "agent" and self.rng.random() < 0.4 else ""
        command = f"{branch}git add -A -- :!server.out :!diary; git commit -q --allow-empty -m {name}"
        commit = sh(folder, f"{command}; git rev-parse HEAD")
        if folder == self.root:
            self.note(f"{who}-committed", commit)
        return command

    def second_writer(self):
        self.write("person")
        os.write(self.log, self.new_text("server").encode())

    def person_while_the_model_thinks(self):
        """The guard knows that this is not the agent's, so it must stay where it is."""
        text = self.new_text("person")
        put(self.root, {f"diary/{text.strip()}": text})
        self.note("stays", text)
        if self.rng.random() < 0.1:
            self.commit("person", self.root)

    def check(self, command, where, timeout):
        return Ran(int(self.rng.random() < 0.7), "")

    def agent(self, messages, where):
        folder = Path(getattr(where, "path", where))
        if folder == self.root and self.rng.random() < 0.5:
            self.person_while_the_model_thinks()
        self.run.before_calls()
        for _ in range(self.rng.randrange(3)):
            if folder == self.root:
                self.write("agent")
            else:  # a parallel branch that loses is thrown away, so its writes are not in the ledger
                put(folder, {self.rng.choice(FILES): f"branch-{next(self.numbers)}\n"})
        command = self.commit("agent", folder) if self.rng.random() < 0.3 else f"edit {next(self.numbers)}"
        return ScriptedModel(lambda _: bash(command)).step(messages, lambda name, arguments: "ok")


def one_run(root, where, seed):
    writers = Writers(root, seed)
    rng = random.Random(f"{seed} policy")

    def action():
        fork = {
            "branches": 2,
            "steps": 1,
            "from": rng.choice(["start", "here"]),
            "parallel": rng.random() < 0.3,
        }
        return rng.choice([{"rollback": {"to": rng.choice(["good", "start", 1])}}, "retry", {"fork": fork}])

    def interfere(frame, event, function):
        ours = event == "c_call" and "/guardrail/workspace/" in frame.f_code.co_filename
        if ours and function.__name__ in CALLS:
            if rng.random() < kill_chance:
                os.kill(os.getpid(), signal.SIGKILL)
            if rng.random() < 0.002:
                writers.second_writer()

    kill_chance = rng.choice([0, 0.001, 0.003])
    rules = [rule({"step": step}, action()) for step in (2, 5, 8)]
    guard = guard_with(*rules, check="test", budget={"extra_steps": 100})
    sys.setprofile(interfere)
    writers.run = guard.watch(where, check_runner=writers.check)
    writers.run.drive(writers.agent, [TASK], max_steps=11)


@pytest.mark.parametrize(("remote", "seed"), [*((False, seed) for seed in range(2)), (True, 6)])
def test_every_byte_and_commit_is_in_place_or_in_a_save(remote, seed, root, tmp_path, monkeypatch):
    def noted(wanted):
        ledger = [line.split() for line in (tmp_path / "ledger").read_text().splitlines()]
        return {text for verb, text in ledger if verb == wanted}

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    repository(root, {".gitignore": ".env\nbuild/\n"})
    where = through_shell(root) if remote else root
    rng = random.Random(seed)
    for number in range(1 if remote else 3):
        code = in_child(lambda number=number: one_run(root, where, f"{seed}.{number}"))
        assert code in (0, -signal.SIGKILL)
        sh(root, WAIT_FOR_GIT)
        saves, faults = list_saves()
        assert faults == []
        if saves and rng.random() < 0.5:
            undo(saves[0], where)

        in_place = {line for text in texts(root).values() for line in text.split()}
        in_saves = {data.decode() for file in kept()["saves"] for data in saved(file.stem).values()}
        in_saves = {line for text in in_saves for line in text.split()}
        assert noted("wrote") - noted("replaced") - in_place - in_saves == set()
        assert noted("stays") - in_place == set()
        assert noted("person-committed") - set(git(root, "rev-list", "--branches").split()) == set()

    sh(root, "git reflog expire --expire=now --all; git gc -q --prune=now; git fsck")
    for save in list_saves()[0]:
        with save.contents() as contents:
            for _, _, pack in save.git.values():
                (tmp_path / "pack").write_bytes(contents(pack))
                sh(root, "git unpack-objects -q < ../pack")
    for commit in noted("agent-committed"):
        git(root, "rev-list", "--objects", commit)
    assert noted("wrote")
