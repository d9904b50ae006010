"""Guards one request of a host whose own messages cannot be changed. The adapter talks to the provider:

exchange.begin()
while exchange.needs_request:
    exchange.receive(send(body | exchange.changes))  # or exchange.fail(status, error)
return exchange.replacement or the last response
"""

import re
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from guardrail.agent.parameters import without_thinking_edits
from guardrail.errors import GuardrailError, InputError, Stopped
from guardrail.rules.rule import Ability
from guardrail.run import CALLS_DENIED, Answer, NextStep, Run, Stop
from guardrail.sessions import notices, spending
from guardrail.sessions.apis import (
    HostRequest,
    ParsedReply,
    Restriction,
    call_ids,
    final_step,
    own_reply,
    parse_reply,
    tool_results,
    with_denied_calls,
    with_stop_reason,
    without_calls,
    without_stop_reason,
)
from guardrail.sessions.models import is_refusal, split_name
from guardrail.sessions.overlay import CALLS, Overlay, Transcript, keys_of, last_reply, reply_key_of
from guardrail.sessions.session import CHANGES, Session, StoppedRun, closing_text, resolve
from guardrail.sessions.table import SessionTable
from guardrail.trajectory.acts import describe
from guardrail.trajectory.messages import Json, Message, ending_of, get, parse_message, to_json, with_changes
from guardrail.trajectory.reasoning import thinking_for, with_drop_block
from guardrail.trajectory.split import is_person, spans
from guardrail.trajectory.transcript import NOTE_MARK, alternating
from guardrail.util.log import logger

ON_SERVER = Restriction("history kept on the server", ("rollback", "edit_context", "fork"))
MAX_DENIALS = 5  # replies in a row with no allowed call; the caller's own limits cannot count them
ALL_DENIED = f"{NOTE_MARK} stopped: every call in {MAX_DENIALS} replies in a row was denied"
NOT_REVIEWED = f"{NOTE_MARK} The model's calls were not run, because the guard could not allow them."


