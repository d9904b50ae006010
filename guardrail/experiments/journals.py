"""Compare the runs that a policy guarded with those that its `holdout` left alone."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from guardrail.errors import InputError
from guardrail.experiments.results.answer import Answer, answer
from guardrail.experiments.results.trial import Firing, Trial
from guardrail.report.svg import percent
from guardrail.report.table import Table
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import Guarded, RecordedRun
from guardrail.util.text import count

Where = str | os.PathLike[str]
HELD_OUT = "held out"


class LiveTrial(NamedTuple):
    share: float  # of its policy's runs that are held out
    held_out: bool
    trial: Trial


def compare_journals(
    paths: Where | Iterable[Where],
    *,
    labels: Where | None = None,
    price: float | None = None,
    skip_broken: bool = False,
) -> Answer:
    """Compare each policy's runs with its own held-out runs.

    Args:
        paths: Journals, or folders of them.
        labels: A CSV or a SWE-bench report, whose verdicts replace those in the journals.
        price: Dollars for a million tokens, in place of the recorded cost.
        skip_broken: Pass over broken journals with a warning.
    """
    found: list[LiveTrial] = []
    foreign = 0
    for run in read_runs(paths, labels, skip_broken=skip_broken):
        if guarded := run.guarded:
            found.append(
                LiveTrial(guarded.holdout, guarded.held_out, _trial(run, guarded, len(found), price))
            )
        else:
            foreign += 1
    if not found:
        raise InputError("none of these runs is a journal; for other recordings, use --recorded")
    notes = [f"Left out: {count(foreign, 'run')} from other logs than journals."] if foreign else []
    return compare_live_trials(found, notes)


def compare_live_trials(found: Sequence[LiveTrial], notes: Iterable[str] = ()) -> Answer:
    """Compare the guarded with the held-out among `found`. `notes` come first among the answer's."""
    notes = list(notes)
    # Only runs that could have fallen on either side compare fairly. Failing those, describe a dry run.
    kept = [row for row in found if 0 < row.share < 1] or [row for row in found if row.held_out]
    if not kept:
        raise InputError("no run was held out, so there is no control; set `holdout: 0.1` in the policy")
    if len(kept) < len(found):
        notes.append(
            f"Left out: {count(len(found) - len(kept), 'run')} whose `holdout` left nothing to chance."
        )
    if all(trial.success is None for _, _, trial in kept):
        raise InputError("no run has a verdict; give them with `guardrail label`, `run.label` or --labels")

    policies = list(dict.fromkeys(trial.arm for _, _, trial in kept))
    controls = {name: HELD_OUT if len(policies) == 1 else f"{name}, {HELD_OUT}" for name in policies}
    trials = [replace(trial, arm=controls[trial.arm]) if held_out else trial for _, held_out, trial in kept]
    arms, holdouts = {trial.arm for trial in trials}, {}
    for name, control in controls.items():
        if {name, control} <= arms:
            holdouts[name] = control
        else:
            notes.append(
                f"{name}: {'every' if control in arms else 'no'} run was held out, so nothing compares."
            )
        if len({share for share, _, trial in kept if trial.arm == name}) > 1:
            notes.append(
                f"{name}: `holdout` changed between runs, so a drift in traffic could pass for an effect."
            )
    if any(trial.success is None and trial.outcome.startswith("stopped") for trial in trials):
        notes.append("Some stopped runs have no verdict. Label them: leaving them out flatters the policy.")
    return answer(
        trials,
        control=next((control for control in controls.values() if control in arms), trials[0].arm),
        name="live traffic",
        holdouts=holdouts,
        descriptions={
            **{name: f"Live runs that the policy {name} guarded." for name in policies},
            **dict.fromkeys(controls.values(), "Live runs, picked by chance, in which no rule was let act."),
        },
        notes=notes,
        tables=[] if holdouts else [_dry_run(t for t in trials if t.arm in controls.values())],
    )


def _trial(run: RecordedRun, guarded: Guarded, number: int, price: float | None) -> Trial:
    last = guarded.steps[-1] if guarded.steps else None
    tokens = run.tokens or (last.tokens if last else 0)
    # Held actions count on both sides, since a held-out run cannot show which would have been carried out.
    matches = sorted((*guarded.interventions, *guarded.held), key=lambda match: match.step)
    step, trouble = next(((s.number, s.symptoms[0]) for s in guarded.steps if s.symptoms), (None, None))
    return Trial(
        guarded.policy,
        run.task_id or run.run_id,
        number,
        run.success,
        len(guarded.steps),
        tokens,
        cost=run.cost if price is None else tokens * price / 1e6,
        seconds=last.elapsed if last else None,
        outcome=guarded.outcome or "unfinished",
        fired=tuple(Firing(match.step, match.rule, match.action) for match in matches),
        trouble=trouble,
        trouble_step=step,
        estimated=run.estimated,
    )


def _dry_run(trials: Iterable[Trial]) -> Table:
    runs, passes = Counter[str](), Counter[str]()
    for trial in trials:
        for rule in {firing.rule for firing in trial.fired if trial.success is not None}:
            runs[rule] += 1
            passes[rule] += bool(trial.success)
    rows = [[rule, number, percent(passes[rule] / number)] for rule, number in sorted(runs.items())]
    return Table("Where rules would have fired", ["Rule", "Runs", "Passed all the same"], rows)
