"""What `check: auto` runs, in which environment, and which files belong to a check."""

import base64
import hashlib
import json
import shutil
import subprocess
import sys

import pytest
from structlog.testing import capture_logs

from guardrail.attempts import Attempt
from guardrail.verdicts.detect import AUTO, Project, describe_steps, plan
from guardrail.verdicts.projects import Files, find_members, unmet_requirements
from guardrail.verdicts.protected import CheckFiles
from guardrail.verdicts.static import dropped_packages

TEST = {"tests/test_a.py": "def test_a(): pass\n"}
NODE_TEST = "require('node:test').it('works', () => { if (!require('{}').A) throw Error('no A') })\n"
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="node is not installed")


def package(**fields):
    return json.dumps(fields)


def in_memory(files):
    return Files(files, lambda path: files[path].encode())


def steps_of(files, folder):
    project = in_memory(files)
    steps = plan(AUTO, project, find_members(project, folder), folder)
    return [(step.folder, step.command, step.role) for step in steps]


def detect_check(folder):
    files = Files.of_folder(folder)
    return describe_steps(plan(AUTO, files, find_members(files, folder), folder))


def environment(path, *packages):
    (path / "bin").mkdir(parents=True)
    (path / "bin/python").symlink_to(sys.executable)
    (path / "pyvenv.cfg").write_text("")
    for name in ("pip", *packages):
        (path / "lib/python3/site-packages" / name).mkdir(parents=True)
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME", "VIRTUAL_ENV", "MAMBA_ROOT_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "shop").mkdir()
    return tmp_path / "shop"


@pytest.mark.parametrize(
    ("files", "commands"),
    [
        ({"pytest.ini": "", **TEST}, ["-m pytest -q"]),
        ({"tests/test_a.py": "TestCase"}, ["-m unittest discover -s tests"]),
        ({"manage.py": "", "shop/tests.py": ""}, ["manage.py test --noinput"]),
        ({"manage.py": "", "shop/tests.py": "", "conftest.py": ""}, ["manage.py test --noinput"]),
        ({"manage.py": "", "shop/tests.py": "", "pytest.ini": "python_files = tests.py"}, ["-m pytest -q"]),
        (
            {"Makefile": "CODE = src\ntest:\n\tpytest --cov --doctest-modules $(CODE)\n", **TEST},
            ["pytest --doctest-modules src"],
        ),
        (
            {"pyproject.toml": "[tool.pdm.scripts]\ntest = 'pytest -m fast {args}'", **TEST},
            ["pytest -m fast"],
        ),
        ({"pyproject.toml": "description = 'pytest'", "manage.py": "", **TEST}, ["manage.py test --noinput"]),
        ({"pyproject.toml": "not toml [", "package.json": "[1", **TEST}, ["-m pytest -q"]),
        ({"go.mod": "", "a_test.go": "", "v2/go.mod": "", "v2/a_test.go": ""}, ["go test ./..."] * 2),
        (
            {"Cargo.toml": "[workspace]\nmembers = ['a/*']", "a/b/Cargo.toml": ""},
            ["--workspace --no-fail-fast"],
        ),
        ({"setup.py": "", "test.py": "TestCase"}, ["-m unittest"]),
        ({"setup.py": "", "tests.py": "def test_a(): pass"}, ["-m pytest -q tests.py"]),
        ({"setup.py": "", "test.py": "print('hello')"}, []),
        ({"Makefile": 'test:\n\t@echo "-> Tests"\n\t.venv/bin/pytest tests\n', **TEST}, ["-m pytest tests"]),
        ({"Makefile": "test: all\n"}, ["make test"]),
        ({"Makefile": "check test:: all\n"}, ["make test"]),
        ({"Makefile": "test := all\n"}, []),
        (
            {"Makefile": "test:\n\tgo generate\n\tgo test\n", "go.mod": "", "a_test.go": ""},
            ["generate", "./..."],
        ),
        ({"package.json": package(scripts={"test": "jest"}), **TEST}, ["pytest -q", "jest"]),
        ({"package.json": package(), "a.test.ts": "import 'bun:test'"}, ["bun test"]),
        ({"package.json": package(config={"test": "jest"}), "node_modules/a/package.json": "{}"}, []),
        ({"package.json": package(scripts={"test": 'echo "Error: no test specified" && exit 1'})}, []),
        ({"package.json": package(scripts={"test": "eslint ."})}, []),
        ({"examples/a/package.json": package(scripts={"test": "jest"}), "go.mod": ""}, []),
    ],
)
def test_auto_finds_the_projects_tests(folder, files, commands):
    environment(folder / ".venv")
    found = [command for _, command, _ in steps_of(files, folder)]
    assert len(found) == len(commands)
    assert all(map(str.endswith, found, commands)), found


