"""What `guardrail tune` finds in public results, on tasks that did not make the choice.

python benchmarks/tune_outcomes.py FOLDER

FOLDER holds swe-bench-models.csv, swe-bench-repeats.csv and judged.csv; docs/measurements.md names
their sources. The ladder that meets plain retries is chosen on the 313 tasks that have no repeats.
"""

import sys
from pathlib import Path

import numpy as np

from guardrail.cli.common import show_table
from guardrail.experiments.outcomes import read_known_runs
from guardrail.monitor.classifier import load_classifier
from guardrail.report import percent, points, with_interval
from guardrail.tuning import tune
from guardrail.tuning.choice import CrossValidation, Goal, gain, is_single
from guardrail.tuning.ladders import Ladder, Player, Rung, TaskResults
from guardrail.tuning.report import describe
from guardrail.tuning.table import build_table
from guardrail.util.text import dollars

BUDGET = 0.10


def table_of(runs, verdict, models=()):
    options = {"verdict_cost": None, "classifier": load_classifier("default"), "notes": []}
    return build_table(runs, verdict=verdict, models=models, **options)


def lead(played, rival, widening=1):
    return with_interval(gain(Goal(), played, rival, widening), points)


def models(folder):
    rows = []
    for verdict in ("perfect", "70%/15%", "35%/8%"):
        found = tune(folder / "swe-bench-models.csv", verdict=verdict, max_cost=BUDGET)
        own, mix = found.recommended, found.baselines[0]
        best = next(each for each in found.baselines if each.kind == "alone")
        figures = (
            with_interval(own.success, percent),
            percent(found.held_out_success),
            with_interval(own.cost, dollars),
        )
        leads = (with_interval(each.lead, points) for each in (mix, best))
        rows.append([verdict, own.description, *figures, *leads])
    title = (
        f"At most {dollars(BUDGET)}. {best.description}: {percent(best.success.value)}, {best.cost.value:.3f}"
    )
    show_table(
        title,
        ["Verdict", "Policy", "Solved", "Held out", "Cost", "Over the mix", "Over the best model"],
        rows,
    )


def repeats(folder):
    """The ladder is chosen on the tasks with no repeats, and meets plain retries on the others."""
    single, repeated = (
        read_known_runs(folder / f"swe-bench-{name}.csv", None, []) for name in ("models", "repeats")
    )
    tasks = {run.outcome.task for run in repeated}
    training = table_of([run for run in single if run.outcome.task not in tasks], "perfect")
    ladder = CrossValidation(training).recommend(Goal(BUDGET), None).choice.ladder
    joined = [run for run in single + repeated if run.outcome.task in tasks]
    player = Player(table_of(joined, "perfect"))
    played = player.play(ladder)
    most = player.table.models["gpt-5-mini"].repeats
    tries = [player.play(Ladder((Rung("gpt-5-mini"),) * k, ladder.verdict)) for k in range(1, most + 1)]
    # Between two numbers of tries, a random mix of them has exactly the ladder's cost.
    equal = np.interp(played.cost.mean(), [each.cost.mean() for each in tries], range(most))
    fewer, more = np.array(tries[int(equal)]), np.array(tries[int(np.ceil(equal))])
    retries = TaskResults(*(fewer + (more - fewer) * (equal % 1)))
    rows = [
        [name, percent(each.success.mean()), f"${each.cost.mean():.3f}", lead(played, each)]
        for name, each in ((describe(ladder), played), (f"gpt-5-mini, up to {equal + 1:.1f} tries", retries))
    ]
    title = f"Chosen on {training.tasks} tasks, played on {player.table.tasks} others"
    show_table(title, ["Policy", "Solved", "Cost", "The ladder's lead"], rows)


def judged(folder):
    runs, rows = read_known_runs(folder / "judged.csv", None, []), []
    for judge in runs[0].outcome.columns:
        validation = CrossValidation(table_of(runs, judge))
        best, single = validation.choose(Goal()), validation.choose(Goal(), is_single)
        # Blind retries, in a random order of slots, solve as much as the mean slot, however many are made.
        slots = [validation.alone(slot).held_out for slot in validation.table.models]
        blind = TaskResults(*np.mean(slots, axis=0))
        change = validation.recommend(Goal(), None).is_change
        figures = percent(best.held_out.success.mean()), f"{best.held_out.cost.mean():.2f}"
        leads = (lead(best.held_out, rival, best.widening) for rival in (blind, single.held_out))
        rows.append([judge, ", ".join(r.model for r in best.ladder.rungs), *figures, *leads, change])
    title = f"Blind: {percent(blind.success.mean())}. Best slot: {percent(single.held_out.success.mean())}"
    columns = ["Judge", "Ladder", "Solved", "Attempts", "Over blind retries", "Over the best slot", "Change"]
    show_table(title, columns, rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for measure in (models, repeats, judged):
        measure(Path(sys.argv[1]))
