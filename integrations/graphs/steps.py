"""Runs the guard between two nodes. The run is saved in the graph's state, so checkpoints hold it."""

import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypedDict

from guardrail.errors import GuardrailError
from guardrail.run import Answer, Continue, NextStep, Run, Stop
from guardrail.sessions.session import CHANGES, HostConfig, Session, closing_text, deny_all
from guardrail.sessions.table import SessionTable
from guardrail.trajectory.messages import Json, dig, first_field, get
from guardrail.trajectory.split import ends_turn, spans

from .. import link, needs
from .messages import REFUSED, LangChainMessages

with needs("langgraph"):
    from langchain_core.runnables.config import var_child_runnable_config
    from langgraph.config import get_config

# Where the graph goes next. "wait": nowhere, until it has used up its recursion limit.
Route = Literal["model", "end", "wait"]
MIN_NODES_PER_STEP = 3  # the guard, the model and the tools


class GraphRecord(TypedDict, total=False):
    """The value of the `guardrail` key in a graph's state."""

    conversation: Json
    visit: str  # identifies this record, so that the live conversation can be found by it
    left: int  # of the recursion limit
    lap: int  # how much of that limit one step of the agent takes
    spent: int  # while less than this is left, the graph waits
    ended: bool  # the graph has gone to its end, though with `turns: many` the run goes on
    model: str | None  # the policy's choice for the next call
    retries: bool  # the next call is the first of a retry, which is taken back if the provider refuses it


class ModelCallInfo(NamedTuple):
    """What the host asked for in the call that gave a reply."""

    model: str | None = None
    limits_tokens: bool = True  # where that is not known, a reply that is cut off is left alone
    output_tools: tuple[str, ...] = ()  # those that hand in a structured response


class GraphUpdate(NamedTuple):
    route: Route
    record: GraphRecord | None = None
    messages: list[Any] | None = None  # all of them, if any changed
    kept: int = 0  # how many of the old ones are still at the start