def test_a_script_is_taken_apart_so_that_a_linter_stops_no_test(folder):
    scripts = {
        "pretest": "npm run lint",
        "lint": "my-style-tool .",
        "test": "tsc && pnpm run unit && node -e '1 && 2'",
        "unit": "npx tape 'test/*.js' | tap-spec",
        "posttest": "npm audit",
    }
    assert [step[1:] for step in steps_of({"package.json": package(scripts=scripts)}, folder)] == [
        ("my-style-tool .", "linter"),
        ("tsc", "build"),
        ("tape 'test/*.js'", "tests"),
        ("node -e '1 && 2'", "tests"),
    ]


@pytest.mark.parametrize("name", ["typecheck", "check:type:ts", "check-types-js", "type:check"])
def test_a_script_that_checks_types_is_no_build_for_the_tests_to_wait_for(folder, name):
    scripts = {"test": f"jest && npm run {name}", name: "tsc -p tsconfig.ts.json"}
    steps = steps_of({"package.json": package(scripts=scripts)}, folder)
    assert [step[1:] for step in steps] == [("jest", "tests"), ("tsc -p tsconfig.ts.json", "linter")]


@pytest.mark.parametrize(
    ("marker", "command"),
    [
        ("pnpm-lock.yaml", "pnpm test"),
        ("yarn.lock", "yarn test"),
        ("bun.lock", "bun run test"),
        ("a", "npm test"),
    ],
)
def test_the_command_is_shown_as_its_developers_type_it(folder, marker, command):
    (folder / "package.json").write_text(package(scripts={"test": "jest"}))
    (folder / marker).write_text("")
    assert detect_check(folder) == command


def key_of(path):
    return base64.urlsafe_b64encode(hashlib.sha256(str(path).encode()).digest()).decode()[:8]


@pytest.mark.parametrize(
    ("place", "files"),
    [
        ("shop/.venv", {}),
        ("shop/tools/any name", {}),
        ("shop/.tox/py312", {}),
        ("shop-venv", {}),
        ("home/.virtualenvs/shop", {}),
        ("home/.cache/pypoetry/virtualenvs/shop-{key}-py3.12", {}),
        ("store/shop-{key}-py3.12", {"poetry.toml": "virtualenvs.path = '../store'"}),
        ("home/.local/share/hatch/env/virtual/shop/{key}/hatch-test.py3.12", {}),
        ("home/.local/share/virtualenvs/shop-{pipenv}", {}),
        ("far/away", {".pdm-python": "../far/away/bin/python"}),
        ("home/.conda/envs/science", {"environment.yml": "name: science"}),
    ],
)
def test_the_projects_own_environment_is_found(folder, place, files):
    environment(folder / "docs-env")
    environment(folder.parent / "home/.cache/pypoetry/virtualenvs/shop-AAAAAAAA-py3.12", "pytest")
    own = environment(
        folder.parent / place.format(key=key_of(folder), pipenv=key_of(folder / "Pipfile")), "pytest"
    )
    for name, text in files.items():
        (folder / name).write_text(text)
    (member,) = find_members(in_memory(TEST), folder)
    assert folder / member.environment == own


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_member_that_is_checked_alone_has_the_environment_above_that_installs_it(folder, is_installed):
    top = environment(folder / ".venv", "pytest")
    member_folder = folder / "packages/cart"
    member_folder.mkdir(parents=True)
    if is_installed:
        (packages,) = top.glob("lib/*/site-packages")
        (packages / "cart.pth").write_text(f"{member_folder}/src\n")
    (member,) = find_members(in_memory(TEST), member_folder)
    assert member.environment == (str(top) if is_installed else None)


