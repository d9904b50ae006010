"""`guardrail replay`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer

from guardrail.cli.common import ClassifierName, Json, Labels, Runs, SkipBroken, print_json, progress
from guardrail.cli.reports import show
from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.replay import ScoredRun, replay
from guardrail.report import UNKNOWN, Part, Report, Sentence, Table
from guardrail.rules.match import show_call
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import Intervention
from guardrail.util.text import count, shorten

LABELS = {True: "passing", False: "failing", None: "unlabelled"}
ByLabel = Counter[bool | None]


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
    run: Annotated[str | None, typer.Option(metavar="ID", help="Show this run or task step by step.")] = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Score recorded runs step by step, and show where each rule would fire."""
    guard = Guard(policy or "default", classifier=classifier)
    summary = _Summary()
    read = read_runs(
        runs,
        labels,
        skip_broken=skip_broken,
        tools=guard.policy.tools,
        irreversible=guard.policy.irreversible,
    )
    if not run:
        read = progress(read, "Scoring runs")
    for recorded in read:
        if run not in (None, recorded.run_id, recorded.task_id):
            continue
        scored = replay(guard, recorded)
        simulated = policy is not None or not recorded.guarded  # the default policy had no part in a journal
        summary.add(scored, simulated)
        if as_json:
            print_json(_as_json(scored, simulated))
        elif run is not None:
            show(_step_by_step(scored, guard, simulated))
    if run is not None and not summary.runs["all"]:
        raise InputError(f"no run has the id {run!r}; `guardrail replay --json` lists the ids")
    if run is None and not as_json:
        show(summary.report(guard))


class _Summary:
    """Counts of runs by label. `runs` and `alarms` are keyed by a group of runs, and the rest by a name."""

    def __init__(self) -> None:
        self.steps = 0
        self.runs: dict[str | tuple[str, str], ByLabel] = defaultdict(Counter)
        self.alarms: dict[str | tuple[str, str], ByLabel] = defaultdict(Counter)
        self.symptoms: dict[str, ByLabel] = defaultdict(Counter)
        self.acted: dict[str, ByLabel] = defaultdict(Counter)
        self.would_act: dict[str, ByLabel] = defaultdict(Counter)

    def add(self, scored: ScoredRun, simulated: bool) -> None:
        run = scored.run
        self.steps += len(scored.readings)
        for group in ("all", ("model", run.model or ""), ("day", (run.started or "")[:10])):
            self.runs[group][run.success] += 1
            self.alarms[group][run.success] += scored.alarm_step is not None
        for name in {name for _, name in scored.symptoms}:
            self.symptoms[name][run.success] += 1
        if run.guarded:
            self.runs["journals"][run.success] += 1
            for rule in set(map(_name, run.guarded.interventions)):
                self.acted[rule][run.success] += 1
        if simulated:
            self.runs["simulated"][run.success] += 1
            for rule in set(map(_name, scored.interventions)):
                self.would_act[rule][run.success] += 1

    def report(self, guard: Guard) -> Report:
        everyone = self.runs["all"]
        labels = [label for label in LABELS if everyone[label]]
        columns = [f"of {LABELS[label]}" for label in labels]

        def shares(counts: ByLabel, among: ByLabel) -> list[str]:
            return [f"{counts[k] / among[k]:.0%} ({counts[k]:,})" if among[k] else UNKNOWN for k in labels]

        def alarm_row(name: str, group: str | tuple[str, str]) -> list[str]:
            return [name, f"{self.runs[group].total():,}", *shares(self.alarms[group], self.runs[group])]

        def names(kind: str) -> list[str]:
            return sorted(group[1] for group in self.runs if group[0] == kind)

        kinds = ", ".join(f"{everyone[label]:,} {LABELS[label]}" for label in labels)
        uncalibrated = {model for model in names("model") if not guard.classifier.knows(model)}
        models = []
        for model in names("model"):
            name = model or "(not recorded)"
            if model in uncalibrated:
                name = f"{model} *"
            models.append(alarm_row(name, ("model", model)))
        parts: list[Part] = [
            Sentence(f"Scored {count(everyone.total(), 'run')} ({kinds}), {count(self.steps, 'step')}."),
            Sentence(
                f"Classifier {guard.classifier.name}, at {guard.policy.false_alarms * 100:g}% false alarms."
            ),
            Table(
                "Runs that alarm, by model", ["model", "runs", *columns], [*models, alarm_row("all", "all")]
            ),
        ]
        if uncalibrated:
            parts.append(
                Sentence(
                    "* Not calibrated on this model, so that rate may not hold: see `guardrail calibrate`."
                )
            )
        if any(names("day")):
            days = [alarm_row(day or "(not recorded)", ("day", day)) for day in names("day")]
            parts.append(Table("Runs that alarm, by day", ["day", "runs", *columns], days))
        for title, column, counts, among in (
            ("that show a symptom", "symptom", self.symptoms, everyone),
            ("in which a rule really acted", "rule", self.acted, self.runs["journals"]),
            (
                f"in which a rule of {guard.policy.name} would act",
                "rule",
                self.would_act,
                self.runs["simulated"],
            ),
        ):
            rows = [[name, *shares(counts[name], among)] for name in sorted(counts)]
            if rows:
                parts.append(Table(f"Runs {title}", [column, *columns], rows))
            elif among:
                parts.append(Sentence(f"No runs {title}."))
        return Report("Replay", parts)


