"""`guardrail launch`: runs an agent's own program under the guard, with a server for that process alone."""

from guardrail.launch.agents import recognise
from guardrail.launch.agents.base import AgentCommand, BaseUrls
from guardrail.launch.session import Launch

__all__ = ["AgentCommand", "BaseUrls", "Launch", "recognise"]
