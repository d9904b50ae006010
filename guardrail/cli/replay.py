from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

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
from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.replay import ScoredRun, replay
from guardrail.rules.match import show_call
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import Intervention, RecordedRun
from guardrail.util.text import count, shorten

VERDICTS = {True: "passing", False: "failing", None: "unlabelled"}


def command(
    runs: Runs,
    policy: Annotated[
        str | None,
        typer.Option(
            help="Show what this preset or YAML file would do. Without it, a journal shows what its own"
            " rules did, and another log what `default` would do."
        ),
    ] = None,
    classifier: ClassifierName = None,
    labels: Labels = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Show this run, or this task's, step by step.")
    ] = None,
    skip_broken: SkipBroken = False,
    json: Json = False,
) -> None:
    """Score recorded runs step by step, and show where each rule would fire."""
    guard, summary = Guard(policy or "default", classifier=classifier), Summary()
    chosen = (
        recorded
        for recorded in read_runs(runs, labels, skip_broken=skip_broken, tools=guard.policy.tools)
        if run in (None, recorded.run_id, recorded.task_id)
    )
    for recorded in progress(chosen, "Scoring runs") if run is None else chosen:
        replayed = replay(guard, recorded)
        simulated = policy is not None or not recorded.guarded
        if not simulated:  # the default policy had no part in this run
            replayed.interventions = []
        summary.add(recorded, replayed, simulated)
        if json:
            print_json(_as_json(recorded, replayed, simulated))
        elif run is not None:
            _show_steps(recorded, replayed, guard, simulated)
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
        self.journals, self.simulated = Counter[bool | None](), Counter[bool | None]()
        self.acted: dict[str, Counter[bool | None]] = defaultdict(Counter)
        self.would_act: dict[str, Counter[bool | None]] = defaultdict(Counter)
        self.symptoms: dict[str, Counter[bool | None]] = defaultdict(Counter)

    def add(self, recorded: RecordedRun, replayed: ScoredRun, simulated: bool) -> None:
        self.steps += len(replayed.readings)
        model, day = self.models[recorded.model or ""], self.days[(recorded.started or "")[:10]]
        for tally in (self.all, model, day):
            tally.runs[recorded.success] += 1
            tally.alarms[recorded.success] += replayed.alarm_step is not None
        if recorded.guarded:
            self.journals[recorded.success] += 1
            for rule in set(map(_name, recorded.guarded.interventions)):
                self.acted[rule][recorded.success] += 1
        if simulated:
            self.simulated[recorded.success] += 1
            for rule in set(map(_name, replayed.interventions)):
                self.would_act[rule][recorded.success] += 1
        for name in {name for _, name in replayed.symptoms}:
            self.symptoms[name][recorded.success] += 1

    def show(self, guard: Guard) -> None:
        runs, policy, rate = self.all.runs, guard.policy, f"{guard.policy.false_alarms * 100:g}%"
        verdicts = [verdict for verdict in VERDICTS if runs[verdict]]
        kinds = ", ".join(f"{runs[verdict]:,} {VERDICTS[verdict]}" for verdict in verdicts)
        say(f"Scored {count(runs.total(), 'run')} ({kinds}), {count(self.steps, 'step')}.")
        say(f"Classifier {guard.classifier.name}, at {rate} false alarms.\n")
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
        for title, name, counts, among in (
            ("that show a symptom", "symptom", self.symptoms, runs),
            ("in which a rule really acted", "rule", self.acted, self.journals),
            (f"in which a rule of {policy.name} would act", "rule", self.would_act, self.simulated),
        ):
            rows = [[key, *(_share(n[v], among[v]) for v in verdicts)] for key, n in sorted(counts.items())]
            if rows:
                show_table(f"Runs {title}", [name, *columns], rows)
            elif among:
                say(f"No runs {title}.")


def _show_steps(recorded: RecordedRun, replayed: ScoredRun, guard: Guard, simulated: bool) -> None:
    guarded = recorded.guarded
    # A journal's own numbers count the abandoned steps too.
    kept = dict(enumerate((step.number for step in guarded.steps if step.survived), 1)) if guarded else {}
    fired: dict[str, Sequence[Intervention]] = {}
    if guarded:
        fired["fired"] = guarded.interventions
    if simulated:
        fired["would fire"] = [replace(m, step=kept.get(m.step, m.step)) for m in replayed.interventions]
    rows = []
    for place, (step, reading) in enumerate(zip(replayed.steps, replayed.readings, strict=True), 1):
        number = kept.get(place, place)
        kind = "+".join(dict.fromkeys(call.kind for call in step.calls)) or "reply"
        did = shorten("; ".join(map(show_call, step.calls)) or step.text, 60)
        flags = {"ALARM": reading.alarm, "failed": any(call.failed for call in step.calls)}
        seen = ", ".join([*(name for name, holds in flags.items() if holds), *reading.symptoms])
        rules = (", ".join(_name(m) for m in made if m.step == number) for made in fired.values())
        rows.append([number, f"{reading.risk:.0%}", kind, did, seen, *rules])
    title = f"{recorded.run_id} ({VERDICTS[recorded.success]})"
    show_table(title, ["step", "risk", "kind", "what it did", "seen", *fired], rows)
    say(f"The alarm is true above {guard.classifier.threshold(guard.policy.false_alarms):.0%}.")
    if replayed.readings and (reasons := replayed.readings[-1].reasons):
        say(f"What raises the last risk most: {'; '.join(reasons)}.")
    if guarded and not guarded.interventions:
        say("In the live run, no rule acted.")
    for made in (*guarded.interventions, *guarded.held) if guarded else ():
        what = f"held back {made.action}: {made.held}" if made.held else f"did {made.action}: {made.reason}"
        say(f"In the live run, at step {made.step}, rule {made.rule} {what}.")
    for made in fired.get("would fire", ()):
        say(f"Step {made.step}, rule {made.rule} would {made.action}: {made.reason}.")


def _as_json(recorded: RecordedRun, replayed: ScoredRun, simulated: bool) -> dict[str, Any]:
    def listed(interventions: Iterable[Intervention]) -> list[dict[str, Any]]:
        keys = ("step", "action", "rule", "reason")
        return [{key: getattr(made, key) for key in keys} for made in interventions]

    data: dict[str, Any] = {
        "run_id": recorded.run_id,
        "risk": replayed.risk,
        "alarm_step": replayed.alarm_step,
        "symptoms": [{"step": step, "name": name} for step, name in replayed.symptoms],
        "interventions": listed(replayed.interventions),
    }
    if recorded.guarded:
        data["fired"] = listed(recorded.guarded.interventions)
        if not simulated:
            data["interventions"] = data["fired"]
    return data


def _name(made: Intervention) -> str:
    return f"{made.rule}: {made.action}"


def _share(part: int, total: int) -> str:
    return f"{part / total:.0%} ({part:,})" if total else "-"
