"""The real type checkers and linters, as verifiers: only new findings count, and settings hide none."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from guardrail import Policy
from guardrail.attempts import Attempt, Context
from guardrail.util.log import RunLog
from guardrail.verdicts import linters
from guardrail.verdicts.detect import find_linters
from guardrail.verdicts.linter_tools import MYPY, Finding, declared_commands, tool_of, with_report
from guardrail.verdicts.linters import Linter
from guardrail.verdicts.projects import Files, find_members
from guardrail.workspace import RunFiles, open_workspace

NODE_TOOLS = Path(sys.prefix, "node/node_modules")
CARGO = '[package]\nname = "shop"\nversion = "0.1.0"\nedition = "2021"\n[lints.clippy]\nlen_zero = "deny"\n'
GO = 'package shop\n\nimport "fmt"\n\n'
# For each tool: its settings; a file, its head, an old finding and a new one; and settings that hide those.
CASES = {
    "mypy": (
        {"pyproject.toml": "[tool.mypy]\n"},
        ("shop.py", "", 'old: int = "a"\n', "new: str = 1\n"),
        {"mypy.ini": "[mypy]\nignore_errors = True\n"},
    ),
    "pyright": (
        {"pyrightconfig.json": "{}"},
        ("shop.py", "", 'old: int = "a"\n', "new: str = 1\n"),
        {"pyrightconfig.json": '{"typeCheckingMode": "off"}'},
    ),
    "ruff": (
        {"pyproject.toml": '[tool.ruff]\nfix = true\nlint.select = ["F"]\n'},
        ("shop.py", "", "import os\n", "import sys\n"),
        {"pyproject.toml": '[tool.ruff]\nexclude = ["shop.py"]\n'},
    ),
    "tsc": (
        {"package.json": "{}", "tsconfig.json": '{"compilerOptions": {"strict": true}}'},
        ("shop.ts", "", 'export const old: number = "a";\n', "export const fresh: string = null;\n"),
        {"tsconfig.json": '{"compilerOptions": {"strict": false}}'},
    ),
    "eslint": (
        {"package.json": "{}", "eslint.config.mjs": 'export default [{rules: {"no-undef": "error"}}];'},
        ("shop.js", "", "old();\n", "fresh();\n"),
        {"eslint.config.mjs": "export default [{}];"},
    ),
    "go vet": (
        {"go.mod": "module shop\n\ngo 1.19\n"},
        ("shop.go", GO, 'func Old() { fmt.Printf("%d", "a") }\n', 'func New() { fmt.Printf("%s", 1) }\n'),
        {},
    ),
    "clippy": (
        {"Cargo.toml": CARGO},
        (
            "src/lib.rs",
            "",
            "pub fn old(a: &[u8]) -> bool { a.len() == 0 }\n",
            "pub fn new() -> u8 { return 1; }\n",
        ),
        {"Cargo.toml": CARGO + 'needless_return = "allow"\n'},
    ),
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(text)


@pytest.fixture
def lint(tmp_path, monkeypatch):
    """Gives the linters' results for `edits` to a project that has `files`."""
    tools = [Path(sys.executable).parent, NODE_TOOLS / ".bin", os.environ["PATH"]]
    monkeypatch.setenv("PATH", ":".join(map(str, tools)))

    def results(files, edits, check="auto"):
        write(tmp_path, files)
        rules = [{"when": {"regression": True}, "do": "nudge"}]
        policy = Policy.load({"check": check, "rules": rules})
        workspace = open_workspace(tmp_path, "lint")
        try:
            run_files = RunFiles(tmp_path, workspace=workspace)
            start = Attempt(files=run_files, snapshot=workspace.snapshot())
            context = Context(policy, run_files, RunLog(), None)
            found = [Linter(context, *command) for command in find_linters(context, start)]
            for linter in found:  # as while the agent works, so that the work is read with its cache
                linter.at_start(start)
            write(tmp_path, edits)
            work = Attempt(files=run_files, snapshot=workspace.snapshot())
            return [linter(work, start) for linter in found]
        finally:
            workspace.close()

    return results


@pytest.mark.parametrize("name", CASES)
def test_a_new_finding_rejects_though_the_settings_silence_it_and_an_old_one_that_moved_does_not(lint, name):
    if not (shutil.which("cargo-clippy" if name == "clippy" else name.split()[0]) or os.environ.get("CI")):
        pytest.skip(f"needs {name}")
    settings, (path, head, old, new), silenced = CASES[name]
    (result,) = lint({**settings, path: head + old}, {**silenced, path: f"{head}{new}\n{old}"})
    line = head.count("\n") + 1
    assert (result.name, result.status) == (name, "rejected"), result.reason
    assert [each.split()[0] for each in result.new_failures] == [f"{path}:{line}:"]
    assert [each.split()[0] for each in result.old_failures] == [f"{path}:{line + 2}:"]
    assert result.new_failures[0] in result.findings["regression"]


