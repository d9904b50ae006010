import os
import random
import signal
import subprocess
import sys
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import needs
import psutil
import pytest
from workspace.folders import git, in_child, kept, put, repository, scramble, stamps, through_shell, whole

from guardrail.workspace import CannotCheck, Sandbox, copies, prune

KINDS = ["overlay", "namespaces", "landlock", "plain", "remote"]
COMMIT = "git -c user.name=test -c user.email=test@example.invalid commit -q"
everywhere = pytest.mark.parametrize("kind", KINDS)
locally = pytest.mark.parametrize("kind", KINDS[:-1])


@pytest.fixture
def open_as(opened, monkeypatch, tmp_path_factory, home):
    """Opens a workspace whose copies are of a kind. Gives it, and the sandbox that goes with that kind."""

    def open_one(kind, folder, **options):
        method = {"overlay": "namespaces", "plain": "", "remote": ""}.get(kind, kind)
        needs.confine_by(method, monkeypatch)
        if kind == "overlay":
            monkeypatch.setattr(copies, "COPIED", (0, 0))
        if kind == "remote":
            monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("remote")))
            folder = through_shell(folder)
        return opened(folder, **options), Sandbox() if method else None

    return open_one


def fixed(kind, folder):
    """What no copy may change. Where nothing stops it, Git renews the time of an object that it borrows."""
    found = stamps(folder)
    if kind in ("plain", "remote"):
        found = {path: stamp for path, stamp in found.items() if "/objects/" not in path}
    return found, whole(folder)


def site_packages(environment):
    venv.create(environment, symlinks=True)
    return next(environment.glob("lib/*/site-packages"))


@everywhere
def test_a_copy_shows_its_snapshot_and_what_that_leaves_out(kind, open_as, root):
    put(root, {"a": "old", "gone/b": "old", ".gitignore": "build/\n.env", "large": "x" * 1_000_001})
    put(root, {".env": "key", "build/out": "1", "node_modules/x/index.js": "2"})
    workspace, sandbox = open_as(kind, root, max_file_size=100)
    start = workspace.snapshot()
    subprocess.run("echo new > a; rm -r gone; echo new > new", shell=True, cwd=root)
    with workspace.private_copy(start, sandbox) as copy:
        put(root, {"a": "newer", "conftest.py": ""})
        before = stamps(root)
        ran = copy.run("cat a gone/b .env build/out node_modules/x/*; wc -c < large; ls", 20)
        assert ran.output.split() == ["oldoldkey121000001", "a", "build", "gone", "large", "node_modules"]
        assert (copy.path == root) == (kind in ("overlay", "namespaces"))
        assert bool(copy.place.open_files) == (kind == "overlay")
        assert copy.snapshot() == start
        writes = f"for file in a build/out .env large {copy.scratch}/r; do echo $A > $file; done"
        assert copy.run(f"{writes}; rm -r gone node_modules/x", 20, {"A": "it's"}) == (0, "")
        copy.write("new/c", b"\0\xff")
        assert copy.read(copy.scratch / "r") == copy.read("build/out") == copy.read("large") == b"it's\n"
        assert (copy.read("new/c"), copy.read("new"), copy.read("none/none")) == (b"\0\xff", None, None)
        changed = copy.snapshot()
    assert stamps(root) == before
    assert set(workspace.tree(changed)) == {".gitignore", "a", "large", "new", "new/c"}
    assert not os.path.exists(copy.place.folder)


@pytest.mark.parametrize("kind", ["overlay", "plain"])
def test_copies_of_any_earlier_tree_are_exact(kind, open_as, root):
    rng = random.Random(1)
    workspace, sandbox = open_as(kind, root)
    states = []
    for _ in range(8):
        scramble(root, rng, 12)
        states.append((workspace.snapshot(), whole(root)))
    for id, expected in rng.sample(states, len(states)):
        with workspace.private_copy(id, sandbox) as copy:
            assert whole(copy.where) == expected
            scramble(Path(copy.where), rng, 1 if kind == "overlay" else 5)
            changed = copy.snapshot()
            expected = whole(copy.where)
        with workspace.private_copy(changed, sandbox) as copy:
            assert whole(copy.where) == expected


