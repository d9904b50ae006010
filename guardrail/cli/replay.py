"""`guardrail replay`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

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
    replayed = []
    kinds: dict[str, Any] = {"tools": guard.policy.tools, "irreversible": guard.policy.irreversible}
    read = read_runs(runs, labels, skip_broken=skip_broken, **kinds)
    if not run:
        read = progress(read, "Scoring runs")
    for recorded in read:
        if run not in (None, recorded.run_id, recorded.task_id):
            continue
        scored = replay(guard, recorded)
        simulated = policy is not None or not recorded.guarded  # the default policy had no part in a journal
        replayed.append(_RunSummary.of(scored, simulated))
        if as_json:
            print_json(_as_json(scored, simulated))
        elif run is not None:
            show(_step_by_step(scored, guard, simulated))
    if run is not None and not replayed:
        raise InputError(f"no run has the id {run!r}; `guardrail replay --json` lists the ids")
    if run is None and not as_json:
        show(_summary(replayed, guard))


class _RunSummary(NamedTuple):
    """The little that a summary needs of a run."""

    label: bool | None
    model: str
    day: str
    steps: int
    alarmed: bool
    symptoms: set[str]
    acted: set[str] | None  # the rules that did; None unless it is a journal
    would_act: set[str] | None  # None unless the rules were simulated

    @classmethod
    def of(cls, scored: ScoredRun, simulated: bool) -> "_RunSummary":
        run = scored.run
        acted = would_act = None
        if run.guarded:
            acted = set(map(_name, run.guarded.interventions))
        if simulated:
            would_act = set(map(_name, scored.interventions))
        day = (run.started or "")[:10]
        alarmed = scored.alarm_step is not None
        symptoms = {name for _, name in scored.symptoms}
        return cls(
            run.success, run.model or "", day, len(scored.readings), alarmed, symptoms, acted, would_act
        )


def _summary(runs: list[_RunSummary], guard: Guard) -> Report:
    totals = Counter(run.label for run in runs)
    labels = [label for label in LABELS if totals[label]]
    columns = [f"of {LABELS[label]}" for label in labels]

    def shares(holds: Iterable[tuple[bool | None, bool]]) -> Iterator[str]:
        """For each label, the share of its runs of which something holds."""
        counts = Counter(holds)
        for label in labels:
            among = counts[label, True] + counts[label, False]
            yield f"{counts[label, True] / among:.0%} ({counts[label, True]:,})" if among else UNKNOWN

    def alarms(groups: Mapping[str, list[_RunSummary]]) -> list[list[str]]:
        return [
            [name or "(not recorded)", f"{len(own):,}", *shares((run.label, run.alarmed) for run in own)]
            for name, own in sorted(groups.items())
        ]

    by_model = defaultdict(list)
    by_day = defaultdict(list)
    for run in runs:
        if guard.classifier.knows(run.model):
            by_model[run.model].append(run)
        else:
            by_model[f"{run.model} *"].append(run)
        by_day[run.day].append(run)

    kinds = ", ".join(f"{totals[label]:,} {LABELS[label]}" for label in labels)
    steps = count(sum(run.steps for run in runs), "step")
    rate = f"{guard.policy.false_alarms * 100:g}%"
    of_models = alarms(by_model) + alarms({"all": runs})
    parts: list[Part] = [
        Sentence(f"Scored {count(len(runs), 'run')} ({kinds}), {steps}."),
        Sentence(f"Classifier {guard.classifier.name}, at {rate} false alarms."),
        Table("Runs that alarm, by model", ["model", "runs", *columns], of_models),
    ]
    if any(name.endswith(" *") for name in by_model):
        advice = "so that rate may not hold: see `guardrail calibrate`"
        parts.append(Sentence(f"* Not calibrated on this model, {advice}."))
    if any(by_day):
        parts.append(Table("Runs that alarm, by day", ["day", "runs", *columns], alarms(by_day)))
    for title, column, field in (
        ("that show a symptom", "symptom", "symptoms"),
        ("in which a rule really acted", "rule", "acted"),
        (f"in which a rule of {guard.policy.name} would act", "rule", "would_act"),
    ):
        known = [(run.label, names) for run in runs if (names := getattr(run, field)) is not None]
        seen = sorted({name for _, names in known for name in names})
        if rows := [[name, *shares((label, name in names) for label, names in known)] for name in seen]:
            parts.append(Table(f"Runs {title}", [column, *columns], rows))
        elif known:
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
            what = f"did {made.action}: {made.reason}"
            if made.held:
                what = f"held back {made.action}: {made.held}"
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
