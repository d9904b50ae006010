"""How long `guardrail view` takes to open many journals, and to show a new step.

    python benchmarks/view_index.py [--journals 10000] [--browser]

The journals are copies of one scripted run of 30 steps, each under its own id. The baseline is the first
start, which reads them all. Processor time is the server's own, so a busy machine changes it little.
"""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil
from playwright.sync_api import sync_playwright

from guardrail import Guard
from guardrail.testing import ScriptedModel, call


class Agent:
    def __init__(self, folder, run_id):
        self.run = Guard("default").watch(journal=folder, run_id=run_id)
        self.model = ScriptedModel(lambda messages: call("bash", command=f"cat {len(messages)}.py"))
        self.messages = [{"role": "user", "content": "Fix the total."}]

    def step(self):
        new = self.model.step(self.messages, lambda _, arguments: f"{arguments}\n" * 40)
        self.messages = self.run.step(self.messages + new)


def write_journals(folder, number):
    agent = Agent(folder, "original")
    for _ in range(30):
        agent.step()
    agent.run.close()
    (original,) = folder.iterdir()
    start, _, rest = gzip.decompress(original.read_bytes()).partition(b"\n")
    packed = gzip.compress(rest)
    for copy in range(number - 1):
        header = gzip.compress(start.replace(b"original", b"run-%d" % copy) + b"\n")
        (folder / f"run-{copy}.jsonl.gz").write_bytes(header + packed)


def get(url):
    with urllib.request.urlopen(url) as reply:
        return json.load(reply)


@contextmanager
def view(folder, what):
    """Start the command and wait for its first list. Yields its URL and a clock of its processor time."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "guardrail", "view", folder, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:

        def processor():
            return sum(psutil.Process(process.pid).cpu_times()[:2])

        try:
            url = json.loads(process.stdout.readline())["url"]
            runs = get(f"{url}/view/runs")["all"]
            report(f"{what}, to a list of {runs:,} runs", time.perf_counter() - began, processor())
            yield url, processor
        finally:
            process.terminate()


def report(what, seconds, processor=None):
    print(
        f"{what}: {seconds:.2f} s" + ("" if processor is None else f" ({processor:.2f} s of processor time)")
    )


def in_browser(url, agent):
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        began = time.perf_counter()
        page.goto(url)
        page.wait_for_selector("#runs a")
        report("In Chromium, to the first rows", time.perf_counter() - began)
        page.get_by_role("link", name="live").click()
        page.wait_for_selector("#tree .entry")
        delays = []
        for _ in range(10):
            agent.step()
            began = time.perf_counter()
            page.wait_for_selector(f'#tree [data-step="{agent.run.steps}"]')
            delays.append(time.perf_counter() - began)
        report("A new step shows, median of 10", median(delays))
        report("A new step shows, slowest of 10", max(delays))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--journals", type=int, default=10_000)
    parser.add_argument("--browser", action="store_true", help="also time the page in Chromium")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["GUARDRAIL_HOME"], folder = f"{name}/state", Path(name, "journals")
        write_journals(folder, options.journals)
        with view(folder, "First start") as (_, processor):
            baseline = processor()
        with view(folder, "Start once indexed") as (url, processor):
            print(f"That is {processor() / baseline:.1%} of the first start's processor time.")
            agent = Agent(folder, "live")
            began, before = time.perf_counter(), processor()
            for _ in range(10):
                agent.step()
                assert get(f"{url}/view/runs")["runs"][0]["steps"] == agent.run.steps
            report(
                "The list after a new step", (time.perf_counter() - began) / 10, (processor() - before) / 10
            )
            if options.browser:
                in_browser(url, agent)


if __name__ == "__main__":
    main()
