"""A scripted agent, a second writer, checks, rollbacks, forks and kills, mixed at random.

Every write has bytes of its own. In the end each must be on disk or in a save, unless a writer replaced it.
"""

import itertools
import os
import random
import signal
import sys
from pathlib import Path

import pytest
from scripts import TASK, bash, guard_with, rule
from workspace.folders import in_child, kept, put, saved, through_shell, whole

from guardrail.testing import ScriptedModel
from guardrail.workspace import Ran
from guardrail.workspace.undo import list_saves, undo

FILES = ["app", "notes", "src/a", "src/deep/b", "tests/test_a", ".env", "build/out"]
# The guard's calls to the system and to SQLite, before which the second writer or a kill may come.
CALLS = {"execute", "fsync", "listdir", "mkdir", "pread", "write"}


class Writers:
    """All who write in one run. They keep their ledger in a file, which outlives a kill."""

    def __init__(self, root, seed):
        self.root, self.seed, self.rng = root, seed, random.Random(seed)
        self.ledger = os.open(root.parent / "ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.log = os.open(root / "server.out", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.numbers = itertools.count()

    def new_text(self, who):
        text = f"{who}-{self.seed}-{next(self.numbers)}\n"
        os.write(self.ledger, f"wrote {text}".encode())
        return text

    def write(self, who):
        file = self.root / self.rng.choice(FILES)
        if file.exists():
            os.write(self.ledger, f"replaced {file.read_text()}".encode())
        if self.rng.random() < 0.15:
            file.unlink(missing_ok=True)
        else:
            put(file.parent, {file.name: self.new_text(who)})

    def second_writer(self):
        self.write("person")
        os.write(self.log, self.new_text("server").encode())

    def check(self, command, where, timeout):
        if Path(getattr(where, "path", where)) == self.root:
            self.second_writer()
        return Ran(int(self.rng.random() < 0.7), "")

    def agent(self, messages, where):
        folder = Path(getattr(where, "path", where))
        for _ in range(self.rng.randrange(3)):
            if folder == self.root:
                self.write("agent")
            else:  # a parallel branch that loses is thrown away, so its writes are not in the ledger
                put(folder, {self.rng.choice(FILES): f"branch-{next(self.numbers)}\n"})
        model = ScriptedModel(lambda _: bash(f"edit {next(self.numbers)}"))
        return model.step(messages, lambda name, arguments: "ok")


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
        return rng.choice([{"rollback": {"to": rng.choice(["good", "good", "start", 1])}}, {"fork": fork}])

    def interfere(frame, event, function):
        if (
            event == "c_call"
            and function.__name__ in CALLS
            and "/guardrail/workspace/" in frame.f_code.co_filename
        ):
            if rng.random() < kill_chance:
                os.kill(os.getpid(), signal.SIGKILL)
            if rng.random() < 0.02:
                writers.second_writer()

    kill_chance = rng.choice([0, 0.003, 0.01])
    rules = [rule({"step": step}, action()) for step in (2, 5, 8)]
    guard = guard_with(*rules, check="test", budget={"extra_steps": 100})
    sys.setprofile(interfere)
    guard.run(writers.agent, [TASK], workspace=where, check_runner=writers.check, max_steps=11)


@pytest.mark.parametrize(("remote", "seed"), [*((False, seed) for seed in range(6)), (True, 6)])
def test_every_byte_is_on_disk_or_in_a_save(remote, seed, root, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    put(root, {".gitignore": ".env\nbuild/\n"})
    where, rng = through_shell(root) if remote else root, random.Random(seed)
    for number in range(2 if remote else 4):
        code = in_child(lambda number=number: one_run(root, where, f"{seed}.{number}"))
        assert code in (0, -signal.SIGKILL)
        saves, faults = list_saves()
        assert faults == []
        if saves and rng.random() < 0.5:
            undo(saves[0], where)

        found = [content for _, content in whole(root).values() if content]
        found += [content for file in kept()["saves"] for content in saved(file.stem).values()]
        lines = {line for content in found for line in content.decode().split()}
        ledger = [line.split() for line in (tmp_path / "ledger").read_text().splitlines()]
        written = {text for verb, text in ledger if verb == "wrote"}
        assert written - lines - {text for verb, text in ledger if verb == "replaced"} == set()
    assert written
