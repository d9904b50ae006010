"""Recorded runs from logs, journals and CSVs of outcomes, and the verdicts that reject them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from guardrail.errors import InputError, unknown
from guardrail.monitor.classifier import load_classifier
from guardrail.monitor.spend import total_price
from guardrail.replay import score
from guardrail.rules.policy import Policy
from guardrail.rules.rule import symptom_names
from guardrail.trajectory.readers import Where, fields, read_runs
from guardrail.trajectory.readers.sheets import SUFFIXES, Outcome, letters, read_outcomes
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.verdict import VERDICT_SIGNALS
from guardrail.util.text import count, quote

PERFECT = (
    "`perfect` rejects exactly the runs that failed, as a benchmark's hidden tests would. You do not have"
    " those tests, so this is the ceiling; a real verdict, such as 70%/15%, is what to expect."
)
_flag = cache(fields.label_from)  # a large table repeats a few words


class KnownRun(NamedTuple):
    outcome: Outcome
    run: RecordedRun | None = None  # None for a row of a CSV

    @property
    def estimated(self) -> bool:
        """Whether its tokens are guessed from the text."""
        return bool(self.run and (self.run.estimated or not self.run.tokens))


def read_known_runs(
    paths: Where | Iterable[Where],
    labels: Where | None,
    notes: list[str],
    *,
    policy: Policy | None = None,
    price: float | None = None,
    skip_broken: bool = False,
) -> list[KnownRun]:
    """The runs that a policy can be played on.

    Args:
        paths: Logs, journals, folders of them, or CSVs of outcomes.
        labels: Labels that replace those in the logs. A CSV may also give each run its task.
        notes: Gains a line for each kind of run that is left out.
        policy: Gives the kinds of tools, and prices for logs that record usage but no cost.
        price: Dollars for a million tokens, in place of the logs' costs.
        skip_broken: Pass over broken logs with a warning.
    """
    policy = policy or Policy()
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    given = [Path(path) for path in paths]
    sheets = {path.resolve(): path for path in given if path.suffix.lower() in SUFFIXES}
    logs = [path for path in given if path.suffix.lower() not in SUFFIXES]
    if labels and not logs:
        raise InputError("--labels is for logs and journals; a CSV of outcomes has its own success column")
    known = [KnownRun(outcome) for sheet in sheets.values() for outcome in read_outcomes(sheet)]
    kinds: dict[str, Any] = {"tools": policy.tools, "irreversible": policy.irreversible}
    runs = sorted(read_runs(logs, labels, skip_broken=skip_broken, **kinds), key=lambda run: run.run_id)
    known += [KnownRun(_outcome_of(run, policy, price), run) for run in runs]

    # Even the runs that an acting policy left alone are no fair sample: they are those without trouble.
    acting = set()
    for run in runs:
        if run.guarded and (actions := [made.action for made in run.guarded.interventions]):
            only_records_a_verdict = actions == ["stop"] and any(step.final for step in run.steps()[-1:])
            if not only_records_a_verdict:
                acting.add(run.guarded.policy)
    unusable: dict[str, Callable[[Outcome, RecordedRun | None], object]] = {
        "without a label": lambda outcome, _: outcome.success is None,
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
    if nameless := sum(bool(run and not run.task_id) for _, run in known):
        notes.append(
            f"No task is named in {count(nameless, 'run')}, so each counts as a task of its own. To match"
            " attempts at one task, give --labels a CSV with the columns run_id, task_id and success."
        )
    return known


def _outcome_of(run: RecordedRun, policy: Policy, price: float | None) -> Outcome:
    steps = run.steps(policy.tools)
    columns = {}
    if run.guarded and run.guarded.verdict:
        columns = {name: str(value) for name, value in run.guarded.verdict.signals.items()}
    cost = run.cost
    judge_cost = None
    if price is not None and steps:
        if not run.tokens:
            run.tokens = score(run, policy, load_classifier(policy.classifier)).tokens
            run.estimated = True
        cost = run.tokens * price / 1e6
    elif cost is None and steps:
        cost = total_price(run.model, (step.usage for step in steps), policy.prices)
    elif cost and run.guarded and any(VerdictSource(name).asks_a_model for name in columns):
        # A judge or a reviewer was asked after the last step, and is paid only by a policy that asks it.
        judge_cost = cost - (run.guarded.steps[-1].cost or 0)
        cost -= judge_cost
    if run.condition:
        columns["condition"] = run.condition
    task = run.task_id or run.run_id
    return Outcome(task, run.model or "", run.success, cost, len(steps), judge_cost, columns=columns)


@dataclass(frozen=True)
class VerdictSource:
    """What rejects an attempt: a recorded column, or the shares of wrong and of right work."""

    name: str
    shares: tuple[float, float] | None = None  # None: `name` is a column

    @cached_property
    def _named_signal(self) -> str | None:
        name = letters(self.name.partition(":")[0])
        signals = (*VERDICT_SIGNALS, "alarm", *symptom_names())
        return next((signal for signal in signals if letters(signal) == name), None)

    @property
    def signal(self) -> str:
        """The live signal that it stands for."""
        return self._named_signal or "check_passes"

    @property
    def key(self) -> str | None:
        """The key of a policy that sets up that signal: `check`, `judge` or `reviewer`."""
        if self == NO_VERDICT or self.signal not in VERDICT_SIGNALS:
            return None
        return VERDICT_SIGNALS[self.signal].key

    @property
    def asks_a_model(self) -> bool:
        return self.key in ("judge", "reviewer")

    @cached_property
    def says_pass(self) -> bool:
        """Whether true in its column accepts the work, as for `check_passes`."""
        return not rejecting_value(self._named_signal or "")

    def chance(self, outcome: Outcome) -> float | None:
        """The chance that it rejects `outcome`. None if no verdict was recorded."""
        if self.shares:
            of_wrong, of_right = self.shares
            return of_right if outcome.success else of_wrong
        try:
            flag = _flag(outcome.columns.get(self.name))
        except InputError as error:
            raise InputError(f"column {quote(self.name)}: {error.cause}", *(outcome.place or ())) from None
        if flag is None:
            return None
        return float(flag != self.says_pass)

    def cost(self, outcome: Outcome) -> float | None:
        """What this verdict cost on `outcome`, if that was recorded."""
        if self == NO_VERDICT:
            return 0.0
        return outcome.judge_cost if self.asks_a_model else outcome.check_cost

    def notes(self, outcomes: Sequence[Outcome]) -> Iterator[str]:
        """What a reader should know about this verdict on these `outcomes`."""
        if self.name == "perfect":
            yield PERFECT
        if missing := sum(self.chance(outcome) is None for outcome in outcomes):
            yield f"{self.name} is unknown for {count(missing, 'run')}, so those are not rejected."
        if self.says_pass and any(outcome.place for outcome in outcomes):
            yield f"In the column {self.name}, false rejects an attempt."


def rejecting_value(signal: str) -> bool:
    """The value of `signal` that goes against the work."""
    return signal not in VERDICT_SIGNALS or VERDICT_SIGNALS[signal].against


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
    shares = []
    for part in text.split("/"):  # 70%, 70 or 0.7
        number = fields.number(part.rstrip("%").replace(",", "."))
        if number is None or number > 100:
            raise InputError(f"--verdict: write each share from 0% to 100%, as in 70%/15%, not {quote(part)}")
        if "%" in part or number > 1:
            number /= 100
        shares.append(number)
    wrong, right = shares
    return [VerdictSource(f"{wrong * 100:g}%/{right * 100:g}%", (wrong, right))]