class Exchange:
    """One `request`, of a session in `table`. Its methods may block on a snapshot or a check."""

    def __init__(self, table: SessionTable, request: HostRequest):
        self.table = table
        self.config = table.config
        self.request = request
        self.needs_request = True
        self.replacement: Json | None = None  # the response that the caller gets in place of the provider's
        self.session: Session | None = None
        self.run: Run | None = None
        self.chosen_model: str | None = None  # by the policy, in place of the request's
        self.is_checking = False  # an answer is waiting for its verdict

        self._id = uuid.uuid4().hex
        self._notices: list[str] = []
        self._parent: Session | None = None
        self._transcript = Transcript(request)
        self._denials = 0
        self._before_nudge: tuple[ParsedReply, Overlay] | None = None  # if a nudge sent the answer back

    # What the adapter asks

    @property
    def changes(self) -> Json:
        """The fields to replace in the request's body. Those that are None are to be left out."""
        request = self.request
        changes = self._transcript.fields()
        if self.adds_usage:
            changes["stream_options"] = {**(request.body.get("stream_options") or {}), "include_usage": True}
        if self.chosen_model:
            changes["model"] = split_name(self.chosen_model)[1]
            changes |= self.config.quirks.changes(self.chosen_model, with_changes(request.body, changes))

        thinking = changes.get("thinking", request.body.get("thinking"))
        if thinking and (self._transcript.dropped_reasoning or self.chosen_model):
            changes["thinking"] = thinking_for(thinking, self._transcript.to_send or request.messages)
            changes |= without_thinking_edits(with_changes(request.body, changes))
        # Without `thinking`, this turns adaptive thinking on, which another model may not have.
        if request.api == "anthropic" and self.session and self.session.drop_block:
            thinking = changes.get("thinking", thinking)
            if thinking or not self.chosen_model:
                changes["thinking"] = with_drop_block({"thinking": thinking})["thinking"]
        return changes

    @property
    def adds_usage(self) -> bool:
        """Whether the guard asks for the usage of a Chat stream. A limit must not rest on estimates."""
        body = self.request.body
        limits = self.config.guard.policy.limits
        lacks_usage = body.get("stream") and not get(body.get("stream_options"), "include_usage")
        is_needed = limits.tokens or limits.cost or (self.config.within and self.config.within.limits_cost)
        is_offered = self.request.api == "chat" and self.config.quirks.streams_usage
        return bool(lacks_usage and is_needed and is_offered)

    @property
    def reviews_calls(self) -> bool:
        """Whether the caller must see no call before the guard has seen the whole reply."""
        return self.config.guard.policy.reviews_calls and not self.request.side

    def could_act_on_answer(self, broken: bool = False) -> bool:
        """Whether the next reply, if it is a final answer, may be replaced or get a verdict before it."""
        if not (self.session and self.run):
            return False
        if self._shows_notices and self.config.guard.policy.verdict_names:
            return True
        return not self.request.awaits_tasks and self.run.could_act_on_answer(broken)

    def ends_run(self, tool: str) -> bool:
        """Whether a call of `tool` hands in the work, whatever its arguments."""
        call = describe(tool, {}, None, False, self.config.guard.policy.tools)
        return self.request.ends_by_tool and call.submits

    # What the adapter tells

    def begin(self) -> None:
        """Show the guard the step that the request completes. Raises `Stopped` if a rule stops the run."""
        request = self.request
        with self.config.catch_faults():
            if request.body.get("background"):  # its reply is fetched later, by another route
                self.config.cannot_guard("a request with `background`")
            if (request.body.get("n") or 1) != 1 and self.reviews_calls:
                raise InputError("`before` rules cannot see every choice of a request with `n`; ask for one")
            if request.on_server:
                request.restrictions.append(ON_SERVER)
            for restriction in request.restrictions:
                self.config.report(restriction)
            name = resolve(self.config.conversation, request.context)
            if request.name is None and name is not None:
                request.name = str(name)

            self._transcript.read(self.table.is_paused_reply)
            if request.side:
                self._begin_side_request(keys_of(self._transcript.history))
            else:
                self._begin_step(self.table.keys_for(self._transcript.history))

    def wait_for_room(self) -> None:
        """Before a request, for a host that calls `finish`: wait while calls under way may reach a limit."""
        session = self.session
        if not (session and self.config.has_limits) or self.request.side == "count":
            return
        with self.config.catch_faults():
            if self.request.side:
                self.table.saved.read_spend(session)
            if spending.reserve(session, self.request, self._answering_model, self._id):
                with self._locked() as latest:
                    if latest and self.run and not self.run.done:
                        self._advance(session, self._transcript.edited)

    def before_calls(self) -> None:
        """A stream is about to show the caller a call, which it may run before the reply has ended."""
        if self.session and not self.request.side:
            with self.config.catch_faults(), self.session.lock:
                self.session.before_calls()

    def receive(self, response: Any, delivered: bool = False) -> None:
        """Record the provider's whole `response`. A final answer is a step now, as no request will follow it.

        With `delivered`, the caller has most of the reply already, so it cannot be sent back.
        """
        self.needs_request = False
        with self.config.catch_faults():
            reply = parse_reply(self.request.api, response)
            if self.request.side:
                self._receive_side_reply(reply)
                return
            with self.config.catch_faults(), self._locked() as session:
                if session and self.run:
                    self._receive_reply(session, reply, delivered)
                    return
            self.withhold_denied_calls(reply)

    def withhold_denied_calls(self, reply: ParsedReply) -> None:
        """For a `reply` that cannot be recorded: replace it, unless the `before` rules allow its calls."""
        if not (self.reviews_calls and call_ids(reply.messages)):
            return
        with self.config.catch_faults():
            if self.run and not self.run.review([*self._transcript.edited, *reply.messages]):
                return
        self.needs_request = False
        self.replacement = self._own_answer(NOT_REVIEWED).response

    def fail(self, status: int | None = None, error: Any = None) -> bool:
        """Record that the provider gave no reply, and return whether the loop goes on all the same.

        It does where the provider refused something that the guard did: a parameter for another model, a
        note in the user's role, a nudge, a retry or a change of model.

        Args:
            status: The HTTP status, if there was a response.
            error: The SDK's exception, or the `error` in the response's body.
        """
        self._release_room()
        with self.config.catch_faults(), self._locked() as session:
            if not session:
                return False
            # A chat template's refusal has no code, and llama.cpp gives it status 500. Only its text tells.
            sent = self._transcript.to_send or []
            about_roles = status in (400, 422, 500) and re.search(r"\broles?\b", str(error), re.IGNORECASE)
            if about_roles and len(filled := alternating(sent)) != len(sent):
                self.config.quirks.alternating.add(self._answering_model)
                self._transcript.to_send = filled
                return True
            # If the model has answered before, the token has expired. The host renews it and asks again.
            has_expired = status == 401 and self.chosen_model in (None, session.answered_by)
            if is_refusal(error, status) and not has_expired and self._recover(session, status, error):
                return True
            session.overlay.failed = True  # so the same request again counts as a retry
        return False

    def take_notices(self) -> list[str]:
        """The sentences to put in front of the reply, for the person at the agent's screen."""
        taken = list(self._notices)
        self._notices.clear()
        return taken

    def finish(self) -> None:
        """The caller has had its reply, or has gone. Notices that it was not shown wait for the next."""
        self._release_room()
        if self.session and self._notices and not self.request.side:
            self.session.notices = self._notices

    def end(self) -> None:
        """Close the run: the host ended it with no final answer, at its own limit or on a tool's output."""
        with self.config.catch_faults(), self._locked() as session:
            if session and (run := session.live_run(self.request.context)) and not run.answered:
                state = session.overlay
                if not run.forking and state.reply_key:
                    session.advance([*run.messages, *state.reply], final=False, usage=state.usage)
                run.close()

    # A request

    def _begin_step(self, keys: list[str]) -> None:
        request = self.request
        if request.parent_name:
            self._parent = self.table.shared_by(request.parent_name, request.sender)
        session = self.table.acquire_for(request, keys)
        try:
            state = session.overlay
            state.request_id = self._id
            state.reply_key = None
            state.failed = False
            state.awaits_tasks = False
            session.add_sender(request.sender)
            session.local = (self._transcript.history, keys)
            session.size = request.size
            self.config = session.config
            self._notices = session.notices
            session.notices = []
            self._guard_request(session, keys)
            self.session = session
        finally:
            self.table.release(session)

    def _guard_request(self, session: Session, keys: list[str]) -> None:
        request = self.request
        state = session.overlay
        transcript = self._transcript
        given = transcript.history
        with self.config.catch_faults():
            self.run = session.live_run(request.context, self._parent)
            if request.name is not None:
                self.table.saved.read_spend(session if self.run else self._parent or session)
            is_copy = request.from_known_agent and not state.keys and last_reply(keys) is not None
            if is_copy and (origin := self.table.origin_of(request, keys)):
                session.inherit_edits(origin)  # a session or a subagent that was forked
            if request.on_server:
                keys = transcript.add_server_history(state, self.run)
            transcript.take_edits(state, keys)
            self._step(session, given)
            return

        # After a fault, the edits that were already made still apply, and so do the limits.
        transcript.overlay = Overlay(state.keys, state.edits).realigned(keys_of(transcript.history))
        state.keys = transcript.overlay.keys
        state.edits = transcript.overlay.edits
        self._prepare_request(session, transcript.edited)
        if self.run and not self.run.done:
            self._count_step(session, transcript.edited)

    def _step(self, session: Session, given: list[Message]) -> None:
        request = self.request
        state = session.overlay
        if self.run and request.from_known_agent:
            # No request holds the step before a compaction. The summary is written, and would show no change.
            keys = self._transcript.overlay.keys
            calls = [key for key in keys_of(state.reply) if key[0] == CALLS]
            if calls and calls[-1] not in keys and state.usage is not None and keys != state.keys:
                texts = dict.fromkeys(call_ids(state.reply), "(This result is in the summary.)")
                results = tool_results(request.api, texts, state.reply)
                self._count_step(session, [*self.run.messages, *state.reply, *results])
                if not self.needs_request:
                    return
        if session.stop and not any(map(is_person, spans(given)[-1].parsed)):
            self.run = session.run
            self._stop(session, session.stop)  # it stays stopped until a person speaks
            return

        messages = self._transcript.edited
        session.record_reasoning(given)
        if self.run is None:
            state.forget_run()
            self.run = session.start_run(
                messages, request.context, self._parent, request.may_use_workspace, model=request.model
            )
            self.config.guard.check_tools(request.tool_names)
        if request.socket:
            session.note_process(request.socket)
        if state.denied:
            messages = with_denied_calls(request.api, messages, state.reply, state.denied)
        if state.paused and messages and parse_message(messages[-1]).role == "assistant":
            messages[-1] = with_stop_reason(messages[-1], "pause_turn")
        self._advance(session, messages)

    def _count_step(self, session: Session, messages: list[Message]) -> None:
        """Give the run a step after which nothing can be changed, but at which it may stop."""
        step = session.advance(messages, False, session.take_usage(), CHANGES)
        if isinstance(step, Stop):
            self._stop(session, session.remember_stop(step))

    # A reply

    def _receive_reply(self, session: Session, reply: ParsedReply, delivered: bool) -> None:
        sent = self._transcript.edited
        calls = call_ids(reply.messages)
        self._record(session, reply)
        session.answered_by = self.chosen_model
        if reply.usage and self.request.is_proxied and self.config.has_limits:
            spending.count(session, self.request, self._answering_model, reply.usage)
        self._release_room()
        step = self._final_step(reply)
        if calls or not step or (self.request.has_tools and self.run and not self.run.steps):
            session.before_calls()
        if step and self.request.awaits_tasks:  # the task's notification will continue the run
            session.overlay.awaits_tasks = True
            if self._shows_notices and self.config.guard.policy.verdict_names:
                self._notices.append(notices.NOT_CHECKED_YET)
            return
        if not (step or (calls and self.reviews_calls)):
            return

        run = session.live_run(self.request.context, self._parent) or self.run
        assert run
        self.run = session.run = run
        denied = {}
        if calls:
            denied = run.review([*sent, *reply.messages])
        if denied and len(denied) < len(set(calls)):
            # The caller gets only the allowed calls. The others return to the reply in the next request.
            api = self.request.api
            self._replace_reply(session, parse_reply(api, without_calls(api, reply.response, denied)))
            session.overlay.reply = reply.messages
            session.overlay.denied = denied
            return
        if denied:
            step = [*reply.messages, *tool_results(self.request.api, denied, reply.messages)]
        if not step:
            return

        if self.request.on_server:
            self._transcript.on_server = [*sent, *reply.messages]
            self._transcript.previous = None if self.request.thread else reply.id
        overlay = replace(self._transcript.overlay)
        session.record_reasoning(step)
        cannot: list[Ability] = ["send_back"] if delivered else []
        self._before_nudge = None
        if denied:
            self._advance(session, [*sent, *step], None, cannot)
            self._denials += 1
        else:
            result = self._advance(session, [*sent, *step], reply, cannot)
            self._denials = 0
            if [made.action for made in result.interventions] == ["nudge"]:
                self._before_nudge = (reply, overlay)
        if self.needs_request and self._denials >= MAX_DENIALS:
            end = run.close(CALLS_DENIED)
            self._follow(session, run, end, None)
            if not isinstance(end, Answer):  # no earlier attempt's answer came back
                self._replace_reply(session, self._own_answer(ALL_DENIED))

    def _final_step(self, reply: ParsedReply) -> list[Message]:
        return final_step(self.request, reply, self._answering_model, self.config.guard.policy.tools)

    def _record(self, session: Session, reply: ParsedReply) -> None:
        state = session.overlay
        state.reply = reply.messages
        state.reply_key = reply_key_of(reply.messages)
        state.sent = len(self._transcript.edited)
        state.usage = reply.usage.record if reply.usage else None
        state.unsent = None
        state.denied = {}
        state.paused = ending_of(reply.stop_reason) == "paused"
        state.server_ids = [reply.id, self.request.thread]

    # Following the run

    def _advance(
        self,
        session: Session,
        messages: list[Message],
        answer: ParsedReply | None = None,
        cannot: Collection[Ability] = (),
    ) -> NextStep:
        """Give the run a step and do as it says. `answer` is the reply, if that has just ended the work."""
        run = self.run
        assert run
        restricted = [name for restriction in self.request.restrictions for name in restriction.cannot]
        self.is_checking = answer is not None and bool(self.config.guard.policy.verdict_names)
        try:
            step = session.advance(messages, bool(answer), session.take_usage(), [*cannot, *restricted])
        finally:
            self.is_checking = False
        run.host_model = self.request.model  # only now: the step was made by the model of the request before
        self._follow(session, run, step, answer)
        return step

    def _follow(self, session: Session, run: Run, step: NextStep, answer: ParsedReply | None) -> None:
        """Tell the person of `step`, make the overlay give its messages, and decide what is sent next."""
        self._add_notices(run, step)
        state = session.overlay
        wanted = step.messages
        winner = None
        if isinstance(step, Stop) and step.reply is not None:
            wanted = wanted[: -len(spans(wanted)[-1].messages)]  # the caller adds the reply to its own list
        elif isinstance(step, Stop) and not run.stopped:
            winner = self._own_answer(closing_text(run))
        elif isinstance(step, Answer) and (run.done or answer or state.withheld):
            winner, length = self._standing_answer(step, answer, state.withheld)
            wanted = wanted[:-length]
            state.withheld = {}
        elif answer and not isinstance(step, Stop):
            state.withheld[step.newest_step] = to_json(answer.response)

        wanted = [without_stop_reason(message) for message in wanted]
        self._transcript.overlay.update(self._transcript.history, wanted)
        state.keys = self._transcript.overlay.keys
        state.edits = self._transcript.overlay.edits
        if isinstance(step, Stop) and run.stopped:
            self._stop(session, session.remember_stop(step))
        elif winner is None:
            self._prepare_request(session, wanted)
        elif winner is not answer:
            self._replace_reply(session, winner)

    def _add_notices(self, run: Run, step: NextStep) -> None:
        if not self._shows_notices:
            return
        if self.request.from_known_agent:
            self._notices += notices.news(run, step)
        elif isinstance(step, Answer) and run.evidence and run.evidence.status == "unchecked":
            self._notices.append(notices.describe_verdict(run.evidence))

    def _standing_answer(
        self, step: Answer, latest: ParsedReply | None, withheld: dict[int, Any]
    ) -> tuple[ParsedReply, int]:
        """The reply that gave the answer of `step`, and how many of its messages that accounts for."""
        if latest and step.step == step.newest_step:
            return latest, len(self._final_step(latest))
        if step.step in withheld:
            reply = parse_reply(self.request.api, withheld[step.step])
            return reply, len(self._final_step(reply))
        last = spans(step.messages)[-1]  # the response was not saved
        messages = [without_stop_reason(message) for message in last.messages[: last.replies]]
        return own_reply(self.request, messages), len(last.messages)

    def _prepare_request(self, session: Session, wanted: list[Message]) -> None:
        if not self.request.side:
            self.chosen_model = session.chosen_model
        alternates = self._answering_model in self.config.quirks.alternating
        self._transcript.prepare(wanted, session.reasoning, self.chosen_model, alternates)
        self.needs_request = True

    def _stop(self, session: Session, stop: StoppedRun) -> None:
        if stop.reply is None and not self.request.is_proxied:
            run = session.run
            if run is None:  # a store keeps only the id and the outcome of a run that is over
                run = self.config.guard.watch(run_id=session.run_id, model="", cannot=["workspace"])
                run.close(stop.outcome)
            raise Stopped(run)
        answer = {"role": "assistant", "content": stop.reply or f"{NOTE_MARK} {stop.outcome}"}
        self._replace_reply(session, own_reply(self.request, [answer]))
        if self.request.on_server:
            sent = self._transcript.edited
            session.overlay.unsent = [*sent[len(self._transcript.on_server) :], answer]
            session.overlay.previous = self._transcript.previous

    def _own_answer(self, text: str) -> ParsedReply:
        return own_reply(self.request, [{"role": "assistant", "content": text}])

    def _replace_reply(self, session: Session, reply: ParsedReply) -> None:
        self.needs_request = False
        self.replacement = to_json(reply.response)
        self._record(session, reply)

    @property
    def _answering_model(self) -> str | None:
        return self.chosen_model or self.request.model

    @property
    def _shows_notices(self) -> bool:
        """A model reads a subagent's reply, and a program may parse any client's."""
        request = self.request
        if not request.is_proxied or request.parent_name:
            return False
        return request.from_known_agent or not request.wants_json

    # A refusal

    def _recover(self, session: Session, status: int | None, error: Any) -> bool:
        if self.adds_usage and re.search("stream_options|include_usage", str(error)):
            self.config.quirks.streams_usage = False
            return True
        if self.config.quirks.learn(self.chosen_model, self.request.body, error):
            return True
        run = session.live_run(self.request.context, self._parent)
        if run is None:
            return False
        self.run = run
        if self._before_nudge and status in (400, 413):  # as when the context is full
            logger().warning("guardrail.nudge_refused", status=status)
            end = run.close("the provider refused a nudge")
            if any("kept_attempt" in made.details for made in end.settled):  # its answer goes with its files
                self._follow(session, run, end, None)
                return True
            self._add_notices(run, end)
            reply, self._transcript.overlay = self._before_nudge
            session.overlay.edits = self._transcript.overlay.edits
            self._replace_reply(session, reply)
            return True
        step = run.request_refused(GuardrailError(f"status {status}: {get(error, 'message') or error}"))
        if step:
            self._follow(session, run, step, None)
        return step is not None

    # A side request

    def _begin_side_request(self, keys: list[str]) -> None:
        """It gets the edits too, so that a summary does not describe an abandoned attempt."""
        request = self.request
        if last_reply(keys) is None or request.on_server:  # such as a title, which need not wait for a check
            if name := request.parent_name or request.name:
                self.session = self.table.shared_by(name, request.sender)
            return
        found = self.table.find(request, keys)
        if found is None:
            return
        session = self.table.acquire(lambda: found)
        try:
            state = session.overlay
            session.add_sender(request.sender)
            self._transcript.take_edits(state, keys)
            if state.reply_key and state.reply_key in keys[len(state.keys) :] and request.from_known_agent:
                state.keys = [*state.keys, state.reply_key]  # the reply arrived, so no retry will follow
            self._prepare_request(session, request.messages)
            self.session = session
        finally:
            self.table.release(session)

    def _receive_side_reply(self, reply: ParsedReply) -> None:
        session = self.session
        if session is None:
            return
        if reply.usage and self.config.has_limits:
            spending.count(session, self.request, self._answering_model, reply.usage)
        self._release_room()
        if self.request.side == "compaction" and (summary_key := reply_key_of(reply.messages)):
            session.lock.acquire()
            session.overlay.summary_key = summary_key
            self.table.release(session)
        elif session.lock.acquire(blocking=False):  # otherwise whoever has it will save it
            self.table.release(session)

    def _release_room(self) -> None:
        if self.session and self.config.has_limits:
            self.session.shared.release(self._id)

    @contextmanager
    def _locked(self) -> Iterator[Session | None]:
        """The session, or None if it has had a later request: a stream may be read late."""
        session = self.session
        if not session or session.overlay.request_id != self._id or self.table.saved.is_outdated(session):
            yield None
            return
        session.lock.acquire()
        try:
            yield session
        finally:
            self.table.release(session)
