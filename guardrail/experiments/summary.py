"""Build an experiment's answer from its stored trials."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from guardrail.experiments.answer import Answer, answer
from guardrail.experiments.definition import Experiment
from guardrail.experiments.descriptions import UNGUARDED, describe_policy, differences, with_differences
from guardrail.experiments.grading import success
from guardrail.experiments.plan import ExperimentPlan
from guardrail.experiments.store import Store, TrialRow
from guardrail.report import Table
from guardrail.trajectory.step import Usage
from guardrail.util.text import count

_RETRIES = "No guard. The agent starts again until a check passes, within what {} spent on average."


def summarise(plan: ExperimentPlan, store: Store, notes: list[str]) -> Answer:
    experiment = plan.experiment
    kinds = {task.id: task.kind for task in plan.tasks}
    policies = {name: experiment.policy_of(name) for name in experiment.arms}
    settings = {name: policy.model_dump(exclude={"name", "prices"}) for name, policy in policies.items()}
    order = list(experiment.arms)
    rows = sorted(store.rows.values(), key=lambda row: (order.index(row.trial.arm), row.key))
    apart = [name for name in order[1:] if experiment.leader_of(name) != experiment.control]
    trials = []
    for row in rows:
        trial = row.trial
        policy = policies[trial.arm]
        # The agent's `prices` may change after a run, so they are applied now, if only that model was called.
        prices = experiment.agent_of(trial.arm).prices
        cost = trial.cost
        if prices and not policy.agent_models and (cost is None or not policy.guard_agents):
            cost = prices.of(Usage(trial.tokens - row.output_tokens, row.output_tokens, *row.cache_tokens))
        kind = kinds.get(trial.task, trial.kind)
        trials.append(replace(trial, cost=cost, success=success(row, experiment.graders), kind=kind))

    unshown = {"base_url", "env", "prices"}  # the first two may hold keys
    agents = {name: experiment.agent_of(name).model_dump(exclude=unshown) for name in order}
    descriptions = dict.fromkeys(order, UNGUARDED)
    for name, arm in experiment.arms.items():
        if arm.policy:
            descriptions[name] = describe_policy(arm.policy)
        if arm.retries:
            descriptions[name] = _RETRIES.format(arm.retries)
        elif own := differences(agents[name], agents.values()):
            descriptions[name] += f" The agent has {own}."
    return answer(
        trials,
        control=experiment.control,
        name=plan.name,
        paired=experiment.paired,
        primary=experiment.primary,
        also_against=[name for name in order[1:] if experiment.arms[name].retries],
        apart=apart,
        descriptions=with_differences(descriptions, settings),
        notes=[*notes, *_notes(plan, store, rows)],
        tables=_graders(experiment, rows),
        cost_unit=experiment.cost_unit,
    )


def _notes(plan: ExperimentPlan, store: Store, rows: list[TrialRow]) -> Iterator[str]:
    experiment = plan.experiment
    total = sum(row.trial.steps for row in rows)
    shared = sum(row.shared for row in rows)
    if shared:
        yield f"Arms shared steps until a rule fired: {total - shared:,} model calls stood for {total:,}."
    tasks = len(plan.tasks or {row.trial.task for row in rows})
    if (lacking := tasks * experiment.trials * len(experiment.arms) - len(rows)) > 0:
        yield f"{lacking:,} trials have not run yet, so the answer may change. The same command runs them."
    errors = defaultdict(list)  # by their place, since one fault's message may differ from task to task
    for error in filter(None, (row.trial.error for row in rows)):
        errors[error.rpartition(" (at ")[2]].append(error)
    for alike in sorted(errors.values(), key=len, reverse=True)[:3]:
        yield f"{count(len(alike), 'trial')} ended in an error, and will be tried on resuming: {alike[0]}"
    unseen = sum(bool(row.sha256) and not row.trial.steps for row in rows)
    if unseen and experiment.agent.run:
        yield f"In {count(unseen, 'trial')} the guard saw no step. Give `guard` to the agent's adapter."
    if any(row.graded and success(row, experiment.graders) is None for row in rows):
        task = f"run the SWE-bench harness on each file under {store.folder / 'predictions'}"
        if experiment.graders.person:
            task = "fill in the sheet of --export-review"
        yield f"Some trials have no grade yet: {task}, then import them with --regrade --labels FILE."
    yield from _idle_retries(experiment, store)
    yield from plan.cautions


def _idle_retries(experiment: Experiment, store: Store) -> Iterator[str]:
    """Warn of a retries arm that is mostly the control again, so that the costs are not equal."""
    for name, arm in experiment.arms.items():
        pairs = [
            (row.trial, matched.trial)
            for (task, number, own), row in store.rows.items()
            if own == name and (matched := store.rows.get((task, number, arm.retries or "")))
            if matched.trial.fired and not row.trial.error
        ]
        idle = [(own, matched) for own, matched in pairs if not own.fired]
        out_of_budget = sum(
            (matched.cost or 0, matched.tokens) <= (own.cost or 0, own.tokens) for own, matched in idle
        )
        where = f"of the {len(pairs):,} trials where {arm.retries} acted"
        if out_of_budget > len(pairs) / 2:
            yield (
                f"{name} had nothing left to retry with in {out_of_budget:,} {where}."
                " To retry sooner, add an arm with rollback: {to: start, note: false}."
            )
        elif len(idle) > len(pairs) / 2:
            yield (
                f"{name} made no retry in {len(idle):,} {where}, since its check passed or it had too little"
                " left. Compare their costs too."
            )


def _graders(experiment: Experiment, rows: list[TrialRow]) -> Iterator[Table]:
    graded = list({row.sha256: row for row in rows if row.verdicts}.values())
    names = sorted({name for row in graded for name in row.verdicts})
    if names in ([], ["command"], ["golden"], ["function"], ["harness"]):
        return  # one steady grader has nothing to add to the success rate
    lines = []
    for name in names:
        given = [row for row in graded if name in row.verdicts]
        reviewed = [row for row in given if "person" in row.verdicts and name != "person"]
        agreed = sum(row.verdicts[name] == row.verdicts["person"] for row in reviewed)
        flips = ""
        if name == "rubric" and (rubric := experiment.graders.rubric):
            temperature = "the provider's default"
            if rubric.temperature is not None:
                temperature = f"{rubric.temperature:g}"
            flipped = _share(sum(len(set(row.votes)) > 1 for row in given), len(given))
            flips = f"{flipped}; {rubric.samples} samples, temperature {temperature}"
        passed = _share(sum(row.verdicts[name] for row in given), len(given))
        lines.append((name, passed, flips, _share(agreed, len(reviewed))))
    yield Table("Graders", ("Grader", "Passed", "Flip rate", "Agrees with the person"), lines)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%} ({part} of {whole})" if whole else ""
