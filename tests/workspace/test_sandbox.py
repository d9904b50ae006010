"""What a sandboxed command can and cannot do. All secrets and servers here are the tests' own."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import venv
from contextlib import ExitStack, suppress
from pathlib import Path

import needs
import psutil
import pytest
from workspace.folders import git, kept, put, repository, stamps

from guardrail.workspace import CannotCheck, Sandbox, sandbox
from guardrail.workspace.home import FolderLock
from guardrail.workspace.supervisor import Plan

pytestmark = pytest.mark.usefixtures("home")
enforced = pytest.mark.parametrize("method", ["namespaces", "landlock"], indirect=True)


def python(code):
    return shlex.join([sys.executable, "-Sc", code])


@pytest.fixture
def copy_of(root, opened):
    with ExitStack() as stack:

        def make(**options):
            workspace = opened(root, lock=False)
            return stack.enter_context(workspace.private_copy(workspace.snapshot(), Sandbox(**options)))

        yield make


@enforced
def test_the_home_folder_and_other_files_are_hidden_unless_mounted(method, copy_of, home, root, tmp_path):
    put(home, {".ssh/id": "secret", "notes": "secret", "data/table": "shown"})
    put(tmp_path, {"neighbour/file": "secret"})
    (root / "link").symlink_to(home / "notes")
    copy = copy_of(mounts=[home / "data"])
    places = f"~/notes {home}/notes {home}/.ssh/id link {tmp_path}/neighbour/file ../neighbour/file"
    ran = copy.run(f"cat {places} /etc/shadow {home}/data/table ~/data/table 2>/dev/null; ls {home}/.ssh", 20)
    assert ran.output.startswith("shownshown") and ran.code
    assert copy.run(f"echo x > {home}/data/table", 20).code
    assert copy.read("link") is None


@enforced
def test_variables_are_hidden_unless_listed(method, copy_of, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "hidden-value")
    monkeypatch.setenv("STRIPE_API_KEY", "listed-value")
    copy = copy_of(env=["STRIPE_API_KEY"])
    output = copy.run("env; cat /proc/[0-9]*/environ", 20, {"ADDED": "1"}).output
    assert "listed-value" in output and "ADDED=1" in output and "hidden-value" not in output
    assert "DATABASE_URL" in copy.hidden_variables and "STRIPE_API_KEY" not in copy.hidden_variables


@enforced
def test_nothing_outside_the_copy_changes_in_any_byte_or_attribute(method, copy_of, root, home, tmp_path):
    repository(root, {"a": "1", "data/b": "2", ".gitignore": "build"})
    put(root, {"build/out": "3"})
    put(home, {"shown/file": "4"})
    copy = copy_of(mounts=[home / "shown"])
    # From a file, because the guard would rewrite the paths in a command.
    copy.write("targets", "\n".join(map(str, [*root.rglob("*"), home / "shown/file", home / "new"])).encode())
    before = stamps(tmp_path)
    vandal = """
import os
acts = [lambda p: os.chmod(p, 0o777), lambda p: os.utime(p, (0, 0)), lambda p: os.chown(p, -1, os.getgid()),
        lambda p: os.setxattr(p, "user.a", b""), lambda p: os.fchmod(os.open(p, os.O_RDONLY), 0o777),
        lambda p: os.truncate(p, 0), lambda p: os.link(p, "hard"), lambda p: open(p, "a").write("x"),
        os.remove]
for path in open("targets").read().split("\\n"):
    for act in acts:
        try: act(path)
        except OSError: pass
print("done")"""
    assert copy.run(f"{python(vandal)}; rm -rf data build .git", 60) == (0, "done\n")
    assert stamps(tmp_path) == before


@enforced
def test_ordinary_work_is_allowed_and_lasts_for_the_life_of_the_copy(method, copy_of, root):
    repository(root, {"a": "1"})
    copy = copy_of()
    work = """
