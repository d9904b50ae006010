"""The answer to an experiment: each arm's figures, and whether it helps."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.experiments.results import plots as show_plots
from guardrail.experiments.results import sentences as show
from guardrail.experiments.results import tables as show_tables
from guardrail.experiments.results.arm import ArmSummary, summarise
from guardrail.experiments.results.comparison import Comparison, Design, compare
from guardrail.experiments.results.trial import Trial
from guardrail.report.page import render
from guardrail.report.table import Table

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Answer:
    name: str
    design: Design
    control: str
    primary: str | None
    arms: dict[str, ArmSummary]
    comparisons: list[Comparison]
    notes: list[str]
    tables: list[Table]  # the caller's own, shown last

    @property
    def sentences(self) -> list[str]:
        return [show.sentence(comparison) for comparison in self.comparisons]

    def to_json(self) -> dict[str, Any]:
        data = {"format": FORMAT, **asdict(self)}
        for comparison, sentence in zip(data["comparisons"], self.sentences, strict=True):
            comparison["sentence"] = sentence
        return data

    def html(self, gate: Sequence[str] | None = None) -> str:
        """One page that needs no network. `gate` holds the regressions, if a gate was checked."""
        return render(
            "guardrail.experiments.results",
            "answer.html",
            answer=self,
            show=show,
            tables=show_tables,
            plots=show_plots,
            gate=gate,
        )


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
    notes: Iterable[str] = (),
    tables: Iterable[Table] = (),
) -> Answer:
    """Compare every arm with `control`, and the guarded ones with each of `also_against`.

    The intervals are corrected for one another, but for that of `primary`, an arm named beforehand.
    Arms `apart` shared no steps with the control, though the experiment is `paired`.
    For live traffic, `holdouts` maps each guarded arm to the arm of its own held-out runs.
    Of recordings, arms `reusing_runs` play one run in several trials, and those `only_stopping` cannot gain.
    """
    arms: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        arms[trial.arm].append(trial)
    for arm in filter(None, (control, primary, *also_against)):
        if arm not in arms:
            raise InputError(unknown("arm", arm, arms) if arms else "there are no trials to compare")
    design: Design = "holdout" if holdouts is not None else "paired" if paired else "independent"
    others = [arm for arm in arms if arm != control]
    pairs = [(arm, control) for arm in others] if holdouts is None else list(holdouts.items())
    pairs += [(arm, rival) for rival in also_against for arm in others if arm not in also_against]
    comparisons = [
        compare(
            arms[arm],
            arms[rival],
            "independent" if design == "paired" and (rival != control or arm in apart) else design,
            1 if (arm, rival) == (primary, control) else len(pairs),
            can_gain=arm not in only_stopping,
        )
        for arm, rival in pairs
    ]
    summaries = {arm: summarise(arm, arms[arm], arm in reusing_runs) for arm in (control, *others)}
    told = [*notes, *show.gaps(summaries.values())]
    return Answer(name, design, control, primary, summaries, comparisons, told, list(tables))
