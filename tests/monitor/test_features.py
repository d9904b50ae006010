import pytest
from made_up_runs import FAILS, PASSES, edit, transcript

from guardrail.monitor.features import FEATURES, Features, terms
from guardrail.trajectory.split import to_steps

READ = ("", "cat src/a.py", "x = 1")
PASS = ("", "pytest", PASSES)


def fail(timing=1, failing=1):
    return ("", "pytest", FAILS.format(timing).replace("1 failed", f"{failing} failed"))


def after(*steps):
    tracker = Features()
    return [tracker.observe(step) for step in to_steps(transcript(*steps))][-1]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("Maybe it might. Let me try.", "ls", ""), READ], {"hedging": 1.5, "recent_hedging": 0.5625}),
        (["I think the issue is here. Confirmed!"], {"hypotheses": 2, "confidence": 1, "handed_in": 1}),
        ([READ, edit(2), PASS], {"arc": 1, "test_timing": 1, "tested": 1, "steps_before_edit": 1}),
        ([PASS, edit(2), READ, READ], {"arc": 0, "test_timing": 0.25, "tested": 0, "reread_rate": 0.5}),
        ([READ, edit(2), ("", "cat src/a.py", "x = 2")], {"reread_rate": 0}),
        ([edit(1), edit(2), edit(3, file="src/b.py"), edit(4)], {"edit_dispersion": 0.5, "rewrites": 0}),
        ([edit(n) for n in range(5)], {"rewrites": 2, "edits": 5}),
        ([edit(n, file="reproduce.py") for n in range(5)], {"rewrites": 0, "edits": 5}),
        ([edit("1 if hasattr(a) else 2")], {"branches_written": 2, "guards_written": 1}),
        ([("", "grep -rn x src", "a" * 3000)], {"searches": 1, "search_share": 0.25, "long_outputs": 1}),
        ([fail(n) for n in range(4)], {"errors_in_a_row": 2, "repeats_in_a_row": 1, "futile_edits": 0}),
        ([fail(), fail(), PASS, READ], {"errors": 2, "error_rate": 0.5, "repeat_rate": 0.25}),
        (
            [fail(), edit(1), fail(2), edit(2), fail(3), edit(3), fail(4)],
            {"futile_edits": 2, "check_failed": 1},
        ),
        ([fail(), edit(1), fail(), edit(2), fail(), edit(3), PASS], {"futile_edits": 0, "check_failed": 0}),
        ([step for n in (4, 3, 2, 1) for step in (edit(n), fail(failing=n))], {"futile_edits": 0}),
        ([step for n in (2, 3, 2, 4) for step in (edit(n), fail(failing=n))], {"futile_edits": 2}),
        ([("", "sleep 30; tail -1 build.log", "compiling")] * 8, {"repeated_calls": 0}),
    ],
)
def test_features_count_what_they_say(steps, expected):
    features = after(*steps)
    assert list(features.keys() ^ FEATURES.keys()) == []
    assert {name: features[name] for name in expected} == expected


def test_terms_hold_no_path_number_or_code():
    assert terms("Let’s see `run_all()` in src/a.py, line 12.") == {"lets", "see", "lets see", "in", "line"}


def test_only_the_ends_of_a_huge_thought_are_read():
    assert terms("first " + "so " * 10**6 + "middle " + "so " * 10**6 + "last") >= {"first", "last"}
    assert "middle" not in terms("so " * 1000 + "middle " + "so " * 1000)