@pytest.mark.parametrize(
    ("wanted", "is_met"),
    [
        ("Web.Kit[fast]==5.1.0  # pinned", True),
        ("web-kit==5.2", False),
        ("web-kit==4.2.1 \\", False),
        ("web-kit>=4", True),
        ("web-kit >= 5.10, <6", False),
        ("web-kit==4.2; python_version < '3'", True),
        ("absent==1", True),
        ("^5.0.3", True),
        ("^4.0.0", False),
        ("~5.0.0", False),
        ("5.1.1", False),
        ("^4.0.0 || ^5.0.0", True),
        ("workspace:*", True),
    ],
)
def test_a_changed_requirement_is_compared_with_what_is_installed(folder, wanted, is_met):
    environment(folder / ".venv", "web_kit-5.1.dist-info")
    (folder / "node_modules/@web/kit").mkdir(parents=True)
    (folder / "node_modules/@web/kit/package.json").write_text(package(version="5.1.0"))
    files = in_memory({"p/a/package.json": package(dependencies={"@web/kit": wanted})})
    if "=" in wanted:
        files = in_memory({"requirements.txt": wanted, **TEST})
    (member,) = find_members(files, folder)
    assert any(unmet_requirements(member, in_memory({}), files, folder)) != is_met
    assert not any(unmet_requirements(member, files, files, folder))


PY = {"requirements.txt": "Web.Kit>=5\n", "app.py": "from wk.cart import A\n"}
JS = {
    "p/a/package.json": package(dependencies={"@web/kit": "5"}),
    "p/a/a.ts": "import A from '@web/kit/cart'",
}
NO_PY = {"requirements.txt": ""}
NO_JS = {"p/a/package.json": "{}"}


@pytest.mark.parametrize(
    ("files", "edits", "is_lost"),
    [
        (PY, NO_PY, True),
        (PY, {**NO_PY, "app.py": "try:\n    import wk\nexcept ImportError:\n    pass"}, False),
        (PY, {**NO_PY, "app.py": "", "test_app.py": "import wk"}, False),
        (PY, {**NO_PY, "wk.py": ""}, False),
        (PY, {"requirements.txt": "frame"}, False),
        (PY, {"requirements.txt": "plugin"}, True),
        (PY, {**NO_PY, "requirements/base.in": "web-kit"}, False),
        (PY, {**NO_PY, "pyproject.toml": "[project.optional-dependencies]\nweb = ['web-kit[a]']"}, False),
        (PY, {**NO_PY, "pyproject.toml": "[tool.poetry.group.a.dependencies]\nweb-kit = '5'"}, False),
        (PY, {**NO_PY, "setup.py": "setup(install_requires=['a[b]',\n'web-kit'])"}, False),
        (PY, {**NO_PY, "setup.cfg": "[options]\ninstall_requires =\n  a\n  web-kit"}, False),
        (PY, {**NO_PY, "Pipfile": "[packages]\nweb-kit = '*'"}, False),
        ({**PY, **NO_PY, "setup.py": "extras_require={'a': ['web-kit']}"}, {"setup.py": ""}, False),
        (JS, NO_JS, True),
        (JS, {**NO_JS, "p/b/package.json": JS["p/a/package.json"]}, True),
        (JS, {**NO_JS, "package.json": JS["p/a/package.json"]}, False),
        (JS, {"p/a/package.json": package(peerDependencies={"@web/kit": "5"})}, False),
        (JS, {**NO_JS, "p/a/a.ts": "try {\n  require('@web/kit')\n} catch {}"}, False),
    ],
)
def test_a_dropped_package_matters_if_the_code_needs_it_and_nothing_brings_it(folder, files, edits, is_lost):
    infos = ("web_kit-5.dist-info", "frame-1.dist-info", "plugin-1.dist-info")
    packages = environment(folder / ".venv", *infos) / "lib/python3/site-packages"
    (packages / infos[0] / "RECORD").write_text("wk/__init__.py,,\n")
    (packages / infos[1] / "METADATA").write_text("Requires-Dist: Web-Kit>=5\n")
    (packages / infos[2] / "METADATA").write_text("Requires-Dist: Web-Kit; extra == 'web'\n")
    states = (in_memory(files), in_memory(files | edits))
    old, new = (Project(Attempt(), each, find_members(each, folder), [], True) for each in states)
    assert any(any(dropped_packages(member, old, new, folder)) for member in new.members) == is_lost


