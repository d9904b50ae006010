from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer

from guardrail.cli.common import (
    ClassifierName,
    Json,
    Labels,
    PolicyName,
    Runs,
    SkipBroken,
    print_json,
    progress,
    say,
    show_table,
)
from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.replay import Replay, replay
from guardrail.rules.match import show_call
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.text import shorten

VERDICTS = {True: "passing", False: "failing", None: "unlabelled"}


def command(
    runs: Runs,
    policy: PolicyName = "default",
    classifier: ClassifierName = None,
    labels: Labels = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Show this run, or this task's, step by step.")
    ] = None,
    skip_broken: SkipBroken = False,
    json: Json = False,
) -> None:
    """Score recorded runs step by step, and show where each rule would fire."""
    guard, summary = Guard(policy, classifier=classifier), Summary()
    chosen = (
        recorded
        for recorded in read_runs(runs, labels, skip_broken=skip_broken, tools=guard.policy.tools)
        if run in (None, recorded.run_id, recorded.task_id)
    )
    for recorded in progress(chosen, "Scoring runs") if run is None else chosen:
        summary.add(recorded, replayed := replay(guard, recorded))
        if json:
            print_json(_as_json(replayed))
        elif run is not None:
            _show_steps(recorded, replayed, guard)
    if run is not None and not summary.all.runs:
        raise InputError(f"no run has the id {run!r}; `guardrail replay --json` lists the ids")
    if run is None and not json:
        summary.show(guard)


@dataclass
class AlarmCounts:
    runs: Counter[bool | None] = field(default_factory=Counter)
    alarms: Counter[bool | None] = field(default_factory=Counter)

    def row(self, verdicts: Iterable[bool | None]) -> list[str]:
        return [f"{self.runs.total():,}", *(_share(self.alarms[v], self.runs[v]) for v in verdicts)]


class Summary:
    def __init__(self) -> None:
        self.steps, self.all = 0, AlarmCounts()
        self.models: dict[str, AlarmCounts] = defaultdict(AlarmCounts)
        self.days: dict[str, AlarmCounts] = defaultdict(AlarmCounts)
        self.rules: dict[str, Counter[bool | None]] = defaultdict(Counter)
        self.symptoms: dict[str, Counter[bool | None]] = defaultdict(Counter)

    def add(self, recorded: RecordedRun, replayed: Replay) -> None:
        self.steps += len(replayed.readings)
        model, day = self.models[recorded.model or ""], self.days[(recorded.started or "")[:10]]
        for tally in (self.all, model, day):
            tally.runs[recorded.success] += 1
            tally.alarms[recorded.success] += replayed.alarm_step is not None
        for rule in {f"{made.rule}: {made.action}" for made in replayed.interventions}:
            self.rules[rule][recorded.success] += 1
        for name in {name for _, name in replayed.symptoms}:
            self.symptoms[name][recorded.success] += 1

    def show(self, guard: Guard) -> None:
        runs, policy, rate = self.all.runs, guard.policy, f"{guard.policy.false_alarms * 100:g}%"
        verdicts = [verdict for verdict in VERDICTS if runs[verdict]]
        kinds = ", ".join(f"{runs[verdict]:,} {VERDICTS[verdict]}" for verdict in verdicts)
        say(f"Scored {runs.total():,} runs ({kinds}), {self.steps:,} steps.")
        say(f"Policy {policy.name}; classifier {guard.classifier.name}, at {rate} false alarms.\n")
        columns = [f"of {VERDICTS[verdict]}" for verdict in verdicts]
        others = {model for model in self.models if not guard.classifier.knows(model or None)}
        rows = [
            [(m or "(not recorded)") + " *" * (m in others), *t.row(verdicts)]
            for m, t in sorted(self.models.items())
        ]
        show_table(
            "Runs that alarm, by model",
            ["model", "runs", *columns],
            [*rows, ["all", *self.all.row(verdicts)]],
        )
        if others:
            say("* Not calibrated on this model, so that rate may not hold: see `guardrail calibrate`.\n")
        if any(self.days):
            rows = [
                [day or "(not recorded)", *tally.row(verdicts)] for day, tally in sorted(self.days.items())
            ]
            show_table("Runs that alarm, by day", ["day", "runs", *columns], rows)
        for title, name, counts in (
            ("show a symptom", "symptom", self.symptoms),
            ("a rule acts on", "rule", self.rules),
        ):
            rows = [
                [key, *(_share(count[v], runs[v]) for v in verdicts)] for key, count in sorted(counts.items())
            ]
            show_table(f"Runs that {title}", [name, *columns], rows) if rows else say(
                f"No runs that {title}."
            )


def _show_steps(recorded: RecordedRun, replayed: Replay, guard: Guard) -> None:
    fired = {made.step: made for made in replayed.interventions}
    rows = []
    for number, (step, reading) in enumerate(zip(replayed.steps, replayed.readings, strict=True), 1):
        kind = "+".join(dict.fromkeys(call.kind for call in step.calls)) or "reply"
        did = shorten("; ".join(map(show_call, step.calls)) or step.text, 60)
        seen = (
            ["ALARM"] * reading.alarm
            + ["failed"] * any(c.failed for c in step.calls)
            + list(reading.symptoms)
        )
        rule = f"{fired[number].rule}: {fired[number].action}" if number in fired else ""
        rows.append([number, f"{reading.risk:.0%}", kind, did, ", ".join(seen), rule])
    title = f"{recorded.run_id} ({VERDICTS[recorded.success]})"
    show_table(title, ["step", "risk", "kind", "what it did", "seen", "would fire"], rows)
    say(f"The alarm is true above {guard.classifier.threshold(guard.policy.false_alarms):.0%}.")
    if replayed.readings and (reasons := replayed.readings[-1].reasons):
        say(f"What raises the last risk most: {'; '.join(reasons)}.")
    for made in replayed.interventions:
        say(f"Step {made.step}, rule {made.rule} would {made.action}: {made.reason}.")
    for made in (*recorded.guarded.interventions, *recorded.guarded.held) if recorded.guarded else ():
        what = f"held back {made.action}: {made.held}" if made.held else f"did {made.action}: {made.reason}"
        say(f"In the live run, at executed step {made.step}, rule {made.rule} {what}.")


def _as_json(replayed: Replay) -> dict[str, Any]:
    keys = ("step", "action", "rule", "reason")
    return {
        "run_id": replayed.run_id,
        "risk": replayed.risk,
        "alarm_step": replayed.alarm_step,
        "symptoms": [{"step": step, "name": name} for step, name in replayed.symptoms],
        "interventions": [{key: getattr(made, key) for key in keys} for made in replayed.interventions],
    }


def _share(count: int, total: int) -> str:
    return f"{count / total:.0%} ({count:,})" if total else "-"
