"""Guards one request of a host. The adapter does all the talking to the provider:

exchange.begin()
while exchange.needs_request:
    exchange.receive(parse_reply(api, send(body | exchange.changes)))  # or exchange.fail()
return exchange.replacement or the last response
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from guardrail.errors import Stopped
from guardrail.run import Run
from guardrail.trajectory.dialects import Message, view
from guardrail.trajectory.speakers import fenced_call, is_person
from guardrail.trajectory.split import parse, spans
from guardrail.trajectory.wire import Json

from ..common.config import Restriction
from .apis import HostRequest, ParsedReply, build_response, changed_fields, tool_results
from .conversations import ConversationIndex, OverlayConversation
from .edits import Overlay, keys_of, last_reply, shared_length, without_cache_marks

STOP_REASON = "finish_reason"  # added to a reply for the guard to read; no provider takes it back
ON_SERVER = Restriction("history kept on the server", ("rollback", "edit_context", "fork"))
NOT_RUN = "(This call was not run.)"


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

    @property
    def changes(self) -> Json:
        """The fields to replace in the request's body."""
        return changed_fields(self.request, self._to_send, self._previous)

    def begin(self) -> None:
        """Show the guard the step that the request completes. Raises `Stopped` if a rule stops the run."""
        request = self.request
        with self.config.catch_faults():
            given = [without_cache_marks(message) for message in request.messages]
            while given and view(given[-1]).role == "assistant":
                given.pop()
            self._originals, self._prefill = request.messages[: len(given)], request.messages[len(given) :]
            if request.on_server:
                request.restrictions.append(ON_SERVER)
            for restriction in request.restrictions:
                self.config.report(restriction)
            keys, server_id = keys_of(given), request.previous or request.thread
            conversation = self.index.acquire(keys, server_id, request.context, request.conversation_key)
            try:
                state = conversation.state
                state.request_id, state.reply_key, state.failed = self._id, None, False
                self.run = conversation.resume_run(request.context)
                self._load_history(conversation, given, keys)
                self._step(conversation, given)
                self.conversation = conversation
            finally:
                self.index.release(conversation)

    def receive(self, reply: ParsedReply) -> None:
        """Record the provider's `reply`. A final answer is a step now, since no request will follow it."""
        self.needs_request = False
        with self.config.catch_faults(), self._locked() as conversation:
            if not (conversation and self.run):
                return
            sent = self._overlay.apply(self._history)
            self._record(conversation, reply, len(sent))
            if step := self._final_step(reply):
                run = self.run = conversation.resume_run(self.request.context) or self.run
                if self.request.on_server:
                    self._on_server = [*sent, *reply.messages]
                    self._previous = None if self.request.thread else reply.id
                last = {**step[-1], STOP_REASON: "length"} if reply.cut_off else step[-1]
                run.step([*sent, *step[:-1], last], final=True, usage=reply.usage)
                self._follow(conversation, run, step)

    def fail(self) -> None:
        """Record that the provider gave no reply, so that the same request again counts as a retry."""
        with self.config.catch_faults(), self._locked() as conversation:
            if conversation:
                conversation.state.failed = True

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
        if run and run.stopped_by and not any(map(is_person, spans(given)[-1].views)):
            self._stop(conversation, run)  # it stays stopped until a person speaks
            return
        if run is None or conversation.finished:
            run = self.run = conversation.start_run(messages, request.context, model=request.model)
        run.cannot = (*self.config.cannot, *(name for each in request.restrictions for name in each.cannot))
        usage, conversation.state.usage = conversation.state.usage, None
        run.step(messages, final=False, usage=usage)
        self._follow(conversation, run)

    def _final_step(self, reply: ParsedReply) -> list[Message] | None:
        """The messages of the run's last step, if `reply` ends the run."""
        found = spans(reply.messages)
        if reply.pending or len(found) < 2:
            return None
        step = parse(found[-1], "", "", self.config.guard.policy.tools).step
        views = [message for span in found for message in span.views]
        call_ids = [request.id for message in views for request in message.requests]
        if not call_ids:
            waits = views[-1].item not in (None, "message", "reasoning")  # such as for an approval
            is_command = not self.request.has_tools and fenced_call(step.text, "", established=False)
            return None if waits or is_command else reply.messages
        if self.request.ends_by_tool and len(found) == 2 and all(call.submits for call in step.calls):
            return [*reply.messages, *tool_results(self.request.api, call_ids, NOT_RUN)]
        return None

    def _follow(self, conversation: OverlayConversation, run: Run, step: list[Message] | None = None) -> None:
        """Make the overlay match the run, and decide what is sent next. `step` is a final step just taken."""
        wanted = [{k: v for k, v in message.items() if k != STOP_REASON} for message in run.messages]
        ends = run.done or (run.answered and step is not None)
        if ends and not (run.stopped_by and run.reply is None):
            answer = spans(wanted)[-1]
            wanted = wanted[: -len(answer.messages)]  # the caller adds the answer to its own list
        self._overlay.update(self._history, wanted)
        state = conversation.state
        state.keys, state.edits, state.run_done = self._overlay.keys, self._overlay.edits, run.done
        if run.stopped_by:
            self._stop(conversation, run)
        elif not ends:
            self._to_send, self.needs_request = self._edited_messages(wanted), True
        elif answer.messages != step:  # an earlier branch won
            self._replace_reply(conversation, answer.messages[: answer.replies], len(wanted))

    def _edited_messages(self, wanted: list[Message]) -> list[Message] | None:
        if not self._overlay.edits and len(self._originals + self._prefill) == len(self.request.messages):
            return None
        known_to_server = shared_length(self._on_server, wanted)
        return [*self._overlay.apply(self._originals)[known_to_server:], *self._prefill]

    def _stop(self, conversation: OverlayConversation, run: Run) -> None:
        if run.reply is None:
            raise Stopped(run)
        sent, state = self._overlay.apply(self._history), conversation.state
        self._replace_reply(conversation, [{"role": "assistant", "content": run.reply}], len(sent))
        if self.request.on_server:
            state.unsent, state.previous = [*sent[len(self._on_server) :], *state.reply], self._previous

    def _replace_reply(self, conversation: OverlayConversation, messages: list[Message], sent: int) -> None:
        reply = ParsedReply(messages, f"guardrail_{uuid.uuid4().hex}")
        self.needs_request, self.replacement = False, build_response(self.request, reply)
        self._record(conversation, reply, sent)

    def _record(self, conversation: OverlayConversation, reply: ParsedReply, sent: int) -> None:
        state, keys = conversation.state, keys_of(reply.messages)
        reply_at = last_reply(keys)
        state.reply, state.reply_key = reply.messages, None if reply_at is None else keys[reply_at]
        state.sent, state.usage, state.unsent = sent, reply.usage, None
        state.server_ids = [reply.id, self.request.thread]

    @contextmanager
    def _locked(self) -> Iterator[OverlayConversation | None]:
        """The conversation, or None if it has had a later request: a stream may be read late."""
        conversation = self.conversation
        if conversation is None or conversation.state.request_id != self._id:
            yield None
            return
        conversation.lock.acquire()
        try:
            yield conversation
        finally:
            self.index.release(conversation)