def test_the_guards_own_python_is_never_picked(folder, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    (folder / "test_a.py").write_text("def test_a(): pass\n")
    assert sys.prefix not in detect_check(folder)


def test_an_environment_outside_the_project_runs_the_projects_own_files(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "work-venv"], check=True)
    (packages,) = tmp_path.glob("work-venv/lib/*/site-packages")
    (packages / "needed.py").write_text("")
    (packages / "shop.py").write_text("A = 1\n")  # an old copy, as tox installs
    test = "import needed, shop, unittest\nclass T(unittest.TestCase):\n    def test(self): assert shop.A\n"
    work = project({"src/shop/__init__.py": "A = 1\n", "tests/test_shop.py": test}, "auto")
    result = work.after({"src/shop/__init__.py": "A = 0\n"})
    assert result.command == f"{tmp_path}/work-venv/bin/python -m unittest discover -s tests"
    assert result.new_failures == ("test_shop.T.test",)


@needs_node
def test_every_member_of_a_workspace_is_built_and_tested(project):
    node_test = {"test": "node --test"}
    files = {
        ".gitignore": "dist\n",
        "package.json": package(scripts={"test": "pnpm -r test"}),
        "pnpm-workspace.yaml": "packages: ['p/*']\n",
        "p/a/package.json": package(scripts={"test": "exit 1 && karma"}),
        "p/a/index.js": "",
        "p/lib/package.json": package(name="lib", main="dist/a.js", scripts={"build": "cp a.js dist"}),
        "p/lib/a.js": "exports.A = 1\n",
        "p/lib/dist/a.js": "exports.A = 1\n",
        "p/shop/package.json": package(scripts=node_test, dependencies={"lib": "workspace:*"}),
        "p/shop/a.test.js": NODE_TEST.replace("{}", "../lib"),
        "p/shop/index.js": "",
    }
    work = project(files, "auto")
    assert work.after({"p/shop/index.js": "\n"}).status == "accepted"
    assert work.after({"p/a/index.js": "\n"}).status == "unchecked"
    assert work.after({"p/lib/a.js": "exports.A = 0\n"}).new_failures == ("p/shop/a.test.js > works",)


@pytest.mark.skipif(not shutil.which("tsc"), reason="tsc is not installed")
@pytest.mark.parametrize("build", [{"compile": "tsc"}, {}], ids=["by a script", "from the top"])
def test_typescript_is_compiled_before_tests_that_run_its_output(project, build):
    settings = package(compilerOptions={"rootDir": "src", "outDir": "lib", "module": "commonjs"})
    test = "import { A } from './a'\nif (!A) throw Error('no A')\n"
    files = {
        ".gitignore": "lib\n",
        "package.json": package(workspaces=["p/*"], scripts={"test": "npm run --ws test"}),
        "p/shop/package.json": package(scripts={**build, "test": "node lib/check.js"}),
        "p/shop/tsconfig.json": settings,
        "p/shop/src/a.ts": "export const A: number = 1\n",
        "p/shop/src/check.ts": test,
        "p/shop/lib/check.js": "// built earlier\n",
    }
    result = project(files, "auto").after({"p/shop/src/a.ts": "export const A: number = 0\n"})
    assert result.new_failures == ("`cd p/shop && node lib/check.js`",)


@pytest.mark.skipif(not shutil.which("tsc"), reason="tsc is not installed")
@pytest.mark.parametrize("cause", ["code", "settings"])
def test_an_error_of_a_build_by_tsc_is_told_once(project, cause):
    files = {
        "package.json": package(scripts={"test": "tsc && node --test"}),
        "tsconfig.json": package(compilerOptions={"strict": False}),
        "a.ts": "export const A: number = null\n",
        "b.test.js": "",
    }
    edit = {"a.ts": "export const A: number = 'a'\n"}
    if cause == "settings":
        edit = {"tsconfig.json": package(compilerOptions={"strict": True})}
    assert project(files, "auto").verdict(edit).findings["regression"].count("TS2322") == 1