def _step_by_step(scored: ScoredRun, guard: Guard, simulated: bool) -> Report:
    guarded = scored.run.guarded
    numbers: Mapping[int, int] = {}  # a journal's own numbers count the abandoned steps too
    fired: dict[str, Sequence[Intervention]] = {}
    if guarded:
        numbers = dict(enumerate((step.number for step in guarded.steps if step.survived), 1))
        fired["fired"] = guarded.interventions
    if simulated:
        fired["would fire"] = [replace(m, step=numbers.get(m.step, m.step)) for m in scored.interventions]

    rows = []
    for place, (step, reading) in enumerate(zip(scored.steps, scored.readings, strict=True), 1):
        number = numbers.get(place, place)
        kind = "+".join(dict.fromkeys(call.kind for call in step.calls)) or "reply"
        did = shorten("; ".join(map(show_call, step.calls)) or step.text, 60)
        flags = {"ALARM": reading.alarm, "failed": any(call.failed for call in step.calls)}
        seen = ", ".join([*(name for name, holds in flags.items() if holds), *reading.symptoms])
        rules = (", ".join(_name(m) for m in made if m.step == number) for made in fired.values())
        rows.append([number, f"{reading.risk:.0%}", kind, did, seen, *rules])
    title = f"{scored.run.run_id} ({LABELS[scored.run.success]})"
    table = Table(title, ["step", "risk", "kind", "what it did", "seen", *fired], rows)

    lines = [f"The alarm is true above {guard.classifier.threshold(guard.policy.false_alarms):.0%}."]
    if scored.readings and (reasons := scored.readings[-1].reasons):
        lines.append(f"What raises the last risk most: {'; '.join(reasons)}.")
    if guarded:
        if not guarded.interventions:
            lines.append("In the live run, no rule acted.")
        for made in (*guarded.interventions, *guarded.held):
            what = (
                f"held back {made.action}: {made.held}" if made.held else f"did {made.action}: {made.reason}"
            )
            lines.append(f"In the live run, at step {made.step}, rule {made.rule} {what}.")
    for made in fired.get("would fire", ()):
        lines.append(f"Step {made.step}, rule {made.rule} would {made.action}: {made.reason}.")
    return Report(title, (table, *map(Sentence, lines)))


def _as_json(scored: ScoredRun, simulated: bool) -> dict[str, Any]:
    def listed(interventions: Iterable[Intervention]) -> list[dict[str, Any]]:
        keys = ("step", "action", "rule", "reason")
        return [{key: getattr(made, key) for key in keys} for made in interventions]

    data: dict[str, Any] = {
        "run_id": scored.run.run_id,
        "risk": scored.risk,
        "alarm_step": scored.alarm_step,
        "symptoms": [{"step": step, "name": name} for step, name in scored.symptoms],
        "interventions": listed(scored.interventions),
    }
    if scored.run.guarded:
        data["fired"] = listed(scored.run.guarded.interventions)
        if not simulated:
            data["interventions"] = data["fired"]
    return data


def _name(made: Intervention) -> str:
    return f"{made.rule}: {made.action}"
