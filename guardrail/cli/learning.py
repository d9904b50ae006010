"""`guardrail train`, `calibrate` and `evaluate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from guardrail import learning
from guardrail.cli.common import ClassifierName, Json, Labels, Runs, SkipBroken
from guardrail.cli.reports import PolicyToRead, read_with_progress, show
from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.learning.calibration import rates_table
from guardrail.learning.figures import HEADLINE, figures_table
from guardrail.monitor.classifier import load_classifier
from guardrail.report import Report, Sentence
from guardrail.rules.policy import Judge
from guardrail.util import yaml_file

Out = Annotated[Path, typer.Option("--out", metavar="FILE", help="Where to write the classifier.")]


def train(
    runs: Runs,
    out: Out,
    classifier: ClassifierName = None,
    policy: PolicyToRead = "observe",
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Compare with the classifier, but do not start from it.")
    ] = False,
    labels: Labels = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Fit a classifier to your agent's labelled runs, starting from a shipped one."""
    guard = Guard(policy, classifier=classifier)
    _require_classifier_file(out)
    read = read_with_progress(runs, labels, skip_broken, guard.policy)
    trained = learning.train(
        read, guard.classifier, from_scratch=from_scratch, name=out.stem, tools=guard.policy.tools
    )
    trained.classifier.save(out)

    seen = trained.classifier.training
    title = f"{seen.runs:,} runs, {seen.passed:,} passing; each scored without its task (95% intervals)"
    table = figures_table(title, HEADLINE, {name: scores.mean for name, scores in trained.scores.items()})
    sentences = map(Sentence, [*trained.notes, *trained.conclusion, _how_to_use(out)])
    data = {
        "out": str(out),
        "runs": seen.runs,
        "passed": seen.passed,
        "scores": {name: asdict(scores) for name, scores in trained.scores.items()},
        "verdict": trained.conclusion,
        "notes": trained.notes,
    }
    show(Report("Training", (table, *sentences), lambda: data), as_json)


def calibrate(
    runs: Runs,
    out: Out,
    classifier: ClassifierName = None,
    policy: PolicyToRead = "observe",
    false_alarms: Annotated[
        str | None, typer.Option(metavar="SHARE", help="The rate to serve, as 0.1 or 10%; else the policy's.")
    ] = None,
    labels: Labels = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Keep a classifier's weights, and reset its alarm thresholds from your agent's runs."""
    guard = Guard(policy, classifier=classifier)
    rate = guard.policy.false_alarms
    try:
        if false_alarms is not None:
            rate = float(yaml_file.percent(false_alarms))
    except ValueError:
        raise InputError(f"--false-alarms is a share, such as 0.1 or 10%, not {false_alarms!r}") from None
    _require_classifier_file(out)
    read = read_with_progress(runs, labels, skip_broken, guard.policy)
    done = learning.calibrate(
        read, guard.classifier, false_alarms=rate, name=out.stem, tools=guard.policy.tools
    )
    done.classifier.save(out)

    before = guard.classifier.threshold(rate)
    after = done.classifier.threshold(rate)
    asked = f"{rate * 100:g}%"
    kind = "Passing runs" if done.labelled else "Runs"
    table = rates_table(f"Runs that ever alarm, with {asked} asked", done.rates, kind)
    change = f"The threshold for {asked} goes from {before:.3f} to {after:.3f}."
    data = {
        "out": str(out),
        "runs": len(done.classifier.peaks),
        "labelled": done.labelled,
        "false_alarms": rate,
        "threshold": after,
        "threshold_before": before,
        "rates": [asdict(rate) for rate in done.rates],
        "notes": done.notes,
    }
    sentences = map(Sentence, [*done.notes, change, _how_to_use(out)])
    show(Report("Calibration", (table, *sentences), lambda: data), as_json)


def evaluate(
    runs: Runs,
    classifier: ClassifierName = None,
    policy: PolicyToRead = "observe",
    train_on: Annotated[
        list[Path] | None, typer.Option(metavar="RUNS", help="Fit the baselines to these runs instead.")
    ] = None,
    judge: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Measure this judge, such as openai:gpt-5-mini.")
    ] = None,
    labels: Labels = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Measure a classifier beside the baselines, on tasks that it has not seen; or a judge."""
    guard = Guard(policy, classifier=classifier)
    read = read_with_progress(runs, labels, skip_broken, guard.policy)
    if judge:
        settings = {}
        if guard.policy.judge:
            settings = guard.policy.judge.model_dump(exclude={"command", "executable"})
        config = yaml_file.validate({**settings, "model": judge}, Judge)
        guard = Guard(guard.policy.model_copy(update={"judge": config}), classifier=guard.classifier)
        show(learning.evaluate_judge(read, guard).report(), as_json)
        return
    training = None
    if train_on:
        training = read_with_progress(train_on, labels, skip_broken, guard.policy)
    evaluation = learning.evaluate(read, guard.classifier, train_on=training, tools=guard.policy.tools)
    show(evaluation.report(), as_json)


def _require_classifier_file(out: Path) -> None:
    """Refuse, before the work, to write over anything but a classifier."""
    if out.is_dir():
        raise InputError("--out names a folder; give a file, such as my-agent.json", out)
    try:
        if out.exists() and out.stat().st_size:
            load_classifier(out)
    except InputError as error:
        raise InputError(f"will not be overwritten ({error.cause})", out) from None


def _how_to_use(out: Path) -> str:
    return f"Wrote {out}. To use it, put `classifier: {out}` in a policy, or pass `--classifier {out}`."
