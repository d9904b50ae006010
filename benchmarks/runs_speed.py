"""How long a bare `guardrail runs` takes on a gigabyte of Claude Code's logs, at first and the second time.

    python benchmarks/runs_speed.py [--megabytes 1000] [--steps-from RUNS]

The sessions are made up, with 200 steps each. The steps are those of analyze_speed.py.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from analyze_speed import generated, recorded

STEPS = 200


def session(project, draw, rng):
    """The lines of one log."""
    messages = [{"role": "user", "content": f"Fix fault {rng.randrange(10_000)}."}]
    for number in range(STEPS):
        thought, command, output = draw(rng)
        call = {"type": "tool_use", "id": f"t{number}", "name": "Bash", "input": {"command": command}}
        reply = {
            "role": "assistant",
            "id": f"m{rng.getrandbits(64)}",
            "model": "claude-sonnet-4-5",
            "content": [{"type": "text", "text": thought}, call],
            "usage": {"input_tokens": 10, "cache_read_input_tokens": 500 * number, "output_tokens": 200},
        }
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": output}
        messages += [reply, {"role": "user", "content": [result]}]
    shared = {"sessionId": str(uuid.uuid4()), "cwd": str(project), "version": "2.1.0", "gitBranch": "main"}
    lines = []
    for message in messages:
        line = {"type": message["role"], **shared, "uuid": str(uuid.uuid4()), "message": message}
        if lines and message["role"] == "user":  # Claude Code keeps each result a second time
            line["toolUseResult"] = {"stdout": message["content"][0]["content"], "stderr": ""}
        lines.append(json.dumps(line) + "\n")
    return "".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--steps-from", metavar="RUNS")
    options = parser.parse_args()
    pool = options.steps_from and recorded(options.steps_from)
    draw = (lambda rng: rng.choice(pool)) if pool else generated
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        project = Path(name, "shop").resolve()
        (project / ".git").mkdir(parents=True)
        logs = Path(name, "claude/projects", re.sub("[^A-Za-z0-9]", "-", str(project)))
        logs.mkdir(parents=True)
        size = sessions = 0
        while size < options.megabytes * 1e6:
            size += (logs / f"{uuid.uuid4()}.jsonl").write_text(session(project, draw, rng))
            sessions += 1
        print(f"{sessions:,} sessions of {STEPS} steps, {size / 1e6:,.0f} MB")

        folders = {"CLAUDE_CONFIG_DIR": "claude", "CODEX_HOME": "codex", "GUARDRAIL_HOME": "state"}
        environment = os.environ | {variable: f"{name}/{folder}" for variable, folder in folders.items()}
        walls = []
        for what in ("First time", "Second time"):
            began = time.perf_counter()
            before = os.times()
            command = [sys.executable, "-m", "guardrail", "runs", "--json"]
            printed = subprocess.run(
                command, cwd=project, env=environment, stdout=subprocess.PIPE, check=True
            )
            walls.append(time.perf_counter() - began)
            processor = sum(os.times()[2:4]) - sum(before[2:4])
            assert json.loads(printed.stdout)["totals"]["steps"] == sessions * STEPS
            print(f"{what}: {walls[-1]:.1f} s ({processor:.1f} s of processor time)")
        print(f"second / first: {walls[1] / walls[0]:.1%}")


if __name__ == "__main__":
    main()
