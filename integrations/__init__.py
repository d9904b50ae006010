"""One adapter for each host. A host is imported only when its adapter is.

`common` is shared by all adapters, `overlay` by those that cannot change the host's list of messages, and
`graphs` by LangChain and LangGraph.
"""

from .common.results import run_of

__all__ = ["run_of"]
