"""Recorded runs from logs, journals and CSVs of outcomes, and the verdicts that turn them down."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from guardrail.errors import InputError, unknown
from guardrail.rules.conditions import symptom_names
from guardrail.trajectory.dialects import parse_message
from guardrail.trajectory.readers import fields, read_runs
from guardrail.trajectory.readers.outcomes import SUFFIXES, Outcome, read_outcomes
from guardrail.trajectory.readers.sheets import letters
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.text import count, quote

Where = str | os.PathLike[str]
VERDICT_SIGNALS = ("check_passes", "regression", "rejected")
PERFECT = (
    "`perfect` turns down exactly the runs that failed, as a benchmark's hidden tests would. You do not have"
    " those tests, so this is the ceiling; a real verdict, such as 70%/15%, is what to expect."
)
_flag = cache(fields.verdict)  # a large table repeats a few words


class KnownRun(NamedTuple):
    outcome: Outcome
    run: RecordedRun | None = None  # None for a row of a CSV


def read_known_runs(paths: Where | Iterable[Where], labels: Where | None, notes: list[str]) -> list[KnownRun]:
    """The runs in `paths` that a policy can be played on. `notes` gains a line for each kind left out."""
    given = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    sheets = {path.resolve(): path for path in given if path.suffix.lower() in SUFFIXES}
    logs = [path for path in given if path.suffix.lower() not in SUFFIXES]
    if labels and not logs:
        raise InputError("--labels is for logs and journals; a CSV of outcomes has its own success column")
    known = [KnownRun(outcome) for sheet in sheets.values() for outcome in read_outcomes(sheet)]
    runs = sorted(read_runs(logs, labels), key=lambda run: run.run_id)
    known += [KnownRun(_outcome_of(run), run) for run in runs]

    # Even the runs that an acting policy left alone are no fair sample: they are those without trouble.
    acting = {run.guarded.policy for run in runs if run.guarded and run.guarded.interventions}
    unusable: dict[str, Callable[[Outcome, RecordedRun | None], object]] = {
        "without a verdict": lambda outcome, _: outcome.success is None,
        "under a policy that intervened": lambda _, run: (
            run and run.guarded and run.guarded.policy in acting and not run.guarded.held_out
        ),
        "without recorded steps": lambda outcome, run: run and not outcome.steps,
    }
    for why, test in unusable.items():
        kept = [each for each in known if not test(*each)]
        if len(kept) < len(known):
            notes.append(f"Left out: {count(len(known) - len(kept), 'run')} {why}.")
        known = kept
    if not known:
        raise InputError(" ".join(["no run can be used.", *notes]))
    return known


def _outcome_of(run: RecordedRun) -> Outcome:
    replies = sum(parse_message(message).role == "assistant" for message in run.messages)
    return Outcome(run.task_id or run.run_id, run.model or "", run.success, run.cost, replies)


@dataclass(frozen=True)
class VerdictSource:
    """What turns an attempt down: a recorded column, or the shares of wrong and of right work."""

    name: str
    shares: tuple[float, float] | None = None  # None: `name` is a column

    @cached_property
    def signal(self) -> str:
        """The live signal that it stands for."""
        named = letters(self.name.partition(":")[0])
        signals = (*VERDICT_SIGNALS, "alarm", *symptom_names())
        return next((signal for signal in signals if letters(signal) == named), "check_passes")

    @cached_property
    def says_pass(self) -> bool:
        """Whether true in its column accepts the work, unlike in every other column."""
        return letters(self.name.partition(":")[0]) == "checkpasses"

    def chance(self, outcome: Outcome) -> float | None:
        """The chance that it turns `outcome` down. None if no verdict was recorded."""
        if self.shares:
            return self.shares[1] if outcome.success else self.shares[0]
        try:
            flag = _flag(outcome.columns.get(self.name))
        except InputError as error:
            raise InputError(f"column {quote(self.name)}: {error.cause}", *(outcome.place or ())) from None
        return None if flag is None else float(flag != self.says_pass)

    def cost(self, outcome: Outcome) -> float | None:
        """What this verdict cost on `outcome`, if that was recorded."""
        if self == NO_VERDICT:
            return 0.0
        return outcome.judge_cost if self.signal == "rejected" else outcome.check_cost


NO_VERDICT = VerdictSource("none", (0.0, 0.0))


def verdict_sources(given: str | None, outcomes: Sequence[Outcome]) -> list[VerdictSource]:
    """The verdict that `--verdict` has `given`, or else each column of `outcomes` named after a verdict."""
    columns = list(dict.fromkeys(name for outcome in outcomes for name in outcome.columns))
    if given is None:
        signals = set(map(letters, VERDICT_SIGNALS))
        return [VerdictSource(name) for name in columns if letters(name.partition(":")[0]) in signals]
    if given in columns:
        return [VerdictSource(given)]
    named = {letters(name): VerdictSource(name) for name in columns}
    named |= {"perfect": VerdictSource("perfect", (1.0, 0.0)), "none": NO_VERDICT}
    if found := named.get(letters(given)):
        return [found]
    if not re.fullmatch(r"[\d.,]+%?/[\d.,]+%?", text := "".join(given.split())):
        choices = unknown("verdict", given, [*columns, "perfect", "none"])
        raise InputError(f"{choices} (or give two shares, of wrong and of right work, such as 70%/15%)")
    wrong, right = (_share(part, percent="%" in text) for part in text.split("/"))
    return [VerdictSource(f"{wrong * 100:g}%/{right * 100:g}%", (wrong, right))]


def _share(text: str, percent: bool) -> float:
    number = fields.number(text.rstrip("%").replace(",", "."))
    if (
        number is None
        or number > (100 if percent else 1)
        or (percent and "%" not in text and 0 < number <= 1)
    ):
        raise InputError(f"--verdict: write each share from 0% to 100%, as in 70%/15%, not {quote(text)}")
    return number / 100 if percent else number
