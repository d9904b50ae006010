"""What can be counted in a run so far. Each step updates the counts in constant time."""

from guardrail.monitor.activity import Activity
from guardrail.monitor.late_verdicts import LateVerdicts
from guardrail.monitor.progress import Progress
from guardrail.monitor.talk import Talk
from guardrail.trajectory.step import Step

# For each feature: its meaning, and how it reads as a reason for a risk.
_CATALOG = {
    "length": ("steps on the surviving transcript", "{:.0f} steps so far"),
    "handed_in": ("1 if the step's own content hands in the work", ""),
    "hedging": ('hedges ("maybe", "might", "another approach") per step', "{:.1f} hedges a step"),
    "recent_hedging": ("the same, over about the last four steps", "{:.1f} hedges a step lately"),
    "hypotheses": ('guesses at the cause ("I think", "the issue is") per step', "{:.1f} guesses a step"),
    "confidence": ('assurances ("confirmed", "as expected") per step', "{:.1f} assurances a step"),
    "searches": ("calls that searched", "{:.0f} searches"),
    "search_share": ("share of calls that searched, damped at first", "{:.0%} of calls are searches"),
    "long_outputs": ("results of 2,400 characters or more", "{:.0f} long outputs to take in"),
    "reread_rate": ("share of reads that showed nothing new", "{:.0%} of reads showed nothing new"),
    "errors": ("calls that failed", "{:.0f} failed calls"),
    "error_rate": ("share of calls that failed", "{:.0%} of calls failed"),
    "errors_in_a_row": ("failed calls in a row, beyond the second", "call after call fails"),
    "repeated_calls": ("calls made before with the same result", "{:.0f} repeated calls"),
    "repeat_rate": ("share of calls made before with the same result", "{:.0%} of calls were repeats"),
    "repeats_in_a_row": ("such calls in a row, beyond the second", "it repeats calls, with the same results"),
    "arc": ("how well calls keep the order explore, modify, verify; 0 to 1", "{:.0%} of calls are in order"),
    "steps_before_edit": ("steps spent before the first edit", "{:.0f} steps without an edit at the start"),
    "edits": ("calls that edited files", "{:.0f} edits"),
    "edit_dispersion": ("files edited per edit", "{:.1f} files an edit"),
    "rewrites": (
        "edits to the most edited source file, beyond the third",
        "one file is edited over and over",
    ),
    "branches_written": ("`if`, `else` and loops in edits to source", "{:.0f} branches in its edits"),
    "guards_written": (
        "`try`, `except`, `hasattr` and their like in edits to source",
        "{:.0f} defensive checks in its edits",
    ),
    "test_runs": ("calls that ran tests", "{:.0f} test runs"),
    "test_timing": (
        "mean position of test runs, from 0 (the start) to 1 (now)",
        "tests ran {:.0%} of the way in",
    ),
    "tested": ("1 if tests have run since the latest edit to source", ""),
    "check_failed": ("1 if the latest test or program that ran failed", ""),
    "futile_edits": (
        "times in a row that the same failure outlived an edit, beyond the first",
        "the same failure comes back after edit upon edit",
    ),
}
_FLAGS = {  # in words at 0, and at 1
    "handed_in": ("the work is not handed in yet", "the work is handed in"),
    "tested": ("no test has tried its latest change", "its latest change was tested"),
    "check_failed": ("the latest check passed", "the latest check failed"),
}
FEATURES: dict[str, str] = {name: meaning for name, (meaning, _) in _CATALOG.items()}
CLASSIC = ("hedging", "hypotheses", "test_timing", "arc", "edit_dispersion", "reread_rate")
ALIKE = {  # features that make one reason between them
    "recent_hedging": "hedging",
    "search_share": "searches",
    "errors_in_a_row": "errors",
    "repeats_in_a_row": "repeated_calls",
    "guards_written": "branches_written",
}


def in_words(name: str, value: float, low: bool) -> str:
    """The feature as a reason: because it is unusually high, or else `low`."""
    if name in _FLAGS:
        return _FLAGS[name][bool(value)]
    meaning, reason = _CATALOG[name]
    if not low:
        return reason.format(value)
    return f"only {reason.format(value)}" if reason.startswith("{") else f"few {meaning}"


class Features:
    """The features of one run."""

    def __init__(self) -> None:
        self._length, self._verdicts = 0, LateVerdicts()
        self._talk, self._activity, self._progress = Talk(), Activity(), Progress()

    @property
    def new_terms(self) -> set[str]:
        """The words and pairs that the latest step was the first to use."""
        return self._talk.new_terms

    def observe(self, step: Step) -> dict[str, float]:
        self._length = length = self._length + 1
        step = self._verdicts.resolve(step)
        return {
            "length": length,
            "handed_in": float(step.final),
            **self._talk.observe(step, length),
            **self._activity.observe(step),
            **self._progress.observe(step, length),
        }
