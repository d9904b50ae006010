"""Notice runs whose calls are mostly of unknown kind, since their symptoms and risk mean little."""

import json
import re
from collections.abc import Iterable, Mapping

from guardrail.trajectory.acts import guess_kind, is_known
from guardrail.trajectory.content import get
from guardrail.trajectory.dialects import Message, arguments_of, parse_message
from guardrail.trajectory.step import Kind, Step

FEWEST_CALLS = 3  # before which a live run is not judged, unless it ends
MOST_SHOWN = 30
ADVICE = (
    "most calls are to tools of unknown kind, so edits and tests may go unseen and the risk is unreliable."
    " Add these tools to the policy, and correct the guessed kinds (read, search, edit, test, run, setup or"
    " other). A tool with a kind no longer blocks a rollback, so list any that cannot be undone under"
    " `irreversible`."
)


class UnknownTools:
    """Counts the calls of one run, from its `steps` so far. `tools` gives the kinds of a user's own tools."""

    def __init__(self, tools: Mapping[str, Kind], steps: Iterable[Step] = ()):
        self.kinds: dict[str, Kind] = {}  # a guess for each unknown tool
        self._tools, self._calls, self._unknown = tools, 0, 0
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        for call in step.calls:
            if not call.hosted:
                self._add(call.name, call.arguments)

    def add_messages(self, messages: Iterable[Message]) -> None:
        """Count the calls in `messages`, which is much cheaper than cutting them into steps."""
        for message in messages:
            if get(message, "role") in ("assistant", None):
                for request in parse_message(message).requests:
                    self._add(request.name or "", arguments_of(request))

    def worth_a_warning(self, ended: bool) -> bool:
        """Whether most calls are unknown. Until the run has `ended`, the first few prove nothing."""
        return self._unknown * 2 > self._calls and (ended or self._calls >= FEWEST_CALLS)

    def as_yaml(self) -> str:
        return f"tools: {{{', '.join(entries(self.kinds))}}}"

    def _add(self, name: str, arguments: Mapping[str, object]) -> None:
        self._calls += 1
        if not is_known(name, arguments, self._tools):
            self._unknown += 1
            self.kinds.setdefault(name, guess_kind(name, arguments))


def entries(kinds: Mapping[str, Kind]) -> list[str]:
    """The first tools in `kinds`, each as an entry of a policy's `tools`."""
    return [f"{_yaml_key(name)}: {kind}" for name, kind in list(kinds.items())[:MOST_SHOWN]]


def _yaml_key(name: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_][\w.-]{0,200}", name)
    is_keyword = name.lower() in ("yes", "no", "on", "off", "true", "false", "null")
    return name if is_plain and not is_keyword else json.dumps(name[:200])
