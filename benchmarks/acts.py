"""What it costs to read a step's calls and to look for symptoms, beside parsing the step's JSON.

python benchmarks/acts.py RUNS...
"""

import json
import sys
from collections import Counter
from itertools import islice
from time import process_time

from guardrail.monitor.monitor import Symptoms
from guardrail.trajectory.acts import describe
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.step import Step

EVERY = 5  # one run in so many
HOSTILE = ("'", "\\", "`$a", "$(", "a ", "bash -c ", "a=$a$a ", "\nEOF\n", "open(", "--- a\n+++ b\n")


def main(paths: list[str]) -> None:
    spent: Counter[str] = Counter()
    count = 0
    for run in islice(read_runs(paths), 0, None, EVERY):
        steps, text, symptoms = run.steps(), json.dumps(run.messages), Symptoms()
        count += len(steps)
        start = process_time()
        json.loads(text)
        parsed = process_time()
        for call in (call for step in steps for call in step.calls):
            describe(call.name, call.arguments, call.result, False, {})
        described = process_time()
        for step in steps:
            symptoms.observe(step, step.final)
        spent.update(json=parsed - start, calls=described - parsed, symptoms=process_time() - described)
    both = spent["calls"] + spent["symptoms"]
    print(f"{count} steps; a step:", ", ".join(f"{k} {1000 * v / count:.3f} ms" for k, v in spent.items()))
    print(f"together {1000 * both / count:.3f} ms (target 0.15), {both / spent['json']:.0f} times the JSON")
    for size in (99_000, 10_000_000):  # just within what is read, and far beyond it
        print(f"slowest hostile call of {size:,} characters: {1000 * max(hostile(size)):.0f} ms")


def hostile(size: int) -> list[float]:
    times = []
    for text in (unit * (size // len(unit)) for unit in HOSTILE):
        shell = [("bash", c) for c in (text, f'sed -i "{text}" a.py', f"cat > tests/a.py <<EOF\n{text}")]
        for name, given in (*shell, ("python", text), ("apply_patch", text)):
            start = process_time()
            Symptoms().observe(Step(calls=(describe(name, {"input": given}, text, False, {}),)), False)
            times.append(process_time() - start)
    return times


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
