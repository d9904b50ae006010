"""Compare the runs that a policy guarded with those that its `holdout` left alone.

The labels may be the results of Harbor or tau-bench, which are then joined to the journals.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from guardrail.errors import InputError
from guardrail.experiments.answer import Answer, answer
from guardrail.experiments.figures import Firing, Trial
from guardrail.report import Table, percent
from guardrail.trajectory.journal import find_journals
from guardrail.trajectory.messages import ParsedMessage, parse_message
from guardrail.trajectory.readers import Where, harbor, read_runs, tau
from guardrail.trajectory.readers.records import records_in
from guardrail.trajectory.recorded import Guarded, RecordedRun
from guardrail.trajectory.split import spans
from guardrail.util.text import count

Turns = list[RecordedRun]  # the runs of one conversation, which share a run id
Said = set[tuple[str, str]]  # a role and its text, or "call" and a call's id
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
        labels: A CSV or a SWE-bench report, whose labels replace those in the journals. Or the results
            of Harbor or tau-bench, in which case all the turns of a conversation count as one run.
        price: Dollars for a million tokens, in place of the recorded cost.
        skip_broken: Pass over broken journals with a warning.
    """
    if labels is not None and _is_harness_results(Path(labels)):
        return _compare_with_harness(paths, labels, price, skip_broken)
    found: list[LiveTrial] = []
    foreign = 0
    for run in read_runs(paths, labels, skip_broken=skip_broken):
        if guarded := run.guarded:
            trial = _trial(run, guarded, len(found), price)
            found.append(LiveTrial(guarded.holdout, guarded.held_out, trial))
        else:
            foreign += 1
    if not found:
        raise InputError("none of these runs is a journal; for other recordings, use --recorded")
    notes = []
    if foreign:
        notes.append(f"Left out: {count(foreign, 'run')} from other logs than journals.")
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
        raise InputError("no run has a label; give labels with `guardrail label`, `run.label` or --labels")

    policies = list(dict.fromkeys(trial.arm for _, _, trial in kept))
    controls = {name: f"{name}, {HELD_OUT}" for name in policies}
    if len(policies) == 1:
        controls = {policies[0]: HELD_OUT}
    trials = []
    for _, held_out, trial in kept:
        if held_out:
            trial = replace(trial, arm=controls[trial.arm])
        trials.append(trial)
    arms = {trial.arm for trial in trials}
    holdouts = {}
    for name, control in controls.items():
        if {name, control} <= arms:
            holdouts[name] = control
        elif control in arms:
            notes.append(f"{name}: every run was held out, so nothing compares.")
        else:
            notes.append(f"{name}: no run was held out, so nothing compares.")
        if len({share for share, _, trial in kept if trial.arm == name}) > 1:
            notes.append(
                f"{name}: `holdout` changed between runs, so a drift in traffic could pass for an effect."
            )
    if any(trial.success is None and trial.outcome.startswith("stopped") for trial in trials):
        notes.append("Some stopped runs have no label. Label them: leaving them out flatters the policy.")
    descriptions = {name: f"Live runs that the policy {name} guarded." for name in policies}
    for name, control in controls.items():
        descriptions[control] = f"Live runs, picked by chance, in which no rule of {name} acted."
    tables = []
    if not holdouts:
        tables.append(_dry_run(trial for trial in trials if trial.arm in controls.values()))
    return answer(
        trials,
        control=next((control for control in controls.values() if control in arms), trials[0].arm),
        name="live traffic",
        holdouts=holdouts,
        descriptions=descriptions,
        notes=notes,
        tables=tables,
    )


def _compare_with_harness(
    paths: Where | Iterable[Where], labels: Where, price: float | None, skip_broken: bool
) -> Answer:
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    files = dict.fromkeys(file.resolve() for place in paths for file, _ in find_journals(Path(place)))
    if not files:
        raise InputError("found no journals; give the folder that `guardrail serve --journal` wrote to")
    # One file at a time, since a reading of several warns of the run id that a conversation's turns share.
    journals = [run for file in files for run in read_runs(file, skip_broken=skip_broken)]
    by_id: dict[str, Turns] = defaultdict(list)
    for run in sorted(journals, key=lambda run: run.started or ""):
        by_id[run.run_id].append(run)
    conversations = list(by_id.values())
    results = [run for run in read_runs(labels, skip_broken=skip_broken) if not run.guarded]
    pairs = _join(conversations, results)
    if not pairs:
        advice = "Harbor's agent must send X-Guardrail-Run, and tau-bench's journals must keep their text"
        raise InputError(f"none of these results belongs to one of the journals; {advice}", labels)
    found = []
    for number, (turns, result) in enumerate(pairs):  # a conversation counts as one trial
        runs = [(run, run.guarded) for run in turns if run.guarded]
        treatments = {(guarded.policy, guarded.holdout, guarded.held_out) for _, guarded in runs}
        if len(treatments) == 1:
            _, share, held_out = treatments.pop()
            whole = reduce(Trial.followed_by, (_trial(run, guarded, number, price) for run, guarded in runs))
            whole = replace(whole, task=result.task_id or result.run_id, success=result.success)
            found.append(LiveTrial(share, held_out, whole))
    left_out = {
        "of the harness with no journal": (len(results) - len(pairs), "result"),
        "with no result from the harness": (len(conversations) - len(pairs), "conversation"),
        "during which the policy changed": (len(pairs) - len(found), "conversation"),
    }
    notes = [f"Left out: {count(number, noun)} {why}." for why, (number, noun) in left_out.items() if number]
    return compare_live_trials(found, notes)


