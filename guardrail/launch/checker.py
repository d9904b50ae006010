"""Verdicts on states of one folder, for the commands `check` and `launch`."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from guardrail.agent.caller import Caller
from guardrail.attempts import Attempt, Context, best, named_selectors
from guardrail.guard import verifiers_for
from guardrail.monitor.spend import SharedSpend
from guardrail.rules.policy import Judge, Policy
from guardrail.run import Run
from guardrail.trajectory.transcript import requests_in
from guardrail.trajectory.verdict import VERDICT_SIGNALS, Status
from guardrail.util import yaml_file
from guardrail.util.log import RunLog
from guardrail.verdicts.check import Tests
from guardrail.verdicts.judge import Comparison
from guardrail.verdicts.linters import Linter
from guardrail.workspace import RunFiles, Workspace, open_workspace, sandbox

DEFAULT_POLICY = "no-regressions"
EXIT_CODES: dict[Status, int] = {"accepted": 0, "rejected": 1, "unchecked": 3, "unchanged": 0}

# Changing nothing breaks no test, but it is no attempt at the task.
_BEST_FIRST: tuple[Status, ...] = ("accepted", "unchecked", "rejected", "unchanged")
_SELECTORS = ("check", "judge", "agreement")
_WHY = {
    "check": "It passes the most of the tests that were there at the start.",
    "agreement": "The checks could not choose, and its change is the most like the others.",
    None: "Nothing told the best ones apart, so it is the first of them.",
}
# For each key of a policy, a rule that makes its verdict count.
_RULES: dict[str, dict[str, Any]] = {
    "check": {
        "name": "sent-back-by-check",
        "when": {"final": True, "any": [{"regression": True}, {"added_test_fails": True}]},
        "times": 1,
    },
    "judge": {"name": "sent-back-by-judge", "when": {"final": True, "rejected": True}, "times": 1},
    "reviewer": {
        "name": "sent-back-by-review",
        "when": {"final": True, "review_passes": False},
        "cooldown": 0,
    },
}


def changed_policy(policy: Policy, **keys: Any) -> Policy:
    """`policy` with other values for `keys`. It is validated again."""
    given = {name: getattr(policy, name) for name in policy.model_fields_set - {"extends"}}
    return yaml_file.validate({**given, "name": policy.name, "rules": list(policy.rules), **keys}, Policy)


def with_verdicts(policy: Policy, **keys: Any) -> Policy:
    """`policy` with each given `check`, `judge` or `reviewer`, and a rule for it unless one asks already."""
    keys = {key: value for key, value in keys.items() if value is not None}
    asked = {VERDICT_SIGNALS[name].key for name in policy.counted_verdicts}
    rules: list[Any] = list(policy.rules)
    for key, rule in _RULES.items():
        if key in keys and key not in asked:
            rules.append({**rule, "do": "nudge"})
    return changed_policy(policy, **keys, rules=rules)


@dataclass
class Checker:
    """Compares work with `start` by the policy's check, judge and reviewer."""

    workspace: Workspace
    start: Attempt
    context: Context
    spend: SharedSpend  # on its own judge and reviewer

    def __post_init__(self) -> None:
        self.verifiers = verifiers_for(self.context)
        self._started_at = self.workspace.taken_at

    def use(self, policy: Policy) -> None:
        """Go by another policy. Call it before anything is checked."""
        self.context = replace(self.context, policy=policy)
        self.verifiers = verifiers_for(self.context)

    def commands(self, kind: type[Tests | Linter]) -> list[str]:
        """What the policy's checks of this kind run."""
        if not self.context.policy.check:
            return []
        found = [each for each in self.verifiers.under("check", self.start) if isinstance(each, kind)]
        commands = [each.command(self.start) if isinstance(each, Tests) else each.command for each in found]
        return list(filter(None, commands))

    def describe(self) -> str:
        """What will be run, and with which rights."""
        if not self.context.policy.check:
            return "No check runs."
        tests = self.commands(Tests)
        commands = ", ".join(f"`{command}`" for command in dict.fromkeys([*tests, *self.commands(Linter)]))
        sentences = []
        if not tests and "auto" in self.context.policy.checks.values():
            sentences.append("No tests were found. Name a test command with --check.")
        if commands and self.context.policy.check_sandbox:
            sentences.append(f"The check is {commands}. It runs {sandbox.describe()}.")
        elif commands:
            sentences.append(f"The check is {commands}. It runs with your rights.")
        return " ".join(sentences)

    def attempt(self, snapshot: str, name: str = ".") -> Attempt:
        return replace(self.start, name=name, snapshot=snapshot)

    def left_by_agent(self) -> Attempt:
        """The present files. Checking out older commits is no edit, so `start` moves with any checkout."""
        workspace = self.workspace
        snapshot = workspace.snapshot()
        baseline = workspace.baseline(workspace.start, self._started_at, snapshot, workspace.taken_at)
        self.start = replace(self.start, snapshot=baseline)
        return self.attempt(snapshot)

    def as_seen_by(self, runs: Sequence[Run], work: Attempt) -> Attempt:
        """`work`, with the request and the answer of the agent's `runs`, and any verdict that still holds."""
        if not runs:
            return work
        seen = runs[-1].attempt
        task = work.task or _all_requests(runs)
        work = replace(work, task=task, path=seen.path, answer=seen.answer, environment=seen.environment)
        if any(run.stopped for run in runs):
            work = replace(work, ending="stopped")
        if has_verdict_on(runs, work):
            return replace(work, verdict=seen.verdict)
        return work

    def verify(self, work: Attempt, keys: Sequence[str] = ("check", "judge", "reviewer")) -> Attempt:
        """`work`, with the verdict of the verifiers under these keys of the policy."""
        counted = self.context.policy.counted_verdicts
        signals = [name for name in counted if VERDICT_SIGNALS[name].key in keys]
        work = self.verifiers.verify_all(work, self.start, signals)
        verdict = replace(work.verdict, name=work.name)
        if not verdict.checks:
            verdict = replace(verdict, changed=work.changed_files(self.start) != {})
        return replace(work, verdict=verdict)

    def choose(
        self, attempts: Sequence[Attempt], judge: Judge | None, selectors: Sequence[str] = _SELECTORS
    ) -> tuple[list[Attempt], str]:
        """The checked attempts, best first, and why that won. `judge` compares those that the checks tie."""
        with ThreadPoolExecutor(min(len(attempts), 4), "guardrail-check") as pool:
            try:
                checked = list(pool.map(lambda work: self.verify(work, ("check", "judge")), attempts))
            except BaseException:
                self.cancel()
                raise
        leaders, *others = (list(group) for _, group in groupby(sorted(checked, key=_place), _place))
        losers = [each for group in others for each in self._ranked(group, None, _SELECTORS)[0]]
        status = leaders[0].verdict.status
        if len(leaders) > 1:
            leaders, why = self._ranked(leaders, judge, selectors)
        elif not losers:
            why = ""
        elif losers[0].verdict.status == status:
            why = f"The other {status} attempts were stopped before they had finished."
        elif status == "accepted":
            why = "No other was accepted."
        else:
            why = "The others did worse, or did nothing."
        return [*leaders, *losers], why

    def cancel(self) -> None:
        """From any thread: end the checks, judge and reviewer that are running, and start no more."""
        self.context.files.interrupt()
        self.verifiers.close()

    def _ranked(
        self, attempts: list[Attempt], judge: Judge | None, names: Sequence[str]
    ) -> tuple[list[Attempt], str]:
        comparison = None
        if judge and attempts[0].verdict.changed:
            comparison = Comparison(judge, self.context.ask, self.context.log)
        if len(attempts) > 1 and attempts[0].verdict.changed:
            attempts = [self.verifiers.test(each, self.start) for each in attempts]
        selectors = named_selectors([name for name in names if name != "judge" or comparison], comparison)
        ranking = best(attempts, self.start, None, selectors)
        why = _WHY.get(ranking.decided_by, f"The selector `{ranking.decided_by}` chose it.")
        if comparison and ranking.decided_by == "judge":
            why = f"The judge chose it. {comparison.reasons}"
        elif comparison and comparison.reasons:
            why = f"{comparison.reasons} {why}"
        elif ranking.merged and not ranking.decided_by and len(ranking.leaders) == 1:
            why = "The best ones made the same change."
        return ranking.attempts, why


