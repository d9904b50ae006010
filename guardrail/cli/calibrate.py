from dataclasses import asdict
from typing import Annotated

import typer

from guardrail.cli.common import ClassifierName, Json, Labels, Runs, SkipBroken, print_json, progress, say
from guardrail.cli.scores import Out, PolicyToScore, check_out, how_to_use, show_rates
from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.learning import calibrate
from guardrail.trajectory.readers import read_runs
from guardrail.util.yaml_file import percent


def command(
    runs: Runs,
    out: Out,
    classifier: ClassifierName = None,
    policy: PolicyToScore = "observe",
    false_alarms: Annotated[
        str | None, typer.Option(metavar="SHARE", help="The rate to serve, as 0.1 or 10%; else the policy's.")
    ] = None,
    labels: Labels = None,
    skip_broken: SkipBroken = False,
    json: Json = False,
) -> None:
    """Keep a classifier's weights, and reset its alarm thresholds from your agent's runs."""
    guard = Guard(policy, classifier=classifier)
    try:
        rate = guard.policy.false_alarms if false_alarms is None else float(percent(false_alarms))
    except ValueError:
        raise InputError(f"--false-alarms is a share, such as 0.1 or 10%, not {false_alarms!r}") from None
    check_out(out)
    recorded = progress(
        read_runs(runs, labels, skip_broken=skip_broken, tools=guard.policy.tools), "Scoring runs"
    )
    done = calibrate(recorded, guard.classifier, false_alarms=rate, name=out.stem, tools=guard.policy.tools)
    done.classifier.save(out)
    before, after = guard.classifier.threshold(rate), done.classifier.threshold(rate)
    if json:
        used = {"out": str(out), "runs": len(done.classifier.peaks), "labelled": done.labelled}
        set_to = {"false_alarms": rate, "threshold": after, "threshold_before": before}
        print_json({**used, **set_to, "rates": list(map(asdict, done.rates)), "notes": done.notes})
        return
    asked = f"{rate * 100:g}%"
    show_rates(
        f"Runs that ever alarm, with {asked} asked", done.rates, "Passing runs" if done.labelled else "Runs"
    )
    for line in (
        *done.notes,
        f"The threshold for {asked} goes from {before:.3f} to {after:.3f}.",
        how_to_use(out),
    ):
        say(line)
