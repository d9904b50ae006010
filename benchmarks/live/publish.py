"""Copy the two files that hold an experiment's answer: `python publish.py RESULTS FOLDER`.

Each trial's `detail` is left out, since it quotes the task's tests.
"""

import json
import shutil
import sys
from pathlib import Path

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
