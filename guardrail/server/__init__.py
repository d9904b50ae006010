"""`guardrail serve`: a proxy that guards any agent that calls OpenAI's or Anthropic's API through it."""

from guardrail.server.app import Server
from guardrail.server.settings import ServerSettings

__all__ = ["Server", "ServerSettings"]
