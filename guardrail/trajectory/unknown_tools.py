"""Notice runs whose calls are mostly of unknown kind, since their symptoms and risk mean little."""

import json
import re
from collections.abc import Iterable, Mapping

from guardrail.trajectory.acts import guess_kind, is_known
from guardrail.trajectory.content import get
from guardrail.trajectory.dialects import arguments_of, parse_message
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.step import Call, Kind
from guardrail.util.text import count

FEWEST_CALLS = 3  # before which a live run is not judged, unless it ends
MOST_SHOWN = 20


class UnknownTools:
    """Counts the calls of one run."""

    def __init__(self) -> None:
        self.calls = self.unknown = 0
        self.kinds: dict[str, Kind] = {}  # a guess for each unknown tool

    @property
    def mostly_unknown(self) -> bool:
        return self.unknown * 2 > self.calls

    def add_calls(self, calls: Iterable[Call], tools: Mapping[str, Kind]) -> None:
        """Count `calls`. `tools` gives the kinds of a user's own tools."""
        for call in calls:
            if not call.hosted:
                self._add(call.name, call.arguments, tools)

    @classmethod
    def of(cls, run: RecordedRun, tools: Mapping[str, Kind]) -> "UnknownTools":
        """Count the calls of a recorded `run`. `tools` gives the kinds of a user's own tools."""
        counts, tools = cls(), run.tools_with(tools)
        for message in run.messages:
            if get(message, "role") in ("assistant", None):
                for request in parse_message(message).requests:
                    counts._add(request.name or "", arguments_of(request), tools)
        return counts

    def _add(self, name: str, arguments: Mapping[str, object], tools: Mapping[str, Kind]) -> None:
        self.calls += 1
        if not is_known(name, arguments, tools):
            self.unknown += 1
            self.kinds.setdefault(name, guess_kind(name, arguments))


def warning(kinds: Mapping[str, Kind], runs: int | None = None) -> str:
    """The warning about the unknown tools in `kinds`: of a live run, or of so many recorded `runs`."""
    where = "this run" if runs is None else count(runs, "run")
    lines = [f"  {_yaml_key(name)}: {kind}" for name, kind in list(kinds.items())[:MOST_SHOWN]]
    if len(kinds) > MOST_SHOWN:
        lines.append(f"  # and {len(kinds) - MOST_SHOWN} more")
    return (
        f"most calls in {where} are to tools of unknown kind, so edits and tests may go unseen and the risk"
        " is unreliable. Add these lines to the policy, and correct the guessed kinds (read, search, edit,"
        " test, run, setup or other). A tool with a kind no longer blocks a rollback, so list any that "
        "cannot be undone under `irreversible`.\ntools:\n" + "\n".join(lines)
    )


def _yaml_key(name: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_][\w.-]{0,200}", name)
    is_keyword = name.lower() in ("yes", "no", "on", "off", "true", "false", "null")
    return name if is_plain and not is_keyword else json.dumps(name[:200])
