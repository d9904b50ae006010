"""How long Claude Code waits for one `guardrail hook` event, beside a bare start of Python."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

TARGET, STEPS = 5, 200
HOOK = [sys.executable, "-m", "guardrail", "hook"]


def seconds(command: list[str], payload: dict[str, object]) -> float:
    began = time.perf_counter()
    subprocess.run(command, input=json.dumps(payload).encode(), capture_output=True, check=True)
    return time.perf_counter() - began


def event(name: str, **fields: object) -> dict[str, object]:
    return {"hook_event_name": name, "session_id": "benchmark", **fields}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GUARDRAIL_HOME"] = folder
        first = seconds(HOOK, event("UserPromptSubmit", prompt="Read every file."))
        bare, events = [], []
        for step in range(STEPS):
            call = {
                "tool_name": "Bash",
                "tool_input": {"command": f"cat f{step}.py"},
                "tool_use_id": f"t{step}",
            }
            batch = event("PostToolBatch", tool_calls=[{**call, "tool_response": f"x{step} = 1\n" * 300}])
            events.append(seconds(HOOK, batch))
            bare.append(seconds([sys.executable, "-c", "pass"], {}))
        seconds(HOOK, event("SessionEnd"))
    start = statistics.median(bare)
    print(f"a bare start: {start * 1000:.0f} ms; a session's first event: {first / start:.1f} starts")
    for name, part in (("steps 1 to 50", events[:50]), (f"steps {STEPS - 49} to {STEPS}", events[-50:])):
        print(f"{name}: {statistics.median(part) / start:.1f} starts (median), target at most {TARGET}")


if __name__ == "__main__":
    main()