def test_what_the_agent_writes_while_the_files_are_copied_stays_out(open_as, root, monkeypatch):
    put(root, {"src/a": "old", "src/b": "old"})
    workspace, _ = open_as("plain", root)
    start = workspace.snapshot()
    copy_paths = copies.copy_paths

    def with_a_second_writer(*arguments):
        subprocess.run("echo new | tee src/a src/c; rm -f src/b", shell=True, cwd=root, capture_output=True)
        copy_paths(*arguments)

    monkeypatch.setattr(copies, "copy_paths", with_a_second_writer)
    with workspace.private_copy(start) as copy:
        assert copy.run("cat src/*", 20).output == "oldold"


@locally
def test_unchanged_files_keep_their_times_and_no_build_passes_for_current(kind, open_as, root):
    put(root, {"same.c": "1", "edited.c": "old", "m.py": "print(1)", ".gitignore": "*.o"})
    os.utime(root / "same.c", (1000, 1000))
    workspace, sandbox = open_as(kind, root)
    start = workspace.snapshot()
    with workspace.private_copy(start, sandbox):
        pass  # the lower layer is now older than the build
    put(root, {"edited.c": "new", "m.py": "print(2)", "edited.o": "built from new"})
    subprocess.run([sys.executable, "-Sm", "py_compile", "m.py"], cwd=root, check=True)
    time.sleep(0.02)
    with workspace.private_copy(start, sandbox) as copy:
        command = f"stat -c %Y same.c; [ edited.c -nt edited.o ] && {sys.executable} -Sc 'import m'"
        assert copy.run(command, 20).output == "1000\n1\n"


@everywhere
def test_editable_installs_scripts_and_links_lead_to_the_copy(kind, open_as, root, tmp_path, monkeypatch):
    names = ["src/by_path.py", "lib/by_finder/__init__.py", "packages/one/data"]
    put(root, dict.fromkeys(names, "print('copy')\n"))
    finder = f"""import sys, importlib.util
class _EditableFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "renamed":
            return importlib.util.spec_from_file_location(name, '{root}/lib/by_finder/__init__.py')
sys.meta_path.append(_EditableFinder)"""
    for environment in (root / ".venv", tmp_path / "outside"):
        pointers = {"a.pth": f"{root}/src\nimport __editable___finder", "__editable___finder.py": finder}
        put(site_packages(environment), pointers)
    put(root, {".venv/bin/tool": f"#!{root}/.venv/bin/python -I\nimport by_path, renamed"})
    (root / ".venv/bin/tool").chmod(0o755)
    put(root, {"node_modules/route.js": f"print('{root}')\n"})
    (root / "node_modules/relative").symlink_to("../packages/one")
    (root / "node_modules/absolute").symlink_to(root / "packages/one")
    (root / "tracked").symlink_to(root / "packages/one")
    monkeypatch.setenv("PATH", f"{root}/.venv/bin:{os.environ['PATH']}")
    workspace, sandbox = open_as(kind, root)
    start = workspace.snapshot()
    put(root, dict.fromkeys(names, "print('original')\n"))
    outside = f"{tmp_path}/outside/bin/python -c 'import by_path, renamed'"
    with workspace.private_copy(start, sandbox) as copy:
        links = "cat node_modules/*e/data tracked/data"
        ran = copy.run(f"tool; {outside}; PYTHONPATH=tests {outside}; {links}; cat {root}/src/*.py", 30)
        assert ran == (0, "copy\n" * 6 + "print('copy')\n" * 4)
        assert copy.read("node_modules/route.js") == (root / "node_modules/route.js").read_bytes()
        assert copy.snapshot() == start
        if kind == "plain":
            with pytest.raises(CannotCheck, match="would import the original"):
                copy.run(outside.replace(" -c", " -I -c"), 30)


