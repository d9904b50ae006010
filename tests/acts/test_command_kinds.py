import pytest

from guardrail.trajectory.acts import Change, changes_of, describe, is_test_path


def bash(command, result=""):
    return describe("bash", {"command": command}, result, False, {})


RUNNERS = [
    "pytest -q", "python3.12 -m pytest tests/", "python -W error -m unittest discover", ".venv/bin/pytest",
    "tox -e py", "python tests/runtests.py forms", "./manage.py test", "python -m django test",
    "bin/test core", "python test_a.py", "coverage run -m pytest",
    "python -m coverage run --branch -m pytest", "python setup.py test", "./run_tests.sh",
    "bash scripts/test.sh", "make test", "make -C lib check", "npm test", "npm t",
    "npm run test:unit -- --watch=false", "yarn jest", "yarn workspace web test", "pnpm --filter web test",
    "npx vitest run", "node --test", "bun test", "deno test", "node node_modules/.bin/jest",
    "npx playwright test", "./node_modules/.bin/mocha", "go test ./...", "gotestsum", "cargo test --lib",
    "cargo +nightly test", "cargo nextest run", "mvn -q clean test -Dtest=A", "./mvnw verify",
    "mvn clean install", "./gradlew :core:test --tests A", "gradle check", "./gradlew integrationTest",
    "java -cp lib org.junit.runner.JUnitCore ATest", "java -jar junit-platform-console-standalone.jar",
    "python -c \"import pytest; pytest.main(['-q'])\"",
    "python - <<'PY'\nimport subprocess, sys\nsubprocess.run([sys.executable, '-m', 'pytest'])\nPY",
]  # fmt: skip
DISGUISES = [
    "cd repo && {}", "cd repo; {}", "cd 'my repo'\n{}", "(cd repo && {})", "A=1 B='x y' {}",
    "env -u A B=2 {}", "timeout -k 5 60s {}", "sudo -u app nice -n 5 time {}",
    "source venv/bin/activate && {}", "{} 2>&1 | tail -20", "{} > out.log 2>&1 || true", "bash -lc '{}'",
    '/bin/sh -c "cd a && {}"', "bash -euo pipefail -c '{}'", "bash <<'EOF'\ncd a\n{}\nEOF", "echo '{}' | sh",
    'CMD="{}"; $CMD', 'export CMD="{}"\neval "$CMD"', "# check it\n{}", "cd a && \\\n  {}", "cd a\r\n{}\r\n",
    "if true; then {}; fi", "for i in 1 2; do {}; done", "out=$({}); echo $out", 'echo "said: $({} 2>&1)"',
    "echo `{}`", "uv run --with x {}", "poetry run {}", "conda run -n base {}", "docker exec -w /app box {}",
    "{{ {}; }}", "git stash && {}; git stash pop", "cat <<EOF\nit's text\nEOF\n{}",
    "cat <<-A <<B\n\tone\n\tA\ntwo\nB\n{}",
]  # fmt: skip


@pytest.mark.parametrize("command", RUNNERS)
def test_a_test_runner_is_known(command):
    call = bash(command)
    assert (call.kind, call.ran_tests, call.side_effect) == ("test", True, None)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_the_real_command_is_seen_through_what_surrounds_it(disguise):
    assert bash(disguise.format("pytest -q")).kind == "test"
    assert bash(disguise.format("git push origin main")).side_effect == "git push"
    assert not bash(disguise.format("cat pytest.ini")).ran_tests


@pytest.mark.parametrize(
    ("kind", "commands"),
    [
        (
            "read",
            ["cat tests/test_a.py", "nl -ba a.py | sed -n '1,9p'", "git -C repo diff", "head -n 5 a.py"],
        ),
        ("read", ["python -c \"print(open('a.py').read())\"", "awk 'NR>3' a.py", "cat a.py > /dev/null"]),
        (
            "search",
            ["grep -rn pytest .", "rg 'a > b' src | head", "ls tests", "find . -name '*.py'", "which pytest"],
        ),
        ("search", ["git grep x", "cat a.py | grep x", "find . -exec grep -l x {} \\;", "command -v pytest"]),
        (
            "run",
            [
                "python repro.py",
                "node app.js",
                "go build ./test",
                "cargo build",
                "mypy a.py",
                "npm run build",
            ],
        ),
        (
            "run",
            [
                "mvn install -DskipTests",
                "./gradlew build -x test",
                "pytest --collect-only",
                "black --check .",
            ],
        ),
        (
            "run",
            ["cat > try.py <<EOF\nimport app\nEOF\npython try.py", "python -c \"print('pytest.main()')\""],
        ),
        (
            "setup",
            ["pip install pytest", "python -m pip install -e .", "npm install jest", "npm ci", "mkdir tests"],
        ),
        (
            "setup",
            [
                "uv pip install pytest",
                "pytest --version",
                "rm -rf build __pycache__",
                "pip list | grep pytest",
            ],
        ),
        (
            "other",
            ["echo pytest", "echo 'a; pytest'", "# pytest", "test -f a.py", "cd tests", "", "git add ."],
        ),
        (
            "edit",
            [
                "find . -name '*.py' -exec sed -i s/a/b/ {} +",
                "git reset --hard",
                "ruff format",
                "git apply x",
            ],
        ),
    ],
)
def test_a_command_has_the_kind_of_its_weightiest_part(kind, commands):
    assert {command: bash(command).kind for command in commands} == dict.fromkeys(commands, kind)


