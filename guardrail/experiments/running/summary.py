"""Build an experiment's answer from its stored trials."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from guardrail.experiments.answer import Answer, answer
from guardrail.experiments.definition import Experiment
from guardrail.experiments.descriptions import UNGUARDED, describe_policy
from guardrail.experiments.figures import Trial
from guardrail.experiments.grading.graders import success
from guardrail.experiments.plan import ExperimentPlan
from guardrail.experiments.store import Store, TrialRow
from guardrail.report import Table
from guardrail.trajectory.step import Usage
from guardrail.util.text import count


def summarise(plan: ExperimentPlan, store: Store, notes: list[str]) -> Answer:
    experiment, kinds = plan.experiment, {task.id: task.kind for task in plan.tasks}
    order = list(experiment.arms)
    rows = sorted(store.rows.values(), key=lambda row: (order.index(row.trial.arm), row.key))
    apart = [name for name in order[1:] if experiment.leader_of(name) != experiment.control]
    all_apart = bool(apart) and apart == order[1:]
    return answer(
        [replace(_priced(row, experiment), kind=kinds[row.trial.task]) for row in rows],
        control=experiment.control,
        name=plan.name,
        paired=experiment.paired and not all_apart,
        primary=experiment.primary,
        also_against=[name for name in order[1:] if experiment.arms[name].retries],
        apart=apart,
        descriptions={name: _description(experiment, name) for name in order},
        notes=[*notes, *_notes(plan, store, rows)],
        tables=_graders(experiment, rows),
    )


def _description(experiment: Experiment, name: str) -> str:
    arm = experiment.arms[name]
    if arm.retries:
        return f"No guard. The agent starts again, with as many tokens as {arm.retries} spent."
    own, control = experiment.agent_of(name), experiment.agent_of(experiment.control)
    changed = [key for key, value in own if value != getattr(control, key)]
    named = (f"model ({own.model})" if key == "model" else key for key in changed)
    differs = f" Its agent differs from the control's in: {', '.join(named)}." if changed else ""
    return (describe_policy(arm.policy) if arm.policy else UNGUARDED) + differs


def _priced(row: TrialRow, experiment: Experiment) -> Trial:
    """The agent's `prices` may change after a run, so they are applied now, if only that model was called."""
    trial, policy = row.trial, experiment.policy_of(row.trial.arm)
    prices, cost = experiment.agent_of(trial.arm).prices, trial.cost
    if prices and not policy.agent_models and (cost is None or not policy.guard_agents):
        cost = prices.of(Usage(trial.tokens - row.output_tokens, row.output_tokens, *row.cache_tokens))
    return replace(trial, cost=cost, success=success(row, experiment.graders))


def _notes(plan: ExperimentPlan, store: Store, rows: list[TrialRow]) -> Iterator[str]:
    experiment = plan.experiment
    total, shared = sum(row.trial.steps for row in rows), sum(row.shared for row in rows)
    if shared:
        yield f"Arms shared steps until a rule fired: {total - shared:,} model calls stood for {total:,}."
    if (lacking := len(plan.tasks) * experiment.trials * len(experiment.arms) - len(rows)) > 0:
        yield f"{lacking:,} trials have not run yet."
    for error, times in Counter(row.trial.error for row in rows if row.trial.error).most_common(3):
        yield f"{times} ended in this error, and will be tried again by the same command: {error}"
    if any(row.graded and success(row, experiment.graders) is None for row in rows):
        harness = f"run the SWE-bench harness on each file under {store.folder / 'predictions'}"
        task = "fill in the sheet of --export-review" if experiment.graders.person else harness
        yield f"Some trials have no verdict yet: {task}, then import them with --regrade --labels FILE."
    if with_keys := list({row.sha256: row for row in rows if row.holds_key}.values()):
        example = store.path("artifacts", with_keys[0], with_keys[0].owner)
        yield (
            f"The agent's files hold what looks like a key in {count(len(with_keys), 'artifact')}, such as"
            f" {example}. They are graded as they are, so they are not redacted."
        )
    yield from _idle_retries(experiment, store)
    yield from plan.cautions


def _idle_retries(experiment: Experiment, store: Store) -> Iterator[str]:
    """Warn of a retries arm that had no tokens to spend, and so equals the control."""
    for name, arm in experiment.arms.items():
        pairs = [
            (row.trial, matched.trial)
            for (task, number, own), row in store.rows.items()
            if own == name and (matched := store.rows.get((task, number, arm.retries or "")))
            if matched.trial.fired and not row.trial.error
        ]
        idle = sum(not own.fired and matched.tokens <= own.tokens for own, matched in pairs)
        if idle > len(pairs) / 2:
            yield (
                f"{name} had no tokens to retry with in {idle:,} of the {len(pairs):,} trials where "
                f"{arm.retries} acted. To retry sooner, add an arm with rollback: {{to: start, note: false}}."
            )


def _graders(experiment: Experiment, rows: list[TrialRow]) -> Iterator[Table]:
    graded = list({row.sha256: row for row in rows if row.verdicts}.values())
    names = sorted({name for row in graded for name in row.verdicts})
    if names in ([], ["command"], ["golden"], ["harness"]):
        return  # one steady grader has nothing to add to the success rate
    lines = []
    for name in names:
        given = [row for row in graded if name in row.verdicts]
        reviewed = [row for row in given if "person" in row.verdicts and name != "person"]
        agreed = sum(row.verdicts[name] == row.verdicts["person"] for row in reviewed)
        flips = ""
        if name == "rubric" and (rubric := experiment.graders.rubric):
            temperature = (
                "the provider's default" if rubric.temperature is None else f"{rubric.temperature:g}"
            )
            flipped = _share(sum(len(set(row.votes)) > 1 for row in given), len(given))
            flips = f"{flipped}; {rubric.samples} samples, temperature {temperature}"
        passed = _share(sum(row.verdicts[name] for row in given), len(given))
        lines.append((name, passed, flips, _share(agreed, len(reviewed))))
    yield Table("Graders", ("Grader", "Passed", "Flip rate", "Agrees with the person"), lines)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%} ({part} of {whole})" if whole else ""
