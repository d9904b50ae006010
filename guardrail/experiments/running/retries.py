"""The control that spends a guarded arm's tokens on plain retries."""

import json
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from guardrail import Policy
from guardrail.experiments.records import Recording, Result
from guardrail.experiments.results.trial import Firing
from guardrail.experiments.running.job import Job
from guardrail.experiments.sites.folder import open_site
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.interventions.selectors import Branch, choose
from guardrail.trajectory.dialects import view

Attempts = Callable[[Result | None, int], Result]  # of a leader and a retry's number

MAX_ATTEMPTS = 64


def spend(job: Job, first: Result, budget: int, attempt: Attempts, sandbox: Sandbox, folder: Path) -> Result:
    """Start again while tokens are left and the visible check fails; hand in the best, unseen by graders.

    Half an attempt is worth nothing. So tokens left for half of one buy a whole one half of the time.
    """
    arms, trial = job.experiment.arms, first.row.trial
    policy = arms[arms[trial.arm].retries or ""].policy or Policy()
    check = policy.check or job.task.check
    chance = random.Random(f"{job.experiment.seed} {trial.task} {trial.number}")

    def passes(result: Result) -> bool:
        if not (check and result.recording):
            return False
        with open_site(job.experiment, job.task, sandbox, folder / "workspace") as site:
            for step in result.recording.steps:
                site.repeat(step.effects, to_tests=False)
            return site.check(check, site.where, policy.check_timeout).code == 0

    made, left = [first], budget - trial.tokens
    passed = left > 0 and passes(first)
    while not passed and len(made) < MAX_ATTEMPTS and chance.random() * trial.tokens < left:
        made.append(attempt(None, len(made)))
        passed, left = passes(made[-1]), left - made[-1].row.trial.tokens
    latest_first = [_branch(index, result) for index, result in enumerate(made)][::-1]
    return _together(made, made[-1] if passed else made[choose(latest_first, ["agreement"]).index])


def _branch(index: int, result: Result) -> Branch:
    run = json.loads(result.artifact or b"")
    return Branch(index, patch=run["patch"], answer=view(run["messages"][-1]).text)


def _together(made: list[Result], chosen: Result) -> Result:
    """The chosen attempt's work, and the bill of them all."""
    trials = [result.row.trial for result in made]
    trial = replace(
        chosen.row.trial,
        steps=sum(t.steps for t in trials),
        tokens=sum(t.tokens for t in trials),
        seconds=sum(t.seconds or 0 for t in trials),
        fired=tuple(Firing(sum(t.steps for t in trials[:n]), "retry", "retry") for n in range(1, len(made))),
    )
    written = sum(result.row.output_tokens for result in made)
    row = replace(chosen.row, trial=trial, shared=made[0].row.shared, output_tokens=written)
    own = (result.recording for result in made if result.recording and not result.row.shared)
    replies = {key: reply for recording in own for key, reply in recording.replies.items()}
    return replace(chosen, row=row, recording=Recording(replies=replies) if replies else None)
