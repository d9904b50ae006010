"""Guards one request of a host. The adapter does all the talking to the provider:

exchange.begin()
while exchange.needs_request:
    exchange.receive(parse_reply(api, send(body | exchange.changes)))  # or exchange.fail(status, error)
return exchange.replacement or the last response
"""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from guardrail.errors import Stopped
from guardrail.run import Run
from guardrail.sessions.answers import final_step, with_stop_reason, without_stop_reason
from guardrail.sessions.apis import (
    HostRequest,
    ParsedReply,
    changed_fields,
    own_reply,
    parse_reply,
    tool_results,
)
from guardrail.sessions.config import Restriction
from guardrail.sessions.denials import call_ids, with_denied_calls, without_calls
from guardrail.sessions.edits import Overlay, keys_of, last_reply, read_message, without_cache_marks
from guardrail.sessions.models import split_name
from guardrail.sessions.session import KEEPS_REASONING, chosen_model, closing_text, is_stopped
from guardrail.sessions.table import ConversationIndex, OverlayConversation
from guardrail.trajectory.acts import describe
from guardrail.trajectory.content import to_json
from guardrail.trajectory.dialects import Message, ending_of, parse_message
from guardrail.trajectory.notes import NOTE_MARK, alternating
from guardrail.trajectory.reasoning import thinking_for
from guardrail.trajectory.split import is_person, spans
from guardrail.trajectory.wire import Json
from guardrail.util.log import logger
from guardrail.util.text import shared_length

ON_SERVER = Restriction("history kept on the server", ("rollback", "edit_context", "fork"))
MAX_DENIALS = 5  # replies in a row with no allowed call; the caller's own limits cannot count them
ALL_DENIED = f"{NOTE_MARK} stopped: every call in {MAX_DENIALS} replies in a row was denied"
NOT_REVIEWED = f"{NOTE_MARK} The model's calls were not run, because the guard could not allow them."


