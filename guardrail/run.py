"""One guarded run. `Run.step` takes the messages in and hands back those to send next."""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from guardrail import loop, register
from guardrail.agent.parameters import fit, without_thinking_edits
from guardrail.attempts import Attempt
from guardrail.errors import InputError
from guardrail.interventions import fork, rollback
from guardrail.interventions.dispatch import (
    STOPPED,
    Intervener,
    ask_person,
    asks_to_stop,
    could_act_on_answer,
)
from guardrail.interventions.parallel import ParallelFork, prepare_copies, running_branch
from guardrail.monitor.classifier import Classifier
from guardrail.monitor.monitor import Reading
from guardrail.monitor.self_calibration import Calibration
from guardrail.monitor.spend import SharedSpend
from guardrail.rules.policy import Policy, require_price
from guardrail.rules.rule import Ability, Action
from guardrail.state import stored
from guardrail.state.observer import Observer
from guardrail.state.recorder import Recorder
from guardrail.state.run_state import Details, RunState
from guardrail.state.signals import Signals, check_all_turns, complete_verdict, run_checks
from guardrail.trajectory import reasoning
from guardrail.trajectory.messages import Message, usage_of, with_changes
from guardrail.trajectory.reasoning import thinking_for
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.split import ends_in_answer
from guardrail.trajectory.step import Usage
from guardrail.trajectory.verdict import Verdict
from guardrail.util import yaml_file
from guardrail.util.log import logger
from guardrail.util.redaction import Redact
from guardrail.util.threads import in_thread
from guardrail.workspace import Where


@dataclass(slots=True)
class _StepResult:
    messages: list[Message]
    interventions: Sequence[Intervention]  # those made at this step
    settled: Sequence[Intervention]  # earlier forks and retries, of which an attempt was kept at this step
    held: Sequence[Intervention]  # the actions that were due at this step, and not carried out
    newest_step: int  # the number of the latest step that the run has read, whether or not it stands
    drop_block: bool  # requests to Anthropic now need what `Run.request` adds


class Continue(_StepResult):
    """The host's own messages stand. It calls the model again."""


class Replace(_StepResult):
    """The host calls the model with these messages in place of its own."""


@dataclass(slots=True)
class Answer(_StepResult):
    """The messages end in a final answer that stands. It may be an earlier attempt's."""

    step: int  # the number of the step that gave it


@dataclass(slots=True)
class Stop(_StepResult):
    """The run is over with no answer: by a rule, a limit or a person, or as an unfinished attempt won."""

    outcome: str
    reply: str | None  # the stopping rule's, which `messages` then ends with


CALLS_DENIED = "its calls were denied"  # an outcome

NextStep = Continue | Replace | Answer | Stop
Callback = Callable[["Run", Reading | Intervention], object]  # False, for an intervention, vetoes it


@dataclass(frozen=True, eq=False, repr=False)
class GuardSettings:
    """What all the runs of one `Guard` share."""

    policy: Policy
    classifier: Classifier
    callback: Callback | None
    redact: Redact | None
    warned: set[tuple[str, str]]

    def warn_once(self, event: str, subject: str, **fields: Any) -> None:
        """Log the warning `event` with its `fields`, once about this `subject` across the guard's runs."""
        if (event, subject) not in self.warned:
            self.warned.add((event, subject))
            with suppress(Exception):  # a closed stream has nowhere else to be reported
                logger().warning(event, **fields)