@pytest.mark.parametrize(("other", "status"), [("", "unchecked"), ("const b: string = 1;", "rejected")])
def test_a_new_dependency_that_is_not_installed_is_no_finding(lint, other, status):
    if not (shutil.which("tsc") or os.environ.get("CI")):
        pytest.skip("needs tsc")
    edits = {"package.json": '{"dependencies": {"kit": "1"}}', "a.ts": 'export * from "kit";', "b.ts": other}
    (result,) = lint({**CASES["tsc"][0], "a.ts": ""}, edits)
    assert (result.status, result.skipped, len(result.new_failures)) == (status, False, int(bool(other)))


@pytest.mark.parametrize(
    ("code", "places"),
    [
        ("export const fresh: string = 1;\n", ["p/new/a.ts:1:"]),
        ("export const fresh = 1;\n", []),
        ('export const old: number = "a";\n', []),
        ('import { a } from "not-installed";\nexport const fresh: string = a;\n', []),
    ],
    ids=["wrong", "right", "moved", "not set up"],
)
def test_a_package_that_the_work_adds_is_read_too(lint, code, places):
    def member(name, text):
        return {f"p/{name}/package.json": "{}", f"p/{name}/tsconfig.json": "{}", f"p/{name}/a.ts": text}

    if not (shutil.which("tsc") or os.environ.get("CI")):
        pytest.skip("needs tsc")
    files = member("a", "") | member("b", 'export const old: number = "a";\n')
    results = lint(
        {"package.json": '{"workspaces": ["p/*"]}', **files}, {**member("new", code), "p/b/a.ts": ""}
    )
    assert [each.split()[0] for result in results for each in result.new_failures] == places


def test_old_findings_of_a_named_linter_do_not_fail_the_check(lint):
    check = {"lint": "ruff check --select F --output-format concise ."}
    (result,) = lint({"a.py": "import os\nimport re\n"}, {"a.py": "x = 1\nimport os\n"}, check)
    assert (result.name, result.status, result.signals["check_passes"]) == ("lint", "accepted", True)
    assert (len(result.old_failures), len(result.fixed)) == (1, 1)


@pytest.mark.parametrize("check", ["auto", {"lint": "ruff check ."}])
def test_a_linter_that_cannot_run_is_skipped_only_if_auto_chose_it(lint, check):
    (result,) = lint({"ruff.toml": "no-such-key = 1\n", "a.py": ""}, {"a.py": "import os\n"}, check)
    assert (result.status, result.skipped) == ("unchecked", check == "auto")
    assert "ruff" in result.reason


def test_a_declared_linter_that_is_not_installed_says_so(lint):
    (result,) = lint({"Makefile": "lint:\n\tabsent/mypy a.py", "a.py": ""}, {"a.py": "x = 1\n"})
    assert (result.skipped, result.reason) == (True, "mypy was skipped. It is not installed.")


def test_mypys_findings_are_read_however_its_settings_lay_them_out(lint):
    layout = ("pretty", "show_error_end", "show_absolute_path", "show_error_context", "hide_error_codes")
    files = {"mypy.ini": "[mypy]\n" + "".join(f"{name} = True\n" for name in layout), "a b.py": ""}
    (result,) = lint(files, {"a b.py": "def f() -> int:\n    return [1]\n"}, {"types": "mypy ."})
    found = 'a b.py:2: Incompatible return value type (got "list[int]", expected "int") [return-value]'
    assert result.new_failures == (found,)


def test_a_type_checker_that_stops_at_an_old_syntax_error_accepts_nothing(lint):
    files = {"a.py": "def broken(:\n", "b.py": ""}
    (result,) = lint(files, {"b.py": 'x: int = "a"\n'}, {"types": "mypy a.py b.py"})
    assert result.status == "unchecked"
    assert "a.py:1" in result.reason


@pytest.mark.parametrize(
    ("name", "files", "edit"),
    [
        ("mypy", {"a.py": "A = 100\n", "b.py": "from a import A\nB: int = A\n"}, {"a.py": "A = '1'\n"}),
        (
            "tsc",
            {"a.ts": "export let A = 100", "b.ts": "import {A} from './a'\nexport let B: number = A"},
            {"a.ts": "export let A = '1'"},
        ),
    ],
)
def test_the_cache_from_the_start_hides_no_finding_in_an_unchanged_file(lint, name, files, edit):
    (result,) = lint(CASES[name][0] | files, edit)
    assert [each[:2] for each in result.new_failures] == ["b."]


def test_a_setting_that_new_code_needs_is_no_silencing(lint):
    def settings(library):
        return json.dumps({"compilerOptions": {"lib": [library]}})

    files = {"package.json": '{"scripts": {"types": "tsc"}}', "tsconfig.json": settings("es2015"), "a.ts": ""}
    edits = {"tsconfig.json": settings("es2022"), "a.ts": "export const last = [1].at(-1);\n"}
    (result,) = lint(files, edits, {"types": "npm run types"})
    assert result.status == "accepted", result


