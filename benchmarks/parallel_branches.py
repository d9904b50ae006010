"""Three parallel branches beside one, on a scripted model that takes a second a step."""

import itertools
import random
import time
from pathlib import Path
from typing import Any

import structlog
from snapshots import in_scratch, make_tree

from guardrail import Guard
from guardrail.testing import Reply, ScriptedModel, call

STEPS = 5


def fork_seconds(files: int, branches: int, scratch: Path) -> float:
    """From the step that forks to the end of the run: copies, steps, selection and clearing up."""
    make_tree(scratch / "project", files, random.Random(0))
    numbers, began = itertools.count(), []

    def step(messages: list[Any], workspace: Path) -> list[Any]:
        time.sleep(1)
        number = next(numbers)
        Path(workspace, f"attempt{number}.py").write_text(str(number))
        reply = Reply("", [call("bash", command=f"echo {number} > attempt{number}.py")])
        began.append(time.perf_counter())
        return ScriptedModel([reply]).step(messages[:1], lambda name, arguments: "")

    fork = {"branches": branches, "from": "here", "steps": STEPS, "parallel": branches > 1}
    guard = Guard({"on_error": "raise", "rules": [{"when": {"step": 1}, "do": {"fork": fork}}]})
    task = [{"role": "user", "content": "Write the file."}]
    run = guard.run(step, task, workspace=scratch / "project", max_steps=1 + branches * STEPS)
    assert (run.steps, [each.action for each in run.interventions]) == (1 + branches * STEPS, ["fork"])
    return time.perf_counter() - began[0]


def main() -> None:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    for files in (100, 1_000, 10_000):
        one, three = (in_scratch(fork_seconds, files, branches) for branches in (1, 3))
        times = f"one branch in place {one:.2f} s, three in copies {three:.2f} s"
        print(f"{files:,} files, {STEPS} steps: {times}, ratio {three / one:.2f} (target: at most 1.2)")


if __name__ == "__main__":
    main()