class GraphGuard:
    def __init__(self, config: HostConfig):
        self.config = config
        self._table = SessionTable(config)  # by `GraphRecord.visit`

    def step(
        self,
        state: Any,
        context: Any,
        *,
        final: bool,
        host_ended: bool = False,
        call: ModelCallInfo | None = None,
    ) -> GraphUpdate:
        """Show the guard the graph's messages.

        Args:
            state: The graph's state.
            context: What options that are functions are given.
            final: Whether the graph is about to end.
            host_ended: Whether it ends on a message from one of the host's limits, and not on an answer.
            call: The latest call of the model, if the host can tell.
        """
        record: GraphRecord = state.get("guardrail") or GraphRecord()
        left = state.get("guardrail_steps_left", sys.maxsize)
        if left < record.get("spent", 0):
            return GraphUpdate("wait")
        if final and record.get("ended"):
            return GraphUpdate("end")
        lap = max(record.get("lap", MIN_NODES_PER_STEP), record.get("left", 0) - left)
        if record.get("ended"):  # a new turn, which has a limit of its own
            lap = MIN_NODES_PER_STEP
        with self.config.catch_faults(), self._opened(record) as session:
            converter: LangChainMessages = session.local
            if call:
                converter.limits_tokens = call.limits_tokens
                converter.output_tools = call.output_tools
            given = converter.read(state["messages"])
            run = session.live_run(context)
            session.record_reasoning(state["messages"])
            if run is None:
                history = given[:-1] if final else given
                run = session.start_run(history, context, model="")
            elif call and call.model:  # a graph's model is known only once it has been called
                run.host_model = call.model
            elif not session.chosen_model:
                replies = (message for message in reversed(given) if message.get("role") == "assistant")
                metadata = dig(next(replies, None), "langchain", "response_metadata")
                run.host_model = first_field(metadata, "model_name", "model") or run.host_model
            if host_ended:
                route, wanted = _close(session, run, given)
            else:
                route, wanted = _step(session, run, given, final, at_recursion_limit=left <= lap)

            messages = None
            kept = 0
            if wanted != given:
                messages = converter.write(wanted)
                if wanted[: len(given)] == given:
                    kept = len(given)
            for last in (messages or state["messages"])[-1:]:
                link(last, run)
            if route == "end" and not (run.answered or _has_thread()):  # nothing can continue it
                run.close()
            record = self._save(session)
            record.update({"left": left, "lap": lap, "ended": route == "end"})
            record["retries"] = "retry" in (
                made.action for made in run.interventions if made.step == run.steps
            )
            record["spent"] = left if route == "wait" else 0
            return GraphUpdate(route, record, messages, kept)
        return GraphUpdate("end" if final else "model")

    def before_calls(self, record: GraphRecord, reply: Any) -> None:
        """The model has given `reply` since the guard's node wrote `record`, and no call of it has begun."""
        if not (self.config.guard.policy.takes_snapshots and get(reply, "tool_calls")):
            return
        if session := self._table.in_memory().get(record.get("visit", "")):
            with self.config.catch_faults(), session.lock:
                session.before_calls()
                self._suspend_in_thread(session)

    def review(self, state: Any, context: Any) -> tuple[dict[str, str], GraphRecord]:
        """Apply the `before` rules to those calls of the last reply in `state` that have no result yet.

        Returns the result to give for each call that must not run, and the new record. `context` is as
        for `step`.
        """
        record: GraphRecord = state.get("guardrail") or GraphRecord()
        with self.config.catch_faults(), self._opened(record) as session:
            *earlier, last = spans(session.local.read(state["messages"]))
            history = [message for span in earlier for message in span.messages]
            run = session.live_run(context) or session.start_run(history, context, model="")
            answered = {result.id for message in last.parsed for result in message.results}
            denied = run.review([*history, *last.messages[: last.replies]])
            open_calls = {call_id: text for call_id, text in denied.items() if call_id not in answered}
            return open_calls, record | self._save(session)
        return deny_all(call["id"] for call in get(state["messages"][-1], "tool_calls") or ()), record

    @contextmanager
    def _opened(self, record: GraphRecord) -> Iterator[Session]:
        visit = record.get("visit") or uuid.uuid4().hex
        session = self._table.take(visit) or Session(self.config, record.get("conversation"))
        session.local = session.local or LangChainMessages()
        with session.lock:
            # A LangChain model that the guard calls would inherit the graph's callbacks, and join its stream.
            token = var_child_runnable_config.set({**get_config(), "callbacks": None})
            try:
                yield session
            except Exception:  # after `interrupt()` in a callback, the node runs again from `record`
                self._keep(visit, session)
                raise
            finally:
                var_child_runnable_config.reset(token)

    def _save(self, session: Session) -> GraphRecord:
        self._suspend_in_thread(session)
        record = GraphRecord(visit=uuid.uuid4().hex, conversation=session.save(), model=session.chosen_model)
        self._keep(record["visit"], session)
        return record

    def _keep(self, visit: str, session: Session) -> None:
        self._suspend_in_thread(session)
        session.version = visit.encode()  # the graph's state holds it, so the table never closes its run
        self._table.put(session, visit)

    def _suspend_in_thread(self, session: Session) -> None:
        """After any node, another process may continue the thread."""
        if _has_thread() and self.config.guard.policy.takes_snapshots:
            session.suspend()


def _has_thread() -> bool:
    return "thread_id" in get_config()["configurable"]


def _step(
    session: Session, run: Run, given: list[Any], final: bool, at_recursion_limit: bool
) -> tuple[Route, list[Any]]:
    # A graph also ends on a paused reply or a request for approval, but then the run goes on.
    waits = final and given[-1].get("role") == "assistant" and not ends_turn(given[-1:])
    step: NextStep | None
    if given and (refusal := given[-1].get(REFUSED)):
        step = run.request_refused(GuardrailError(refusal))
        if step is None:
            raise GuardrailError(f"the provider refused the request: {refusal}")
    else:
        step = session.advance(given, final=final and not waits)

    retried = any(made.action == "retry" for made in run.interventions) and not (run.done or run.answered)
    if (run.forking or retried) and at_recursion_limit:
        step = run.close()  # it installs the best attempt
        if isinstance(step, Answer):
            return "end", step.messages
        return "wait", step.messages
    if isinstance(step, Stop):
        if step.messages[-1].get("role") != "assistant":  # callers read the last message
            return "end", [*step.messages, {"role": "assistant", "content": closing_text(run)}]
        return "end", step.messages
    if isinstance(step, Answer) and (run.done or final or step.messages != given):
        return "end", step.messages
    if waits and isinstance(step, Continue):
        return "end", step.messages
    return "model", step.messages


def _close(session: Session, run: Run, given: list[Any]) -> tuple[Route, list[Any]]:
    """End the run at a limit of the host's, whose message is the last one."""
    session.advance(given[:-1], final=False, cannot=CHANGES)
    step = run.close()
    if isinstance(step, Answer):
        return "end", step.messages
    return "end", [*step.messages, given[-1]]
