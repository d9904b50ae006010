"""A call as text: to show it, and to tell whether two calls ask the same."""

from functools import lru_cache
from typing import Any

from guardrail.trajectory.acts.act import names
from guardrail.trajectory.step import Call

_ENDS, _WIDTH, _DEPTH = 10_000, 50, 4
_INCIDENTAL = names(
    "description explanation thought thoughts reasoning scratch_pad justification security_risk summary"
    " timeout timeout_ms yield_time_ms max_output_tokens task_progress"
    " request_id requestId trace_id call_id idempotency_key nonce"
)


def show(call: Call) -> str:
    """The command, or else the tool with its arguments."""
    if call.command:
        return call.command[:_ENDS]
    return f"{call.name} {_flat(call.arguments, _DEPTH)}" if call.arguments else call.name


def gist(call: Call) -> int:
    """Equal for calls that differ only in comments, explanations, time limits or the order of arguments."""
    if call.command:
        folder = call.arguments.get("workdir") or call.arguments.get("cwd")
        return _command_gist(_flat(call.command, 0), _flat(folder, 0))
    asked = {key: value for key, value in call.arguments.items() if key not in _INCIDENTAL} or call.arguments
    return hash((call.name, frozenset((key, _flat(value, _DEPTH)) for key, value in asked.items())))


@lru_cache(maxsize=16)  # several features and symptoms ask about one call
def _command_gist(command: str, folder: str) -> int:
    lines = command.strip().split("\n")
    if "# " in command:
        lines = [line for line in lines if not line.lstrip().startswith("# ")]
    return hash((folder, *map(str.rstrip, lines)))


def _flat(value: Any, depth: int) -> str:
    """Text of a bounded size, for a value of any size."""
    if isinstance(value, str):
        return value if len(value) <= 2 * _ENDS else f"{value[:_ENDS]}[{len(value)}]{value[-_ENDS:]}"
    if isinstance(value, dict):
        pairs = zip(value.items(), range(_WIDTH if depth else 0), strict=False)
        return ", ".join(f"{key}={_flat(part, depth - 1)}" for (key, part), _ in pairs)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_flat(part, depth - 1) for part in value[: _WIDTH if depth else 0])}]"
    return str(value)
