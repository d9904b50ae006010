"""Compare policies on repeated trials that are already on disk, with no model."""

import os
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from guardrail import register
from guardrail.errors import InputError
from guardrail.experiments.recorded.playback import Playback, RecordedAttempt, attempts_of, score
from guardrail.experiments.recorded.support import caveats, refuse_guesses
from guardrail.experiments.results.answer import Answer, answer
from guardrail.experiments.results.trial import Trial
from guardrail.monitor.classifier import Classifier, Source, load_classifier
from guardrail.rules.policy import Policy
from guardrail.trajectory.dialects import parse_message
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.text import count, shorten

CONTROL = "no guard"
Where = str | os.PathLike[str]
Group = list[RecordedRun]  # one agent's runs of one task


def compare_recorded(
    paths: Where | Iterable[Where],
    policies: Sequence[Where | Mapping[str, Any] | Policy],
    *,
    labels: Where | None = None,
    classifier: Source | None = None,
    out_of_fold: bool = False,
    price: float | None = None,
    seed: int = 0,
    progress: Callable[[Sequence[Group]], Iterable[Group]] = iter,
) -> Answer:
    """Each recorded run opens one trial of every arm. `price` is that of a million tokens."""
    arms = _arms(policies)
    # The control is watched as the first policy would watch it, so that their troubles compare.
    arms = {CONTROL: next(iter(arms.values())).model_copy(update={"rules": ()}), **arms}
    models = {name: load_classifier(classifier or policy.classifier) for name, policy in arms.items()}
    notes: list[str] = []
    needed = 1 + max((attempts_of(action) for p in arms.values() for _, action in p.actions()), default=0)
    groups = _groups(_usable(list(read_runs(paths, labels)), notes), needed, seed, notes)
    for name in (name for name in arms if arms[name].uses_risk):
        notes += _about_classifier(models[name], [group[0] for group in groups], out_of_fold)

    names = {"loop"}.union(*(policy.signal_names for policy in arms.values()))
    held, numbers, trials = {name: Counter[str]() for name in arms}, Counter[str](), list[Trial]()
    for group in progress(groups):
        task, scored = _task(group[0]), dict[str, list[RecordedAttempt]]()
        for name, policy in arms.items():
            if (key := _way_of_scoring(policy)) not in scored:
                model = models[name].without(group[0].task_id) if out_of_fold else models[name]
                scored[key] = [score(run, policy, model, names) for run in group]
            attempts = scored[key]
            for i in range(len(attempts)):
                # In rotation, so that every run serves equally often as the first retry, the second, ...
                playback = Playback(policy, models[name], attempts[i:] + attempts[:i])
                trials.append(playback.play(name, task, numbers[task] + i, price, held[name]))
        numbers[task] += len(group)

    for name, policy in arms.items():
        notes += caveats(policy)
        notes += [f"{name}: held back in {count(n, 'trial')} by {why}." for why, n in held[name].items()]
    retrying = {t.arm for t in trials if any(firing.action != "stop" for firing in t.fired)}
    if retrying:
        notes.append(
            "Trials that start again share recorded runs, so their arms have no pass@k beyond k = 1."
        )

    stopping = [name for name, policy in arms.items() if all(action.stop for _, action in policy.actions())]
    return answer(
        trials,
        control=CONTROL,
        name="recorded runs",
        reusing_runs=retrying,
        only_stopping=stopping,
        notes=dict.fromkeys(notes),
    )


def _arms(sources: Sequence[Where | Mapping[str, Any] | Policy]) -> dict[str, Policy]:
    if not sources:
        raise InputError("name at least one policy to compare, with --policy")
    arms: dict[str, Policy] = {}
    for source in sources:
        policy, file = Policy.load(source), source if isinstance(source, str | os.PathLike) else None
        refuse_guesses(policy, file)
        if policy.name in (CONTROL, *arms):
            raise InputError(f"two arms are named {policy.name!r}; give this policy another `name`", file)
        arms[policy.name] = policy
    return arms


def _way_of_scoring(policy: Policy) -> str:
    """Equal for policies that read a run alike."""
    own = policy.signal_names & {*register.feature.named, *register.symptom.named}
    return repr((policy.classifier, policy.false_alarms, policy.tools, sorted(own)))


def _task(run: RecordedRun) -> str:
    return run.task_id or run.run_id


def _usable(runs: list[RecordedRun], notes: list[str]) -> list[RecordedRun]:
    # Of a policy that acts, even the runs it left alone are no fair sample: they are those without trouble.
    acting = {run.guarded.policy for run in runs if run.guarded and run.guarded.interventions}
    unfit: dict[str, Callable[[RecordedRun], object]] = {
        "without a verdict": lambda run: run.success is None,
        "under a policy that intervened": lambda r: (
            r.guarded and r.guarded.policy in acting and not r.guarded.held_out
        ),
        "without recorded steps": lambda run: (
            not any(parse_message(m).role == "assistant" for m in run.messages)
        ),
    }
    for why, test in unfit.items():
        kept = [run for run in runs if not test(run)]
        if len(kept) < len(runs):
            notes.append(f"Left out: {count(len(runs) - len(kept), 'run')} {why}.")
        runs = kept
    if not runs:
        raise InputError(" ".join(["no run can be used.", *notes]))
    return runs


def _groups(runs: Iterable[RecordedRun], needed: int, seed: int, notes: list[str]) -> list[Group]:
    found: dict[str, Group] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.run_id):
        found[repr((_task(run), run.agent, run.model))].append(run)
    for key, group in found.items():
        random.Random(f"{seed} {key}").shuffle(group)
    groups = [group for group in found.values() if len(group) >= needed]
    enough = f"starting again takes {needed} runs of a task by one agent and model"
    if not groups:
        raise InputError(f"{enough}, and no task has more than {max(map(len, found.values()))}")
    if short := sum(len(group) for group in found.values() if len(group) < needed):
        notes.append(f"Left out of every arm: {count(short, 'run')}, since {enough}.")
    if needed > 1 and any(len({run.condition for run in group}) > 1 for group in groups):
        notes.append(
            "Runs of a task differ in `condition`, so a retry here also changes the agent's settings."
        )
    if len({_task(group[0]) for group in groups}) < len(groups):
        notes.append("Several agents or models ran one task. Retries keep them apart, but pass@k mixes them.")
    return groups


def _about_classifier(
    classifier: Classifier, runs: Sequence[RecordedRun], out_of_fold: bool
) -> Iterator[str]:
    seen = {run.task_id for run in runs if classifier.trained_on(run.task_id)}
    trained = f"Classifier {classifier.name} was trained on {len(seen):,} of these tasks"
    if seen and out_of_fold and not classifier.folds:
        raise InputError(f"{trained}, and holds no folds to score them with; train it again")
    if seen and out_of_fold:
        yield f"{trained}; each is scored out of fold, by weights that never saw it."
    elif seen:
        yield f"{trained}, which flatters it. Use --out-of-fold."
    if strangers := sorted({run.model for run in runs if run.model and not classifier.knows(run.model)}):
        others = f" and {count(len(strangers) - 1, 'other model')}" if strangers[1:] else ""
        named = shorten(strangers[0], 40) + others
        yield f"The alarm of {classifier.name} is not calibrated for {named}; see `guardrail calibrate`."