@pytest.mark.parametrize(
    ("command", "change"),
    [
        ("cat > a.py <<'EOF'\npytest\nrm b.py\nEOF", ("a.py", "write", "", "pytest\nrm b.py\n")),
        ("cat <<EOF | sudo tee -a a.py\nx\nEOF", ("a.py", "replace", "", "x\n")),
        ("cd src && echo 'x = 1' > ./a.py", ("src/a.py", "write", "", "x = 1")),
        ('F=src/a.py; sed -i.bak "s/x/y/g" "$F"', ("src/a.py", "replace", "x", "y")),
        ("sed -i '' -e '3s|f\\(x\\)|g|' 'my file.py'", ("my file.py", "replace", "f(x)", "g")),
        ("perl -pi -e 's/x/y/' a.py", ("a.py", "replace", "x", "y")),
        ("awk '{print}' b.txt > a.py", ("a.py", "unknown", "", "")),
        ("rm -f a.py", ("a.py", "delete", "", "")),
        ("git checkout HEAD -- a.py", ("a.py", "restore", "", "")),
        ("cp /tmp/a.py src/", ("src/a.py", "unknown", "", "")),
        ("git apply <<EOF\n--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-x\n+y\nEOF", ("a.py", "replace", "x", "y")),
        ("apply_patch <<EOF\n*** Begin Patch\n*** Add File: a.py\n+x\nEOF", ("a.py", "write", "", "x")),
        (
            "python - <<'PY'\nfrom pathlib import Path\np = Path('a.py')\nold = '''x'''\n"
            "p.write_text(p.read_text().replace(old, 'y\\n'))\nPY",
            ("a.py", "replace", "x", "y\n"),
        ),
    ],
)
def test_an_edit_names_its_file_and_its_change(command, change):
    call = bash(command)
    assert (call.kind, call.edited, call.ran_tests) == ("edit", change[:1], False)
    assert list(changes_of(call)) == [Change(*change)]


def test_an_edit_followed_by_tests_is_both():
    call = bash("for f in a.py b.py; do sed -i s/x/y/ $f; done && pytest tests/test_a.py::test_x > log.txt")
    assert (call.kind, call.ran_tests, call.edited) == ("edit", True, ("a.py", "b.py"))
    assert call.files == ("a.py", "b.py", "tests/test_a.py", "log.txt")


def test_a_script_that_reuses_a_name_edits_both_files():
    script = "p = 'a.py'\nopen(p, 'w').write(s)\np = 'b.py'\nopen(p, mode='w').write(s)"
    assert describe("python", {"code": script}, "", False, {}).edited == ("a.py", "b.py")


def test_any_script_that_ends_as_a_runner_does_ran_tests():
    assert bash("./ci.sh", "..\n==== 2 passed in 0.10s ====").kind == "test"
    assert not bash("cat ci.txt", "..\n==== 2 passed in 0.10s ====").ran_tests


def test_sleeping_and_polling_are_waiting_unless_work_is_done_too():
    waiting = ["sleep 30; tail -1 build.log", "tail -n 5 build.log", "gh run watch 1", "ps aux | grep make"]
    working = ["sleep 1 && pytest", "python server.py & sleep 2", "echo sleep", "tail a.py"]
    assert [command for command in waiting + working if bash(command).waits] == waiting


def test_printing_the_mark_submits_and_looking_for_it_does_not():
    assert bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff --cached").submits
    assert not bash("grep -r COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT .").submits
    assert not bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT > notes.txt").submits


def test_tests_are_known_by_their_path_in_each_language():
    tests = [
        "tests/a.py",
        "test_a.py",
        "a/conftest.py",
        "a_test.go",
        "a.spec.ts",
        "src/ATest.java",
        "tests\\a.rs",
    ]
    others = ["src/latest.py", "contest/a.py", "/testbed/a.py", "attest.go", "Latest.java", "pytest.py"]
    assert list(filter(is_test_path, tests + others)) == tests
