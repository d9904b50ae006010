"""Notice runs whose calls are mostly of unknown kind, since their symptoms and risk mean little."""

import glob
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from guardrail.trajectory.acts.calls import KNOWN, guess_kind, is_known, tool_key
from guardrail.trajectory.messages import Message, arguments_of, blocks_of, get, parse_message
from guardrail.trajectory.step import Kind, Step

FEWEST_CALLS = 3  # before which a live run is not judged, unless it ends
MOST_SHOWN = 30
ADVICE = (
    "most calls are to tools of unknown kind, so edits and tests may go unseen and the risk is unreliable."
    " Add these lines to the policy. If a tool changes nothing, or only files of the workspace, move it from"
    " `irreversible` to `tools`, with its kind (read, search, edit, test, run, setup or other)."
)


class UnknownTools:
    """Counts the calls of one run.

    Args:
        tools: The kinds of a user's own tools.
        steps: The run's steps so far.
        irreversible: Patterns of tools that cannot be undone. Those count as declared too.
    """

    def __init__(
        self, tools: Mapping[str, Kind], steps: Iterable[Step] = (), irreversible: Sequence[str] = ()
    ):
        self.kinds: dict[str, Kind] = {}  # a guess for each unknown tool
        self._tools = tools
        self._irreversible = irreversible
        self._calls = 0
        self._unknown = 0
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        for call in step.calls:
            if not call.hosted:
                self._add(call.name, call.arguments)

    def add_messages(self, messages: Iterable[Message]) -> None:
        """Count the calls in `messages`, which is much cheaper than cutting them into steps."""
        for message in messages:
            if get(message, "role") not in ("assistant", None):
                continue
            calls = get(message, "tool_calls")
            if calls and not blocks_of(get(message, "content")) and all(map(_names_known_tool, calls)):
                self._calls += len(calls)  # the usual reply, which need not be parsed
                continue
            for request in parse_message(message).requests:
                if tool_key(request.name or "") in KNOWN:  # its arguments need not be decoded
                    self._calls += 1
                else:
                    self._add(request.name or "", arguments_of(request))

    def worth_a_warning(self, ended: bool) -> bool:
        """Whether most calls are unknown. Until the run has `ended`, the first few prove nothing."""
        return self._unknown * 2 > self._calls and (ended or self._calls >= FEWEST_CALLS)

    def as_yaml(self) -> str:
        return suggestion(self.kinds, self._irreversible)

    def _add(self, name: str, arguments: Mapping[str, object]) -> None:
        self._calls += 1
        if is_known(name, arguments, self._tools) or any(fnmatchcase(name, p) for p in self._irreversible):
            return
        self._unknown += 1
        if "test" in tool_key(name).replace("latest", ""):
            self.kinds.setdefault(name, "test")
        elif "command" in arguments or "cmd" in arguments:
            self.kinds.setdefault(name, "run")
        else:
            self.kinds.setdefault(name, guess_kind(name))


def _names_known_tool(call: object) -> bool:
    return tool_key(get(get(call, "function"), "name") or "") in KNOWN


def suggestion(kinds: Mapping[str, Kind], irreversible: Sequence[str] = ()) -> str:
    """Lines of a policy that declare the tools in `kinds`, and keep those that are already `irreversible`.

    A tool with a kind no longer blocks a rollback, and its name does not prove it harmless: `check_out` may
    pay. So each is listed as irreversible, and one that seems to change something is given no kind.
    """
    names = list(kinds)[:MOST_SHOWN]
    tools = [f"{_yaml_key(name)}: {kinds[name]}" for name in names if kinds[name] not in ("edit", "other")]
    barriers = map(_yaml_key, dict.fromkeys([*irreversible, *map(glob.escape, names)]))
    lines = f"irreversible: [{', '.join(barriers)}]"
    if tools:
        lines = f"tools: {{{', '.join(tools)}}}\n{lines}"
    return lines


def _yaml_key(name: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_][\w.-]{0,200}", name)
    is_keyword = name.lower() in ("yes", "no", "on", "off", "true", "false", "null")
    if is_plain and not is_keyword:
        return name
    return json.dumps(name[:200])
