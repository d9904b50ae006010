"""What kind of act a tool call is, which files it touches, and how it went."""

from guardrail.trajectory.acts.act import output_of
from guardrail.trajectory.acts.calls import asks_person, blocks_rollback, call_key, changes_of, describe, show
from guardrail.trajectory.acts.paths import is_test_path
from guardrail.trajectory.step import Change

__all__ = [
    "Change",
    "asks_person",
    "blocks_rollback",
    "call_key",
    "changes_of",
    "describe",
    "is_test_path",
    "output_of",
    "show",
]
