"""Training data from recorded runs: preference pairs, and a reward for every step."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from guardrail.analysis.difference import action_key
from guardrail.analysis.report import Analysis, analyze
from guardrail.analysis.runs import File, PolicySource, Profile, Profiler, Runs, recorded, redacted
from guardrail.analysis.tasks import TaskRuns
from guardrail.monitor.classifier import Source
from guardrail.monitor.divergence import move_of
from guardrail.replay import score
from guardrail.trajectory.messages import Json, ParsedMessage, arguments_of
from guardrail.trajectory.split import spans, take_result
from guardrail.util.redaction import Redactor
from guardrail.util.text import shared_length

REWARD_COLUMNS = ("run_id", "task_id", "success", "step", "move", "risk", "reward")


@dataclass(frozen=True, slots=True)
class _Chat:
    """A run in the form that TRL and chat templates read. Call ids are dropped: they differ in every run."""

    profile: Profile
    messages: list[Json]
    replies: list[int]  # the index of each step's reply
    actions: list[str]  # each step's `action_key`

    def context(self, step: int) -> list[Json]:
        return self.messages[: self.replies[step]]


class _StepPair(NamedTuple):
    good: _Chat
    good_step: int
    bad: _Chat
    bad_step: int
    significant: bool = False

    @property
    def exact(self) -> bool:
        return self.good.context(self.good_step) == self.bad.context(self.bad_step)

    @property
    def differs(self) -> bool:
        """Whether both runs have a step here, and do something else in it."""
        good = self.good.actions[self.good_step :]
        bad = self.bad.actions[self.bad_step :]
        return bool(good and bad) and good[0] != bad[0]


def export_dpo(
    runs: Runs,
    *,
    labels: File | None = None,
    policy: PolicySource = None,
    exact: bool = False,
    pool_agents: bool = False,
) -> Iterator[Json]:
    """Preference pairs: where runs diverge, the passing run's step is chosen and the failing run's rejected.

    The pairs load with `datasets` 5.2, and render with TRL 1.20 under its Qwen 2.5 and Qwen 3 templates.

    Args:
        runs: A file or folder of recorded runs, or a list of paths and of runs from `read_runs`.
        labels: A SWE-bench report or a CSV that says which runs passed.
        policy: A policy whose `tools`, `classifier` and `false_alarms` are used to read the runs.
        exact: Keep only pairs in which both runs had exactly the same context.
        pool_agents: Compare a task's runs across agents and models, not separately for each.
    """
    analysis = analyze(runs, labels=labels, policy=policy, pool_agents=pool_agents)
    rows = (row for task in analysis.tasks if task.mixed for row in _pair_rows(analysis, task))
    return (row for row in rows if row["context"] == "exact" or not exact)


def _pair_rows(analysis: Analysis, task: TaskRuns) -> Iterator[Json]:
    runs = {profile.place: _chat(analysis, profile) for profile in task.runs if profile.success is not None}
    seen = set()
    for pair in _pairs(task, runs):
        good, good_step, bad, bad_step, significant = pair
        example = {
            "prompt": good.context(good_step),
            "chosen": [good.messages[good.replies[good_step]]],
            "rejected": [bad.messages[bad.replies[bad_step]]],
        }
        context = "exact" if pair.exact else "aligned"
        if example["prompt"] and (key := hash(json.dumps(example))) not in seen:
            seen.add(key)
            yield {
                **example,
                "context": context,
                "significant": significant,
                "task_id": task.task_id,
                "chosen_run": good.profile.run_id,
                "chosen_step": good_step + 1,
                "rejected_run": bad.profile.run_id,
                "rejected_step": bad_step + 1,
            }


def _pairs(task: TaskRuns, runs: dict[int, _Chat]) -> Iterator[_StepPair]:
    """Each failing run at each divergence point, and where it leaves the passing run most like it."""
    for point in task.points:
        for bad in point.failing:
            pairs = (
                _StepPair(runs[good.run.place], good.index, runs[bad.run.place], bad.index, point.significant)
                for good in point.passing
                if good.move != bad.move
            )
            if usable := [pair for pair in pairs if pair.differs]:
                yield max(usable, key=lambda pair: pair.exact)
    passing = [run for run in runs.values() if run.profile.success]
    for failing in (run for run in runs.values() if not run.profile.success):
        lengths = [shared_length(run.actions, failing.actions) for run in passing]
        # A step that any passing run took from here is not to blame.
        longest = (
            _StepPair(run, n, failing, n)
            for run, n in zip(passing, lengths, strict=True)
            if n == max(lengths)
        )
        if usable := [pair for pair in longest if pair.differs]:
            best = max(usable, key=lambda pair: pair.exact)
            if best.exact or not task.points:
                yield best


def _chat(analysis: Analysis, profile: Profile) -> _Chat:
    run = redacted(analysis.spool.unredacted(profile))
    found = _Chat(profile, [], [], [action_key(step) for step in run.steps(analysis.profiler.policy.tools)])
    for span in spans(run.messages):
        reply = span.parsed[: span.replies]
        after = span.parsed[span.replies :]
        if reply:
            found.replies.append(len(found.messages))
            found.messages.append(_reply(reply))
        # With no ids, results must stand in the order of their calls.
        results = [result for seen in after for result in seen.results]
        for request in (request for part in reply for request in part.requests):
            if result := take_result(request, results):
                found.messages.append({"role": "tool", "name": request.name, "content": result.text})
        for message in after:
            if message.text:
                role = "system" if message.role == "system" else "user"
                found.messages.append({"role": role, "content": message.text})
    return found


def _reply(parts: Sequence[ParsedMessage]) -> Json:
    message: Json = {"role": "assistant", "content": "\n".join(part.text for part in parts if part.text)}
    if reasoning := "\n".join(part.reasoning for part in parts if part.reasoning):
        message["reasoning_content"] = reasoning
    if requests := [request for part in parts for request in part.requests]:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": request.name, "arguments": dict(arguments_of(request))}}
            for request in requests
        ]
    return message


def export_rewards(
    runs: Runs,
    *,
    labels: File | None = None,
    policy: PolicySource = None,
    classifier: Source | None = None,
) -> Iterator[dict[str, Any]]:
    """A row for each step. Its reward is the fall in risk since the step before, and 0 for the first.

    Args:
        runs: A file or folder of recorded runs, or a list of paths and of runs from `read_runs`.
        labels: A SWE-bench report or a CSV that says which runs passed.
        policy: A policy whose `tools`, `classifier` and `false_alarms` are used to read the runs.
        classifier: The source of `risk` and `alarm`, in place of the policy's.
    """
    profiler = Profiler(policy, classifier)
    for run in recorded(runs, labels):
        scored = score(run, profiler.policy, profiler.classifier)
        moves = [""] * len(scored.steps)  # for a journal without text
        if run.messages:
            moves = Redactor().json([str(move_of(step)) for step in scored.steps])
        risks = scored.risk
        for index, (move, risk) in enumerate(zip(moves, risks, strict=True)):
            reward = risks[max(index - 1, 0)] - risk
            values = run.run_id, run.task_id, run.success, index + 1, move, risk, reward
            yield dict(zip(REWARD_COLUMNS, values, strict=True))