def _trial(run: RecordedRun, guarded: Guarded, number: int, price: float | None) -> Trial:
    tokens = run.tokens or 0
    seconds = None
    if guarded.steps:
        tokens = tokens or guarded.steps[-1].tokens
        seconds = guarded.steps[-1].elapsed
    cost = run.cost if price is None else tokens * price / 1e6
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
        cost=cost,
        seconds=seconds,
        outcome=guarded.outcome or "unfinished",
        fired=tuple(Firing(match.step, match.rule, match.action) for match in matches),
        trouble=trouble,
        trouble_step=step,
        estimated=run.estimated,
    )


def _dry_run(trials: Iterable[Trial]) -> Table:
    runs = Counter[str]()
    passes = Counter[str]()
    for trial in trials:
        for rule in {firing.rule for firing in trial.fired if trial.success is not None}:
            runs[rule] += 1
            passes[rule] += bool(trial.success)
    rows = [[rule, number, percent(passes[rule] / number)] for rule, number in sorted(runs.items())]
    return Table("Where rules would have fired", ["Rule", "Runs", "Passed all the same"], rows)


def _is_harness_results(path: Path) -> bool:
    """Whether `path` is a folder, such as a Harbor job, or a file of tau-bench's results."""
    if not path.is_file():  # a pipe can be read only once
        return path.is_dir()
    value = next((record.value for record in records_in(path)), None)
    if isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, dict) and (tau.is_run(value) or tau.is_results(value))


def _join(conversations: Sequence[Turns], results: Sequence[RecordedRun]) -> list[tuple[Turns, RecordedRun]]:
    """Pair conversations with `results`, one to one: by name, or for tau-bench by what was said."""
    named = {result.run_id: at for at, result in enumerate(results)}
    candidates = [
        (mine, named[name])
        for mine, turns in enumerate(conversations)
        if (name := harbor.trial_named_by(turns[0].run_id)) in named
    ]
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for mine, theirs in [*candidates, *_alike(conversations, results)]:
        if mine not in pairs and theirs not in taken:
            pairs[mine] = theirs
            taken.add(theirs)
    return [(conversations[mine], results[theirs]) for mine, theirs in sorted(pairs.items())]


def _alike(conversations: Sequence[Turns], results: Sequence[RecordedRun]) -> list[tuple[int, int]]:
    """The indexes of each conversation and simulation that share most of what was said, most alike first.

    They are never equal: the server does not see the last message, and tau-bench does not see the guard's.
    Call ids alone would not do, since some simulations make no call and some providers repeat their ids.
    """
    simulations = {
        at: _said(map(parse_message, result.messages))
        for at, result in enumerate(results)
        if (result.benchmark or "").startswith("tau")
    }
    if not simulations:
        return []
    holders: dict[tuple[str, str], list[int]] = defaultdict(list)
    for theirs, said in simulations.items():
        for item in said:
            holders[item].append(theirs)
    scored = []
    for mine, turns in enumerate(conversations):
        said = _said(message for turn in turns for message in _own_messages(turn))
        for theirs, shared in Counter(at for item in said for at in holders.get(item, ())).items():
            if 2 * shared > len(simulations[theirs]):
                scored.append((-shared / len(said | simulations[theirs]), mine, theirs))
    return [(mine, theirs) for _, mine, theirs in sorted(scored)]


def _own_messages(journal: RecordedRun) -> Iterable[ParsedMessage]:
    """Each step's reply and what prompted it, without the earlier turns that the first step repeats."""
    if not journal.guarded:
        return
    for step in journal.guarded.steps:
        *earlier, last = spans(step.messages)
        if earlier:
            yield from earlier[-1].parsed[earlier[-1].replies :]
        yield from last.parsed


def _said(messages: Iterable[ParsedMessage]) -> Said:
    said: Said = set()
    for message in messages:
        if message.role in ("user", "assistant") and (text := message.text.strip()):
            said.add((message.role, text))
        said.update(("call", request.id) for request in message.requests if request.id)
    return said
