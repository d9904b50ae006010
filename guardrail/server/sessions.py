"""What the server keeps between the requests of known agents."""

from guardrail.server.call import GuardedCall
from guardrail.server.conversations import ServerIndex
from guardrail.server.notice import Notice
from guardrail.server.reply import ClientReply
from guardrail.server.settings import ServerSettings
from guardrail.sessions.apis import HostRequest
from guardrail.sessions.edits import keys_of, read_message
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.harness import HarnessExchange
from guardrail.trajectory.dialects import usage_of
from guardrail.trajectory.readers import tau

MAX_SIMULATIONS = 10_000  # of tau-bench, whose next turn is awaited; nothing says when one has ended


class AgentSessions:
    def __init__(self, settings: ServerSettings, index: ServerIndex):
        self._settings, self._index = settings, index
        self._untold: dict[str, list[str]] = {}  # by conversation: notices that no reply has carried yet
        self._agent_has_called = False
        # tau-bench does not name its simulations. These are their run ids, by a hash of the messages so far.
        self._simulations: dict[int, list[str]] = {}

    def is_from_other_program(self, request: HostRequest) -> bool:
        """Whether `request` is from a program that merely shares an agent's base URL.

        That is tau-bench's simulated user, or a program that the one agent ran.
        """
        if tau.USER_PROMPT.match(_system_prompt(request)):
            return True
        self._agent_has_called = self._agent_has_called or bool(request.context.agent)
        return self._settings.one_agent and self._agent_has_called and not request.context.agent

    def exchange_for(self, request: HostRequest, reply: ClientReply) -> Exchange:
        """The exchange that guards `request`. For a known agent, `reply` will carry its notices."""
        agent = request.context.agent
        if agent is None:
            self._continue_simulation(request)
            return Exchange(self._index, request)
        notices = [] if agent.is_side else self._untold.pop(request.context.conversation, [])
        reply.notice = Notice(
            request.api, [] if agent.subagent else notices
        )  # a model reads a subagent's reply
        return HarnessExchange(self._index, request, notices, agent.is_side, agent.awaits_tasks)

    def finish(self, call: GuardedCall, hung_up: bool) -> None:
        """Count a side request, or keep the notices that `call` did not deliver for the next reply."""
        request, notice = call.exchange.request, call.reply.notice
        if notice is None:
            self._await_next_turn(call.exchange)
            return
        if request.context.agent.is_side:
            if self._settings.on_side_call and (usage := usage_of((call.answer or {}).get("usage"))):
                self._settings.on_side_call(request.model, usage)
        elif notice.sentences or hung_up:  # after a hang-up, a check may yet add one
            self._untold[request.context.conversation] = notice.sentences

    def _continue_simulation(self, request: HostRequest) -> None:
        """Each turn is a run. Give it the id of the turn before, so that `holdout` treats them alike."""
        if not _is_simulation(request):
            return
        key = hash(tuple(keys_of(request.messages[:-1])))
        if run_ids := self._simulations.get(key):  # several, if trials of a task have been alike so far
            request.context.run_id = run_ids.pop(0)
            if not run_ids:
                del self._simulations[key]

    def _await_next_turn(self, exchange: Exchange) -> None:
        run, conversation = exchange.run, exchange.conversation
        if run and run.done and conversation and _is_simulation(exchange.request):
            key = hash((*conversation.state.keys, conversation.state.reply_key))
            self._simulations.setdefault(key, []).append(run.run_id)
            if len(self._simulations) > MAX_SIMULATIONS:
                del self._simulations[next(iter(self._simulations))]


def _is_simulation(request: HostRequest) -> bool:
    """Whether `request` is from tau-bench's agent, and does not name its conversation."""
    return request.context.conversation is None and bool(tau.AGENT_PROMPT.search(_system_prompt(request)))


def _system_prompt(request: HostRequest) -> str:
    first = [read_message(message) for message in request.messages[:1]]
    return str(first[0].text) if first and first[0].role == "system" else ""