@pytest.mark.parametrize("check", ["auto", "npm test"])
def test_a_linter_in_the_test_script_is_reported_once_and_only_for_new_findings(project, monkeypatch, check):
    monkeypatch.setenv("PATH", f"{NODE_TOOLS / '.bin'}:{os.environ['PATH']}")
    scripts = {"fix": "eslint --fix .", "lint": "eslint shop.js", "test": "npm run lint && node --test"}
    files = CASES["eslint"][0] | {"package.json": json.dumps({"scripts": scripts}), "shop.js": "old();\n"}
    work = project({**files, "a.test.js": "require('node:test')('works', () => {})"}, check)
    tests, lint = work.verdict({"shop.js": "old();\nfresh();\n"}).checks
    assert (tests.status, tests.summary) == ("accepted", "1 test passes.")
    assert (lint.command, lint.status, len(lint.new_failures)) == ("eslint shop.js", "rejected", 1)


def in_memory(texts):
    return Files(texts, lambda path: texts[path].encode())


@pytest.mark.parametrize(
    ("after", "new"),
    [
        ({"a.py": "one\ntwo\nthree\nx == None\nfour"}, []),
        ({"b.py": "one\nx == None"}, []),
        ({"a.py": "one\nrenamed == None\ntwo\nthree\nfour"}, []),
        ({"a.py": "one\nx == None\ntwo\nx == None"}, [4]),
        ({"a.py": "one\nx is None\ntwo\nthree\ny == None\nfour"}, [5]),
    ],
    ids=["line moved", "file renamed", "line edited", "line copied", "one fixed and one added"],
)
def test_each_old_finding_excuses_only_itself(after, new):
    def findings(texts):
        return [
            Finding(path, number, "E711", "Comparison to None")
            for path, text in texts.items()
            for number, line in enumerate(text.split("\n"), 1)
            if "== None" in line
        ]

    before = {"a.py": "one\nx == None\ntwo\nthree\nfour"}
    found, _, _ = linters.compare(findings(before), findings(after), in_memory(before), in_memory(after))
    assert [each.line for each in found] == new


@pytest.mark.parametrize(
    ("files", "commands"),
    [
        ({"a.py": "", "pyproject.toml": '[project]\ndescription = "mypy and ruff"'}, []),
        ({"Cargo.toml": "[package]", "package.json": "{}"}, []),
        ({"shop/__init__.py": "", "tests/__init__.py": "", "setup.cfg": "[mypy]"}, ["mypy shop"]),
        ({"src/a.py": "", "pyproject.toml": '[dependency-groups]\ndev = ["mypy>=1"]'}, ["mypy src"]),
        ({"pyproject.toml": '[dependency-groups]\ndev = ["basedpyright"]\n[tool.pyright]'}, ["basedpyright"]),
        ({"pyproject.toml": "[tool.basedpyright]"}, ["basedpyright"]),
        ({"a.py": "", "mypy.ini": "[mypy]\nfiles = a.py"}, ["mypy"]),
        ({"a.py": "", "Makefile": "lint:\n\truff format .\n\t@mypy --strict a.py"}, ["mypy --strict a.py"]),
        ({"a.py": "", ".pre-commit-config.yaml": "    - id: ruff-check"}, ["ruff check ."]),
        ({"a.py": "", ".pre-commit-config.yaml": "    - id: ruff-format"}, []),
        ({"a.py": "", "ruff.toml": "", "api/pyproject.toml": "[tool.ruff]"}, ["ruff check ."]),
        ({"package.json": '{"scripts": {"lint": "eslint src && tsc -p a"}}'}, ["tsc -p a", "eslint src"]),
        (
            {"Cargo.toml": "", ".github/workflows/ci.yml": "run: cargo clippy"},
            ["cargo clippy --workspace --all-targets"],
        ),
    ],
)
def test_auto_runs_only_what_the_project_declares(tmp_path, files, commands):
    project = in_memory(files)
    declared = declared_commands(project, find_members(project, tmp_path))
    assert [command for _, _, command in declared] == commands


@pytest.mark.parametrize(
    ("command", "changed"),
    [
        ("uv run --frozen mypy src", f"uv run --frozen mypy {MYPY.report_flags} src"),
        (".venv/bin/python -m mypy --pretty", f".venv/bin/python -m mypy {MYPY.report_flags}"),
        ("npx eslint --fix -f stylish .", "npx eslint --format json ."),
        ("cargo clippy -- -D warnings", "cargo clippy --message-format json -- -D warnings --cap-lints warn"),
        ("ruff check . && pytest", None),
        ("ruff format --check", None),
        ("pytest tests/mypy", None),
    ],
)
def test_a_command_is_a_linter_only_if_it_runs_nothing_else(command, changed):
    tool = tool_of(command)
    assert (tool and with_report(command, tool)) == changed
