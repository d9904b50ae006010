"""The guard's own log."""

import sys
from typing import Any


def logger() -> Any:
    import structlog  # slow to import, and most steps log nothing

    if structlog.is_configured():
        return structlog.get_logger("guardrail")
    return structlog.wrap_logger(structlog.PrintLogger(sys.stderr))  # standard output is the agent's