def has_verdict_on(runs: Sequence[Run], work: Attempt) -> bool:
    """Whether the guard's rules have had their say on these very files, and not only on the last turn."""
    if len(runs) != 1 or not runs[0].answered:
        return False
    return (runs[0].attempt.snapshot, runs[0].attempt.task) == (work.snapshot, _all_requests(runs))


def _all_requests(runs: Sequence[Run]) -> str:
    return "\n\n".join(dict.fromkeys(requests_in(run.attempt.path) for run in runs))


def _place(attempt: Attempt) -> tuple[int, bool]:
    return _BEST_FIRST.index(attempt.verdict.status), attempt.ending == "stopped"


@contextmanager
def open_checker(
    folder: Path,
    policy: Policy,
    shared: SharedSpend,
    task: str = "",
    since: str | None = None,
    own: Sequence[Path | None] = (),
    is_idle: bool = True,
    attempts: Sequence[str] = (),
) -> Iterator[Checker]:
    """A checker for `folder`. It takes no lock, so an agent may work there meanwhile.

    Args:
        folder: The project.
        policy: Its rules say which verdicts count.
        shared: Where the cost of a judge or reviewer is counted and limited.
        task: The request.
        since: A Git ref to take as the start, in place of the present files.
        own: Paths that the command writes, which are no part of the work.
        is_idle: Whether no agent will work in the folder itself.
        attempts: Those to compare with `since`. The start is where they branched from it.
    """
    limits: dict[str, Any] = {"ignore": policy.ignore, "max_file_size": policy.max_file_size}
    paths = [path for path in own if path]
    with closing(open_workspace(folder, "check", own=paths, lock=False, **limits)) as workspace:
        files = RunFiles(folder, workspace=workspace, borrowed=True, **limits)
        snapshot = workspace.start
        if since is not None:
            snapshot = workspace.snapshot_of_ref(workspace.branch_point(since, attempts))
        start = Attempt(name="start", task=task, files=files, snapshot=snapshot)
        log = RunLog(raise_faults=policy.on_error == "raise")
        spend = SharedSpend(policy.limits.cost, within=shared)
        ask = Caller.outside_run(spend, policy.prices, log.redactor, files.interrupted)
        context = Context(policy, files, log, ask, folder_is_idle=is_idle)
        checker = Checker(workspace, start, context, spend)
        try:
            yield checker
        finally:
            checker.cancel()
