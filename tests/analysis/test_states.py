import pytest
from made_runs import journal, made

from guardrail import Guard
from guardrail.analysis import analyze
from guardrail.analysis.states import course


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("0ab", "0ab", "identical"),
        ("0ac", "0bc", "absorbed"),
        ("0ab", "0ac", "sustained"),
        ("0a", "0ab", "sustained"),
        ("0acd", "0bce", "reconverged"),
        ("0acd", "0c", "reconverged"),
    ],
)
def test_the_course_of_a_pair(one, other, expected):
    assert course(tuple(one), tuple(other)) == course(tuple(other), tuple(one)) == expected


@pytest.mark.parametrize("policy", [{}, {"journal_text": False}], ids=["with text", "numbers only"])
def test_journals_show_runs_meeting_and_parting_again(tmp_path, policy):
    for name, contents, success in [
        ("a", "xM", True),
        ("b", "yM", True),
        ("c", "zMq", False),
        ("d", "w", False),
    ]:
        folder = journal(Guard(policy), tmp_path, name, contents, success)
    found = analyze(folder)
    assert found.tasks[0].states.pairs == {
        ("absorbed", "benign"): 1,
        ("reconverged", "fatal"): 2,
        ("sustained", "fatal"): 2,
        ("sustained", "both_failed"): 1,
    }
    (attractor,) = found.tasks[0].states.attractors
    assert (attractor.runs, attractor.passed, attractor.failed, attractor.final_states) == (3, 2, 1, 2)
    assert found.consistency.final_states == 3


def test_a_final_patch_gives_a_final_state_and_only_verdicts_say_what_it_means():
    def patch(line, at):
        return f"--- a/a.py\n+++ b/a.py\n@@ -{at} +{at} @@\n-old\n+{line}\n"

    ends = [(patch("x", 1), True), (patch("x", 9), False), (patch("y", 1), None), (None, True)]
    found = analyze([made(["ls"], success, str(i), patch=diff) for i, (diff, success) in enumerate(ends)])
    assert found.tasks[0].states.pairs == {("same_end", "fatal"): 1, ("different_end", "unlabelled"): 2}
    assert any("the same change got different labels" in sentence for sentence in found.findings)
