"""The time and memory of `guardrail tune` on large simulated tables.

python benchmarks/tune_scale.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tune_simulation import save


def main() -> None:
    for models, tasks in ((24, 500), (50, 5000)):
        random = np.random.default_rng(0)
        shape = (tasks, models)
        skill = np.linspace(-1, 1.5, models)
        success = random.random(shape) < 1 / (1 + np.exp(random.normal(0, 1.5, (tasks, 1)) - skill))
        steps = np.ceil(random.lognormal(3 + 0.4 * ~success, 0.6))
        with tempfile.TemporaryDirectory() as folder:
            file = save(Path(folder, "runs.csv"), success, steps * np.exp(skill * 1.5) / 200, steps, ~success)
            command = [
                sys.executable,
                "-m",
                "guardrail",
                "tune",
                file,
                "--max-cost",
                "0.2",
                "--verdict",
                "70%/15%",
            ]
            began = time.monotonic()
            process = subprocess.Popen(
                [*command, "--html", Path(folder, "tune.html")], stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        seconds = time.monotonic() - began
        cpu = usage.ru_utime + usage.ru_stime
        megabytes = usage.ru_maxrss // 1024
        print(f"{models} models, {tasks:,} tasks: {seconds:.0f} s, {cpu:.0f} s of CPU, {megabytes} MB")


if __name__ == "__main__":
    main()
