"""One visit of a LangGraph graph to the guard. The run lives in the graph's state, so checkpoints hold it."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from guardrail.register import ACTIONS
from guardrail.run import Run
from guardrail.trajectory.voices import NOTE_MARK

from ._conversation import Conversation, Json
from ._directory import LIMIT
from ._extras import needs
from ._lc_messages import Translator
from ._runs import bind
from ._setup import Setup

with needs("langgraph"):
    from langchain_core.runnables.config import var_child_runnable_config
    from langgraph.config import get_config

# Where the graph goes next. "wait": nowhere, until it has used up its recursion limit.
Route = Literal["model", "end", "wait"]


class Verdict(NamedTuple):
    route: Route
    saved: Json | None = None  # for the state's `guardrail` key
    messages: list[Any] | None = None  # all of them, if any changed
    kept: int = 0  # how many of the old ones still open the list


class Visits:
    def __init__(self, setup: Setup):
        self.setup = setup
        self._live: dict[str, tuple[Conversation, Translator]] = {}  # by the state that each was saved as
        self._lock = threading.Lock()

    def visit(self, state: Any, context: Any, *, final: bool, cut_short: bool = False) -> Verdict:
        """With `final` the graph is about to end: on an answer, or `cut_short` with a limit's own message."""
        saved, left = state.get("guardrail") or {}, state.get("guardrail_steps_left", 10**9)
        if left < saved.get("spent", 0):
            return Verdict("wait")
        if final and saved.get("ended"):
            return Verdict("end")
        # How much of the recursion limit one step of the agent takes.
        lap = 0 if saved.get("ended") else max(saved.get("lap", 3), saved.get("left", 0) - left)
        with self.setup.shield(), _own_calls_hidden():
            with self._lock:
                found = self._live.pop(saved.get("visit", ""), None)
            talk, words = found or (Conversation(self.setup, saved.get("conversation")), Translator())
            with talk.working:
                given = words.read(state["messages"])
                run = (not talk.over and talk.take_up(context)) or talk.begin(
                    given[: len(given) - final], context
                )
                route, wanted = _cut(run, given) if cut_short else _step(run, given, final, left <= lap)
                messages = state["messages"] if wanted == given else words.write(wanted)
                bind(messages[-1] if messages else None, run)
                now = {
                    "left": left,
                    "lap": lap or 3,
                    "ended": route == "end",
                    "spent": left * (route == "wait"),
                }
                now |= self._put_aside(talk, words)
            if wanted == given:
                return Verdict(route, now)
            return Verdict(route, now, messages, len(given) * (wanted[: len(given)] == given))
        return Verdict("end" if final else "model")

    def _put_aside(self, talk: Conversation, words: Translator) -> Json:
        if talk.over:
            talk.close()
        elif "thread_id" in get_config()["configurable"] and self.setup.guard.policy.takes_snapshots:
            talk.park()  # after any node, another process may take the thread on
        saved: Json = {"visit": uuid.uuid4().hex, "conversation": talk.save()}
        with self._lock:
            if not talk.over:
                self._live[saved["visit"]] = talk, words
            oldest = self._live.pop(next(iter(self._live)))[0] if len(self._live) > LIMIT else None
        if oldest:
            oldest.park()
        return saved


def _step(run: Run, given: list[Any], final: bool, last_lap: bool) -> tuple[Route, list[Any]]:
    wanted = run.step(given, final=final)
    if run.forking and last_lap:
        run.close()
        return "end" if run.answered else "wait", run.messages
    # Callers read the last message as the answer.
    if run.stopped_by and wanted[-1].get("role") != "assistant":
        wanted.append({"role": "assistant", "content": f"{NOTE_MARK} {run.outcome}"})
    return "end" if run.done or (run.answered and (final or wanted != given)) else "model", wanted


def _cut(run: Run, given: list[Any]) -> tuple[Route, list[Any]]:
    run.cannot = ACTIONS  # the host's limit has the last word
    run.step(given[:-1], final=False)
    run.close()
    return "end", run.messages + given[-1:] * (not run.answered)


@contextmanager
def _own_calls_hidden() -> Iterator[None]:
    """A LangChain model that the guard calls would inherit the graph's callbacks, and so join its stream."""
    token = var_child_runnable_config.set({**get_config(), "callbacks": None})
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)
