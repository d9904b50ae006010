"""Compare policies on runs that are already on disk, with no model.

What would have made the agent act differently, such as a nudge, is refused: no recording shows its effect.
"""

import os
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from guardrail import register
from guardrail.errors import Held, InputError, unknown
from guardrail.experiments.answer import Answer, answer
from guardrail.experiments.descriptions import UNGUARDED, describe_policy, with_differences
from guardrail.experiments.figures import Trial
from guardrail.experiments.outcomes import (
    KnownRun,
    VerdictSource,
    read_known_runs,
    rejecting_value,
    verdict_sources,
)
from guardrail.experiments.playback import Playback, RecordedAttempt, from_outcome, from_run, runs_needed
from guardrail.monitor.classifier import Classifier, Source, bare_name, load_classifier
from guardrail.rules.policy import Limits, Policy
from guardrail.rules.rule import Action, all_tests
from guardrail.trajectory.readers import Where
from guardrail.trajectory.readers.sheets import Outcome
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.verdict import Verdict
from guardrail.util.text import count, first_few

CONTROL = "no guard"
_UNRECORDED = ("elapsed", "divergence")
_IN_OUTCOMES = {"step", "final", "cost", "attempt", "attempt_step", "sent_back"}
_ADVICE = (
    "Recordings can answer only for a stop, a retry, or a rollback or fork from the start, each with no note;"
    " for the rest, run an experiment"
)


@dataclass(frozen=True)
class RunGroup:
    """One agent's runs of one task, by model. Each run of the `host` model opens a trial."""

    task: str
    host: str
    runs: Mapping[str, list[KnownRun]]


def compare_recorded(
    paths: Where | Iterable[Where],
    policies: Sequence[Where | Mapping[str, Any] | Policy],
    *,
    labels: Where | None = None,
    classifier: Source | None = None,
    price: float | None = None,
    seed: int = 0,
    progress: Callable[[Sequence[RunGroup]], Iterable[RunGroup]] = iter,
    verdict: str | None = None,
    model: str | None = None,
    skip_broken: bool = False,
) -> Answer:
    """Play policies on recorded runs, and compare them with the runs as they were.

    Args:
        paths: Logs, journals, folders of them, or CSVs of outcomes.
        policies: Presets' names, files, mappings or policies. Each is an arm.
        labels: A CSV or a SWE-bench report, whose labels replace those in the logs.
        classifier: Replaces the policies' own. A task that it was trained on is scored out of fold.
        price: Dollars for a million tokens, in place of the logs' costs.
        seed: Decides the order in which a task's runs are played, and simulated verdicts.
        progress: Wraps the tasks as they are played.
        verdict: What rejects an attempt: a column, `perfect`, `none`, or two shares such as `70%/15%`.
            By default, each verdict that a rule tests is the recorded one of that name.
        model: The control's model. By default the first that a policy starts with, or else every model.
        skip_broken: Pass over broken logs with a warning.
    """
    if not policies:
        raise InputError("name at least one policy to compare, with --policy")
    guarded: dict[str, Policy] = {}
    for given in policies:
        policy = Policy.load(given)
        file = given if isinstance(given, str | os.PathLike) else None
        _refuse_guesses(policy, file)
        if policy.name in (CONTROL, *guarded):
            raise InputError(f"two arms are named {policy.name!r}; give this policy another `name`", file)
        guarded[policy.name] = policy
    notes: list[str] = []
    first = next(iter(guarded.values()))
    # The control's calls are read as the first policy reads them, so that their symptoms compare.
    arms = {CONTROL: first.model_copy(update={"rules": (), "limits": Limits(), "model": None}), **guarded}
    classifiers = {name: load_classifier(classifier or policy.classifier) for name, policy in arms.items()}
    known = read_known_runs(paths, labels, notes, policy=first, price=price, skip_broken=skip_broken)
    host = model or next((policy.model for policy in guarded.values() if policy.model), None)
    groups = _groups(known, guarded.values(), host, seed, notes)
    used = [each for group in groups for runs in group.runs.values() for each in runs]
    sources = {name: _verdicts_for(policy, verdict, used) for name, policy in arms.items()}
    for name, policy in guarded.items():
        _refuse_unknowns(policy, used, sources[name])
        if policy.uses_risk:
            notes += _about_classifier(classifiers[name], [each.run for each in used if each.run])
        for source in set(sources[name].values()):
            notes += source.notes([each.outcome for each in used])

    names = {"loop"}.union(*(policy.signal_names for policy in arms.values()))
    held = {name: Counter[str]() for name in arms}
    numbers = Counter[str]()  # of the trials so far, by task
    trials: list[Trial] = []
    for group in progress(groups):
        scored: dict[str, dict[str, list[RecordedAttempt]]] = {}
        for name, policy in arms.items():
            own_signals = policy.signal_names & {*register.feature.named, *register.symptom.named}
            key = repr((policy.classifier, policy.false_alarms, policy.tools, sorted(own_signals)))
            if key not in scored:  # policies that read a run alike share its scores
                scorer = classifiers[name].without(group.task)
                scored[key] = {
                    model: [_attempt(each, policy, scorer, names) for each in runs]
                    for model, runs in group.runs.items()
                }
            judged = _with_verdicts(scored[key], group, sources[name], seed)
            for i in range(len(group.runs[group.host])):
                # In rotation, so that every run serves equally often as the first retry, the second, ...
                attempts = [own[(i + n) % len(own)] for own in judged for n in range(len(own))]
                playback = Playback(policy, classifiers[name], attempts)
                trials.append(playback.play(name, group.task, numbers[group.task] + i, held[name]))
        numbers[group.task] += len(group.runs[group.host])

    for name, policy in arms.items():
        notes += _caveats(policy)
        notes += [f"{name}: held back in {count(n, 'trial')} by {why}." for why, n in held[name].items()]
    reusing = {t.arm for t in trials if any(firing.action != "stop" for firing in t.fired)}
    # These start with another model than the control, and so with another run.
    apart = {name for name, p in guarded.items() if bare_name(p.model or "") not in ("", groups[0].host)}
    reusing |= apart
    if reusing and max(numbers.values()) > 1:
        notes.append(
            "Trials that start again share recorded runs, so their arms have no pass@k beyond k = 1."
        )
    stopping = [name for name, policy in arms.items() if all(action.stop for _, action in policy.actions())]
    described = {name: describe_policy(policy) for name, policy in guarded.items()}
    settings = {name: policy.model_dump(exclude={"name"}) for name, policy in guarded.items()}
    return answer(
        trials,
        control=CONTROL,
        name="recorded runs",
        descriptions={CONTROL: UNGUARDED, **with_differences(described, settings)},
        apart=apart,
        reusing_runs=reusing,
        only_stopping=set(stopping) - reusing,
        notes=dict.fromkeys(notes),
    )


