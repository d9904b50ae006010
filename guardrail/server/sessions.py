"""What the server keeps between the requests of known agents."""

from guardrail.integrations.overlay.apis import HostRequest
from guardrail.integrations.overlay.exchange import Exchange
from guardrail.integrations.overlay.harness import HarnessExchange
from guardrail.server.call import GuardedCall
from guardrail.server.conversations import ServerIndex
from guardrail.server.notice import Notice
from guardrail.server.reply import ClientReply
from guardrail.server.settings import ServerSettings
from guardrail.trajectory.dialects import usage_of


class AgentSessions:
    def __init__(self, settings: ServerSettings, index: ServerIndex):
        self._settings, self._index = settings, index
        self._untold: dict[str, list[str]] = {}  # by conversation: notices that no reply has carried yet
        self._agent_has_called = False

    def is_from_other_program(self, request: HostRequest) -> bool:
        """Whether `request` is from a program that the one agent ran, and that inherited its base URL."""
        self._agent_has_called = self._agent_has_called or bool(request.context.agent)
        return self._settings.one_agent and self._agent_has_called and not request.context.agent

    def exchange_for(self, request: HostRequest, reply: ClientReply) -> Exchange:
        """The exchange that guards `request`. For a known agent, `reply` will carry its notices."""
        agent = request.context.agent
        if agent is None:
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
            return
        if request.context.agent.is_side:
            if self._settings.on_side_call and (usage := usage_of((call.answer or {}).get("usage"))):
                self._settings.on_side_call(request.model, usage)
        elif notice.sentences or hung_up:  # after a hang-up, a check may yet add one
            self._untold[request.context.conversation] = notice.sentences
