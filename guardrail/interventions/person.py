"""What a person asks of a live run, and what the run asks of a person."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path

from guardrail.errors import Held
from guardrail.interventions.dispatch import require_reply_possible
from guardrail.state.recorder import Recorder
from guardrail.state.run_state import RunState
from guardrail.state.steering import Steering
from guardrail.trajectory.dialects import Message
from guardrail.trajectory.recorded import Intervention
from guardrail.util.threads import in_background

STOPPED = "stopped by a person"


def is_paused(recorder: Recorder) -> bool:
    return recorder.journal is not None and Steering(recorder.journal.path.parent).paused


def asks_to_stop(recorder: Recorder) -> bool:
    """Whether a stop is waiting for `obey`."""
    journal = recorder.journal
    return journal is not None and "stop" in Steering(journal.path.parent).unreceived(journal.path)


def obey(state: RunState, recorder: Recorder, messages: Sequence[Message]) -> Iterator[Intervention]:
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


def ask(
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