def _groups(
    known: Sequence[KnownRun], policies: Collection[Policy], host: str | None, seed: int, notes: list[str]
) -> list[RunGroup]:
    """The tasks that have enough runs for every policy, with the runs of the models that may be played."""
    found: dict[tuple[str, str | None], dict[str, list[KnownRun]]] = defaultdict(lambda: defaultdict(list))
    for each in known:
        agent = each.run.agent if each.run else None
        found[each.outcome.task, agent][bare_name(each.outcome.model)].append(each)
    recorded = {model for by_model in found.values() for model in by_model}
    for name in filter(None, (host, *(model for policy in policies for model in policy.agent_models))):
        if bare_name(name) not in recorded:
            raise InputError(f"among the recorded runs: {unknown('model', name, recorded)}")
    hosts = [model for model in sorted(recorded) if not host or model == bare_name(host)]
    needs = {model: _needs(policies, model) for model in hosts}

    groups: list[RunGroup] = []
    short: list[RunGroup] = []
    for (task, agent), by_model in found.items():
        for runs in by_model.values():
            model = runs[0].outcome.model or None
            random.Random(f"{seed} {(task, agent, model)!r}").shuffle(runs)
        for opening in [model for model in by_model if model in needs]:
            group = RunGroup(task, opening, {model: by_model.get(model, []) for model in needs[opening]})
            enough = all(len(group.runs[model]) >= number for model, number in needs[opening].items())
            if enough:
                groups.append(group)
            else:
                short.append(group)
    if short:
        model, number = next((m, n) for m, n in needs[short[0].host].items() if len(short[0].runs[m]) < n)
        cause = f"starting again takes {count(number, 'run')} of a task by one agent and {model or 'model'}"
        if not groups:
            most = max(len(group.runs.get(model, ())) for group in short)
            raise InputError(f"{cause}, and no task has more than {most}")
        left_out = sum(len(group.runs[group.host]) for group in short)
        notes.append(f"Left out of every arm: {count(left_out, 'run')}, since {cause}.")
    pools = [runs for group in groups for model, runs in group.runs.items() if needs[group.host][model] > 1]
    if any(len({each.outcome.columns.get("condition") for each in runs}) > 1 for runs in pools):
        notes.append(
            "Runs of a task differ in `condition`, so a retry here also changes the agent's settings."
        )
    if len({group.task for group in groups}) < len(groups):
        notes.append("Several agents or models ran one task. Retries keep them apart, but pass@k mixes them.")
    if host and len(recorded) > 1:
        notes.append(f"The arm `{CONTROL}` is {host} alone. Name another with --model.")
    return groups


