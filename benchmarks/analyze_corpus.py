"""Feature effects beside the published ones, findings under shuffled labels, and the report's weight.

python benchmarks/analyze_corpus.py RUNS... [--shuffles 100] [--pool-agents]
"""

import argparse
import random
import shutil
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

from guardrail.analysis import analyze
from guardrail.analysis.effects import feature_effects
from guardrail.analysis.statistics import discovery_cutoff
from guardrail.analysis.tasks import LEVEL, compare_columns
from guardrail.report import points

# github.com/orban/moirai: OpenHands with Qwen3-Coder, 12,854 runs of 1,096 tasks with mixed outcomes.
PUBLISHED = {"hedging": -7.0, "arc": 6.6, "test_timing": 6.5, "hypotheses": -5.6, "edit_dispersion": 4.9}


def effects(analysis):
    print("| Signal | Published | Here | 95% interval | Tasks | Corrected p | Held up |\n" + "|---" * 7 + "|")
    by_name = {effect.feature: effect for effect in analysis.effects}
    for name in dict.fromkeys([*PUBLISHED, *(effect.feature for effect in analysis.effects if effect.held)]):
        if e := by_name.get(name):
            published = f"{PUBLISHED[name]:+.1f}" if name in PUBLISHED else "–"
            print(
                f"| `{name}` | {published} | {points(e.effect)} | {points(e.low)} to {points(e.high)}"
                f" | {e.tasks} | {e.corrected_p:.2g} | {'yes' if e.held else 'no'} |"
            )


def shuffled(task, rng):
    verdicts = rng.sample([run.success for run in task.runs], len(task.runs))
    runs = [replace(run, success=verdict) for run, verdict in zip(task.runs, verdicts, strict=True)]
    return replace(task, runs=runs, tested=compare_columns(runs, task.grid))


def shuffles(analysis, times):
    rng, found = random.Random(0), Counter()
    for _ in range(times):
        tasks = [shuffled(task, rng) for task in analysis.tasks if task.mixed]
        found["effect"] += any(effect.held for effect in feature_effects(tasks))
        found["column"] += discovery_cutoff([task.least_p for task in tasks if task.can_show], LEVEL) > 0
    print(f"Of {times} shuffles, {found['effect']} gave any effect and {found['column']} any column.")


def report(analysis):
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        path = Path(folder, "report.html")
        path.write_text(analysis.html(), encoding="utf-8")
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        page.goto(path.as_uri())
        page.locator("#step h3").wait_for()
        seconds, size = time.perf_counter() - started, path.stat().st_size / 1e6
        print(page.locator("#left-out").inner_text())
    print(f"report: {size:.1f} MB / 20 MB = {size / 20:.2f} (target: under 1)")
    print(f"opens in: {seconds:.1f} s / 3 s = {seconds / 3:.2f} (target: under 1)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--shuffles", type=int, default=100)
    parser.add_argument("--pool-agents", action="store_true")
    options = parser.parse_args()
    analysis = analyze(options.runs, pool_agents=options.pool_agents)
    print(*analysis.findings, sep="\n")
    print(", ".join(f"{mode.name} {mode.share:.0%}" for mode in analysis.modes))
    effects(analysis)
    shuffles(analysis, options.shuffles)
    report(analysis)


if __name__ == "__main__":
    main()
