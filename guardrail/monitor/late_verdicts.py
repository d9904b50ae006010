"""Tests that run in the background, or into a file, and whose verdict a later call reads."""

from dataclasses import replace

from guardrail.trajectory.acts.paths import is_code_path
from guardrail.trajectory.acts.results import logged_verdict
from guardrail.trajectory.step import Call, Step


class LateVerdicts:
    """A runner's summary in a file counts only while tests are awaited. Otherwise it may be an old log."""

    def __init__(self) -> None:
        self._awaited = False

    def resolve(self, step: Step) -> Step:
        """The same step, in which a call that reads the awaited verdict counts as the test run."""
        if not (self._awaited or any(call.awaits_verdict for call in step.calls)):
            return step
        return replace(step, calls=tuple(map(self._resolve, step.calls)))

    def _resolve(self, call: Call) -> Call:
        if call.awaits_verdict or call.ran_tests:
            self._awaited = call.awaits_verdict
        elif (
            self._awaited
            and _may_show_log(call)
            and (passed := logged_verdict(call.result or "")) is not None
        ):
            self._awaited = False
            return replace(call, ran_tests=True, failed=not passed, waits=False)
        return call


def _may_show_log(call: Call) -> bool:
    is_source = any(is_code_path(path) or path.endswith((".md", ".rst")) for path in call.files)
    return call.kind in ("read", "search", "other") and not is_source