def _needs(policies: Iterable[Policy], host: str) -> Counter[str]:
    """The runs of a task, by model, that each action takes by itself. The `host` model comes first."""
    needs = Counter([host])
    for policy in policies:
        start = Counter([bare_name(policy.model or host)])
        needs |= start
        for _, action in policy.actions():
            with suppress(Held):  # no `stronger_model` is named, so the action is never carried out
                needs |= start + runs_needed(policy, action, policy.model or host)
    return needs


def _verdicts_for(policy: Policy, given: str | None, runs: Sequence[KnownRun]) -> dict[str, VerdictSource]:
    """Where each verdict that `policy` tests comes from, by its signal."""
    sources = verdict_sources(given, [each.outcome for each in runs])
    if given is not None:
        return dict.fromkeys(policy.verdict_names | (policy.signal_names & {sources[0].signal}), sources[0])
    wanted = set(policy.verdict_names)
    # Where `unsolved` was not recorded, a failing check stands for it.
    borrows = "unsolved" in wanted and all(source.signal != "unsolved" for source in sources)
    if borrows:
        wanted.add("check_passes")
    found: dict[str, VerdictSource] = {}
    for source in (source for source in sources if source.signal in wanted):
        if found.setdefault(source.signal, source) != source:
            names = ", ".join(other.name for other in sources if other.signal == source.signal)
            raise InputError(f"several columns give `{source.signal}`; choose one with --verdict: {names}")
    if borrows and "check_passes" in found:
        found["unsolved"] = found["check_passes"]
    if "regression" in found and "added_test_fails" in wanted:  # the presets test the two together
        found.setdefault("added_test_fails", found["regression"])
    return found


def _attempt(
    known: KnownRun, policy: Policy, classifier: Classifier, names: Collection[str]
) -> RecordedAttempt:
    if known.run:
        attempt = from_run(replace(known.run, cost=known.outcome.cost), policy, classifier, names)
    else:
        attempt = from_outcome(known.outcome)
    return replace(attempt, model=bare_name(known.outcome.model), estimated=known.estimated)


def _with_verdicts(
    attempts: Mapping[str, list[RecordedAttempt]],
    group: RunGroup,
    sources: Mapping[str, VerdictSource],
    seed: int,
) -> list[list[RecordedAttempt]]:
    """Each model's `attempts`, with their verdicts. A run gets the same simulated verdict in every arm."""

    def judged(attempt: RecordedAttempt, outcome: Outcome, at: int) -> RecordedAttempt:
        luck = random.Random(f"{seed} {group.task} {attempt.model} {at}").random()
        chances = {signal: source.chance(outcome) for signal, source in sources.items()}
        signals = {
            signal: (luck < chance) == rejecting_value(signal)
            for signal, chance in chances.items()
            if chance is not None
        }
        *steps, last = attempt.steps
        return replace(
            attempt,
            steps=[*steps, replace(last, signals={**last.signals, **signals})],
            verdict=Verdict(signals),
            verdict_cost=sum(source.cost(outcome) or 0 for source in set(sources.values())),
        )

    return [
        [judged(attempts[model][at], each.outcome, at) for at, each in enumerate(runs)]
        for model, runs in group.runs.items()
    ]


