"""Guards one request of a coding agent, whose harness compacts, waits and is interrupted."""

from dataclasses import replace

from guardrail.run import Run
from guardrail.sessions.apis import HostRequest, ParsedReply, changed_fields, tool_results
from guardrail.sessions.denials import call_ids
from guardrail.sessions.edits import CALLS, Overlay, keys_of, last_reply, without_cache_marks
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.notices import (
    NEXT_BRANCH,
    describe,
    describe_held,
    describe_verdict,
    outcome_of,
    without_notices,
)
from guardrail.sessions.table import ConversationIndex, OverlayConversation
from guardrail.trajectory.content import blocks_of, get
from guardrail.trajectory.dialects import Message, parse_message
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.split import is_person
from guardrail.trajectory.wire import Json

SUMMARISED = "(This result is in the summary.)"
_CHANGE_STEPS = ("rollback", "retry", "fork", "edit_context", "nudge", "switch_model")
_TOLD = ("rollback", "retry", "fork", "switch_model")  # the person is told, or the screen would mislead


class HarnessExchange(Exchange):
    """One `request`, of a named conversation in `index`.

    Args:
        notices: Gains the sentences to show the person at the agent's screen.
        is_side: The request is not a step of the run. It asks for a title, a suggestion or a compaction.
        awaits_tasks: The harness will call the model again when a background task ends.
    """

    def __init__(
        self,
        index: ConversationIndex,
        request: HostRequest,
        notices: list[str],
        is_side: bool,
        awaits_tasks: bool,
    ):
        messages = without_notices(request.messages)
        self._held_notices = messages != request.messages
        super().__init__(index, replace(request, messages=messages))
        self._notices, self._is_side, self._awaits_tasks = notices, is_side, awaits_tasks
        self._told: list[Intervention] = []
        self._held_told = 0
        self._was_forking = False

    @property
    def changes(self) -> Json:
        request = self.request
        without = changed_fields(request, request.messages if self._held_notices else None, request.previous)
        return without | super().changes

    @property
    def reviews_calls(self) -> bool:
        return not self._is_side and super().reviews_calls

    def could_act_on_answer(self, broken: bool = False) -> bool:
        return not self._awaits_tasks and super().could_act_on_answer(broken)

    def begin(self) -> None:
        if not self._is_side:
            super().begin()
            return
        with self.config.catch_faults():
            self._edit_side_request()

    def _edit_side_request(self) -> None:
        """A side request gets the edits too, so that a summary does not describe an abandoned attempt."""
        request = self.request
        keys = keys_of([without_cache_marks(message) for message in request.messages])
        if last_reply(keys) is None or request.on_server:  # such as a title, which need not wait for a check
            return
        conversation = self.index.acquire(keys, None, request.context)
        try:
            state = conversation.state
            self._originals = self._history = request.messages
            self._overlay = Overlay(state.keys, state.edits).realigned(keys)
            self._keep_added_text(len(state.keys) - 1)
            if state.reply_key in keys[len(state.keys) :]:  # the reply arrived, so no retry will follow
                state.keys = [*state.keys, state.reply_key]
            self._prepare_request(conversation, request.messages)
            self.conversation = conversation
        finally:
            self.index.release(conversation)

    def _load_history(self, conversation: OverlayConversation, given: list[Message], keys: list[str]) -> None:
        is_copy = not conversation.state.keys and last_reply(keys) is not None
        if is_copy and (origin := self.index.origin_of(keys)):  # a session or a subagent that was forked
            conversation.state.keys, conversation.state.edits = origin.state.keys, origin.state.edits
            conversation.inherit_from(origin)
        super()._load_history(conversation, given, keys)
        self._keep_added_text(len(conversation.state.keys) - 1)

    def _keep_added_text(self, at: int) -> None:
        """Claude Code joins an interruption to the last results, at `at`, which an edit may have dropped."""
        edits = dict(self._overlay.edits)
        if at not in edits or None in edits[at] or at >= len(self._history):
            return
        own = parse_message(self._history[at])
        if not (own.results and is_person(own)):
            return
        if not any(own.text in parse_message(sent).text for sent in self._overlay.apply(self._history)):
            blocks = [b for b in blocks_of(self._history[at]["content"]) if get(b, "type") != "tool_result"]
            edits[at] = [*edits[at], {"role": "user", "content": blocks}]
            self._overlay.edits = list(edits.items())

    def _step(self, conversation: OverlayConversation, given: list[Message]) -> None:
        run = self.run
        if run and not run.done:
            self._count_summarised_step(conversation, run)
            self._mark_told(run)
            if run.stopped:
                self._stop(conversation, run)
                return
        super()._step(conversation, given)

    def _count_summarised_step(self, conversation: OverlayConversation, run: Run) -> None:
        """Show the run the step before a compaction, which no request holds. Its files and cost count."""
        state, keys = conversation.state, self._overlay.keys
        calls = [key for key in keys_of(state.reply) if key[0] == CALLS]
        if not calls or calls[-1] in keys or state.usage is None or keys == state.keys:
            return
        step = [
            *state.reply,
            *tool_results(self.request.api, dict.fromkeys(call_ids(state.reply), SUMMARISED)),
        ]
        run.cannot = _CHANGE_STEPS  # the summary has been written, and would not show the change
        usage, state.usage = state.usage, None
        run.step([*run.messages, *step], final=False, usage=usage)

    def _final_step(self, reply: ParsedReply) -> list[Message]:
        """An answer while a background task runs is a pause: the task's notification continues the run."""
        return [] if self._awaits_tasks else super()._final_step(reply)

    def _follow(
        self,
        conversation: OverlayConversation,
        run: Run,
        wanted: list[Message],
        reply: ParsedReply | None = None,
    ) -> None:
        changed = reply is not None or wanted != self._overlay.apply(self._history)
        if self._was_forking and run.forking and changed:
            self._notices.append(NEXT_BRANCH)
        for at, made in enumerate(run.interventions):
            if at >= len(self._told) and made.action in _TOLD:
                self._notices.append(describe(made))
            if made not in self._told and (outcome := outcome_of(made)):
                self._notices.append(outcome)
        self._notices += [describe_held(held) for held in run.held[self._held_told :] if held.action in _TOLD]
        if run.answered and (fault := describe_verdict(run.verdict)):
            self._notices.append(fault)
        self._mark_told(run)
        super()._follow(conversation, run, wanted, reply)

    def _mark_told(self, run: Run) -> None:
        self._told, self._held_told, self._was_forking = list(run.interventions), len(run.held), run.forking
