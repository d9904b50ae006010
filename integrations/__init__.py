"""One adapter for each host. A host is imported only when its adapter is."""

from .results import run_of

__all__ = ["run_of"]
