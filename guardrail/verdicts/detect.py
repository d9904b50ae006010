"""`check: auto`: find the command that runs a project's own tests."""

import re
import shlex
import sys
from pathlib import PurePosixPath

from guardrail.workspace import Remote, Where, run_command

_PYTHON_PROJECT = {"pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "tox.ini", "conftest.py"}
_FIND_PYTHON_TESTS = r"""find . -maxdepth 5 \
\( -name '.?*' -o -name node_modules -o -name site-packages \) -prune \
-o \( -name 'test_*.py' -o -name '*_test.py' -o -name tests.py \) -print 2>/dev/null | head -n 200"""
_HAS_PYTEST = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('pytest'))"


def detect_check(where: Where | None) -> str | None:
    """The test command of the project in the folder `where`, if it has one. No test is run."""
    names = set(_shell(where, "ls -A").splitlines())
    if names & _PYTHON_PROJECT and (command := _python_command(where, names)):
        return command
    if "Cargo.toml" in names:
        return "cargo test --no-fail-fast"
    if "go.mod" in names:
        return "go test -v ./..."
    if re.search(r'"test"\s*:\s*"(?!echo )', _shell(where, "cat package.json")):
        return "CI=true npm test"  # without CI, some runners wait for files to change
    if "pom.xml" in names:
        return f"{'./mvnw' if 'mvnw' in names else 'mvn'} -B test"
    if "gradlew" in names:
        return "./gradlew cleanTest test --continue"
    if command := _python_command(where, names):
        return command
    if re.search(r"(?m)^test\s*:(?!=)", _shell(where, "cat Makefile")):
        return "make test"
    return None


def _python_command(where: Where | None, names: set[str]) -> str | None:
    tests = sorted(_shell(where, _FIND_PYTHON_TESTS).splitlines(), key=len)
    pythons = _shell(where, "ls -d .venv/bin/python venv/bin/python 2>/dev/null; :").split()
    if not pythons:  # the project has no environment of its own
        pythons = [name for name in ("python", "python3") if _shell(where, f"command -v {name}")]
        if not isinstance(where, Remote):
            pythons.append(shlex.quote(sys.executable))
    if not (tests and pythons):
        return None
    uses_pytest = _shell(where, "ls conftest.py || grep -ls pytest *.toml *.ini *.cfg | grep .")
    if "manage.py" in names and not uses_pytest:
        return f"{pythons[0]} manage.py test --noinput"
    if _shell(where, "ls tests/runtests.py"):
        return f"PYTHONPATH=. {pythons[0]} tests/runtests.py"
    for python in pythons:
        if _shell(where, f"{python} -c {shlex.quote(_HAS_PYTEST)} && echo found"):
            return f"{python} -m pytest -q"
    if not _shell(where, f"grep -ls TestCase {shlex.join(tests[:20])}"):
        return None  # unittest would find no test, and pass
    folder = PurePosixPath(tests[0]).parent
    if folder.name and not _shell(where, f"ls {shlex.quote(str(folder / '__init__.py'))}"):
        return f"{pythons[0]} -m unittest discover -s {shlex.quote(str(folder))}"
    return f"{pythons[0]} -m unittest"


def _shell(where: Where | None, command: str) -> str:
    """The command's output, or nothing if it fails."""
    ran = run_command(where, command, timeout=30)
    return ran.output if ran.code == 0 else ""
