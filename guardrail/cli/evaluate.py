from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from guardrail.cli.common import (
    ClassifierName,
    Json,
    Labels,
    Runs,
    SkipBroken,
    print_json,
    progress,
    say,
    show_table,
)
from guardrail.cli.scores import ALARMS, HEADLINE, PRECISION, RANKING, PolicyToScore, show_figures, show_rates
from guardrail.guard import Guard
from guardrail.learning.comparison import Estimate
from guardrail.learning.evaluation import CLASSIFIER, Evaluation, evaluate
from guardrail.learning.judge_evaluation import JudgeEvaluation, evaluate_judge
from guardrail.rules.policy import Judge
from guardrail.trajectory.readers import read_runs
from guardrail.util import yaml_file


def command(
    runs: Runs,
    classifier: ClassifierName = None,
    policy: PolicyToScore = "observe",
    train_on: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="RUNS", help="Fit the baselines and the agent-left-out models here, not on RUNS."
        ),
    ] = None,
    judge: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Measure this judge, such as openai:gpt-5-mini, beside the alarm."
        ),
    ] = None,
    labels: Labels = None,
    skip_broken: SkipBroken = False,
    json: Json = False,
) -> None:
    """Measure a classifier beside the baselines, on tasks that it has not seen; or a judge."""
    guard = Guard(policy, classifier=classifier)
    recorded = read_runs(runs, labels, skip_broken=skip_broken, tools=guard.policy.tools)
    if judge:
        settings = guard.policy.judge.model_dump() if guard.policy.judge else {}
        config = yaml_file.validate({**settings, "model": judge}, Judge)
        guard = Guard(guard.policy.model_copy(update={"judge": config}), classifier=guard.classifier)
        judged = evaluate_judge(progress(recorded, "Judging runs"), guard)
        return print_json(asdict(judged)) if json else _show_judge(judged)
    found = evaluate(
        progress(recorded, "Reading runs"),
        guard.classifier,
        train_on=progress(read_runs(train_on, labels, skip_broken=skip_broken), "Reading training runs")
        if train_on
        else None,
        tools=guard.policy.tools,
    )
    return print_json(asdict(found)) if json else _show(found)


def _show_judge(found: JudgeEvaluation) -> None:
    def cell(rate: Estimate) -> str:
        return f"{rate.value:.0%} ({rate.low:.0%} to {rate.high:.0%})"

    caught, false_alarms = found.caught, found.false_alarms
    say(
        f"{found.judge} turned down {caught['judge'].value:.0%} of {found.failing:,} failing runs,"
        f" and {false_alarms['judge'].value:.0%} of {found.passing:,} passing ones.\n"
    )
    names = {"judge": "the judge", "alarm": "the risk's alarm", "either": "either", "both": "both"}
    rows = [(shown, cell(caught[name]), cell(false_alarms[name])) for name, shown in names.items()]
    show_table(
        "Runs turned down, with 95% intervals", ["By", "Failing (caught)", "Passing (false alarms)"], rows
    )
    cost = "unknown" if found.cost_per_run is None else f"${found.cost_per_run:.4f}"
    say(f"Cost a run: {cost}. Replies from the cache: {found.cached:,}. No verdict: {found.unknown:,}.")
    for note in found.notes:
        say(note)


def _show(found: Evaluation) -> None:
    agents = found.scores[CLASSIFIER].agents
    say(
        f"{found.classifier} on {found.runs:,} runs. Agents: {len(agents)}; tasks with both outcomes:"
        f" {found.mixed_tasks}. In brackets: 95% intervals, bootstrapped over tasks.\n"
    )
    means = {name: scores.mean for name, scores in found.scores.items()}
    show_figures("Ranking, as a mean over agents", RANKING | PRECISION, means)
    show_figures("Failures caught and their steps saved, by the false alarms allowed", ALARMS, means)
    if left_out := {name: scores.mean for name, scores in found.agent_left_out.items()}:
        show_figures("One agent left out at a time: refitted from scratch on the others", HEADLINE, left_out)
    for agent in agents if len(agents) > 1 else ():
        show_figures(agent, HEADLINE, {name: scores.agents[agent] for name, scores in found.scores.items()})
    bins = (
        (f"{b.low:.1f}-{b.high:.1f}", b.runs, f"{b.risk:.0%}", f"{b.failed:.0%}") for b in found.reliability
    )
    show_table("Reliability", ["Last risk", "Runs", "Mean risk", "Failed"], bins)
    show_rates("False alarms, with 10% asked", found.false_alarms["10"])
    for note in found.notes:
        say(note)
