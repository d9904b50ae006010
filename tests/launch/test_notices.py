"""The sentences that a person reads about a run."""

from guardrail.attempts import Result, Verdict
from guardrail.sessions.notices import describe, describe_verdict
from guardrail.trajectory.recorded import Intervention


def test_what_a_rollback_did_to_git_is_one_sentence():
    details = {"files": ["a.py"], "git": ["the branch fix is put aside", "HEAD is on main"]}
    made = Intervention(step=2, action="rollback", rule="back", reason="it loops", details=details)
    assert describe(made).endswith("restored: a.py. Git: the branch fix is put aside; HEAD is on main.")


def test_a_skipped_linter_is_not_listed_as_a_command_that_ran():
    tests = Result("tests", "tests", "accepted", "2 tests pass.", "pytest")
    mypy = Result("mypy", "tests", "unchecked", command="mypy .", reason="mypy was skipped.", skipped=True)
    assert describe_verdict(Verdict(checks=(tests, mypy))).endswith(
        "`pytest`: 2 tests pass. mypy was skipped."
    )
