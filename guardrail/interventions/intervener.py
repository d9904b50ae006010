"""Carry out what the rules and a person decide, with the callback's consent, and record it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from guardrail.errors import Held
from guardrail.interventions import before
from guardrail.interventions.dispatch import decide, plan_action, require_reply_possible
from guardrail.monitor.monitor import Reading
from guardrail.rules.match import Match
from guardrail.rules.rule import Action
from guardrail.state.recorder import Recorder
from guardrail.state.run_state import NO_READING, Plan, RunState
from guardrail.state.steering import Steering
from guardrail.trajectory.messages import Message
from guardrail.trajectory.recorded import Intervention
from guardrail.util.threads import in_background

STOPPED = "stopped by a person"


@dataclass(frozen=True)
class Intervener:
    """One for each run. Its methods take a state, since each parallel branch has its own."""

    recorder: Recorder
    call_back: Callable[[Reading | Intervention], object]  # False vetoes an intervention
    resolve: Callable[[Action], Action | None]  # turns a user's own action into a built-in one, or none

    def after_step(self, state: RunState, reading: Reading, messages: list[Message]) -> None:
        """Tell the callback of the step, obey a person's commands, and apply the rules."""
        with state.log.catch("callback") as callback_fault:
            if reading is not NO_READING:
                self.call_back(reading)
        if state.policy.reviews_calls:
            before.after_step(state)
        with state.log.catch("steering"):
            for made in _obey(state, self.recorder, messages):
                self._record(state, made)
        incomplete = reading is NO_READING or (state.files.can_restore and not state.history.last.files)
        with state.log.catch("step") as fault:
            self._apply_rules(state, reading, messages, incomplete, callback_fault.error)
        if fault:  # no fault may keep a stop rule from acting
            with state.log.catch("step"):
                self._apply_rules(state, reading, messages, stops_only=True)
        self.recorder.verdicts(state)

    def review(self, state: RunState, messages: list[Message], approve: before.Approve) -> dict[str, str]:
        """Apply the `before` rules. Returns, by call id, a result for each call that must not run."""

        def record(made: Intervention) -> None:
            self._record(state, made)
            if made.action != "ask" or made.held:  # the callback is told, but cannot allow a denied call
                with state.log.catch("callback"):
                    self.call_back(made)

        denied = before.review(state, messages, approve, record)
        self.recorder.flush()
        return denied

    def _apply_rules(
        self,
        state: RunState,
        reading: Reading,
        messages: list[Message],
        stops_only: bool,
        callback_error: str | None = None,
    ) -> None:
        """Carry out the first action that is due and possible, unless the callback objects."""

        def planner(state: RunState, match: Match, action: Action) -> Plan:
            if _is_paused(self.recorder):
                raise Held("interventions are paused")
            if state.held_out:
                return Plan({}, lambda: None)
            state.history.adopt(messages)  # the messages that stay come back as the host's own objects
            return plan_action(state, match, action)

        if state.stop or state.limit:  # by a `before` rule, or by a person
            return
        signals = state.signals(reading)
        decisions = decide(state, reading, signals, planner, resolve=self.resolve, stops_only=stops_only)
        for decision in decisions:
            proposal = decision.describe(state)
            if proposal.held:
                self._hold(state, proposal)
                continue
            if state.held_out:  # cooldowns and budgets run as they would have
                self._hold(state, replace(decision.apply(state), held="the run is held out"))
                return
            approved = True
            with state.log.catch("callback") as fault:
                approved = self.call_back(proposal) is not False
            error = fault.error or callback_error
            if approved and (decision.action.stop or not error):
                try:
                    self._record(state, decision.apply(state))
                except Held as held:  # someone changed the files while the callback decided
                    self._hold(state, replace(proposal, held=str(held)))
                return
            decision.start_cooldown(state)
            if not approved:
                self._hold(state, replace(proposal, held="the callback vetoed it"))
                return
            # The callback may have been an approval, so the action is held. A stop needs none.
            self._hold(state, replace(proposal, held=f"the callback failed: {error}"), logged=False)
            self._apply_rules(state, reading, messages, stops_only=True)

    def _hold(self, state: RunState, held: Intervention, logged: bool = True) -> None:
        """Record why an action was held: once, and not at every step while the reason stays the same."""
        repeated = any((h.rule, h.action, h.held) == (held.rule, held.action, held.held) for h in state.held)
        shadow = any(rule.shadow and rule.name == held.rule for rule in state.policy.rules)
        if state.held_out or shadow or not repeated:
            self._record(state, held, logged)
            with state.log.catch("callback"):
                self.call_back(held)

    def _record(self, state: RunState, made: Intervention, logged: bool = True) -> None:
        if made.held:
            state.held.append(made)
        else:
            state.interventions.append(made)
        self.recorder.decision(state, made, logged)


def _is_paused(recorder: Recorder) -> bool:
    return recorder.journal is not None and Steering(recorder.journal.path.parent).paused


def asks_to_stop(recorder: Recorder) -> bool:
    """Whether a person's stop is waiting to be carried out."""
    journal = recorder.journal
    return journal is not None and "stop" in Steering(journal.path.parent).unreceived(journal.path)


def _obey(state: RunState, recorder: Recorder, messages: Sequence[Message]) -> Iterator[Intervention]:
    """Carry out the commands from `guardrail steer` or the page. No budget, holdout or pause applies."""
    if not recorder.journal:
        return
    for action, text in Steering(recorder.journal.path.parent).take(recorder.journal.path):
        made = Intervention(state.spend.steps, action, "person", "a person asked for it", {"text": text})
        try:
            if action == "stop":
                state.limit = STOPPED
            else:
                require_reply_possible(state)
                state.history.adopt(messages)
                state.add_note(text)
                state.ledger.acted_at = state.spend.steps  # so that no rule undoes it at once
        except Held as held:
            made = replace(made, held=str(held))
        yield made


def ask_person(
    state: RunState,
    callback: Callable[[Intervention], object],
    recorder: Recorder,
    question: Intervention,
    timeout: float,
) -> bool | None:
    """Whether a call is approved; None if nobody answered in time.

    The callback is asked first, and only True approves. If it returns None, a person may answer.
    """
    pending = in_background(partial(copy_context().run, callback, question), BaseException)
    if not wait([pending], timeout).done:
        return None
    if pending.result() is not None:
        return pending.result() is True
    if not recorder.journal:
        return None
    recorder.log.event("warning", "guardrail.waiting_for_approval", reason=question.reason, seconds=timeout)
    recorder.flush()
    about = recorder.log.redacted({"rule": question.rule, "reason": question.reason, **question.details})
    private = isinstance(state.files.where, Path) or recorder.agent_process is not None
    steering = Steering(recorder.journal.path.parent)
    return steering.ask(recorder.journal.path, {**about, "client": recorder.agent_process}, timeout, private)
