"""How often a call's kind agrees with a model's label, on 300 recorded calls drawn at random.

python benchmarks/call_kinds.py CORPUS

call_kinds.csv names each call by its file, its run and its place among that run's calls, from 0.
The calls are from the half of the tasks that the rules were not developed on. A model labelled them before
the rules ran on them, and the same model wrote the rules.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

from scipy.stats import binomtest

from guardrail.trajectory.readers import read_runs


def main(corpus: str) -> None:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table))
    labels: dict[tuple[str, str], dict[int, str]] = {}
    for row in rows:
        labels.setdefault((row["file"], row["run_id"]), {})[int(row["call"])] = row["kind"]
    pairs: Counter[tuple[str, str]] = Counter()
    for run in read_runs([corpus]):
        if wanted := labels.get((Path(run.source).name.removesuffix(".jsonl.zst"), run.run_id)):
            calls = [call for step in run.steps() for call in step.calls]
            pairs.update((label, calls[index].kind) for index, label in wanted.items())
    if pairs.total() != len(rows):
        sys.exit(f"found {pairs.total()} of the {len(rows)} labelled calls in {corpus}")
    agreed = sum(count for (label, kind), count in pairs.items() if label == kind)
    low, high = binomtest(agreed, len(rows)).proportion_ci(method="wilson")
    print(f"{agreed} of {len(rows)} agree: {agreed / len(rows):.1%} ({low:.1%} to {high:.1%})")
    for (label, kind), count in sorted(pairs.items()):
        print(f"{count:4} labelled {label}, read as {kind}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
