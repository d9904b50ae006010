"""`guardrail serve`: a proxy that guards any agent that calls OpenAI's or Anthropic's API through it.

The proxy is imported on first use, since `guardrail view` needs only the listener and the rules of access.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from guardrail.server.app import Server
    from guardrail.server.settings import ServerSettings

__all__ = ["Server", "ServerSettings"]
_MODULES = {"Server": "app", "ServerSettings": "settings"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