@needs_node
def test_package_json_may_change_but_hides_no_test(project):
    scripts = {"test": "false --lint && node --test"}
    files = {"package.json": package(scripts=scripts), "app.js": "exports.A = 1\n"}
    work = project({**files, "app.test.js": NODE_TEST.replace("{}", "./app")}, "auto")
    needed = package(scripts=scripts, imports={"#a": "./a.js"})
    result = work.after(
        {"package.json": needed, "a.js": "exports.A = 1\n", "app.js": "exports.A = require('#a').A"}
    )
    assert (result.status, result.signals["check_passes"]) == ("accepted", True)
    hiding = {"package.json": package(scripts={"test": "node -e 0"}), "app.js": "exports.A = 0\n"}
    assert work.after(hiding).new_failures == ("app.test.js > works",)
    failing = {"package.json": package(scripts={"test": "node --test && false"}), "app.js": files["app.js"]}
    assert work.after(failing).findings["added_test_fails"].endswith("- `false`: it exits with 1")


@needs_node
def test_a_linter_whose_findings_cannot_be_read_runs_beside_the_tests_and_counts_as_one(project):
    lint = "touch linting; until test -e testing; do sleep 0.05; done; ! grep -q TODO app.js\n"
    test = "touch testing; until test -e linting; do sleep 0.05; done\n"
    scripts = {"lint": "sh style.sh", "test": "npm run lint && sh run.sh"}
    files = {"package.json": package(scripts=scripts), "style.sh": lint, "run.sh": test, "app.js": ""}
    assert project(files, "auto").after({"app.js": "// TODO\n"}).new_failures == ("`sh style.sh`",)


@needs_node
def test_code_in_a_language_or_member_without_tests_is_unchecked(project):
    files = {
        "shop/package.json": package(scripts={"test": "node --test"}, dependencies={"@a/prices": "*"}),
        "shop/a.test.js": NODE_TEST.replace("{}", "./app"),
        "shop/app.js": "exports.A = 1\n",
        "lib/package.json": package(name="@a/prices"),
        "admin/package.json": package(name="admin"),
    }
    work = project(files, "auto").begin()
    result = work.after({"admin/page.js": "", "server.py": ""})
    assert result.reason == 'No tests were found for "admin/page.js". Add some, or set `check:`.'
    assert work.after({"lib/round.js": ""}).status == "accepted"


def test_auto_without_tests_says_how_to_give_a_command(project):
    with capture_logs() as logs:
        work = project({"app.py": ""}, "auto")
        work.tests.begin(work.start)
    assert ["Set `check:`" in log["why"] for log in logs] == [True]
    assert work.after({"app.py": "A = 1\n"}).skipped


def test_test_files_are_those_that_the_runner_collects_and_what_lies_among_them():
    code = [
        "django/test/utils.py",
        "app/test_utils.py",
        "spec/parser.js",
        "internal/spec/a.go",
        "app/a_spec.py",
    ]
    tests = [
        "app/test/check_a.py",
        "app/test/utils.py",
        "spec/parser.test.js",
        "internal/spec/a_test.go",
        "tests/a.json",
    ]
    check = CheckFiles("pytest", (), in_memory(dict.fromkeys([*code, *tests], "")), ["app/test/check_a.py"])
    assert list(filter(check.is_test_code, [*code, *tests])) == tests


@pytest.mark.parametrize(
    ("command", "protected", "judged"),
    [
        (".venv/bin/pytest", "src/conftest.py", "src/app.py"),
        ("make all && ./app", "Makefile", "app"),
        ("python app.py && python tools/run_checks.py", "tools/run_checks.py", "app.py"),
        ("python -m tools.verify", "tools/verify.py", "verify_email.py"),
        ("diff out.txt golden/out.txt", "golden/out.txt", "out.txt"),
    ],
)
def test_what_makes_up_a_check_is_told_from_what_it_judges(command, protected, judged):
    check = CheckFiles(command, ["golden"], in_memory({}), ())
    assert [check.is_part(path, in_memory({})) for path in (protected, judged)] == [True, False]


@pytest.mark.parametrize(
    ("test", "commands"), [("import a from 'shop'", ["tsup", "jest"]), ("describe('shop', run)", ["jest"])]
)
def test_a_package_is_built_first_only_if_its_tests_import_what_is_built(folder, test, commands):
    manifest = package(name="shop", main="dist/a.js", scripts={"build": "tsup", "test": "jest"})
    assert [step[1] for step in steps_of({"package.json": manifest, "a.test.js": test}, folder)] == commands