@everywhere
@pytest.mark.parametrize("shape", ["repository", "linked worktree", "folder inside"])
def test_git_works_in_a_copy_and_cannot_change_the_original(kind, shape, open_as, root, tmp_path):
    repository(tmp_path / "library", {"lib.py": "old"})
    repository(root, {"a": "1", "member/a": "1", "other/b": "2"})
    git(root, "submodule", "-q", "add", tmp_path / "library", "lib")
    git(root, "commit", "-qm", "vendor")
    folder = root / "member" if shape == "folder inside" else root
    if shape == "linked worktree":
        folder = tmp_path / "linked"
        git(root, "worktree", "add", "-q", folder)
        git(folder, "submodule", "-q", "update", "--init")
    branch = git(folder, "branch", "--show-current")
    workspace, sandbox = open_as(kind, folder)
    before = fixed(kind, tmp_path)
    with workspace.private_copy(workspace.snapshot(), sandbox) as copy:
        assert copy.run("git status --short; git branch --show-current", 20) == (0, branch)
        library = f"cd $(git rev-parse --show-toplevel)/lib; echo > lib.py; {COMMIT} -am inner"
        ran = copy.run(f"echo 2 > a; ({library}); {COMMIT} -am branch; git gc -q; git log --format=%s", 30)
        assert ran == (0, "branch\nvendor\nstart\n")
    assert fixed(kind, tmp_path) == before


@locally
def test_a_member_finds_the_environment_above_it_and_that_leads_back_to_the_copy(kind, open_as, root):
    repository(root, {"packages/one/data": "copy", "settings": "above ", ".gitignore": "node_modules"})
    (root / "node_modules").mkdir()
    (root / "node_modules/one").symlink_to("../packages/one")
    workspace, sandbox = open_as(kind, root / "packages/one")
    start = workspace.snapshot()
    put(root, {"packages/one/data": "original"})
    with workspace.private_copy(start, sandbox) as copy:
        assert copy.run("cat ../../settings ../../node_modules/one/data", 20) == (0, "above copy")


@locally
def test_a_linked_package_and_an_environment_beside_the_project_are_found(kind, open_as, root, tmp_path):
    put(tmp_path, {"library/package.json": "{}"})
    site_packages(tmp_path / "env")
    (root / "node_modules").mkdir()
    (root / "node_modules/library").symlink_to("../../library")
    workspace, sandbox = open_as(kind, root)
    with workspace.private_copy(workspace.snapshot(), sandbox) as copy:
        assert copy.run("cat node_modules/library/package.json", 20) == (0, "{}")
        assert copy.run("../env/bin/python -c 'print(1)'", 20) == (0, "1\n")


def test_among_many_neighbours_only_those_that_the_project_leads_to_are_linked(open_as, root, monkeypatch):
    monkeypatch.setattr(copies, "MAX_NEIGHBOURS", 2)
    put(root.parent, {"library/package.json": "{}", "other/a": "", "node_modules/above": "1"})
    (root / "node_modules").mkdir()
    (root / "node_modules/library").symlink_to("../../library")
    workspace, _ = open_as("plain", root)
    with workspace.private_copy(workspace.start) as copy:
        assert copy.run("ls ..", 20).output.split() == ["library", "node_modules", "project"]


def test_an_agent_can_move_a_folder_with_git(open_as, root):
    repository(root, {"src/a": "1"})
    put(root, {"node_modules/b": "2"})
    workspace, _ = open_as("overlay", root)
    with workspace.private_copy(workspace.start) as copy:
        assert copy.run("git mv src lib && cat lib/a node_modules/b", 20) == (0, "12")


def test_without_overlays_a_large_folder_is_reused_with_nothing_of_its_last_use(open_as, root, monkeypatch):
    monkeypatch.setattr(copies, "COPIED", (0, 0))
    rng = random.Random(3)
    put(root, {"node_modules/same": "1", "node_modules/forged": "1", "node_modules/.bin/tool": f"{root}/a"})
    (root / "node_modules/rest").mkdir()
    scramble(root / "node_modules/rest", rng, 30)
    workspace, _ = open_as("plain", root)
    inodes = []
    for _ in range(4):
        with workspace.private_copy(workspace.snapshot()) as copy:
            packages = copy.path / "node_modules"
            assert whole(packages / "rest") == whole(root / "node_modules/rest")
            assert (packages / "forged").read_text() == "1"
            assert (packages / ".bin/tool").read_text() == f"{copy.path}/a"
            inodes.append(stamps(packages)["same"])
            put(packages, {"forged": "2"})
            os.utime(packages / "forged", ns=(0, (root / "node_modules/forged").stat().st_mtime_ns))
            scramble(packages / "rest", rng, 8)
        scramble(root / "node_modules/rest", rng, 8)
    assert inodes[-1] == inodes[-2]


