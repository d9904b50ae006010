"""240 real faults: `kill -9`, and a disk that the kernel reports full."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import needs
import pytest

TESTS = Path(__file__).parents[1]
COUNTS = {"snapshot": 15, "restore": 35, "check": 25, "fork": 35, "race": 10}  # of each fault


@pytest.mark.parametrize(("fault", "code"), [("kill", -signal.SIGKILL), ("full", 3)])
def test_undo_recovers_the_files_after_a_fault_at_any_point(fault, code, tmp_path):
    needs.bubblewrap()
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", "2000000", "--tmpfs", tmp_path]
    driver = [sys.executable, TESTS / "workspace" / "faults.py", tmp_path, fault]
    counts = [f"{scenario}={count}" for scenario, count in COUNTS.items()]
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    command = [*small_disk, *driver, *counts]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=240)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert {scenario: len(trials) for scenario, trials in results.items()} == COUNTS
    for scenario, trials in results.items():
        assert [trial for trial in trials if not trial["ok"]] == [], scenario
        assert {trial["code"] for trial in trials} - {0} == {code}, done.stderr
    assert all(any(trial["disturbed"] for trial in results[scenario]) for scenario in ("restore", "fork"))
    assert not any(trial["disturbed"] for trial in results["check"])
