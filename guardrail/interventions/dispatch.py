"""From a step's signals, or a person's command, to an action that is carried out and recorded.

Replay and recorded comparisons use `decide` too. Only a live run has an `Intervener`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from guardrail.attempts import RuleStop
from guardrail.errors import Held, OverBudget, OverLimit
from guardrail.interventions import before, context, fork, nudge, rollback
from guardrail.monitor.monitor import Reading
from guardrail.rules.match import Match
from guardrail.rules.rule import Action, Lookup, Rule, Test, could_hold, is_users_signal, matching
from guardrail.state.recorder import Recorder
from guardrail.state.run_state import NO_READING, Plan, RunState
from guardrail.state.signals import Signals
from guardrail.state.steering import Steering
from guardrail.trajectory.messages import Message
from guardrail.trajectory.recorded import Intervention
from guardrail.util.threads import in_background

Planner = Callable[[RunState, Match, Action], Plan]  # raises `Held` if the action cannot be carried out


@dataclass(frozen=True)
class Decision:
    """An action that is due, with its plan or the reason why it is held."""

    match: Match
    stage: int  # its place in the rule's `do`
    action: Action
    plan: Plan | Held

    def describe(self, state: RunState) -> Intervention:
        made = Intervention(state.spend.steps, self.action.name, self.match.rule.name, self.match.reason)
        if isinstance(self.plan, Held):
            return replace(made, held=str(self.plan))
        return replace(made, details=self.plan.details)

    def apply(self, state: RunState) -> Intervention:
        assert isinstance(self.plan, Plan)
        counts = not state.branch  # a rule that stops one branch may stop the next one too
        self.start_cooldown(state)  # even if the action fails, so that it is not tried at every step
        was_answered = state.answered
        self.plan.details.update(self.plan.apply() or {})
        if was_answered and not state.answered:
            state.ledger.sent_back += 1
        if counts:
            state.ledger.spend(self.match.rule, self.stage, state.spend.steps)
        return self.describe(state)

    def start_cooldown(self, state: RunState) -> None:
        if not state.branch:
            state.ledger.start_cooldown(self.match.rule, state.spend.steps)


def plan_action(state: RunState, match: Match, action: Action) -> Plan:
    if action.deny or action.ask:
        raise Held(f"{action.name} is only for `before` rules")
    for need in action.host_needs:
        if need in state.cannot:
            raise Held(f"this host cannot {need}")
    if action.stop:
        stop = RuleStop(match.rule.name, match.reply(action))
        details = {"branch": state.branch} if state.branch else {}
        return Plan(details, lambda: setattr(state, "stop", stop))
    if action.edit_context:
        _require_step_complete(state)
        if state.answered and state.policy.turns == "one":
            raise Held("the run is ending")
        return context.plan(state, action.edit_context)
    require_reply_possible(state)
    if state.asks_person:
        raise Held("the answer asks the user a question")
    if action.nudge:
        return nudge.plan(state, match, action.nudge)
    if action.switch_model:
        return nudge.plan_switch(state, match, action.switch_model)
    if "workspace" in state.cannot and state.policy.files != "none":
        raise Held("this run has no workspace")
    if not state.files.can_restore and state.policy.files != "none":
        if state.policy.takes_snapshots:
            raise Held("this run began under a policy that took no snapshots")
        raise Held("the policy takes no snapshots; a custom action needs `files: always`")
    if action.rollback:
        return rollback.plan(state, match, action.rollback)
    if action.retry:
        return rollback.plan_retry(state, match, action.retry)
    assert action.fork
    return fork.plan(state, match, action.fork)


def require_reply_possible(state: RunState) -> None:
    """Raise `Held` unless the model may be asked for another reply."""
    _require_step_complete(state)
    last = state.history.last
    if last.step.ending == "stopped" and not last.person_texts:
        raise Held("the reply was refused or stopped on purpose, so the model is not asked again")
    if last.step.ending == "unknown" and state.answered:
        raise Held("the reply stopped for a reason that the guard does not know")
    if state.answered and "send_back" in state.cannot:
        raise Held("this host cannot send a final answer back")


def _require_step_complete(state: RunState) -> None:
    last = state.history.last
    if last.open and last.step.ending == "paused":
        raise Held("the provider has paused the turn")
    if last.open:
        raise Held("a call still lacks its result")


def decide(
    state: RunState,
    reading: Reading,
    values: Mapping[str, float],
    planner: Planner = plan_action,
    *,
    resolve: Callable[[Action], Action | None] = lambda action: action,
    stops_only: bool = False,
) -> Iterator[Decision]:
    """Yield each due action that is held, and then the first that can be carried out, if there is one.

    `values` are the signals that cost nothing; the rest are computed when a rule asks.
    `resolve` turns a custom action into a built-in one, or into none. Inside a fork, only stops are due.
    """
    policy = state.policy
    ledger = state.ledger
    signals = Signals(state, values)
    stops_only = stops_only or state.fork is not None
    for rule, tests, stage, written in _due(state, signals.get, stops_only):
        action = written if rule.shadow else resolve(written)
        if action is None:
            continue
        findings = state.evidence.findings if state.evidence else {}
        match = Match(rule, tests, reading, signals.values, state.history.last.step, findings)
        try:
            if rule.shadow:  # it moves on as if it had acted, but spends nothing of the budget
                ledger.escalate(rule, stage)
                ledger.start_cooldown(rule, state.spend.steps)
                raise Held("the rule is a shadow")
            if not action.stop and (limit := state.limit_reached()):
                state.limit = limit
                raise OverLimit(f"the run has reached its {limit}")
            if not action.stop and ledger.interventions >= policy.budget.interventions:
                raise OverBudget(f"the budget of {policy.budget.interventions} interventions is spent")
            plan = planner(state, match, action)
        except Held as held:
            yield Decision(match, stage, action, held)
        else:
            yield Decision(match, stage, action, plan)
            return


def _due(
    state: RunState, value: Lookup, stops_only: bool
) -> Iterator[tuple[Rule, dict[str, Test], int, Action]]:
    """The actions to try, in order, each with its rule, the tests that hold, and its place in `do`.

    With `stops_only`, only rules whose next action is a stop are looked at.
    """
    ledger = state.ledger
    step = state.spend.steps
    if step <= ledger.acted_at:
        return
    for rule in state.policy.rules:
        first = ledger.stage_of(rule)
        if not ledger.is_ready(rule, step) or (stops_only and not rule.do[first].stop):
            continue
        tests = matching(rule.when, value)
        if tests is None:
            continue
        for stage in range(first, len(rule.do)):
            yield rule, tests, stage, rule.do[stage]
            if stops_only or rule.shadow:
                break


# These are seen in calls and their results, so an answer has none of them.
_SYMPTOMS_OF_CALLS = ("error_streak", "edit_thrash", "wasted_orientation", "test_tampering", "tests_dropped")


def could_act_on_answer(state: RunState, broken: bool) -> bool:
    """Whether the next step, if it is a final answer, might not stand. `broken` is its `broken_reply`."""
    if state.held_out or state.outcome:
        return False
    if state.fork or state.retried:  # another attempt may be kept in its place
        return True
    policy = state.policy
    ledger = state.ledger
    step = state.spend.steps + 1
    known = {
        **dict.fromkeys(_SYMPTOMS_OF_CALLS, 0),
        "final": 1,
        "broken_reply": int(broken),
        "step": step,
        "attempt": ledger.retries + 1,
        "attempt_step": len(state.history.steps) + 1 - state.attempt_origin,
        "sent_back": ledger.sent_back,
    }
    if not ledger.sent_back and policy.turns == "one":  # no earlier answer can be repeated
        known["loop"] = 0
    known = {name: value for name, value in known.items() if not is_users_signal(name)}
    has_budget = ledger.interventions < policy.budget.interventions
    for rule in policy.rules:
        actions = rule.do[ledger.stage_of(rule) :]
        can_act = any(action.stop or (has_budget and not action.edit_context) for action in actions)
        is_due = can_act and not rule.shadow and ledger.is_ready(rule, step)
        if is_due and could_hold(rule.when, known.get, lambda name: name not in known):
            return True
    return False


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