def test_an_install_does_not_reach_a_frozen_copy(open_as, root, home):
    installed = {root / "node_modules/a.js", site_packages(home / "env") / "a.py"}
    put(root, dict.fromkeys(installed, "old"))
    workspace, _ = open_as("overlay", root)
    start = workspace.snapshot()
    for before, after in [("old", "new"), ("new", "newer")]:
        with workspace.private_copy(start, Sandbox(mounts=[home / "env"]), frozen=True) as copy:
            put(root, dict.fromkeys(installed, after))
            assert copy.run("cat node_modules/* ~/env/lib/*/site-packages/a.py", 20).output == before * 2


def test_a_change_to_what_was_too_large_to_freeze_is_noticed(open_as, root, monkeypatch):
    monkeypatch.setattr(copies, "COPIED_IF_FROZEN", (0, 0))
    put(root, {".gitignore": "target", "target/test": "old"})
    workspace, sandbox = open_as("overlay", root)
    with workspace.private_copy(workspace.snapshot(), sandbox, frozen=True) as copy:
        copy.run("echo > target/own", 20)
        assert not copy.is_outdated()
        put(root, {"target/test": "new"})
        assert copy.is_outdated()


def test_a_large_copy_is_removed_in_the_background(open_as, root, monkeypatch):
    monkeypatch.setattr("guardrail.workspace.home._REMOVED_AT_ONCE", 0)
    put(root, {"data/a": "1"})
    (root / "tmp").symlink_to(root / "data")
    workspace, _ = open_as("overlay", root)
    with workspace.private_copy(workspace.snapshot()):
        pass
    workspace.close()
    assert kept()["runs"] == [] and (root / "tmp/a").exists()


