"""Notices that a policy's file has changed."""

from pathlib import Path

from guardrail.errors import GuardrailError, InputError
from guardrail.guard import Guard
from guardrail.rules.policy import presets
from guardrail.util.log import logger


class PolicyWatcher:
    """Holds the `guard` for `policy`, a preset's name or a file, with `classifier` in place of its own."""

    def __init__(self, policy: str, classifier: str | None = None):
        self._policy, self._classifier = policy, classifier
        self._path = presets().get(policy, Path(policy))
        self._seen = self._version()
        self.guard = Guard(policy, classifier=classifier)

    def changed(self) -> Guard | None:
        """A new guard if the file has changed and is valid. Otherwise None, and the old one stays."""
        version = self._version()
        if version == self._seen:
            return None
        self._seen = version
        try:
            if not self._path.stat().st_size:  # as it is for a moment while an editor saves it
                raise InputError("the file is empty", self._path)
            self.guard = Guard(self._policy, classifier=self._classifier)
        except (GuardrailError, OSError) as error:
            logger().error("guardrail.policy_not_reloaded", error=str(error))
            return None
        return self.guard

    def _version(self) -> tuple[int, ...] | None:
        try:
            found = self._path.stat()
        except OSError:
            return None
        return found.st_mtime_ns, found.st_size, found.st_ino
