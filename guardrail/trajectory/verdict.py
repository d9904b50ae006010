"""What was found about a piece of work: each check's result, and the verdict that follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter

Status = Literal["accepted", "rejected", "unchecked", "unchanged"]
CheckKind = Literal["tests", "linter", "judge", "review", "agent"]  # the last: it crashed or hung


class VerdictSignal(NamedTuple):
    """A signal that rules can test, and that takes a verifier to compute."""

    key: str  # the policy's key that sets up its verifiers
    against: bool  # the value that goes against the work
    meaning: str
    advice: str  # for the agent, after what was found


# The cheapest come first. Attempts are also ranked in this order.
VERDICT_SIGNALS = {
    "regression": VerdictSignal(
        key="check",
        against=True,
        meaning="under `check`, a test that passed at the start fails now, or a linter has a new finding",
        advice="Fix what broke them. If the task calls for this very change, update the tests or say why.",
    ),
    "added_test_fails": VerdictSignal(
        key="check",
        against=True,
        meaning="under `check`, a test that the work added or switched on fails",
        advice="Make them pass, or say why they should fail.",
    ),
    "check_passes": VerdictSignal(
        key="check",
        against=False,
        meaning="the policy's `check` exits 0 on the present files",
        advice="Fix what fails, or say why it is not part of the task.",
    ),
    "unsolved": VerdictSignal(
        key="check",
        against=True,
        meaning="`check` fails, and the failure is new or is one that the request is about",
        advice="Fix what fails, or say why it is not part of the task.",
    ),
    "rejected": VerdictSignal(
        key="judge",
        against=True,
        meaning="the policy's `judge` finds that the work does not do what was asked",
        advice="Put that right, or say why the judge is mistaken.",
    ),
    "review_passes": VerdictSignal(
        key="reviewer",
        against=False,
        meaning="no test with which the policy's `reviewer` proved a fault fails now",
        advice="The reviewer's tests will be run again as they are, so you need not add them.",
    ),
}
CHECK_SIGNALS = frozenset(name for name, signal in VERDICT_SIGNALS.items() if signal.key == "check")


def goes_against(signal: str, value: bool | None) -> bool:
    """Whether this value of a signal turns the work down. Recorded runs may name signals of other kinds."""
    return signal in VERDICT_SIGNALS and value == VERDICT_SIGNALS[signal].against


@dataclass(frozen=True, slots=True)
class Result:
    """What one verifier found."""

    name: str
    kind: CheckKind
    status: Status
    summary: str = ""  # whole sentences, for a person
    command: str | None = None
    reason: str | None = None  # for `unchecked`: why, and what to do
    seconds: float = 0.0
    passed: int | None = None  # None if the runner does not count its tests
    new_failures: tuple[str, ...] = ()
    old_failures: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()

    signals: Mapping[str, bool | None] = field(default_factory=dict)  # None is unknown
    findings: Mapping[str, str] = field(default_factory=dict)  # by signal: what the agent is told
    skipped: bool = False  # `auto` found no way to run it, so it is reported and does not count
    timed_out: bool = False
    # These two rank attempts. They use the tests as they were at the start, so editing those wins nothing.
    passes_start_tests: bool | None = None
    start_tests_passed: int = 0
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON, for reports

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "command": self.command,
            "status": self.status,
            "reason": self.reason,
            "seconds": round(self.seconds, 1),
            "passed": self.passed,
            "new_failures": list(self.new_failures),
            "old_failures": list(self.old_failures),
            "fixed": list(self.fixed),
        }


@dataclass(frozen=True, slots=True)
class Verdict:
    """All that the verifiers have said of one attempt."""

    signals: Mapping[str, bool | None] = field(default_factory=dict)  # those that were asked; None is unknown
    findings: Mapping[str, str] = field(default_factory=dict)  # by signal: why it turns the work down
    checks: tuple[Result, ...] = ()  # none where only the signals were recorded
    changed: bool = True  # false if the attempt has files, and changed none of them
    name: str = "."  # the attempt's

    @property
    def status(self) -> Status:
        if self.checks:
            rejected = any(check.status == "rejected" for check in self.checks)
            has_evidence = self._has_evidence()
        else:
            rejected = any(goes_against(name, value) for name, value in self.signals.items())
            has_evidence = any(value is not None for value in self.signals.values())
        if rejected:
            return "rejected"
        if not self.changed:
            return "unchanged"
        return "accepted" if has_evidence else "unchecked"

    def _has_evidence(self) -> bool:
        """The tests decide, or with no tests the judge. Any other check that counts must have run too."""
        counted = [check for check in self.checks if not check.skipped]
        kinds = {check.kind for check in counted}
        # A linter is enough only if the policy asked for no tests.
        linter_decides = "linter" in kinds and all(check.kind != "tests" for check in self.checks)
        if "tests" in kinds:
            counted = [check for check in counted if check.kind != "judge"]
        elif not ("judge" in kinds or linter_decides):
            return False
        return all(check.status != "unchecked" for check in counted)

    @property
    def known(self) -> bool:
        return self.status in ("accepted", "rejected")

    @property
    def accepted(self) -> bool:
        return self.status == "accepted"

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why the work was turned down: the failing tests, or the judge's words."""
        return tuple(dict.fromkeys(self.findings.values()))

    @property
    def summary(self) -> str:
        """What each check found, in sentences."""
        return self._sentences(with_commands=False)

    def describe(self) -> str:
        """The status, what ran and what it found, for a screen."""
        return f"{self.status.capitalize()}. {self._sentences(with_commands=True)}".strip()

    def _sentences(self, with_commands: bool) -> str:
        sentences = [] if self.changed else ["No file changed."]
        for check in self.checks:
            found = check.summary or check.reason
            if found and with_commands and check.command and not check.skipped:
                sentences.append(f"`{check.command}`: {found}")
            elif found:
                sentences.append(found)
        if not self.checks:
            sentences += self.reasons
        return " ".join(sentences)

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "status": self.status,
            "summary": self.summary,
            "checks": [check.as_json() for check in self.checks],
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Verdict":
        """The reverse of `dataclasses.asdict`, after a trip through JSON."""
        return _adapter().validate_python(stored)


@cache
def _adapter() -> TypeAdapter[Verdict]:
    return TypeAdapter(Verdict)