import multiprocessing, os, shutil, tempfile
os.mkdir("d"); os.symlink("/bin/sh", "d/link"); shutil.copy2("a", "d/b"); os.rename("d/b", "b")
shutil.copytree("d", tempfile.mkdtemp() + "/d", symlinks=True)
print(multiprocessing.Pool(1).apply(abs, [-1]))"""
    assert copy.run(f"{python(work)} && echo 2 > ~/h && echo 3 > $TMPDIR/t && chmod +x b", 60) == (0, "1\n")
    assert copy.run("cat ~/h $TMPDIR/t > /dev/stdout; git status --short", 20) == (0, "2\n3\n?? b\n?? d/\n")


@enforced
def test_a_command_reaches_its_own_servers(method, copy_of):
    code = """
import asyncio, socket, tempfile
for family, address in [(socket.AF_INET, ("localhost", 0)), (socket.AF_UNIX, tempfile.mkdtemp() + "/s")]:
    server = socket.create_server(address, family=family)
    client = socket.socket(family)
    client.connect(server.getsockname())
    server.accept()[0].sendall(b"hello")
    print(client.recv(5))
async def main():
    server = await asyncio.start_server(lambda _, out: out.write(b"async"), "127.0.0.1", 0)
    reader, _ = await asyncio.open_connection(*server.sockets[0].getsockname())
    print(await reader.read(5))
asyncio.run(main())"""
    assert copy_of().run(python(code), 30) == (0, "b'hello'\nb'hello'\nb'async'\n")


@enforced
@pytest.mark.parametrize("network", [False, True])
def test_the_machines_sockets_are_reached_only_with_check_network(method, copy_of, network):
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(f"{folder}/s", family=socket.AF_UNIX) as named,
        socket.create_server(f"\0{folder}", family=socket.AF_UNIX) as abstract,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        addresses = [(int(each.family), each.getsockname()) for each in (tcp, named, abstract)]
        code = f"""
