from guardrail.attempts import Attempt, best, named_selectors


def patch(**files):
    return "".join(
        f"--- a/{name}\n+++ b/{name}\n@@ -0,0 +1,{len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines)
        for name, lines in files.items()
    )


def winner(*patches):
    attempts = [Attempt(index=i, recorded_patch=patch(**files)) for i, files in enumerate(patches)]
    return best(attempts, Attempt(), None, named_selectors(["agreement"])).winner.index


def test_attempts_agree_on_a_fix_whatever_their_comments_scripts_and_tests():
    script = {"reproduce.py": ["import app", "app.run()", "print(1)"], "tests/test_app.py": ["assert app"]}
    wrong = [{"app.py": [line], **script} for line in ("x = 0", "x = 2")]
    assert winner(*wrong, {"app.py": ["# Start at one.", "x = 1"]}, {"app.py": ["    x = 1"]}) == 2


def test_a_task_of_prose_is_judged_on_its_prose():
    assert winner({"app.py": ["x = 1"]}, {"README.md": ["a", "b"]}, {"README.md": ["a", "c"]}) == 1


def test_a_directive_is_no_comment():
    assert (
        winner({"a.c": ["int x;"]}, {"a.c": ["#include <a>", "int y;"]}, {"a.c": ["#include <a>", "int z;"]})
        == 1
    )