def _about_classifier(classifier: Classifier, runs: Sequence[RecordedRun]) -> Iterator[str]:
    if seen := {run.task_id for run in runs if classifier.trained_on(run.task_id)}:
        trained = f"Classifier {classifier.name} was trained on {len(seen):,} of these tasks"
        if not classifier.folds:
            raise InputError(f"{trained}, and holds no folds to score them with; train it again")
        yield f"{trained}; each is scored out of fold, by weights that never saw it."
    if uncalibrated := sorted({run.model for run in runs if run.model and not classifier.knows(run.model)}):
        named = first_few(uncalibrated, 1)
        yield f"The alarm of {classifier.name} is not calibrated for {named}; see `guardrail calibrate`."


def _refuse_guesses(policy: Policy, file: Where | None) -> None:
    """Raise if `policy`, read from `file`, does something whose effect no recording shows."""
    if policy.reviews_calls:
        raise InputError("will not guess the effect of a `before` rule: every recorded call was run", file)
    if policy.limits.minutes:
        raise InputError("recordings do not say how long each step took, so `minutes` cannot be played", file)
    for rule, action in policy.actions():
        if what := _unknowable(policy, action):
            raise InputError(f"rule {rule.name!r}: will not guess the effect of {what}. {_ADVICE}", file)
        if signal := next((name for name in _UNRECORDED if name in dict(all_tests(rule.when))), None):
            cause = f"recordings do not say what `{signal}` was at each step"
            raise InputError(f"rule {rule.name!r}: {cause}", file)


def _refuse_unknowns(policy: Policy, runs: Sequence[KnownRun], supplied: Collection[str]) -> None:
    """Raise if `policy` needs what some of `runs` lack. The signals `supplied` come from a verdict."""
    tested = {name for rule in policy.rules for name, _ in all_tests(rule.when)}
    limits = policy.limits
    rows = [each.outcome for each in runs if not each.run]
    lacking = None
    if verdicts := sorted(policy.verdict_names - set(supplied)):
        lacking = f"`{verdicts[0]}`, which is not recorded; say what rejects an attempt with --verdict"
    elif (limits.cost or "cost" in tested) and any(each.outcome.cost is None for each in runs):
        lacking = "the cost, which some runs do not record"
    elif (limits.steps or {"step", "attempt_step"} & tested) and any(row.steps is None for row in rows):
        lacking = "the steps, which some rows do not give"
    elif rows and (others := sorted(tested - _IN_OUTCOMES - set(supplied))):
        lacking = f"`{others[0]}`, which takes transcripts and not a CSV of outcomes"
    elif rows and (limits.tokens or any(action.fork for _, action in policy.actions())):
        lacking = "transcripts, for a fork or a limit on tokens, and not a CSV of outcomes"
    if lacking:
        raise InputError(f"policy {policy.name!r} needs {lacking}")


def _unknowable(policy: Policy, action: Action) -> str | None:
    """What in `action` no recording can show, if anything."""
    if action.retry and (action.retry.note or action.retry.show_diff):
        return "a retry with a note or a diff"
    if action.rollback and action.rollback.to != "start":
        return f"a rollback with `to: {action.rollback.to}`"
    if action.rollback and action.rollback.note:
        return "a rollback that leaves a note"
    if fork := action.fork:
        if fork.origin != "start":
            return f"a fork with `from: {fork.origin}`"
        if fork.note:
            return "a fork that leaves a note"
        if "judge" in fork.select:
            return "a fork that selects by `judge`"
        if "check" in fork.select and policy.check:
            return "a fork that selects by `check`"
    if action.name not in ("stop", "retry", "rollback", "fork"):
        return f"`{action.name}`"
    return None


def _caveats(policy: Policy) -> Iterator[str]:
    """Where a live run of `policy` could come out otherwise."""
    if policy.limits.any:
        yield "A run that reaches a limit counts as failed, though its files may have been right already."
    for rule, action in policy.actions():
        if action.stop:
            yield "A stopped run counts as failed, though its files may have been right already."
        at_end = "final" in rule.when and rule.when["final"].equals
        if rule.tests_a_verdict and not at_end:
            yield "Verdicts are played only at a final answer, so a rule does not see one earlier."
        if action.fork and "agreement" in action.fork.select and not (at_end and action.fork.steps == "end"):
            yield "Only final patches are recorded, so `agreement` takes an unfinished attempt to have none."
