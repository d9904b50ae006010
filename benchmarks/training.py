"""Time and memory of `guardrail train`, and what features and scoring cost a step.

python benchmarks/training.py CORPUS
"""

import itertools
import resource
import subprocess
import sys
import tempfile
import time

from guardrail.monitor.classifier import Score, Weights, load_classifier
from guardrail.monitor.features import Features
from guardrail.trajectory.readers import read_runs

SECONDS, GIGABYTES = 600, 4


def step_cost(corpus: str) -> None:
    weights = load_classifier("default").model
    assert isinstance(weights, Weights)
    runs = list(itertools.islice(read_runs([corpus]), 0, None, 20))
    began = time.process_time()
    parsed = [run.steps() for run in runs]
    reading = time.process_time() - began
    for steps in parsed:
        features, score = Features(), Score(weights)
        for step in steps:
            score.add(features.observe(step), features.new_terms)
    scoring = time.process_time() - began - reading
    each = scoring / sum(map(len, parsed)) * 1000
    print(f"features and score: {each:.3f} ms a step (target 0.2), {scoring / reading:.2f} of parsing it")


def training(corpus: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-m", "guardrail", "train", corpus, "--out", f"{folder}/all.json"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - began
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    gigabytes, processor = used.ru_maxrss / 1e6, used.ru_utime + used.ru_stime
    print(f"train: {seconds:.0f} s, {seconds / SECONDS:.2f} of the target ({processor:.0f} s of processor)")
    print(f"train: {gigabytes:.2f} GB, {gigabytes / GIGABYTES:.2f} of the target")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    training(sys.argv[1])
    step_cost(sys.argv[1])
