"""Snapshot and restore with one file changed, beside plain shadow Git; and the disk that a run takes.

Files are 1 KB, twenty to a folder. Git's snapshot is `add -A` and `write-tree`, and its restore is
`read-tree --reset -u`. The figures in docs/measurements.md were taken on tmpfs, with TMPDIR=/dev/shm.
"""

import os
import random
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import structlog

from guardrail import Guard, WorkspaceError
from guardrail.workspace import open_workspace
from guardrail.workspace.effects import ANYTHING

T = TypeVar("T")
ROUNDS = 20
SIZES = 6_000, 60_000


def source(rng: random.Random) -> str:
    return "".join(f"value_{rng.getrandbits(32):x} = {rng.random()}\n" for _ in range(25))


def make_tree(root: Path, count: int, rng: random.Random) -> list[Path]:
    """Files of 1 KB, twenty to a folder."""
    files = [root / f"package{n // 400}" / f"module{n // 20 % 20}" / f"file{n % 20}.py" for n in range(count)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source(rng))
    return files


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def measure(count: int, scratch: Path) -> dict[str, float]:
    """Mean seconds for each act. The tools take turns on one tree."""
    rng, root, times = random.Random(0), scratch / "project", defaultdict(list)
    files = make_tree(root, count, rng)
    os.sync()
    time.sleep(2)  # both tools read files again while their timestamps are fresh

    def timed(name: str, act: Callable[..., T], *arguments: object) -> T:
        began = time.perf_counter()
        result = act(*arguments)
        times[name].append(time.perf_counter() - began)
        return result

    def git(*arguments: str) -> str:
        command = ["git", f"--git-dir={scratch}/shadow", f"--work-tree={root}", *arguments]
        return subprocess.check_output(command, cwd=root, text=True).strip()

    def git_snapshot() -> str:
        git("add", "-A")
        return git("write-tree")

    git("init", "-q")
    git_start = timed("git first", git_snapshot)
    workspace = timed("first", open_workspace, root, "benchmark")
    start = workspace.snapshot()
    os.sync()
    tools = {
        "git ": (git_snapshot, lambda: git("read-tree", "--reset", "-u", git_start)),
        "": (workspace.snapshot, lambda: workspace.restore(start, "benchmark")),
    }
    for file in rng.sample(files, ROUNDS):
        original = file.read_text()
        for prefix, (snapshot, restore) in tools.items():
            file.write_text(source(rng))
            timed(f"{prefix}snapshot", snapshot)
            timed(f"{prefix}restore", restore)
            assert file.read_text() == original
    workspace.close()
    return {name: statistics.mean(values) for name, values in times.items()}


def in_a_repository(scratch: Path) -> None:
    """What it costs to follow Git's state: in a step that leaves it alone, and in one that commits."""
    rng = random.Random(0)
    times = defaultdict(list)
    user = "-c user.name=benchmark -c user.email=benchmark@example.invalid"
    for name in ("plain", "repository", "commit"):
        root = scratch / name
        files = make_tree(root, SIZES[0], rng)
        if name != "plain":
            subprocess.run(
                f"git init -q; git add -A; git {user} commit -qm start", shell=True, cwd=root, check=True
            )
        time.sleep(0.1)
        workspace = open_workspace(root, name)
        for file in rng.sample(files, ROUNDS):
            file.write_text(source(rng))
            if name == "commit":
                subprocess.run(f"git {user} commit -qam step", shell=True, cwd=root, check=True)
            began = time.perf_counter()
            workspace.snapshot(ANYTHING)
            times[name].append(time.perf_counter() - began)
        workspace.close()
    for name in ("repository", "commit"):
        ratio = statistics.median(times[name]) / statistics.median(times["plain"])
        print(f"{SIZES[0]:,} files, a snapshot with a {name}: {ratio:.2f} times one with no repository")


def growth(scratch: Path) -> None:
    rng, runs = random.Random(0), scratch / "state" / "runs"
    files = make_tree(scratch / "project", 1000, rng)
    workspace = open_workspace(scratch / "project", "benchmark")
    at_start = size(runs)
    for _ in range(200):
        workspace.snapshot()
    idle = size(runs) - at_start
    changed = 0
    for file in rng.sample(files, 200):
        changed += file.write_text(source(rng))
        workspace.snapshot()
    print(f"disk: 200 steps with no change add {idle} bytes (target: 0)")
    print(
        f"disk: 200 steps that change a file add {(size(runs) - at_start) / changed:.2f} of the changed bytes"
    )
    workspace.close()


def watching_only(scratch: Path) -> None:
    make_tree(scratch / "project", 100, random.Random(0))
    with Guard({"rules": [{"when": {"step": 1}, "do": {"nudge": "Go on."}}]}).watch(
        scratch / "project"
    ) as run:
        run.step([{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Done."}], final=False)
        print(f"disk: a policy with no rollback or fork keeps {size(scratch / 'state')} bytes (target: 0)")


def refusal(scratch: Path) -> None:
    for n in range(250_000):
        (folder := scratch / "project" / str(n // 100)).mkdir(parents=True, exist_ok=True)
        (folder / str(n)).touch()
    began = time.perf_counter()
    try:
        open_workspace(scratch / "project", "benchmark")
    except WorkspaceError:
        print(f"a tree past the limit is refused in {time.perf_counter() - began:.1f} s (target: seconds)")
    else:
        raise SystemExit("a tree past the limit was accepted")


def in_scratch(act: Callable[..., T], *arguments: object) -> T:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GUARDRAIL_HOME"] = f"{folder}/state"
        return act(*arguments, Path(folder))


def main() -> None:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    results = {}
    for count in SIZES:
        took = results[count] = in_scratch(measure, count)
        for act in ("snapshot", "restore", "first"):
            ours, git = took[act], took[f"git {act}"]
            times = f"{ours * 1e3:.1f} ms, Git {git * 1e3:.1f} ms"
            print(f"{count:,} files, {act}: {times}, ratio {ours / git:.2f}")
    for act in ("snapshot", "restore"):
        ratio = results[SIZES[1]][act] / results[SIZES[0]][act]
        print(f"ten times the files, {act}: {ratio:.1f} times as long (target: at most 15)")
    in_scratch(in_a_repository)
    in_scratch(growth)
    in_scratch(watching_only)
    in_scratch(refusal)


if __name__ == "__main__":
    main()