class Exchange:
    """One `request`, of a conversation in `index`. Its methods may block on a snapshot or a check."""

    def __init__(self, index: ConversationIndex, request: HostRequest):
        self.index, self.config, self.request = index, index.config, request
        self.needs_request = True
        self.replacement: Json | None = None  # the response that the caller gets in place of the provider's
        self.conversation: OverlayConversation | None = None
        self.run: Run | None = None
        self._id = uuid.uuid4().hex
        self._overlay = Overlay()
        self._on_server: list[Message] = []  # the start of the history, if the server has it
        self._history: list[Message] = []  # all of it, before the overlay, as the guard reads it
        self._originals: list[Message] = []  # the same, as the caller gave it
        self._prefill: list[Message] = []  # the start of a reply, for the model to continue
        self._to_send: list[Message] | None = None  # None: the request's own messages
        self._previous = request.previous
        self._denials = 0
        self._dropped_reasoning = False  # of another model, from `_to_send`
        self._before_nudge: tuple[ParsedReply, Overlay] | None = None  # if a nudge sent the answer back

    @property
    def changes(self) -> Json:
        """The fields to replace in the request's body. Those that are None are to be left out."""
        request, model = self.request, chosen_model(self.run)
        changes = changed_fields(request, self._to_send, self._previous)
        if model:
            changes |= {"model": split_name(model)[1], **dict.fromkeys(self.config.refused.get(model, ()))}
        if self._dropped_reasoning and request.thinking:
            changes["thinking"] = thinking_for(request.thinking, self._to_send or [])
        return changes

    @property
    def drop_block(self) -> bool:
        """Whether the request needs what `with_drop_block` adds."""
        return self.request.api == "anthropic" and bool(self.conversation and self.conversation.drop_block)

    @property
    def reviews_calls(self) -> bool:
        """Whether the caller must see no call before the guard has seen the whole reply."""
        return self.config.guard.policy.reviews_calls

    def could_act_on_answer(self, broken: bool = False) -> bool:
        """As `Run.could_act_on_answer`, for the reply that is asked for next."""
        return bool(self.conversation and self.run and self.run.could_act_on_answer(broken))

    def ends_run(self, tool: str) -> bool:
        """Whether a call of `tool` hands in the work, whatever its arguments."""
        call = describe(tool, {}, None, False, self.config.guard.policy.tools)
        return self.request.ends_by_tool and call.submits

    def begin(self) -> None:
        """Show the guard the step that the request completes. Raises `Stopped` if a rule stops the run."""
        request = self.request
        with self.config.catch_faults():
            given = [without_cache_marks(message, request.is_json) for message in request.messages]
            if given and self._is_prefill(given[-1]):
                given.pop()
            self._originals, self._prefill = request.messages[: len(given)], request.messages[len(given) :]
            if request.on_server:
                request.restrictions.append(ON_SERVER)
            for restriction in request.restrictions:
                self.config.report(restriction)
            if request.choices != 1 and self.config.guard.policy.reviews_calls:
                self.config.warn("`before` rules see only the first choice of a request with `n`")
            keys, server_id = self.index.keys_of(given), request.previous or request.thread
            conversation = self.index.acquire(keys, server_id, request.context, request.conversation_key)
            try:
                state = conversation.state
                state.request_id, state.reply_key, state.failed = self._id, None, False
                conversation.last_request = given, keys
                self._guard_request(conversation, given, keys)
                self.conversation = conversation
            finally:
                self.index.release(conversation)

    def receive(self, reply: ParsedReply, delivered: bool = False) -> None:
        """Record the provider's `reply`. A final answer is a step now, since no request will follow it.

        With `delivered`, the caller has most of the reply already, so it cannot be sent back.
        """
        self.needs_request = False
        with self.config.catch_faults(), self._locked() as conversation:
            if conversation and self.run:
                self._guard_reply(conversation, self.run, reply, delivered)
                return
        self.withhold_denied_calls(reply)

    def withhold_denied_calls(self, reply: ParsedReply) -> None:
        """For a `reply` that cannot be recorded: replace it, unless the `before` rules allow its calls."""
        if not (self.reviews_calls and call_ids(reply.messages)):
            return
        with self.config.catch_faults():
            if self.run and not self.run.review([*self._overlay.apply(self._history), *reply.messages]):
                return
        self.needs_request, self.replacement = False, self._own_answer(NOT_REVIEWED).response

    def fail(self, status: int | None = None, error: Any = None) -> bool:
        """Record that the provider gave no reply, and return whether the loop goes on all the same.

        It does where without the guard there would have been no error:
        - The model that the policy chose refuses a parameter. The request is sent again without it.
        - The server refuses a note for its role. The request is sent again with a filler before each note.
        - It refuses an answer that a nudge sent back, as when the context is full. That is the `replacement`.

        Args:
            status: The HTTP status, if there was a response.
            error: The SDK's exception, or the `error` in the response's body.
        """
        with self.config.catch_faults(), self._locked() as conversation:
            if not conversation:
                return False
            if self.config.learn_refusal(chosen_model(self.run), error) or self._add_fillers(status, error):
                return True
            if not (self._before_nudge and status in (400, 413)):
                conversation.state.failed = True  # so the same request again counts as a retry
                return False
            reply, self._overlay = self._before_nudge
            logger().warning("guardrail.nudge_refused", status=status)
            if run := conversation.resume_run(self.request.context):
                run.close("the provider refused a nudge")
            conversation.state.edits = self._overlay.edits
            self._replace_reply(conversation, reply)
            return True
        return False

    def end(self) -> None:
        """Close the run: the host ended it with no final answer, at its own limit or on a tool's output."""
        with self.config.catch_faults(), self._locked() as conversation:
            if not conversation or conversation.finished:
                return
            run, state = conversation.resume_run(self.request.context), conversation.state
            if run and not run.answered:
                if not run.forking and state.reply_key:
                    run.step([*run.messages, *state.reply], final=False, usage=state.usage)
                run.close()

    def _is_prefill(self, message: Message) -> bool:
        """Whether the request's last message is the start of a reply, which is not a step."""
        parsed = read_message(message)
        holds_more = parsed.requests or parsed.hosted_requests or parsed.hosted_results or parsed.opaque
        if parsed.role != "assistant" or parsed.item not in (None, "message") or holds_more:
            return False
        return not self.index.is_paused_reply(keys_of([message])[0])

    def _guard_request(
        self, conversation: OverlayConversation, given: list[Message], keys: list[str]
    ) -> None:
        state, steps = conversation.state, None
        self._history, usage = given, state.usage
        with self.config.catch_faults():
            self.run = conversation.resume_run(self.request.context)
            self.config, steps = conversation.config, self.run and self.run.steps
            self._load_history(conversation, given, keys)
            self._step(conversation, given)
            return
        # After a fault, the edits that were already made still apply, and so do the limits.
        run = self.run
        self._overlay = Overlay(state.keys, state.edits).realigned(keys_of(self._history))
        state.keys, state.edits, state.usage = self._overlay.keys, self._overlay.edits, None
        if run and run.steps == steps:
            run.count_unread_step(usage)
        if run and is_stopped(run):
            self._stop(conversation, run)
        else:
            self._prepare_request(conversation, self._overlay.apply(self._history))

    def _guard_reply(
        self, conversation: OverlayConversation, run: Run, reply: ParsedReply, delivered: bool
    ) -> None:
        sent, calls = self._overlay.apply(self._history), call_ids(reply.messages)
        self._record(conversation, reply)
        step, denied = self._final_step(reply), {}
        if not (step or (calls and self.reviews_calls)):
            return
        run = self.run = conversation.resume_run(self.request.context) or run
        if calls:
            denied = run.review([*sent, *reply.messages])
        if denied and len(denied) < len(set(calls)):
            self._pass_allowed_calls(conversation, reply, denied)
            return
        if denied:
            step = [*reply.messages, *tool_results(self.request.api, denied)]
        if not step:
            return

        if self.request.on_server:
            self._on_server = [*sent, *reply.messages]
            self._previous = None if self.request.thread else reply.id
        overlay, interventions = replace(self._overlay), len(run.interventions)
        conversation.record_reasoning(step)
        if delivered:
            run.cannot = (*run.cannot, "send_back")
        wanted = run.step([*sent, *step], final=not denied, usage=reply.usage)
        self._follow(conversation, run, wanted, None if denied else reply)
        nudged = [made.action for made in run.interventions[interventions:]] == ["nudge"]
        self._before_nudge = (reply, overlay) if nudged and not denied else None
        self._denials = self._denials + 1 if denied else 0
        if self.needs_request and self._denials >= MAX_DENIALS:
            run.close("its calls were denied")
            self._replace_reply(conversation, self._own_answer(ALL_DENIED))

    def _pass_allowed_calls(
        self, conversation: OverlayConversation, reply: ParsedReply, denied: dict[str, str]
    ) -> None:
        """The caller gets `reply` without the `denied` calls. They return to it in the next request."""
        api = self.request.api
        self._replace_reply(conversation, parse_reply(api, without_calls(api, reply.response, denied)))
        conversation.state.reply, conversation.state.denied = reply.messages, denied

    def _load_history(self, conversation: OverlayConversation, given: list[Message], keys: list[str]) -> None:
        state = conversation.state
        overlay = Overlay(state.keys, state.edits)
        if self.request.on_server:
            if state.unsent:
                self._previous = state.previous
                given, self._originals = state.unsent + given, state.unsent + self._originals
            elif self.run and not conversation.finished:
                self._on_server = [*self.run.messages[: state.sent], *state.reply]
            keys = keys_of(self._on_server + given)
            if keys != overlay.keys:  # only a retry needs the edits again; the server has the others
                overlay = Overlay()
        self._history, self._originals = self._on_server + given, self._on_server + self._originals
        self._overlay = overlay.realigned(keys)

    def _step(self, conversation: OverlayConversation, given: list[Message]) -> None:
        run, request, messages = self.run, self.request, self._overlay.apply(self._history)
        if run and run.stopped and not any(map(is_person, spans(given)[-1].parsed)):
            self._stop(conversation, run)  # it stays stopped until a person speaks
            return
        conversation.record_reasoning(given)
        if run is None or conversation.finished:
            run = self.run = conversation.start_run(messages, request.context, model=request.model)
            self.config, conversation.state.withheld = conversation.config, []
            self.config.guard.check_tools(request.tool_names)
        if conversation.state.denied:
            messages = with_denied_calls(
                request.api, messages, conversation.state.reply, conversation.state.denied
            )
        if conversation.state.paused and messages and parse_message(messages[-1]).role == "assistant":
            messages[-1] = with_stop_reason(messages[-1], "pause_turn")
        restricted = (name for restriction in request.restrictions for name in restriction.cannot)
        run.cannot = (*self.config.cannot, KEEPS_REASONING, *restricted)
        usage, conversation.state.usage = conversation.state.usage, None
        wanted = run.step(messages, final=False, usage=usage)
        run.host_model = request.model  # only now: the step was made by the model of the request before
        self._follow(conversation, run, wanted)

    def _final_step(self, reply: ParsedReply) -> list[Message]:
        return final_step(self.request, reply, self.config.guard.policy.tools)

    def _follow(
        self,
        conversation: OverlayConversation,
        run: Run,
        wanted: list[Message],
        reply: ParsedReply | None = None,
    ) -> None:
        """Make the overlay give `wanted`, and decide what is sent next. `reply` is an answer just given."""
        state, winner = conversation.state, None
        if is_stopped(run):
            wanted = wanted if run.reply is None else run.messages[: -len(spans(run.messages)[-1].messages)]
        elif run.done and not run.answered:
            winner = self._own_answer(closing_text(run))
        elif run.answered and (run.done or reply or state.withheld):
            winner, length = self._standing_answer(wanted, reply, state.withheld)
            wanted, state.withheld = wanted[:-length], []  # the caller adds the answer to its own list
        elif reply:
            state.withheld.append(to_json(reply.response))
        wanted = [without_stop_reason(message) for message in wanted]
        self._overlay.update(self._history, wanted)
        state.keys, state.edits, state.run_done = self._overlay.keys, self._overlay.edits, run.done
        if is_stopped(run):
            self._stop(conversation, run)
        elif winner is None:
            self._prepare_request(conversation, wanted)
        elif winner is not reply:
            self._replace_reply(conversation, winner)

    def _standing_answer(
        self, messages: list[Message], latest: ParsedReply | None, withheld: list[Any]
    ) -> tuple[ParsedReply, int]:
        """The reply that a finished run's `messages` end with, and how many of them are its step."""
        earlier = [parse_reply(self.request.api, response) for response in withheld]
        steps = [(reply, step) for reply in (latest, *earlier) if reply and (step := self._final_step(reply))]
        for form in (list, keys_of):  # the very same messages, or else the same before a context edit
            for reply, step in steps:
                if form(messages[-len(step) :]) == form(step):
                    return reply, len(step)
        last = spans(messages)[-1]  # a conversation stored by the first release lacks the response
        answer = [without_stop_reason(message) for message in last.messages[: last.replies]]
        return own_reply(self.request, answer), len(last.messages)

    def _prepare_request(self, conversation: OverlayConversation, wanted: list[Message]) -> None:
        known_to_server = shared_length(self._on_server, wanted)
        edited = [*self._overlay.apply(self._originals)[known_to_server:], *self._prefill]
        sent = conversation.reasoning.for_model(edited, chosen_model(self.run))
        self._dropped_reasoning = sent != edited
        if self._model in self.config.alternating:
            sent = alternating(sent)
        added = len(self._originals + self._prefill) != len(self.request.messages)
        self._to_send = sent if self._overlay.edits or added or self._dropped_reasoning else None
        self.needs_request = True

    @property
    def _model(self) -> str | None:
        return chosen_model(self.run) or self.request.model

    def _add_fillers(self, status: int | None, error: Any) -> bool:
        """A chat template's refusal has no code, and llama.cpp gives it status 500. Only its text tells."""
        filled = alternating(self._to_send or [])
        about_roles = status in (400, 422, 500) and re.search(r"\broles?\b", str(error), re.IGNORECASE)
        if not about_roles or len(filled) == len(self._to_send or []):
            return False
        self.config.alternating.add(self._model)
        self._to_send = filled
        return True

    def _stop(self, conversation: OverlayConversation, run: Run) -> None:
        if run.reply is None and not self.request.stops_by_reply:
            raise Stopped(run)
        answer = {"role": "assistant", "content": closing_text(run)}
        self._replace_reply(conversation, own_reply(self.request, [answer]))
        if self.request.on_server:
            state, sent = conversation.state, self._overlay.apply(self._history)
            state.unsent, state.previous = [*sent[len(self._on_server) :], answer], self._previous

    def _own_answer(self, text: str) -> ParsedReply:
        return own_reply(self.request, [{"role": "assistant", "content": text}])

    def _replace_reply(self, conversation: OverlayConversation, reply: ParsedReply) -> None:
        self.needs_request, self.replacement = False, to_json(reply.response)
        self._record(conversation, reply)

    def _record(self, conversation: OverlayConversation, reply: ParsedReply) -> None:
        state, keys = conversation.state, keys_of(reply.messages)
        reply_at = last_reply(keys)
        state.reply, state.reply_key = reply.messages, None if reply_at is None else keys[reply_at]
        state.sent, state.usage, state.unsent = len(self._overlay.apply(self._history)), reply.usage, None
        state.denied = {}
        state.paused = ending_of(reply.stop_reason) == "paused"
        state.server_ids = [reply.id, self.request.thread]

    @contextmanager
    def _locked(self) -> Iterator[OverlayConversation | None]:
        """The conversation, or None if it has had a later request: a stream may be read late."""
        conversation = self.conversation
        is_latest = conversation and conversation.state.request_id == self._id
        if not (conversation and is_latest) or self.index.is_outdated(conversation):
            yield None
            return
        conversation.lock.acquire()
        try:
            yield conversation
        finally:
            self.index.release(conversation)