@everywhere
def test_a_copy_has_a_workspace_with_restores_and_copies_of_its_own(kind, open_as, root):
    repository(root, {"a": "start", ".gitignore": "build"})
    put(root, {"build/one": "1"})
    workspace, sandbox = open_as(kind, root)
    start = workspace.snapshot()
    before = fixed(kind, root)
    with workspace.private_copy(start) as attempt:
        inner = workspace.of_copy(attempt)
        assert attempt.run(f"printf work > a; printf 2 > build/two; {COMMIT} -am work", 20) == (0, "")
        work = inner.snapshot()
        with inner.private_copy(start, sandbox) as check:
            assert (
                check.run("cat a build/*; git log --format=%s; rm build/*", 20).output
                == "start12work\nstart\n"
            )
        inner.restore(start, "retry")
        assert attempt.run("cat a build/*; git log --format=%s", 20).output == "start12start\n"
    assert fixed(kind, root) == before
    assert workspace.content(workspace.tree(work)["a"]) == b"work"


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_program_keeps_the_users_rights_except_over_the_original(kind, open_as, root, home, monkeypatch):
    repository(root.parent / "main", {"a": "1"})
    git(root.parent / "main", "worktree", "add", "-q", root)
    monkeypatch.setenv("MY_TOKEN", "kept")
    workspace, _ = open_as(kind, root)
    before = stamps(root), stamps(root.parent / "main")
    script = 'read folder; echo $MY_TOKEN $N > ~/log; cd "$folder"; echo x > a; chmod 0 a'
    script += "; rm ../main/.git/HEAD"
    with workspace.private_copy(workspace.snapshot()) as copy:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = copy.start(["sh", "-c", f"{script}; echo ready; exec sleep 60"], {"N": "2"}, **pipes)
        process.stdin.write(os.fsencode(root) + b"\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"ready\n"
        process.terminate()
        assert process.wait(20) == 128 + signal.SIGTERM
    assert (home / "log").read_text() == "kept 2\n"
    assert (stamps(root), stamps(root.parent / "main")) == before


@locally
def test_copies_work_at_once_and_end_with_the_workspace(kind, open_as, root):
    put(root, {"a": "start"})
    workspace, sandbox = open_as(kind, root)
    start = workspace.snapshot()
    all_wrote = threading.Barrier(4)

    def check(number):
        with workspace.private_copy(start, sandbox) as copy:
            copy.run(f"printf {number} >> a", 20)
            seen = copy.read("a")
            all_wrote.wait(20)
            return seen, copy.run("sleep 60", 60).code

    with ThreadPoolExecutor(3) as pool:
        checks = [pool.submit(check, number) for number in range(3)]
        all_wrote.wait(20)
        while not all(each.done() for each in checks):
            workspace.cancel()
            time.sleep(0.02)
    assert [each.result() for each in checks] == [(b"start%d" % number, 137) for number in range(3)]
    workspace.close()
    assert kept()["runs"] == []


@locally
def test_a_state_folder_inside_the_project_is_not_copied(kind, open_as, root, monkeypatch):
    put(root, {".gitignore": ".cache", ".cache/other": "1", "a": "2"})
    monkeypatch.setenv("GUARDRAIL_HOME", str(root / ".cache/guardrail"))
    workspace, sandbox = open_as(kind, root)
    with workspace.private_copy(workspace.snapshot(), sandbox) as copy:
        ran = copy.run(f"cat a .cache/other; find . -name '*.db'; echo 3 > {copy.scratch}/r", 20)
        assert (ran, copy.read(copy.scratch / "r")) == ((0, "21"), b"3\n")


@pytest.mark.parametrize("kind", ["overlay", "landlock"])
def test_a_kill_at_any_point_of_a_check_changes_nothing_and_leaves_nothing(kind, open_as, root, tmp_path):
    repository(root, {"data/results": "a week's work", ".gitignore": "build"})
    put(root, {f"build/{number}": "1" for number in range(20)})
    open_as(kind, root)[0].close()
    rng = random.Random(2)
    mark = f"600.{os.getpid()}"
    for number in range(6):
        before = stamps(root)
        delay = rng.uniform(0, 0.3)

        def die_in_a_check(delay=delay):
            workspace, sandbox = open_as(kind, root)
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
            with workspace.private_copy(workspace.snapshot(), sandbox) as copy:
                copy.run(f"rm -rf data build/* .git; setsid sleep {mark} & sleep {mark}", 60)

        assert in_child(die_in_a_check) == -signal.SIGKILL
        assert stamps(root) == before
        put(root, {f"by a person {number}": ""})
    temporary = [link.resolve() for run in kept()["runs"] for link in run.glob("copy-*.tmp")]
    left = [each for each in psutil.process_iter(["cmdline"]) if mark in (each.info["cmdline"] or ())]
    assert psutil.wait_procs(left, 20)[1] == []
    prune(None, None, None)
    assert kept()["runs"] == [] and not any(map(os.path.exists, temporary))


def test_a_full_disk_gives_no_copy_and_changes_nothing(root, tmp_path):
    needs.bubblewrap()
    put(root, {"a": "work", ".gitignore": "build", "build/large": os.urandom(3_000_000)})
    code = f"""
import os, pathlib
from guardrail.workspace import CannotCheck, open_workspace
workspace = open_workspace({str(root)!r}, "run")
try:
    workspace.copy(workspace.snapshot())
except CannotCheck as error:
    print(error, list(pathlib.Path(os.environ["GUARDRAIL_HOME"]).glob("runs/*/copy-*")))"""
    before = stamps(root)
    small_disk = [
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        "--size",
        "2000000",
        "--tmpfs",
        os.environ["GUARDRAIL_HOME"],
    ]
    output = subprocess.check_output([*small_disk, sys.executable, "-c", code], text=True)
    assert "No space left on device" in output and output.endswith("[]\n")
    assert stamps(root) == before
