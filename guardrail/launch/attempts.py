"""Runs a headless agent several times at once, each in a private copy, and keeps the best attempt."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any

from guardrail.attempts import Attempt, Result, Verdict, best
from guardrail.errors import Held
from guardrail.guard import Guard
from guardrail.launch.checker import Checker, changed_policy
from guardrail.launch.report import Outcome, record_outcome
from guardrail.launch.session import GuardedCommand, Launch
from guardrail.monitor.monitor import Reading
from guardrail.rules.policy import Judge, Policy
from guardrail.rules.rule import Fork, Rule, could_hold
from guardrail.run import Run
from guardrail.trajectory.recorded import Intervention
from guardrail.util.redaction import Redactor
from guardrail.util.text import quote
from guardrail.util.threads import in_background
from guardrail.workspace.home import keep_patch

ATTEMPT_VARIABLE = "GUARDRAIL_ATTEMPT"
POLL_SECONDS = 0.02
# An attempt hangs if it takes no step and prints nothing for this long. Once another has finished its work,
# the limit is a multiple of that one's time, if that is less.
LONGEST_SILENCE = 1800.0
SHORTEST_SILENCE = 60.0
SILENCE_FACTOR = 5
_REVISE = (
    "[guardrail] You have worked on this task, and your changes are in the files. Do not make them again."
)


def parallel_forks(policy: Policy) -> dict[str, Fork]:
    """The policy's forks whose branches are whole attempts that run at once, by their rules' names."""
    forks = {rule.name: action.fork for rule, action in policy.actions() if action.fork}
    return {name: fork for name, fork in forks.items() if fork.parallel and fork.origin == "start"}


def asks_for_review(rule: Rule) -> bool:
    return any(name == "review_passes" for name, _ in rule.tests)


class Worker:
    """The agent in one private copy. It runs once, and a second time if it must answer a review."""

    def __init__(self, name: str, contest: "Contest", stack: ExitStack):
        self.name = name
        self.launches: list[Launch] = []
        self.state = "starting"  # for the person
        self.began = time.monotonic()
        self.seconds = 0.0
        self.exit_code = 0
        self.failure: str | None = None  # why it loses, whatever its files are
        self.output = b""  # its standard output
        self.errors = b""
        self.notices: list[str] = []  # the guard's, for the person
        self.work: Future[Attempt] = Future()
        self._contest = contest
        self._ending = threading.Event()
        checker = contest.checker
        self.copy = stack.enter_context(checker.workspace.private_copy(str(checker.start.snapshot)))
        self.workspace = checker.workspace.of_copy(self.copy)

    def start(self, launch: Launch, more_input: str = "") -> None:
        self.launches.append(launch)
        self.began = time.monotonic()
        self.failure = None
        self.work = in_background(partial(self._run, launch, more_input), BaseException)

    def end(self) -> None:
        """From any thread: kill the agent, and the checks of its guard."""
        self._ending.set()
        for run in list(self.launches[-1].runs.values()):
            run.interrupt()

    def _run(self, launch: Launch, more_input: str) -> Attempt:
        checker = self._contest.checker
        settings = {"workspace": self.workspace, "tags": {"attempt": self.name}, **self._contest.settings}
        with launch.serving(self.copy.scratch, on_notice=self.notices.append, **settings) as command:
            self.state = "working"
            self._run_process(launch, command, more_input)
        self.seconds = time.monotonic() - self.began

        work = checker.attempt(self.workspace.snapshot(), self.name)
        work = checker.as_seen_by(launch.main_runs, work)
        if not work.answer:
            work = replace(work, answer=self.output.decode(errors="replace").strip())
        if self.failure:
            found = Result("agent", "agent", "rejected", self.failure)
            self.state = "failed"
            return replace(work, verdict=Verdict(checks=(found,), name=self.name))
        if len(self.launches) == 1:
            self.state = "being checked"
            work = self._checked(work)
        self.state = work.verdict.status
        return work

    def _checked(self, work: Attempt) -> Attempt:
        """What the agent installed or built is in no snapshot, so its work is checked from its own copy."""
        shared = work.files
        own = replace(shared, where=self.workspace.where, workspace=self.workspace)
        work = replace(work, files=own, environment=work.environment or f"attempt {self.name}")
        return replace(self._contest.checker.verify(work, ["check"]), files=shared)

    def _run_process(self, launch: Launch, command: GuardedCommand, more_input: str) -> None:
        variables = dict(command.environment.items() - os.environ.items())
        if self.name != "0":
            variables[ATTEMPT_VARIABLE] = self.name
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = self.copy.start(
                command.words, variables, stdin=subprocess.PIPE, stdout=output, stderr=errors
            )
            try:
                assert process.stdin
                in_background(partial(self._contest.feed, process.stdin, more_input), Exception)
                self._watch(process, launch, [output, errors])
            finally:
                process.kill()  # and whatever it left running
                self.exit_code = process.wait()
            output.seek(0)
            errors.seek(0)
            self.output = output.read()
            self.errors = errors.read()
        if self.failure:
            self.exit_code = 1
            for run in launch.runs.values():
                run.interrupt()
        elif self.exit_code:
            last_words = (self.errors.strip() or self.output).decode(errors="replace").strip().split("\n")[-1]
            said = f": {quote(Redactor().text(last_words))}" if last_words else ""
            self.failure = f"The agent exited with {self.exit_code}{said}."

    def _watch(self, process: "subprocess.Popen[bytes]", launch: Launch, files: Sequence[IO[bytes]]) -> None:
        """Wait until the process exits, or should be killed."""
        minutes = launch.guard.policy.limits.minutes
        progress = None
        progressed = time.monotonic()
        while process.poll() is None and not self.failure:
            now = time.monotonic()
            runs = list(launch.runs.values())
            latest = [sum(run.steps for run in runs), *(os.fstat(file.fileno()).st_size for file in files)]
            if latest != progress:
                progress = latest
                progressed = now
            silence = now - progressed
            if self._ending.wait(POLL_SECONDS):
                self.failure = "The agent was interrupted."
            elif minutes and now - self.began > minutes * 60:
                self.failure = f"The agent was ended at the time limit of {minutes:g} minutes."
            elif silence > self._contest.longest_silence():
                self.failure = f"The agent was ended, since it did nothing for {silence:.0f} seconds."


@dataclass
class Contest:
    """Attempts at one task by the agent of `template`, whose guard's policy each of them gets."""

    template: Launch
    checker: Checker
    judge: Judge | None  # compares the attempts that the checks cannot tell apart
    settings: dict[str, Any]  # for each attempt's server
    stage: str = ""  # what follows the attempts, for the person
    workers: list[Worker] = field(default_factory=list)
    winner: Worker | None = None
    _fork: Fork | None = None  # that a rule has asked for

    def __post_init__(self) -> None:
        self._input = in_background(_piped_input, Exception)

    @property
    def launches(self) -> list[Launch]:
        return [launch for worker in self.workers for launch in worker.launches]

    def run(self, attempts: int | None, install: bool, on_end: Callable[[Worker], None]) -> Outcome:
        """Make the attempts, choose one, and have it reviewed.

        Args:
            attempts: How many. With None there is one, named 0, until a rule of the policy forks.
            install: Whether the best one's files and commits are brought into the folder.
            on_end: Is called with each worker once it has made its attempt.
        """
        policy = self.template.guard.policy
        with ExitStack() as copies, ExitStack() as ending:
            ending.callback(self._end_workers)
            for number in range(attempts or 0):
                self._add_worker(str(number + 1), policy, copies)
            if not attempts:
                self._add_worker("0", policy, copies)
            ended: list[Worker] = []
            while len(ended) < len(self.workers):
                time.sleep(POLL_SECONDS)
                for worker in self.workers:
                    if worker.work.done() and worker not in ended:
                        ended.append(worker)
                        on_end(worker)
                if self._fork and not attempts and len(self.workers) == 1:
                    self._add_branches(self._fork, copies)

            self.stage = "Choosing the best"
            outcome = self._choose()
            winner = next(each for each in self.workers if each.name == outcome.attempts[0].name)
            self.winner = winner
            if not winner.failure:
                self.stage = f"Reviewing attempt {winner.name}"
                outcome.attempts[0] = self._review(winner, outcome.attempts[0])
            self._deliver(outcome, winner, install)
            runs = {
                each.name: [run for own in each.launches for run in own.main_runs] for each in self.workers
            }
            record_outcome(outcome, self.checker, runs, self.settings.get("journal"))
            return outcome

    def feed(self, pipe: IO[bytes], more: str) -> None:
        """Give an agent what was piped to this process, and then `more`."""
        with suppress(OSError), pipe:
            pipe.write(self._input.result() + more.encode(errors="replace"))

    def longest_silence(self) -> float:
        checked = ("accepted", "unchecked", "rejected")
        finished = [each.seconds for each in self.workers if each.state in checked]
        longest = LONGEST_SILENCE if self.template.upstreams else float("inf")  # no proxy sees no step
        if not finished:
            return longest
        return min(max(SILENCE_FACTOR * max(finished), SHORTEST_SILENCE), longest)

    def _add_worker(self, name: str, policy: Policy, stack: ExitStack) -> None:
        worker = Worker(name, self, stack)
        worker.start(self._launch(policy))
        self.workers.append(worker)

    def _launch(self, policy: Policy) -> Launch:
        guard = Guard(policy, classifier=self.template.guard.classifier, callback=self._take_over_fork)
        return Launch(self.template.command, guard, self.template.upstreams)

    def _take_over_fork(self, _: Run, event: Reading | Intervention) -> bool:
        """A run could only take a fork's branches in turn, so it is stopped from beginning one."""
        if not (isinstance(event, Intervention) and event.action == "fork" and not event.held):
            return True
        fork = parallel_forks(self.template.guard.policy).get(event.rule)
        self._fork = self._fork or fork
        return fork is None

    def _add_branches(self, fork: Fork, stack: ExitStack) -> None:
        for index in range(fork.branches):
            policy = self.template.guard.policy
            if fork.models:
                policy = changed_policy(policy, model=fork.models[index % len(fork.models)])
            if fork.hints:
                policy = _with_note(policy, fork.hints[index % len(fork.hints)])
            self._add_worker(str(index + 1), policy, stack)

    def _choose(self) -> Outcome:
        finished = [worker.work.result() for worker in self.workers if not worker.failure]
        failed = [worker.work.result() for worker in self.workers if worker.failure]
        if not finished:
            return Outcome(failed, "None of them finished, so none is installed.")
        if self._fork and len(self.workers) > 1 and "select" in self._fork.model_fields_set:
            judge = self.judge
            if self._fork.judge:
                judge = Judge.model_validate(self._fork.judge)
            ranked, why = self.checker.choose(finished, judge, self._fork.select)
        else:
            ranked, why = self.checker.choose(finished, self.judge)
        return Outcome([*ranked, *failed], why or "No other finished.")

    def _review(self, worker: Worker, work: Attempt) -> Attempt:
        """Have the work reviewed, and let its author answer any findings once."""
        if not self._deserves_review(worker, work):
            return self.checker.verify(work, ["check", "judge"])
        reviewed = self.checker.verify(work)
        note = reviewed.verdict.findings.get("review_passes")
        if not note or self.checker.spend.dollars_left <= 0:
            return reviewed

        worker.workspace.snapshot()
        taken_at = worker.workspace.taken_at
        before = (worker.exit_code, worker.output, worker.errors)
        worker.start(*self._told(reviewed.task, f"{_REVISE}\n\n{note}"))
        answered = worker.work.result()
        if not worker.failure:
            changed = {name: getattr(answered, name) for name in ("snapshot", "answer", "environment")}
            revision = replace(reviewed, **changed, verdict=Verdict())
            revision = best([revision, reviewed], self.checker.start, self.checker.verifiers, {}).winner
            if revision.snapshot == answered.snapshot and revision.answer == answered.answer:
                answer = f"{reviewed.answer}\n\nAfter the review:\n{revision.answer}"
                return replace(self.checker.verify(revision), answer=answer)

        why = worker.failure or "It broke what had worked."
        self.checker.context.log.event(
            "warning", "guardrail.revision_undone", why=f"The revision was undone. {why}"
        )
        worker.workspace.restore(str(reviewed.snapshot), "a revision lost", taken_at)
        worker.exit_code, worker.output, worker.errors = before
        worker.failure = None
        return reviewed

    def _deserves_review(self, worker: Worker, work: Attempt) -> bool:
        """A rule may spend the reviewer only on some work, such as risky work."""
        rules = [rule for rule in self.checker.context.policy.rules if asks_for_review(rule)]
        signals: dict[str, Any] = {}  # with no proxy, nothing is known that would rule a review out
        for run in worker.launches[0].main_runs[-1:]:
            signals = run.signals
        signals |= {"final": True, **work.verdict.signals}
        return any(could_hold(rule.when, signals.get, lambda name: name not in signals) for rule in rules)

    def _told(self, task: str, note: str) -> tuple[Launch, str]:
        """The agent's launch with `note` added to its task, and what to add to its standard input."""
        launch = self._launch(self.template.guard.policy)
        arguments = list(launch.command.arguments)
        places = [at for at, word in enumerate(arguments) if word.strip() and word.strip() == task.strip()]
        if places:
            arguments[places[-1]] += f"\n\n{note}"
            return replace(launch, command=replace(launch.command, arguments=arguments)), ""
        if launch.upstreams:  # wherever it gets its task from, the proxy can send it a note
            text = note.removeprefix("[guardrail] ").replace("{", "{{").replace("}", "}}")
            return self._launch(_with_note(launch.guard.policy, text)), ""
        return launch, f"\n\n{note}"

    def _deliver(self, outcome: Outcome, winner: Worker, install: bool) -> None:
        workspace = self.checker.workspace
        start = str(self.checker.start.snapshot)
        patches = {each.name: workspace.patch(start, str(each.snapshot)) for each in outcome.attempts}
        outcome.patches = {name: keep_patch(patch) for name, patch in patches.items() if patch}
        if winner.failure:
            return
        outcome.patch = patches[winner.name]
        if install:
            try:
                snapshot = winner.workspace.snapshot()
                why = f"attempt {winner.name} was installed"
                outcome.installed = workspace.restore(snapshot, why, winner.workspace.taken_at)
            except Held as held:
                outcome.not_installed = str(held)
                return
        outcome.patches.pop(winner.name, None)

    def _end_workers(self) -> None:
        """However the contest ends, nothing may still be running in a copy."""
        self.checker.cancel()
        while not all(worker.work.done() for worker in self.workers):
            for worker in self.workers:
                worker.end()
            time.sleep(POLL_SECONDS)


def _with_note(policy: Policy, text: str) -> Policy:
    """`policy`, under which the agent is sent the template `text` after its first step."""
    rule = {"name": "opening-note", "when": {"step": 1}, "times": 1, "do": {"nudge": {"text": text}}}
    return changed_policy(policy, rules=[rule, *policy.rules])


def _piped_input() -> bytes:
    # A thread that waits in `sys.stdin.read` holds a lock, which would abort the interpreter's exit.
    with suppress(OSError):
        if not os.isatty(0):
            return b"".join(iter(partial(os.read, 0, 65_536), b""))
    return b""
