"""A/B tests of policies: `from guardrail.experiments import ab`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from guardrail.experiments.runner import ab

__all__ = ["ab"]


def __getattr__(name: str) -> Any:
    """Imported on demand: the statistics take a second to load, and `guardrail run` needs none."""
    if name != "ab":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from guardrail.experiments.runner import ab

    return ab
