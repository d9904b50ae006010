"""The server's conversations."""

from dataclasses import replace
from operator import attrgetter

from guardrail.integrations.common.config import HostConfig
from guardrail.integrations.overlay.conversations import ConversationIndex, OverlayOptions
from guardrail.server.settings import ServerSettings


class ServerIndex(ConversationIndex):  # type: ignore[misc]
    def __init__(self, settings: ServerSettings):
        options = OverlayOptions(workspace=settings.workspace, journal=settings.journal)
        for name in ("conversation", "run_id", "task_id", "tags"):
            options[name] = attrgetter(name)
        super().__init__(settings.guard, "the server", options)
        self.config: HostConfig = replace(self.config, on_run=settings.on_run)