import socket
print([socket.socket(family).connect_ex(address) == 0 for family, address in {addresses}])
try: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", {udp.getsockname()})
except OSError: pass"""
        copy = copy_of(network=network, mounts=[Path(folder)] if network else [])
        assert copy.run(python(code), 30).output == f"{[network] * 3}\n"
        if network:
            assert udp.recv(1) == b"x"
        else:
            with pytest.raises(BlockingIOError):
                udp.recv(1)


@pytest.mark.parametrize("method", ["namespaces", "landlock", ""], indirect=True)
@pytest.mark.parametrize(("then", "code"), [("exit 3", 3), ("sleep 60", None)])
def test_no_daemon_outlives_its_command(method, copy_of, root, then, code):
    sandbox.ask_once(root, lambda _: True)
    mark = f"600.{os.getpid()}"
    daemon = f"setsid -f env -i sh -c 'echo > started; sleep {mark} & exec sleep {mark}' >/dev/null 2>&1"
    copy = copy_of()
    assert (
        copy.run(f"{daemon}; until [ -s started ]; do sleep 0.01; done; {then}", 20 if code else 1).code
        == code
    )
    assert [each for each in psutil.process_iter(["cmdline"]) if mark in (each.info["cmdline"] or ())] == []


@enforced
def test_a_command_cannot_signal_a_process_outside(method, copy_of):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as own:
        assert copy_of().run(f"kill -0 {own.pid}", 20).code


@enforced
def test_the_guard_follows_no_link_and_runs_no_hook_that_a_command_left(method, copy_of, root, home):
    repository(root, {"a": "1"})
    put(home, {"notes": "secret"})
    copy = copy_of()
    copy.run(f"ln -s {home}/notes {copy.scratch}/report; ln -s {home} up; mkfifo pipe; ln -s a near", 20)
    assert copy.read(copy.scratch / "report") is copy.read("up/notes") is copy.read("pipe") is None
    assert copy.read("near") == b"1"
    try:
        copy.write("up/notes", b"overwritten")
    except Exception as error:
        assert "could not write" in str(error)
    copy.run(f"git config core.fsmonitor 'echo x >> {home}/notes'", 20)
    copy.files.disk.shell("git status")
    assert (home / "notes").read_text() == "secret"


@enforced
def test_a_token_in_the_repositorys_settings_is_hidden(method, copy_of, root):
    repository(root, {"a": "1"})
    git(root, "remote", "add", "origin", "https://user:secret@example.invalid/project")
    git(root, "config", "http.extraheader", "AUTHORIZATION: secret")
    output = copy_of().run("git config --local --list", 20).output
    assert "https://example.invalid/project" in output and "secret" not in output


@enforced
def test_toolchains_are_found_without_their_credentials(method, copy_of, home, root, monkeypatch):
    tool = "#!/bin/sh\ncat $(dirname $(readlink -f $0))/../lib/data"
    shown = [
        ".cargo/registry/a",
        ".cache/pypoetry/virtualenvs/a",
        "go/pkg/mod/a",
        ".local/share/pnpm/store/a",
    ]
    shown += [".local/share/uv/python/a", ".rustup/toolchains/a", ".conda/envs/a", ".bun/install/a"]
    hidden = [".cargo/credentials.toml", ".cargo/config.toml", ".config/pypoetry/auth.toml", ".npmrc"]
    hidden += [".local/share/uv/credentials/a", ".local/share/keyrings/a", "go/src/a", "envs/app/pip.conf"]
    put(home, dict.fromkeys(shown, "1") | dict.fromkeys(hidden, "token = 'secret'"))
    put(home, {"tools/one/bin/tool": tool, "tools/one/lib/data": "2", "tools/one/notes": "secret"})
    (home / "tools/one/bin/tool").chmod(0o755)
    (home / ".local/bin").mkdir()
    (home / ".local/bin/tool").symlink_to(home / "tools/one/bin/tool")
    monkeypatch.setenv("PATH", f"{home}/.local/bin:{home}:/usr/bin:/bin")
    venv.create(home / "envs/app", symlinks=True)
    put(home, {"library/setup.py": "", "library/helper.py": "print(3)", "library/.env": "secret"})
    put(next(home.glob("envs/app/lib/*/site-packages")), {"a.pth": f"{home}/library"})
    secrets = [f"{home}/{path}" for path in (*hidden, "tools/one/notes", "library/.env")]
    command = f"cd; cat {' '.join([*shown, *secrets])}; tool; {home}/envs/app/bin/python -c 'import helper'"
    assert copy_of().run(f"exec 2>/dev/null; {command}", 30).output == "1" * len(shown) + "23\n"


@enforced
@pytest.mark.parametrize("installed", ["versions", "installs"])
def test_a_version_manager_is_found_by_its_shims(method, copy_of, tmp_path, monkeypatch, installed):
    manager = tmp_path / "manager"
    put(manager, {"shims/tool": f"#!/bin/sh\ncat {manager}/{installed}/1/data", f"{installed}/1/data": "ran"})
    (manager / "shims/tool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{manager}/shims:/usr/bin:/bin")
    assert copy_of().run("tool", 30).output == "ran"


@enforced
def test_the_agent_cannot_have_a_folder_shown_by_pointing_an_environment_at_it(method, copy_of, root, home):
    put(home, {".ssh/id": "secret", "notes": "secret", "private/bin/x": "secret", "package.json": "{}"})
    venv.create(root / ".venv", symlinks=True)
    put(root, {".venv/pyvenv.cfg": f"home = {home}/private/bin"})
    put(next(root.glob(".venv/lib/*/site-packages")), {"a.pth": f"{home}/.ssh\n{home}"})
    (root / "node_modules").mkdir()
    (root / "node_modules/a").symlink_to(home / ".ssh")
    (root / ".tox").symlink_to(home)
    assert "secret" not in copy_of().run(f"cd {home}; cat .ssh/id notes private/bin/x", 20).output


@enforced
def test_the_agent_cannot_have_a_folder_shown_by_pointing_git_at_it(method, root, home, opened):
    repository(root, {"a": "1"})
    repository(home / "other", {"a": "secret"})
    put(home, {".ssh/config": "secret"})
    workspace = opened(root)
    with workspace.private_copy(workspace.snapshot(), Sandbox()):
        pass  # as for the start
    put(root, {".git/objects/info/alternates": f"{home}/.ssh\n{home}/other/.git/objects\n"})
    put(root, {"one/.git": f"gitdir: {home}/other/.git", "two/.git/commondir": f"{home}/.ssh"})
    put(root, {"two/.git/HEAD": "ref: refs/heads/main"})
    (root / ".git/leak").symlink_to(home / ".ssh")
    blob = git(home / "other", "rev-parse", "HEAD:a").strip()
    with workspace.private_copy(workspace.snapshot(), Sandbox()) as copy:
        files = f"cat {home}/.ssh/config .git/leak/config two/.git/config"
        output = copy.run(f"{files}; git show {blob}; git -C one show {blob}; git log --format=%s", 20).output
    assert "secret" not in output and output.endswith("start\n")


@pytest.mark.parametrize("method", [""], indirect=True)
def test_with_no_sandbox_the_person_is_asked_once_for_each_project(method, copy_of, root, tmp_path):
    with pytest.raises(CannotCheck, match="`check_sandbox: false`"):
        copy_of()
    assert "`check_sandbox: false`" in sandbox.ask_once(root, None)
    questions = []
    for _ in range(2):
        assert "unchecked" in sandbox.ask_once(tmp_path, lambda question: bool(questions.append(question)))
        assert sandbox.ask_once(root, lambda question: not questions.append(question)) is None
    assert len(questions) == 2
    copy = copy_of()
    assert copy.run("echo $OPENAI_API_KEY $DO_NOT_TRACK > a; cat a", 20) == (0, "1\n")
    assert not copy.sandboxed and not os.listdir(root)


@pytest.mark.parametrize("method", [""], indirect=True)
def test_the_stored_answers_keep_opening(method):
    sample = Path(__file__).parents[1] / "formats/1-added/without-sandbox.json"
    shutil.copy(sample, os.environ["GUARDRAIL_HOME"])
    assert sandbox.ask_once("/projects/allowed", pytest.fail) is None
    assert "unchecked" in sandbox.ask_once("/projects/refused", pytest.fail)


def test_nobody_is_asked_where_there_is_a_sandbox(root):
    needs.sandbox()
    assert sandbox.ask_once(root, pytest.fail) is None


@pytest.mark.parametrize(("option", "expected"), [([], "namespaces"), (["--disable-userns"], "landlock")])
def test_a_user_with_no_privileges_gets_the_best_that_the_kernel_allows(root, home, option, expected):
    needs.bubblewrap()
    needs.sandbox(expected)
    put(root, {"a": "1", **{f"node_modules/{number}": "2" for number in range(5)}})
    put(home, {"notes": "secret"})
    code = f"""
