"""The control that spends a guarded arm's tokens on plain retries."""

import json
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from guardrail.attempts import Attempt, best, named_selectors
from guardrail.experiments.figures import Firing
from guardrail.experiments.running.job import Job
from guardrail.experiments.sites.folder import open_site
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.experiments.store import Recording, TrialResult
from guardrail.trajectory.dialects import parse_message

RunAgent = Callable[[TrialResult | None, int], TrialResult]  # of a leader and a retry's number

MAX_ATTEMPTS = 64


def spend(
    job: Job, first: TrialResult, budget: int, attempt: RunAgent, sandbox: Sandbox, folder: Path
) -> TrialResult:
    """After `first`, call `attempt` again while the visible check fails and `budget` has tokens left.

    Part of an attempt is useless, so with tokens left for half of one, a whole one is made half the time.
    The attempt that is handed in is chosen without the graders.
    """
    trial = first.row.trial
    matched = job.experiment.arms[trial.arm].retries or ""
    chance = random.Random(f"{job.experiment.seed} {trial.task} {trial.number}")

    def passes(result: TrialResult) -> bool:
        if not (result.recording and (job.experiment.policy_of(matched).check or job.task.check)):
            return False
        with open_site(job.experiment, job.task, sandbox, folder / "workspace") as site:
            policy = job.policy_of(matched, site.where)
            if (
                not (check := " && ".join(policy.checks.values()) or job.task.check) or check == "auto"
            ):  # no tests were found
                return False
            for step in result.recording.steps:
                site.repeat(step.effects, to_tests=False)
            return site.check(check, site.where, policy.check_timeout).code == 0

    made, left = [first], budget - trial.tokens
    passed = left > 0 and passes(first)
    while not passed and len(made) < MAX_ATTEMPTS and chance.random() * trial.tokens < left:
        made.append(attempt(None, len(made)))
        passed, left = passes(made[-1]), left - made[-1].row.trial.tokens
    latest_first = [_attempt(index, result) for index, result in enumerate(made)][::-1]
    winner = best(latest_first, Attempt(), None, named_selectors(["agreement"])).winner
    return _together(made, made[-1] if passed else made[winner.index])


def _attempt(index: int, result: TrialResult) -> Attempt:
    run = json.loads(result.artifact or b"")
    return Attempt(index=index, recorded_patch=run["patch"], answer=parse_message(run["messages"][-1]).text)


def _together(made: list[TrialResult], chosen: TrialResult) -> TrialResult:
    """The chosen attempt's work, with what all the attempts spent."""
    trials = [result.row.trial for result in made]
    trial = replace(
        chosen.row.trial,
        steps=sum(t.steps for t in trials),
        tokens=sum(t.tokens for t in trials),
        cost=None if any(t.cost is None for t in trials) else sum(t.cost or 0 for t in trials),
        estimated=any(t.estimated for t in trials),
        seconds=sum(t.seconds or 0 for t in trials),
        fired=tuple(Firing(sum(t.steps for t in trials[:n]), "retry", "retry") for n in range(1, len(made))),
    )
    written = sum(result.row.output_tokens for result in made)
    read, stored = (sum(result.row.cache_tokens[at] for result in made) for at in (0, 1))
    row = replace(
        chosen.row, trial=trial, shared=made[0].row.shared, output_tokens=written, cache_tokens=(read, stored)
    )
    own = (result.recording for result in made if result.recording and not result.row.shared)
    replies = {key: reply for recording in own for key, reply in recording.replies.items()}
    return replace(chosen, row=row, recording=Recording(replies=replies) if replies else None)
