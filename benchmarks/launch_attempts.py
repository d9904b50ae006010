"""`launch --attempts 3` beside `--attempts 1`, on a scripted model that takes a second a step."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from snapshots import in_scratch, make_tree

from guardrail.testing import Provider, call

STEPS = 5
TEST = "import unittest\n\nclass Project(unittest.TestCase):\n    def test_passes(self): pass\n"
AGENT = """
import json, os, subprocess, urllib.request
messages = [{"role": "user", "content": "Write the files."}]
while True:
    body = json.dumps({"model": "gpt-5", "messages": messages}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
    messages.append(reply := json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    if not reply.get("tool_calls"):
        break
    (call,) = reply["tool_calls"]
    subprocess.run(json.loads(call["function"]["arguments"])["command"], shell=True)
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": "ok"})
"""


def reply(messages: list[Any]) -> Any:
    time.sleep(1)
    step = len(messages) // 2 + 1
    return call("bash", command=f"echo x = $GUARDRAIL_ATTEMPT > step{step}.py") if step < STEPS else "Done."


def measure(files: int, repeats: int, scratch: Path) -> dict[int, float]:
    """The median seconds of the whole command, by the number of attempts."""
    project = scratch / "project"
    make_tree(project, files, random.Random(0))
    (project / "test_project.py").write_text(TEST)
    commit = "git init -q && git add -A && git -c user.name=a -c user.email=a@example.com commit -qm Start"
    subprocess.run(commit, shell=True, cwd=project, check=True)
    times: dict[int, list[float]] = {1: [], 3: []}
    with Provider(reply) as provider:
        for attempts in [1, 3] * repeats:
            options = ["--attempts", str(attempts), "--check", "python3 -m unittest test_project"]
            words = [
                sys.executable,
                "-m",
                "guardrail",
                "launch",
                *options,
                "--",
                sys.executable,
                "-Sc",
                AGENT,
            ]
            variables = {**os.environ, "OPENAI_BASE_URL": provider.openai_url}
            began = time.perf_counter()
            subprocess.run(words, cwd=project, env=variables, input=b"", capture_output=True, check=True)
            times[attempts].append(time.perf_counter() - began)
            subprocess.run(["git", "clean", "-qf"], cwd=project, check=True)
    return {attempts: statistics.median(seconds) for attempts, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    seconds = in_scratch(measure, given.files, given.repeats)
    times = f"one attempt {seconds[1]:.2f} s, three {seconds[3]:.2f} s"
    print(f"{given.files:,} files, {STEPS} steps: {times}, ratio {seconds[3] / seconds[1]:.2f} (target: 1.2)")


if __name__ == "__main__":
    main()
