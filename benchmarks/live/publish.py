"""Copy what an experiment's answer needs, and no transcript: `python publish.py RESULTS FOLDER`.

Each trial's `detail` is left out, since it quotes the task's tests. Where every step was a whole attempt,
`attempts.csv` lists them, for `guardrail tune` and `equal_cost.py`.
"""

import csv
import gzip
import json
import shutil
import sys
from pathlib import Path


def attempts(journal):
    start, *records = map(json.loads, gzip.decompress(journal.read_bytes()).splitlines())
    passes = {r["number"]: r["signals"].get("check_passes") for r in records if r["type"] == "verdict"}
    steps = [r for r in records if r["type"] == "step"]
    success = [r["success"] for r in records if r["type"] == "label"][-1]
    names = {"arm": start["tags"]["arm"], "task_id": start["task_id"], "trial": start["tags"]["trial"]}
    spent = [0, *(step["cost"] for step in steps)]  # a journal has the total so far
    for attempt, step in enumerate(steps, 1):
        yield names | {
            "attempt": attempt,
            "model": step["model"],
            "input": step["usage"]["input"],
            "output": step["usage"]["output"],
            "cost": round(spent[attempt] - spent[attempt - 1], 4),
            "check_passes": passes.get(step["number"]),
            "success": success and step is steps[-1],  # the others failed a part of the hidden tests
        }


if len(sys.argv) != 3:
    sys.exit(__doc__)
source, target = map(Path, sys.argv[1:])
latest = {}
for line in (source / "trials.jsonl").read_text().split("\n")[:-1]:  # the last may be half written
    row = json.loads(line)
    row.pop("detail", None)
    latest[row["trial"]["number"], row["trial"]["task"], row["trial"]["arm"]] = row
target.mkdir(exist_ok=True)
shutil.copy(source / "experiment.json", target)
(target / "trials.jsonl").write_text("".join(f"{json.dumps(latest[key])}\n" for key in sorted(latest)))
if target.stem in ("outcomes", "ladder"):
    rows = [row for journal in sorted(source.glob("journals/*/*.jsonl.gz")) for row in attempts(journal)]
    with (target / "attempts.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
