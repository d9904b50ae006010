"""A HumanEval problem as files: one to complete, a visible check, and the hidden tests."""

import ast
from collections.abc import Mapping
from typing import Any

from guardrail.experiments.definition import CommandGrader
from guardrail.experiments.tasks.packed import PackedFile

VISIBLE_ASSERTIONS = 2
_PASSED = "All checks passed."
# Under another name than __main__, so that a solution's own demonstration does not run.
_HARNESS = """\
import sys

try:
    exec(compile(open("solution.py").read(), "solution.py", "exec"), _loaded := {{"__name__": "solution"}})
except SystemExit:
    sys.exit("solution.py exited while it was being loaded")
globals().update({{name: value for name, value in _loaded.items() if not name.startswith("__")}})

{test}

check(_loaded[{entry_point!r}])
print({passed!r})
"""


def parts(record: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of its Task."""
    prompt, entry_point, reference = record["prompt"], record["entry_point"], record.get("canonical_solution")
    visible, hidden = (
        PackedFile(text=_HARNESS.format(test=test.strip(), entry_point=entry_point, passed=_PASSED))
        for test in (_first_assertions(record["test"]), record["test"])
    )
    return {
        "instruction": f"Complete `{entry_point}` in solution.py:\n\n```python\n{prompt.strip()}\n```",
        "files": {"solution.py": PackedFile(text=prompt), "test_visible.py": visible},
        "hidden": {"test_hidden.py": hidden},
        "solution": {"solution.py": PackedFile(text=prompt + reference)}
        if isinstance(reference, str)
        else {},
        "test": CommandGrader(run="python3 -I test_hidden.py", expect=_PASSED),
        "check": "python3 test_visible.py",
        "file": "solution.py",
    }


def _first_assertions(test: str) -> str:
    """The test, with `check` cut off after the first statements that assert something."""
    module = ast.parse(test)
    check = next((n for n in module.body if isinstance(n, ast.FunctionDef) and n.name == "check"), None)
    if check is None:
        raise ValueError("it defines no check(candidate)")
    asserting = [index for index, statement in enumerate(check.body) if _asserts(statement)]
    if asserting:
        del check.body[asserting[:VISIBLE_ASSERTIONS][-1] + 1 :]
    return ast.unparse(module)


def _asserts(statement: ast.stmt) -> bool:
    return any(
        isinstance(n, ast.Assert) and not isinstance(n.test, ast.Constant) for n in ast.walk(statement)
    )
