"""The answer to an experiment: each arm's figures, and whether it helps."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.experiments import report as wording
from guardrail.experiments.figures import (
    AnswerFigures,
    Comparison,
    Design,
    Trial,
    best_arm,
    compare,
    summarise,
)
from guardrail.report import Report, Table

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Answer(AnswerFigures):
    """The result of a comparison. docs/results.md describes its fields."""

    _between: Callable[[str, str, int], Comparison] = field(repr=False, compare=False)

    @property
    def headline(self) -> str | None:
        """The arm to choose, or those that tie."""
        return wording.headline(self)

    def comparing(self, arm: str, against: str) -> "Answer":
        """This answer, also comparing `arm` with `against`. The interval is widened for every pair."""
        for name in (arm, against):
            if name not in self.arms:
                raise InputError(unknown("arm", name, self.arms))
        if arm == against:
            raise InputError(f"name two different arms to compare, not {arm!r} twice")
        if any((c.arm, c.against) == (arm, against) for c in self.comparisons):
            return self
        added = self._between(arm, against, math.comb(len(self.arms), 2))
        return replace(self, comparisons=[*self.comparisons, added])

    @property
    def sentences(self) -> list[str]:
        return [wording.conclusion(comparison) for comparison in self.comparisons]

    def to_json(self) -> dict[str, Any]:
        data = {"format": FORMAT, "headline": self.headline, **asdict(self)}
        del data["_between"]
        for comparison, sentence in zip(data["comparisons"], self.sentences, strict=True):
            comparison["sentence"] = sentence
        return data

    def report(self, gate: Sequence[str] | None = None) -> Report:
        """`gate` holds the regressions, if a gate was checked."""
        checked = None if gate is None else {"passed": not gate, "regressions": gate}
        title = f"A/B test: {self.name}" if self.name else "A/B test"
        return Report(title, list(wording.parts(self, gate)), lambda: {**self.to_json(), "gate": checked})

    def html(self) -> str:
        """One page that needs no network."""
        return self.report().html()


def answer(
    trials: Iterable[Trial],
    *,
    control: str,
    name: str = "",
    paired: bool = True,
    apart: Collection[str] = (),
    holdouts: Mapping[str, str] | None = None,
    primary: str | None = None,
    also_against: Sequence[str] = (),
    reusing_runs: Collection[str] = (),
    only_stopping: Collection[str] = (),
    descriptions: Mapping[str, str] | None = None,
    notes: Iterable[str] = (),
    tables: Iterable[Table] = (),
    cost_unit: str = "dollars",
) -> Answer:
    """Compare every arm with the control.

    Args:
        trials: The trials of all arms.
        control: The arm that the others are compared with.
        name: The title of the answer.
        paired: Whether a trial and its control were one run until a rule fired.
        apart: Arms that shared no steps with the control, although the experiment is paired.
        holdouts: For live traffic, the arm of held-out runs for each guarded arm.
        primary: An arm named beforehand, whose interval is not widened for the other comparisons.
        also_against: More arms that the rest are compared with.
        reusing_runs: Arms that use one recorded run in several trials, and so have no pass@k.
        only_stopping: Arms that only stop recorded runs, and so cannot gain success.
        descriptions: What each arm does, in words.
        notes: Warnings to show.
        tables: More tables to show, last.
        cost_unit: What the trials' costs count.
    """
    arms: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        arms[trial.arm].append(trial)
    if not arms:
        raise InputError("there are no trials to compare")
    for arm in filter(None, (control, primary, *also_against)):
        if arm not in arms:
            raise InputError(unknown("arm", arm, arms))
    others = [arm for arm in arms if arm != control]
    design: Design = "paired"
    if holdouts is not None:
        design = "holdout"
    elif not paired or (others and all(arm in apart for arm in others)):
        design = "independent"
    pairs = [(arm, control) for arm in others] if holdouts is None else list(holdouts.items())
    pairs += [(arm, rival) for rival in also_against for arm in others if arm not in also_against]

    def between(arm: str, rival: str, among: int = len(pairs)) -> Comparison:
        shares_steps = control in (arm, rival) and arm not in apart and rival not in apart
        own_design = design
        if design == "paired" and not shares_steps:
            own_design = "independent"
        if {arm, rival} == {primary, control}:
            among = 1
        can_gain = not (arm in only_stopping and rival == control)
        return compare(arms[arm], arms[rival], own_design, among, can_gain=can_gain)

    comparisons = [between(arm, rival) for arm, rival in pairs]
    summaries = {arm: summarise(arm, arms[arm], arm in reusing_runs) for arm in (control, *others)}
    # Different policies on live traffic did not get their runs by chance, so they cannot be ranked.
    best = None
    if holdouts is None or (holdouts and len(arms) == 2):
        best = best_arm(summaries, between)
    return Answer(
        name=name,
        design=design,
        control=control,
        primary=primary,
        arms=summaries,
        comparisons=comparisons,
        notes=[*notes, *wording.gaps(summaries.values())],
        tables=list(tables),
        best=best,
        descriptions={arm: text for arm, text in (descriptions or {}).items() if arm in arms},
        cost_unit=cost_unit,
        _between=between,
    )
