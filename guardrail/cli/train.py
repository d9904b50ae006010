from dataclasses import asdict
from typing import Annotated

import typer

from guardrail.cli.common import ClassifierName, Json, Labels, Runs, SkipBroken, print_json, progress, say
from guardrail.cli.scores import HEADLINE, Out, PolicyToScore, check_out, how_to_use, show_figures
from guardrail.guard import Guard
from guardrail.learning import train
from guardrail.trajectory.readers import read_runs


def command(
    runs: Runs,
    out: Out,
    classifier: ClassifierName = None,
    policy: PolicyToScore = "observe",
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Compare with the classifier, but do not start from it.")
    ] = False,
    labels: Labels = None,
    skip_broken: SkipBroken = False,
    json: Json = False,
) -> None:
    """Fit a classifier to your agent's labelled runs, starting from a shipped one."""
    guard = Guard(policy, classifier=classifier)
    check_out(out)
    recorded = progress(
        read_runs(runs, labels, skip_broken=skip_broken, tools=guard.policy.tools), "Reading runs"
    )
    trained = train(
        recorded, guard.classifier, from_scratch=from_scratch, name=out.stem, tools=guard.policy.tools
    )
    trained.classifier.save(out)
    seen = trained.classifier.training
    if json:
        scores = {name: asdict(scores) for name, scores in trained.scores.items()}
        told = {"verdict": trained.verdict, "notes": trained.notes}
        print_json({"out": str(out), "runs": seen.runs, "passed": seen.passed, "scores": scores, **told})
        return
    title = f"{seen.runs:,} runs, {seen.passed:,} passing; each scored without its task (95% intervals)"
    show_figures(title, HEADLINE, {name: scores.mean for name, scores in trained.scores.items()})
    for line in (*trained.notes, *trained.verdict, how_to_use(out)):
        say(line)
