"""Compare the runs that a policy guarded with those that its `holdout` left alone."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from guardrail.errors import InputError
from guardrail.experiments.harnesses import Turns, conversations_of, is_harness_results, join
from guardrail.experiments.results.answer import Answer, answer
from guardrail.experiments.results.trial import Firing, Trial
from guardrail.report import Table, percent
from guardrail.trajectory.journal import find_journals
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.readers.fields import total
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
        labels: A CSV or a SWE-bench report, whose verdicts replace those in the journals. Or the results
            of Harbor or tau-bench, in which case all the turns of a conversation count as one run.
        price: Dollars for a million tokens, in place of the recorded cost.
        skip_broken: Pass over broken journals with a warning.
    """
    if labels is not None and is_harness_results(Path(labels)):
        return _compare_with_harness(paths, labels, price, skip_broken)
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


def _compare_with_harness(
    paths: Where | Iterable[Where], labels: Where, price: float | None, skip_broken: bool
) -> Answer:
    places = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = dict.fromkeys(file.resolve() for place in places for file, _ in find_journals(Path(place)))
    if not files:
        raise InputError("found no journals; give the folder that `guardrail serve --journal` wrote to")
    # One file at a time, since a reading of several warns of the run id that a conversation's turns share.
    conversations = conversations_of(run for f in files for run in read_runs(f, skip_broken=skip_broken))
    results = [run for run in read_runs(labels, skip_broken=skip_broken) if not run.guarded]
    pairs = join(conversations, results)
    if not pairs:
        advice = "Harbor's agent must send X-Guardrail-Run, and tau-bench's journals must keep their text"
        raise InputError(f"none of these results belongs to one of the journals; {advice}", labels)
    found = [_whole_trial(turns, result, number, price) for number, (turns, result) in enumerate(pairs)]
    left_out = {
        "of the harness with no journal": (len(results) - len(pairs), "result"),
        "with no result from the harness": (len(conversations) - len(pairs), "conversation"),
        "during which the policy changed": (found.count(None), "conversation"),
    }
    notes = [f"Left out: {count(number, noun)} {why}." for why, (number, noun) in left_out.items() if number]
    return compare_live_trials([row for row in found if row], notes)


def _whole_trial(turns: Turns, result: RecordedRun, number: int, price: float | None) -> LiveTrial | None:
    """The `turns` of a conversation as one trial, or None if they were not all treated alike."""
    runs = [(run, run.guarded) for run in turns if run.guarded]
    treatments = {(guarded.policy, guarded.holdout, guarded.held_out) for _, guarded in runs}
    if len(treatments) > 1:
        return None
    _, share, held_out = treatments.pop()
    whole = reduce(_followed_by, (_trial(run, guarded, number, price) for run, guarded in runs))
    task = result.task_id or result.run_id
    return LiveTrial(share, held_out, replace(whole, task=task, success=result.success))


def _followed_by(first: Trial, second: Trial) -> Trial:
    second_trouble_step = second.trouble_step and first.steps + second.trouble_step
    return replace(
        first,
        steps=first.steps + second.steps,
        tokens=first.tokens + second.tokens,
        cost=total([first.cost, second.cost]),
        seconds=total([first.seconds, second.seconds]),
        outcome=second.outcome if first.outcome == "finished" else first.outcome,
        fired=(*first.fired, *(replace(each, step=first.steps + each.step) for each in second.fired)),
        trouble=first.trouble or second.trouble,
        trouble_step=first.trouble_step or second_trouble_step,
        estimated=first.estimated or second.estimated,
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
