"""Take keys, and whatever the user's `redact` takes, out of text that leaves a run."""

import os
import re
from collections.abc import Callable
from typing import Any

Redact = Callable[[str], str]

HIDDEN = "[redacted]"
_KEY = re.compile(
    r"(?:(?<![A-Za-z0-9])|(?<=\\n))(?:(?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|xai-|pypi-)"
    r"[\w-]{16,}|(?:hf|gsk|npm)_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|Bearer [\w.~+/-]{20,})"
)
_SECRET_NAME = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)$")
_SHORTEST_SECRET = 12  # a shorter value, such as "none" or "test", is also an ordinary word
_STRUCTURE = frozenset({"role", "type", "id", "name", "tool_call_id", "call_id", "tool_use_id", "status"})


class Redactor:
    def __init__(self, redact: Redact | None = None):
        self._redact = redact

    def text(self, text: str) -> str:
        return str(self.json(text))

    def json(self, value: Any) -> Any:
        """A copy with every text cleaned. `redact` is spared the fields that give a message its shape."""
        names = filter(_SECRET_NAME.search, os.environ)
        secrets = [secret for name in names if len(secret := os.environ[name]) >= _SHORTEST_SECRET]
        return self._cleaned(value, secrets, _STRUCTURE)

    def _cleaned(self, value: Any, secrets: list[str], spared: frozenset[str], key: object = None) -> Any:
        if isinstance(value, str):
            value = self._redact(value) if self._redact and key not in spared else value
            for secret in secrets:
                value = value.replace(secret, HIDDEN)
            return _KEY.sub(HIDDEN, value)
        spared = frozenset() if key in ("input", "arguments") else spared  # a tool's own fields
        if isinstance(value, dict):
            return {name: self._cleaned(part, secrets, spared, name) for name, part in value.items()}
        if isinstance(value, list | tuple):
            return [self._cleaned(part, secrets, spared) for part in value]
        return value