class Run:
    """One run of an agent under a guard. `Guard.watch` makes it."""

    def __init__(
        self, guard: GuardSettings, state: RunState, recorder: Recorder, parent: "Run | None" = None
    ):
        self.guard = guard
        self.run_id = state.log.run_id
        self.task_id = state.task_id
        self._state = state
        self._recorder = recorder
        self._log = state.log
        self.parent = parent
        if parent:
            state.parent = parent._state  # noqa: SLF001 (the same class)
            state.report_to_parent()
        self._lock = threading.RLock()
        # Set if the host raised while this step's rules ran, so that they run again.
        self._undecided: Reading | None = None
        self._state_taken = False  # `state()` was called since the last step, so `with` only suspends
        self._drop_block_seen = state.drop_block  # `request` has been called since it was set
        self._dumped: stored.Dumped = {}
        self._observer = Observer(state, recorder, guard.warn_once, self._call_back)
        self._intervener = Intervener(recorder, self._call_back, self._resolve)

    # One step

    def step(
        self, messages: Iterable[Message], *, final: bool | None = None, usage: Any = None
    ) -> list[Message]:
        """Score the newest step, apply the policy's rules, and return the transcript to send next.

        Args:
            messages: The whole transcript so far. It is never changed.
            final: Whether the step hands in the work. By default, a reply that calls no tool does.
            usage: The provider's usage record for the step. Without it, tokens are estimated.
        """
        if self._state.drop_block and not self._drop_block_seen:
            self._log.warn_once("binding", "guardrail.thinking_unbound", fix=reasoning.ADVICE)
        return self.advance(messages, final=final, usage=usage).messages

    def advance(
        self,
        messages: Iterable[Message],
        *,
        final: bool | None = None,
        usage: Any = None,
        cannot: Collection[Ability] = (),
    ) -> NextStep:
        """As `step`, for adapters: it also says what the host does next.

        Args:
            messages: As for `step`.
            final: As for `step`.
            usage: As for `step`.
            cannot: What the host cannot do at this step, beside what it never can.
        """
        state = self._state
        with self._lock, self._beginning_step():
            never = state.cannot
            state.cannot = (*never, *cannot)
            try:
                return self._advance(state, list(messages), final, usage)
            finally:
                state.cannot = never
                state.report_to_parent()

    def _advance(self, state: RunState, given: list[Message], final: bool | None, usage: Any) -> NextStep:
        was_forking = self.forking
        earlier = list(state.interventions)
        held_before = len(state.held)
        try:
            reading = self._process(state, given, final, usage)
        except Exception:
            self._close_at_limit()  # a limit holds whatever a callback raises
            raise
        if reading and was_forking and state.fork:
            with self._log.catch("fork"):
                state.history.adopt(given)
                self._record_result("fork", fork.after_step(state, state.fork, reading))
        acted = reading and (was_forking or state.stop or len(state.interventions) > len(earlier))

        last = state.history.last.number
        self._end_if_over()  # which may bring an earlier, better attempt back
        replaced = bool(acted) or state.history.last.number != last
        messages = self.messages if replaced else given
        return self._next_step(messages, earlier, state.held[held_before:], replaced and messages != given)

    def _next_step(
        self,
        messages: list[Message],
        earlier: Sequence[Intervention],
        held: Sequence[Intervention] = (),
        replaced: bool = True,
    ) -> NextStep:
        """`earlier` are the interventions as they were before this step."""
        state = self._state
        made = state.interventions[len(earlier) :]
        settled = [now for now, was in zip(state.interventions, earlier, strict=False) if now is not was]
        settled.reverse()  # the later one ends first
        common = (messages, made, settled, held, state.spend.steps, state.drop_block)
        if state.answered and not state.stop:  # a limit does not take away a final answer that stands
            return Answer(*common, step=state.history.last.number)
        if state.outcome is not None:
            return Stop(*common, state.outcome, self.reply)
        if replaced:
            return Replace(*common)
        return Continue(*common)

    async def astep(self, messages: Iterable[Message], **options: Any) -> list[Message]:
        """Run `step` in a thread, so that no snapshot, check or model call blocks the event loop.

        Args:
            messages: The whole transcript so far.
            options: `final` and `usage`, as for `step`.
        """
        return await in_thread(self.step, list(messages), interrupt=self._state.files.interrupt, **options)

    def _beginning_step(self) -> AbstractContextManager[None]:
        state = self._state
        self._reopen_workspace()
        state.files.interrupted.clear()
        self._state_taken = False
        return state.files.agent_idle()  # until the step is handed back, any write is someone else's

    def _process(
        self, state: RunState, messages: list[Message], final: bool | None, usage: Any
    ) -> Reading | None:
        """Observe what is new, and react to it. Returns None if there was nothing to react to."""
        steps = state.spend.steps
        with self._log.catch("step") as unreadable:
            reading = self._observer.observe(state, messages, final, usage) or self._undecided
        self._recorder.flush()
        if self.done:
            return None
        if unreadable:
            if state.spend.steps == steps:
                state.spend.charge_unread(state.model, usage_of(usage), state.history.size)
            state.answered = ends_in_answer(messages) if final is None else final
            return None
        if reading is None:  # the user may have replied to the answer
            state.answered = state.answered and (final or state.history.last.is_answer)
            return None
        state.answered = state.history.last.is_answer if final is None else final
        self._undecided = reading
        self._intervener.after_step(state, reading, messages)
        self._undecided = None
        return reading

    def _resolve(self, action: Action) -> Action | None:
        if not action.custom:
            return action
        chosen = register.action.named[action.custom](self)
        if chosen is None:
            return None
        return yaml_file.validate(chosen, Action)

    def _call_back(self, event: Reading | Intervention) -> object:
        if not self.guard.callback:
            return None
        return self.guard.callback(self, event)

    def _end_if_over(self) -> None:
        state = self._state
        if self.done:
            return
        self._observer.update_reading(state)
        ends_run = state.answered and state.policy.turns == "one"
        if state.answered and state.counts_verdicts:
            complete_verdict(state, state.signals(self.reading))
        if not ends_run and (self.parent or state.counts_verdicts):  # a stop may come during a check
            state.limit = state.limit or self._stop_from_outside()
        if not ends_run:
            state.limit = state.limit or state.limit_reached()
        if state.spend.estimated and (state.policy.limits.tokens or state.policy.limits.cost):
            why = "a step came without `usage`, so the limits rest on estimates, which can be far too low"
            self._log.warn_once("estimated", "guardrail.limit_on_estimates", why=why)
        if ends_run or state.stop or state.limit:
            self.close("finished")
            return
        if state.answered:
            self._keep_best_attempt()
        self._recorder.verdicts(state)
        self._recorder.flush()

    def _close_at_limit(self) -> None:
        if not self.done and (limit := self._state.limit_reached()):
            self._state.limit = limit
            self.close(limit)

    def _keep_best_attempt(self) -> None:
        state = self._state
        with self._log.catch("retry"):
            only_revised = all(attempt.ending == "revised" for attempt in state.retried)
            action = "nudge" if only_revised else "retry"
            self._record_result(action, rollback.keep_best(state))
        self._observer.update_reading(state)

    def _record_result(self, action: str, details: Details | None) -> None:
        """Add `details` of the attempt that was kept, if one was, to the latest fork or retry that stands."""
        if details is None:
            return
        interventions = self._state.interventions
        standing = [(at, made) for at, made in enumerate(interventions) if not made.details.get("refused")]
        at = max(at for at, made in standing if made.action == action)
        interventions[at] = replace(interventions[at], details={**interventions[at].details, **details})
        self._recorder.result_of(action, self._state, details)

    # Before a call runs

    def before_calls(self) -> None:
        """Say that the model has replied with calls, none of which has begun.

        What changed in the workspace while the model was thinking is then known to be someone else's.
        """
        state = self._current_state()
        if state is self._state and not self.done:
            with self._lock, self._log.catch("workspace"):
                self._reopen_workspace()
                state.files.before_calls(state.history.path)

    def review(
        self, messages: Iterable[Message], *, approve: Callable[[Intervention], bool] | None = None
    ) -> dict[str, str]:
        """Apply the `before` rules. Returns, by call id, a result for each call that must not run.

        Args:
            messages: The transcript, ending in the reply whose calls have not run yet.
            approve: The host's own way to answer `ask`. By default the callback is asked, then a person.
        """
        state = self._current_state()
        if not state.policy.reviews_calls:
            return {}

        def ask(question: Intervention, timeout: float) -> bool | None:
            if approve:
                approved: bool | None = approve(question)
            else:
                approved = ask_person(state, self._call_back, self._recorder, question, timeout)
            state.limit = state.limit or self._stop_from_outside()  # it may have come during the wait
            if state.limit:
                return False
            return approved

        with self._lock:
            self._reopen_workspace()
            state.limit = state.limit or self._stop_from_outside()
            return self._intervener.review(state, list(messages), ask)

    def _stop_from_outside(self) -> str | None:
        """The outcome for this run, if a person has asked to stop it, or its parent is stopped."""
        if asks_to_stop(self._recorder):
            return STOPPED
        if self.parent and self.parent.stopped:
            return self.parent.outcome
        return self.parent._stop_from_outside() if self.parent else None  # noqa: SLF001 (the same class)

    def _current_state(self) -> RunState:
        """In the thread or task of a parallel branch, that branch's state."""
        branch = running_branch.get()
        if branch and branch.spend is self._state.spend:
            return branch
        return self._state

    # Letting the guard own the loop

    def drive(
        self, step: loop.StepFunction, messages: Iterable[Message], max_steps: int | None = None
    ) -> None:
        """Run the loop to its end, as `Guard.run` does, for a `step` function that needs this run.

        Args:
            step: Given the messages and the workspace, it returns one step's new messages, or a `Stepped`.
                If it has a third argument, `model`, it is also given the model to call.
            messages: The transcript to start from.
            max_steps: A limit on executed steps, abandoned ones included.
        """
        loop.drive(self, step, messages, max_steps)

    def fail_branch(self, error: Exception) -> list[Message]:
        """Make the running branch lose because the agent raised, and return the transcript to go on with.

        Args:
            error: What the agent raised. Outside a fork it is raised again.
        """
        state = self._state
        with self._lock:
            self._reopen_workspace()
            if not state.fork or fork.passed_barrier(state, state.fork):
                raise error
            self._log.warn_once("branch", "guardrail.branch_failed", error=repr(error))
            with self._log.catch("fork"):
                self._record_result("fork", fork.end_branch(state, state.fork, "raised"))
            self._end_if_over()
            return self.messages

    def request_refused(self, error: Exception) -> NextStep | None:
        """For adapters: the provider refused a request. Returns how to go on, or None to raise the error.

        Where the guard chose the model or began another attempt, that is taken back.

        Args:
            error: The refusal.
        """
        state = self._state
        with self._lock:
            if self.done:
                return None
            self._reopen_workspace()
            model = state.model
            earlier = list(state.interventions)
            if state.fork and fork.caused_refusal(state, state.fork):
                self.fail_branch(error)
            elif restored := rollback.take_back(state):
                self._record_result("retry", restored)
                self._end_if_over()
            elif state.chosen_model not in (None, state.host_model):
                state.use_model(None)
            else:
                return None
            why = f"the provider refused the request to {model}, so the run goes on without that change"
            self._log.event("warning", "guardrail.request_refused", why=why, error=str(error))
            return self._next_step(self.messages, earlier)

    def parallel_fork(self, max_steps: int | None) -> ParallelFork | None:
        """For a loop that can run branches at once, before each step: the fork that has just begun."""
        state = self._state
        if not state.driven:
            prepare_copies(state)
        state.driven = True
        if not state.fork or state.branch:
            return None
        return ParallelFork(state, state.fork, self._process, max_steps)

    def finish_fork(self, parallel: ParallelFork) -> list[Message]:
        """Install the winner of parallel branches, and return the transcript to go on with."""
        with self._log.catch("fork"):
            self._record_result("fork", parallel.finish())
        self._end_if_over()
        return self.messages

    # Ending, suspending and resuming

    def close(self, outcome: str = "closed") -> NextStep:
        """End the run. In a fork or after a retry, the best attempt is installed: read `messages` then.

        Args:
            outcome: What `run.outcome` and the journal say, unless a rule stopped the run.
        """
        with self._lock:
            earlier = list(self.interventions)
            if not self.done:
                try:
                    self._settle_work(outcome)
                finally:
                    self._end(outcome)
            return self._next_step(self.messages, earlier)

    def _settle_work(self, outcome: str) -> None:
        """Put the best attempt in place, and check it if a limit kept it from reaching an answer."""
        state = self._state
        self._reopen_workspace()
        if state.fork:
            with self._log.catch("fork"):
                self._record_result("fork", fork.end_branch(state, state.fork, "cut", last=True))
        self._keep_best_attempt()
        cut_short = state.limit not in (None, STOPPED) or outcome in (loop.STEP_LIMIT, CALLS_DENIED)
        if (cut_short and not state.evidence) or any(made.action == "fork" for made in state.interventions):
            run_checks(state)
        check_all_turns(state)

    def interrupt(self) -> None:
        """From any thread: kill the check that is running. No other starts before the next step."""
        self._state.files.interrupt()

    def label(self, success: bool) -> None:
        """Record the real result in the journal, at any time. A later label replaces an earlier one.

        Args:
            success: Whether the run did what was asked.
        """
        if success not in (True, False):
            raise InputError(f"success is True or False, not {success!r}")
        with self._lock:
            self._recorder.label(bool(success))
            if self.calibration:
                self.calibration.remember(success=bool(success))

    def state(self) -> dict[str, Any]:
        """JSON from which `Guard.resume` goes on, in this process or another.

        Steps that have not changed are the same objects as in the last result, so do not edit it in place.
        """
        with self._lock:
            self._state_taken = True
            self._recorder.flush()
            return stored.dump(self._state, self._recorder, self._dumped)

    def suspend(self) -> None:
        """Unlock the workspace, and keep its snapshots for `Guard.resume` or the next `step`."""
        with self._lock, self._log.catch("workspace"):
            if not self.done:
                self._state.verifiers.close()
                self._state.files.release(keep=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            if not issubclass(kind, Exception):  # Ctrl-C should not wait for a check
                self.interrupt()
            self.close(f"raised {kind.__name__}")
        elif self._state_taken:
            self.suspend()
        else:
            self.close()

    def _end(self, outcome: str) -> None:
        state = self._state
        state.fork = None
        state.outcome = state.limit or outcome
        if state.stop:
            state.outcome = f"stopped by rule {state.stop.rule}"
        try:
            self._recorder.verdicts(state)
            self._recorder.end(state)
            for calibration in state.calibrations.values():
                calibration.remember(peak=calibration.peak, stopped=bool(state.stop))
        finally:
            with self._log.catch("workspace"):
                state.verifiers.close()
                state.files.release(keep=False)

    def _reopen_workspace(self) -> None:
        if not self.done:
            self._state.files.reopen(self.run_id)

    # What a host reads and sets

    def request(self, **arguments: Any) -> dict[str, Any]:
        """Change a request as the provider needs after a context edit or a change of model.

        Args:
            arguments: The arguments for the SDK's `create`.
        """
        state = self._state
        self._drop_block_seen = state.drop_block
        if state.chosen_model:
            arguments = with_changes(arguments, fit(state.chosen_model, arguments))
        if state.chosen_model and arguments.get("thinking"):
            arguments["thinking"] = thinking_for(arguments["thinking"], arguments.get("messages", ()))
            arguments = with_changes(arguments, without_thinking_edits(arguments))
        if state.drop_block:
            return reasoning.with_drop_block(arguments)
        return arguments

    def could_act_on_answer(self, broken: bool = False) -> bool:
        """Whether the guard might send back or replace a final answer now. If not, a host may stream it.

        Args:
            broken: Ask about an answer that is empty or cut off, and not about a complete one.
        """
        return could_act_on_answer(self._state, broken)

    def add_discarded_reply(self, usage: Any) -> None:
        """For adapters: count a reply that the host paid for, and left out of the transcript.

        Args:
            usage: As for `step`.
        """
        state = self._state
        with self._lock:
            state.spend.charge_unread(state.model, usage_of(usage), state.history.size)

    def add_elapsed(self, seconds: float) -> None:
        """Count time that this run did not see, such as that of steps played from a recording.

        Args:
            seconds: What to add to `elapsed`.
        """
        self._state.spend.started -= seconds

    @property
    def messages(self) -> list[Message]:
        """The surviving transcript."""
        history = self._state.history
        if self.reply is None or history.last.open or history.last.step.text == self.reply:
            return list(history.messages)
        return [*history.messages, {"role": "assistant", "content": self.reply}]

    @property
    def done(self) -> bool:
        return self._state.outcome is not None

    @property
    def outcome(self) -> str | None:
        return self._state.outcome

    @property
    def answered(self) -> bool:
        """Whether the transcript ends in a final answer that stands."""
        return self._state.answered

    @property
    def stopped(self) -> bool:
        """Whether a rule, a limit or a person ended the run. `outcome` says which."""
        return self.done and bool(self._state.stop or self._state.limit)

    @property
    def verdict(self) -> Verdict | None:
        """The same as `evidence`, but None unless the work is accepted or rejected."""
        return self._state.verdict

    @property
    def evidence(self) -> Verdict | None:
        """The `status`, `summary` and `checks` of the work that stands, if a verdict was asked for."""
        return self._state.evidence

    @property
    def attempt(self) -> Attempt:
        """The work that stands: its request, answer, snapshot and verdict."""
        return self._state.as_attempt()

    @property
    def confidence(self) -> float | None:
        """From 0 to 1, for the answer that stands: from its risk, and from any other attempts at the task."""
        return self._state.confidence

    @property
    def calibration(self) -> Calibration | None:
        """The alarm's `.threshold` for the present model, and the `.promise` that holds so far."""
        return self._state.calibrations.get(self._state.model or "")

    @property
    def verdicts(self) -> Mapping[int, Verdict]:
        """Every verdict so far, on abandoned work too, by the number of its step."""
        return self._state.verdicts

    @property
    def model(self) -> str | None:
        """The model to call next: the policy's choice, or else the host's own."""
        return self._current_state().model

    def requested_by(self, process: str | None) -> None:
        """For a proxy: name the `process` that sent a request, so that a dead agent is not called running."""
        self._recorder.client(process)

    @property
    def host_model(self) -> str | None:
        """The model that the host calls unless the policy chooses another. Set it when that changes."""
        return self._state.host_model

    @host_model.setter
    def host_model(self, name: str | None) -> None:
        if name != self._state.host_model and not self._state.chosen_model:
            require_price(self.guard.policy, name)
        self._state.host_model = name

    @property
    def cost(self) -> float | None:
        """Dollars so far, abandoned steps and the guard's own calls included. None if a price is unknown."""
        return self._state.cost

    @property
    def progress(self) -> str | None:
        """From any thread: how far the checks that the run is waiting for have come."""
        return self._state.verifiers.progress

    @property
    def shared(self) -> SharedSpend:
        """What all the runs on this request have spent. Its `limits` apply to that total."""
        return self._state.shared

    @property
    def estimated(self) -> bool:
        """Whether any step came without `usage`, so that `tokens` and `cost` are partly guessed."""
        return self._state.spend.estimated

    @property
    def stopped_by(self) -> str | None:
        if not self._state.stop:
            return None
        return self._state.stop.rule

    @property
    def reply(self) -> str | None:
        """The last reply that the stopping rule gives, if it gives one."""
        if not self._state.stop:
            return None
        return self._state.stop.reply

    @property
    def interventions(self) -> Sequence[Intervention]:
        return self._state.interventions

    @property
    def held(self) -> Sequence[Intervention]:
        """Actions that were due but not carried out. Each says why in `.held`."""
        return self._state.held

    @property
    def forking(self) -> bool:
        return self._state.fork is not None

    @property
    def reading(self) -> Reading:
        """What the monitor makes of the steps so far."""
        return self._observer.reading

    @property
    def signals(self) -> dict[str, float | None]:
        """At the last step, the signals that need no verdict and no other attempt."""
        found = Signals(self._state, self._state.signals(self.reading))
        names = (*found.values, "cost", "attempt", "attempt_step", "sent_back")
        return {name: found.get(name) for name in names}

    @property
    def risk(self) -> float:
        return self.reading.risk

    @property
    def steps(self) -> int:
        return self._state.spend.steps + self._state.spend.unread_steps

    @property
    def tokens(self) -> int:
        return self._state.spend.tokens

    @property
    def usage(self) -> Usage:
        """The sum over all model calls, the guard's own too."""
        calls = [call.usage for call in self._state.spend.calls]
        return Usage(
            input=sum(call.input for call in calls),
            output=sum(call.output for call in calls),
            cached=sum(call.cached for call in calls),
            cache_write=sum(call.cache_write for call in calls),
        )

    @property
    def guard_tokens(self) -> int:
        return self._state.spend.guard_tokens

    @property
    def elapsed(self) -> float:
        return self._state.spend.elapsed

    @property
    def workspace(self) -> Where | None:
        """Where the agent works. In a parallel branch, that is the branch's copy."""
        return self._current_state().files.where

    def __repr__(self) -> str:
        return f"<Run {self.run_id}: {self.outcome or 'live'}, step {self.steps}, risk {self.risk:.0%}>"
