"""Work that must grow in proportion to its input: ten times the size may take at most 15 times as long."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import structlog

from guardrail import Guard

LIMIT = 15
REPEATS = 3
TASK = {"role": "user", "content": "Update the prices."}


def closing_diff(rows: int, scratch: Path) -> float:
    """The end of a run that changed every second row of a CSV file. The journal gets its patch."""
    (project := scratch / "project").mkdir()
    table = project / "prices.csv"
    table.write_text("".join(f"{row},item{row},1.00\n" for row in range(rows)))
    with Guard("rollback").watch(project, journal=scratch / "journal") as run:
        table.write_text("".join(f"{row},item{row},{1 + row % 2}.00\n" for row in range(rows)))
        began = time.process_time()
        run.step([TASK, {"role": "assistant", "content": "Done."}])
    return time.process_time() - began


def suspended_runs(count: int, scratch: Path) -> float:
    """Opening and suspending this many runs, each among all the earlier ones."""
    guard, began = Guard("rollback"), time.process_time()
    for number in range(count):
        (project := scratch / f"project{number}").mkdir()
        guard.watch(project).suspend()
    return time.process_time() - began


def host_edits(steps: int, _: Path) -> float:
    """A run whose host masks one old result at each step, as moving a cache mark also rewrites one."""
    messages: list[dict[str, object]] = [{**TASK}]
    spent = 0.0
    with Guard("default").watch() as run:
        for number in range(steps):
            function = {"name": "bash", "arguments": f'{{"command": "cat f{number}.py"}}'}
            messages.append({"role": "assistant", "tool_calls": [{"id": f"c{number}", "function": function}]})
            messages.append(
                {"role": "tool", "tool_call_id": f"c{number}", "content": f"line {number} " * 200}
            )
            if number >= 5 and messages[-11]["role"] == "tool":
                messages[-11] = {**messages[-11], "content": "[old]"}
            began = time.process_time()
            messages = run.step(messages)
            spent += time.process_time() - began
    return spent


# Each case takes a size and an empty folder, and returns CPU seconds. Beside it is the smaller size.
CASES: dict[str, tuple[Callable[[int, Path], float], int]] = {
    "closing diff, rows": (closing_diff, 1900),
    "suspended runs": (suspended_runs, 40),
    "steps with host edits": (host_edits, 40),
}


def fastest(case: Callable[[int, Path], float], size: int) -> float:
    times = []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GUARDRAIL_HOME"] = f"{folder}/state"
            times.append(case(size, Path(folder)))
    return min(times)


def main() -> None:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    for name, (case, size) in CASES.items():
        small, large = fastest(case, size), fastest(case, 10 * size)
        times = f"{size:,} take {small:.3f} s, {10 * size:,} take {large:.3f} s"
        print(f"{name}: {times}, ratio {large / small:.1f} (target: at most {LIMIT})")


if __name__ == "__main__":
    main()