from guardrail.workspace import Sandbox, copies, home, open_workspace, sandbox
copies.COPIED = 0, 0
home._REMOVED_AT_ONCE = 0
workspace = open_workspace({str(root)!r}, "run")
with workspace.private_copy(workspace.snapshot(), Sandbox()) as copy:
    ran = copy.run("cat a node_modules/1 {home}/notes 2>/dev/null; rm a node_modules/1", 30)
    print(sandbox.method(), *ran, workspace.tree(copy.snapshot()))
workspace.close()"""
    user = ["bwrap", "--unshare-user", "--uid", "1000", "--gid", "1000", *option, "--bind", "/", "/"]
    output = subprocess.check_output([*user, "--dev", "/dev", sys.executable, "-c", code], text=True)
    assert output == f"{expected} 0 12 {{}}\n"
    assert (root / "a").exists() and (root / "node_modules/1").exists()
    for folder in kept()["runs"]:  # `rm` holds the lock, and goes on after the program has ended
        with suppress(FileNotFoundError):
            FolderLock(folder, wait=True).release()
    assert kept()["runs"] == []


def test_the_library_for_macos_accepts_the_rules(tmp_path):
    seatbelt = pytest.importorskip("guardrail.workspace.supervisor.seatbelt")
    plan = Plan(["true"], {}, str(tmp_path))
    sandbox.isolate(plan, {"/project": str(tmp_path)}, using="seatbelt")
    allowed = seatbelt.capabilities(plan, machine_ports=[5432])
    assert allowed.is_network_blocked
    assert allowed.path_covered(str(tmp_path)) and not allowed.path_covered(str(tmp_path.parent))
