"""How much of the gap between one run and the best of several does each selector recover, with no tests run?

    python benchmarks/selection.py CORPUS

Selectors are tuned on the repeated trials under CORPUS/train, five folds by task, and then tried on
other agents' runs of other tasks under CORPUS/eval. Risk is scored out of fold.
"""

import argparse
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from guardrail import register
from guardrail.attempts import Attempt, best, named_selectors
from guardrail.cli.common import say, show_table
from guardrail.monitor.classifier import FOLDS, fold_of, load_classifier
from guardrail.monitor.monitor import Monitor
from guardrail.register import Branch
from guardrail.trajectory import patches
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.transcript import Checkpoint

DRAWS = 200
TUNING = ["train/coding/mini-gpt-5", "train/coding/mini-terse-gpt-5"]
HELD_OUT = [
    "eval/coding/mini-exact-repeats",
    "eval/coding/mini-devstral",
    "eval/coding/mini-gemini-2.5-flash-other",
]
ANSWERS = ["eval/tools/hotpotqa-react"]
SHIPPED = ["shortest", "risk", "agreement", "agreement, shortest", "agreement, risk"]
# Likeness alone, with no vote, by ever coarser parts of a patch; and two other ideas.
CANDIDATES = ["all lines", "source lines", "source tokens", "places", "largest", "tokens and risk"]
Rates = dict[str, list[dict[str, float]]]  # by task, for each agent's runs of it: each selector's pass rate


lines = cache(patches.changed_lines)
source_lines = cache(patches.source_lines)


@cache
def source_tokens(patch: str) -> frozenset[object]:
    return frozenset(
        (path, line[0], pair)
        for path, line in source_lines(patch)
        for pair in pairwise(re.findall(r"\w+|\S", line))
    )


@cache
def places(patch: str) -> frozenset[object]:
    """The files changed, and the lines removed from them."""
    return frozenset((path, line if line[0] == "-" else "") for path, line in source_lines(patch))


def most_alike(parts: Callable[[str], frozenset[object]]) -> register.Selector:
    def selector(branches: Sequence[Branch]) -> list[float]:
        sets = [parts(branch.patch or "") for branch in branches]
        return [round(sum(len(own & other) / (len(own | other) or 1) for other in sets), 9) for own in sets]

    return selector


def tokens_and_risk(branches: Sequence[Branch]) -> list[float]:
    alike = most_alike(source_tokens)(branches)
    return [score / len(branches) - branch.risk for score, branch in zip(alike, branches, strict=True)]


def register_candidates() -> None:
    alike = [most_alike(parts) for parts in (lines, source_lines, source_tokens, places)]
    others = [lambda branches: [len(source_lines(b.patch or "")) for b in branches], tokens_and_risk]
    register.selector.named.update(zip(CANDIDATES, [*alike, *others], strict=True))


def branch(index: int, run: RecordedRun, classifier: str) -> Attempt:
    steps, monitor = run.steps(), Monitor(load_classifier(classifier).without(run.task_id))
    risk = [monitor.observe(step).risk for step in steps][-1]
    handed_in = (" ".join(map(str, call.arguments.values())) for call in steps[-1].calls if call.submits)
    path = [Checkpoint(), *(Checkpoint(step=step, risk=risk) for step in steps)]
    return Attempt(index=index, path=path, recorded_patch=run.patch, answer=next(handed_in, steps[-1].text))


def measure(
    files: Iterable[Path], orders: Sequence[str], k: int, classifier: str, skip: Iterable[str] = ()
) -> Rates:
    groups, skipped = defaultdict(list), set(skip)
    for run in read_runs(files):
        if run.task_id not in skipped:
            groups[run.source, run.task_id, run.agent, run.model].append(run)
    rates: Rates = defaultdict(list)
    for (_, task, *_), runs in groups.items():
        if len(runs) < k:
            continue
        passed = [bool(run.success) for run in runs]
        found = dict.fromkeys(["one run", "oracle", *orders], sum(passed) / len(runs))
        if any(passed) and not all(passed):
            branches, draw = [branch(i, run, classifier) for i, run in enumerate(runs)], random.Random(task)
            draws = [draw.sample(branches, k) for _ in range(DRAWS)]
            # A draw's own mean stands for one run, so that the luck of the draws cancels.
            found["one run"] = float(np.mean([passed[b.index] for drawn in draws for b in drawn]))
            found["oracle"] = float(np.mean([any(passed[b.index] for b in drawn) for drawn in draws]))
            for order in orders:
                selectors = named_selectors(order.split(", "))
                winners = [best(draw, Attempt(), None, selectors).winner for draw in draws]
                found[order] = float(np.mean([passed[winner.index] for winner in winners]))
        rates[str(task)].append(found)
    return rates


def tune(rates: Rates, orders: Sequence[str]) -> list[str]:
    """Add the rate of whichever order did best on the other folds. Returns each fold's choice."""
    choices = []
    for fold in range(FOLDS):
        others = [found for task, groups in rates.items() if fold_of(task) != fold for found in groups]
        choices.append(max(orders, key=lambda order: sum(found[order] for found in others)))
        for found in (found for task, groups in rates.items() if fold_of(task) == fold for found in groups):
            found["tuned on other folds"] = found[choices[-1]]
    return choices


def report(title: str, rates: Rates) -> None:
    names = list(next(iter(rates.values()))[0])
    totals = {
        name: np.array([sum(found[name] for found in groups) for groups in rates.values()]) for name in names
    }
    groups = sum(map(len, rates.values()))
    resampled = np.random.default_rng(0).integers(len(rates), size=(5000, len(rates)))
    gap = totals["oracle"] - totals["one run"]

    def share(gain: np.ndarray) -> str:
        low, high = np.percentile(
            gain[resampled].sum(1) / np.maximum(gap[resampled].sum(1), 1e-9), [2.5, 97.5]
        )
        return f"{gain.sum() / gap.sum():.0%} ({low:.0%} to {high:.0%})"

    rows = [
        [
            name,
            f"{total.sum() / groups:.1%}",
            share(total - totals["one run"]),
            share(total - totals.get("all lines", totals["agreement"])),
        ]
        for name, total in totals.items()
    ]
    title += f": {len(rates)} tasks, {np.count_nonzero(gap)} with both outcomes"
    show_table(title, ["Selector", "Passed", "Of the gap (target: 40%)", "Over plain agreement"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus, orders = parser.parse_args().corpus, SHIPPED + CANDIDATES
    register_candidates()

    def files(names: list[str]) -> list[Path]:
        return [corpus / f"{name}.jsonl.zst" for name in names]

    tuning = measure(files(TUNING), orders, 5, "default")
    choices = tune(tuning, orders)
    report("Best of 5 patches", tuning)
    say(f"The folds chose: {'; '.join(choices)}.\n")
    report(
        "Best of 3 patches, other agents and tasks", measure(files(HELD_OUT), orders, 3, "default", tuning)
    )
    report("Best of 5 answers", measure(files(ANSWERS), SHIPPED, 5, "tools"))


if __name__ == "__main__":
    main()
