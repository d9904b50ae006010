"""Follow the host's messages: parse, score, snapshot and journal each new step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from guardrail.monitor.monitor import Reading
from guardrail.monitor.self_calibration import calibration_for
from guardrail.state.recorder import Recorder
from guardrail.state.run_state import NO_READING, RunState
from guardrail.trajectory.acts.calls import is_known
from guardrail.trajectory.messages import Message, usage_of
from guardrail.trajectory.step import Step
from guardrail.trajectory.transcript import Checkpoint
from guardrail.trajectory.unknown_tools import ADVICE, UnknownTools
from guardrail.workspace.effects import subagents_finished


class Observer:
    """One for each run. Its methods take a state, since each parallel branch has its own.

    Args:
        state: The run's own state.
        recorder: Writes its journal.
        warn_once: Logs a warning once for all the runs of a guard.
        call_back: Is given each reading that the rules will not see.
    """

    def __init__(
        self,
        state: RunState,
        recorder: Recorder,
        warn_once: Callable[..., None],
        call_back: Callable[[Reading], object],
    ):
        self.reading = NO_READING
        self._recorder = recorder
        self._warn_once = warn_once
        self._call_back = call_back
        self._unknown_tools = _count_unknown_tools(state, state.history.steps)
        if state.model != "":  # otherwise the host names it later
            self._calibrate(state)
        self.update_reading(state)

    def observe(
        self, state: RunState, messages: list[Message], final: bool | None, usage: Any
    ) -> Reading | None:
        """Make the history match `messages`. Returns the reading of a new or changed step, if any."""
        history = state.history
        previous = history.last
        new_steps = history.take(messages)
        reading = None
        if history.steps and history.last.number == previous.number:
            now_final = final and not new_steps and not previous.handed_in
            if history.last.step is not previous.step or now_final:
                reading = self._score(state, final, latest=not new_steps)
            elif not new_steps and len(history.last.person_texts) > len(previous.person_texts):
                state.environment_may_have_changed()
                _snapshot(state)  # a user who writes may have changed files too
                if state.policy.turns == "many" and previous.is_answer and state.outcome is None:
                    state.verifiers.begin(state.start)
        for span in new_steps:
            latest = span is new_steps[-1]
            history.advance(span, state.spend, usage_of(usage) if latest else None, state.model)
            reading = self._score(state, final, latest)
            self._warn_of_unknown_tools(state, history.last.step)
        if reading and final:
            history.path[-1] = replace(history.last, handed_in=True)
        return reading

    def update_reading(self, state: RunState) -> None:
        """Read the steps again if some have been taken back."""
        if state.history.rewound:
            with state.log.catch("monitor"):
                self.reading = state.history.read()

    def _score(self, state: RunState, final: bool | None, latest: bool) -> Reading:
        """Score and journal the last step. Of several that came at once, rules see only the `latest`."""
        state.history.mark_final(final if latest else None)
        if not _only_touches_files(state.history.last):
            state.environment_may_have_changed()
        self._calibrate(state)
        reading = NO_READING
        with state.log.catch("monitor"):
            reading = state.history.read()
            self.reading = reading
            model = state.model or ""
            if model in state.calibrations:
                state.calibrations[model] = state.calibrations[model].with_risk(reading.risk)
        if latest:
            _snapshot(state)
        self._recorder.step(state, reading, latest)
        if reading is not NO_READING and (state.outcome is not None or not latest):
            with state.log.catch("callback"):
                self._call_back(reading)
        return reading

    def _calibrate(self, state: RunState) -> None:
        """Set the alarm's threshold for the present model. It is worked out once for each run and model."""
        policy = state.policy
        classifier = state.history.classifier
        model = state.model or ""
        with state.log.catch("calibration"):
            if model not in state.calibrations:
                found = calibration_for(model, _project(state), classifier, policy.false_alarms)
                state.calibrations[model] = found
                if found.basis == "classifier" and policy.uses_risk and not classifier.knows(model):
                    self._warn_once("guardrail.not_calibrated", model, model=model, why=found.advice)
            state.history.threshold = state.calibrations[model].threshold

    def _warn_of_unknown_tools(self, state: RunState, step: Step) -> None:
        if self._unknown_tools:
            self._unknown_tools.add(step)
        else:
            self._unknown_tools = _count_unknown_tools(state, [step])
        unknown = self._unknown_tools
        if unknown and unknown.worth_a_warning(step.final) and "unknown tools" not in state.log.logged:
            state.log.logged.add("unknown tools")
            self._warn_once("guardrail.unknown_tools", unknown.as_yaml(), why=ADVICE, add=unknown.as_yaml())


def _count_unknown_tools(state: RunState, new: Sequence[Step]) -> UnknownTools | None:
    """A count of the run's calls, if one in the `new` steps is to an unknown tool. Most runs need none."""
    policy = state.policy
    if all(is_known(call.name, call.arguments, policy.tools) for step in new for call in step.calls):
        return None
    return UnknownTools(policy.tools, state.history.steps, policy.irreversible)


def _snapshot(state: RunState) -> None:
    path = state.history.path
    with state.log.catch("workspace"):
        path[-1] = state.files.captured(path, subagents_finished(path, state.subagents))
    state.verdicts.pop(state.history.last.number, None)  # it was of an earlier state of this step


def _project(state: RunState) -> Path | None:
    """The folder whose past runs calibrate the alarm, unless the policy turns that off."""
    if not state.policy.self_calibrate:
        return None
    if isinstance(state.files.where, str | Path):
        return state.files.original or Path(state.files.where)
    return Path.cwd()


def _only_touches_files(checkpoint: Checkpoint) -> bool:
    """Whether nothing that a snapshot misses can have changed in this step, such as an installed package."""
    return not checkpoint.person_texts and all(
        call.kind in ("read", "search") or (call.kind == "edit" and not call.command)
        for call in checkpoint.step.calls
    )
