"""How `guardrail ab` scales: 32 trials at once against one at a time, and memory at 1,000 trials against 100.

The built-in agent, the openai SDK, the sandbox and a command grader, with a scripted model on loopback.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

from guardrail.experiments import ab
from guardrail.testing import Provider, call

COMMANDS = ("ls", "cat answer.txt", "echo 42 > answer.txt", "cat answer.txt")


def serve(addresses: Any, delay: float) -> None:
    def script(messages: list[Any]) -> Any:
        time.sleep(delay)
        done = len(messages) // 2 - 1
        return call("bash", command=COMMANDS[done]) if done < len(COMMANDS) else "Done."

    with Provider(script) as provider:
        addresses.put(provider.openai_url)
        time.sleep(3600)


def measure(results: Any, url: str, trials: int, jobs: int) -> None:
    """Seconds and peak memory, in a process of its own. One trial beforehand pays for the imports."""
    with tempfile.TemporaryDirectory() as folder:
        (task := Path(folder, "task")).joinpath("files").mkdir(parents=True)
        (task / "instruction.md").write_text("Write 42 into answer.txt.")
        (task / "files/answer.txt").write_text("0\n")
        experiment = {
            "tasks": task,
            "agent": {"model": "openai:scripted", "base_url": url},
            "arms": {"watched": "observe"},
            "graders": {"command": "grep -qx 42 answer.txt"},
        }
        ab(experiment, Path(folder, "warm"))
        began = time.perf_counter()
        ab({**experiment, "trials": trials}, Path(folder, "out"), jobs=jobs)
        seconds = time.perf_counter() - began
        passed = Path(folder, "out/trials.jsonl").read_text().count('"success": true')
    results.put((passed, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


def run(delay: float, sizes: list[tuple[int, int]]) -> list[tuple[float, float]]:
    spawn = multiprocessing.get_context("spawn")
    queue, figures = spawn.Queue(), []
    (server := spawn.Process(target=serve, args=(queue, delay), daemon=True)).start()
    url = queue.get(timeout=120)
    for trials, jobs in sizes:
        (process := spawn.Process(target=measure, args=(queue, url, trials, jobs))).start()
        process.join()
        passed, seconds, megabytes = queue.get(timeout=5)
        assert passed == trials, f"only {passed} of {trials} trials passed"
        figures.append((seconds, megabytes))
    server.terminate()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"])
    only = parser.parse_args().only
    if only != "memory":
        (serial, _), (parallel, _) = run(0.5, [(32, 1), (32, 32)])
        print(f"32 trials of 5 steps at 0.5 s: {serial:.1f} s one at a time, {parallel:.1f} s at once")
        print(f"speed-up {serial / parallel:.1f} (target: at least 20)")
    if only != "speed":
        (_, few), (_, many) = run(0.5, [(100, 32), (1000, 32)])
        print(f"peak memory: {few:.0f} MB for 100 trials, {many:.0f} MB for 1,000")
        print(f"ratio {many / few:.2f} (target: flat, at most 1.1)")


if __name__ == "__main__":
    main()
