"""A private copy of 60,000 files, 55,000 of them ignored, beside `cp -a`.

A copy's time runs from asking for it until a first sandboxed command has ended. The first copy of a run also
writes the layer that the later ones share. Give another number of files as an argument.
"""

import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from snapshots import in_scratch, make_tree

from guardrail.workspace import Sandbox, open_workspace, sandbox

ROUNDS = 5


def measure(count: int, scratch: Path) -> dict[str, list[float]]:
    root = scratch / "project"
    rng = random.Random(0)
    files = make_tree(root, count // 12, rng)
    make_tree(root / "node_modules", count - len(files), rng)
    script = (
        "git init -q && git add package* && git -c user.name=a -c user.email=a@example.invalid commit -qm a"
    )
    subprocess.run(f"{script} && git gc -q", shell=True, cwd=root, check=True)
    times: dict[str, list[float]] = {"cp -a": [], "first copy": [], "later copy": [], "frozen copy": []}
    for number in range(ROUNDS):
        os.sync()
        began = time.perf_counter()
        subprocess.run(["cp", "-a", root, scratch / f"copy{number}"], check=True)
        times["cp -a"].append(time.perf_counter() - began)
        os.sync()
        workspace = open_workspace(root, "benchmark")
        for name in list(times)[1:]:
            files[0].write_text(f"{name} {number}")
            id = workspace.snapshot()
            began = time.perf_counter()
            with workspace.private_copy(id, Sandbox(), frozen=name == "frozen copy") as copy:
                ran = copy.run(f"cat {files[0].relative_to(root)}; test -d node_modules/package0", 60)
                times[name].append(time.perf_counter() - began)
            assert ran == (0, f"{name} {number}")
        workspace.close()
    return times


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 60_000
    print(f"{count:,} files, confined by: {sandbox.method()}")
    medians = {name: statistics.median(each) for name, each in in_scratch(measure, count).items()}
    for name, seconds in medians.items():
        target = " (target: under 0.1)" if name in ("first copy", "later copy") else ""
        print(f"{name}: {seconds:.3f} s, ratio {seconds / medians['cp -a']:.3f}{target}")


if __name__ == "__main__":
    main()
