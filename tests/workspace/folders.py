"""Real folders for the workspace's tests, read and written without the code under test."""

import json
import os
import random
import shutil
import stat
import subprocess
import threading
import traceback
import zipfile
from pathlib import Path

import needs

from guardrail.workspace import Remote, run_command

NAMES = [
    "a",
    "b",
    "A",
    "m.py",
    "-rf",
    "sp ace",
    "new\nline",
    "it's $(x) `y`",
    "back\\n",
    "*",
    "é",
    "\udcff",
    "a|b",
]
COMMAND_LIMIT = 32_000


def whole(root):
    """Everything about a tree that a restore promises: kinds, modes, bytes and targets."""
    found = {}
    for folder, folders, files in os.walk(root):
        for name in folders + files:
            path = Path(folder, name)
            mode = path.lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
            found[os.path.relpath(path, root)] = (stat.filemode(mode), content)
    return found


def stamps(root):
    """What any write would change."""
    found = {path: os.lstat(Path(root, path)) for path in (".", *whole(root))}
    return {path: (status.st_ino, status.st_ctime_ns) for path, status in found.items()}


def put(root, files):
    for name, content in files.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def scramble(root, rng: random.Random, times, outside="/nonexistent"):
    """Do what agents do to files, at random."""
    for _ in range(times):
        paths = [Path(root, path) for path in sorted(whole(root))]
        real = [path for path in paths if not path.is_symlink()]
        files, folders = [path for path in real if path.is_file()], [path for path in real if path.is_dir()]
        place = rng.choice([Path(root), *folders]) / rng.choice(NAMES)
        act = rng.choice(
            ["write", "write", "mkdir", "mkdir", "link", "hard", "edit", "chmod", "remove", "move"]
        )
        movable = [path for path in paths if not f"{place}/".startswith(f"{path}/")]
        if act == "write":
            remove(place)
            place.write_bytes(rng.choice([b"", b"one\r\ntwo\r\n", rng.randbytes(rng.randrange(3000))]))
        elif act == "mkdir":
            remove(place)
            place.mkdir()
        elif act == "link":
            remove(place)
            place.symlink_to(rng.choice([outside, f"{outside}/a", ".", rng.choice(NAMES)]))
        elif act == "hard" and files and not os.path.lexists(place):
            place.hardlink_to(rng.choice(files))
        elif act == "edit" and files:  # the same size and modification time
            status = (file := rng.choice(files)).stat()
            file.write_bytes(rng.randbytes(status.st_size))
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        elif act == "chmod" and real:
            modes = [0o700, 0o755, 0o2775] if (path := rng.choice(real)).is_dir() else [0o600, 0o755, 0o664]
            path.chmod(rng.choice(modes))
        elif act == "remove" and paths:
            remove(rng.choice(paths))
        elif act == "move" and movable and not os.path.lexists(place):
            rng.choice(movable).rename(place)


def git(root, *arguments):
    settings = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "protocol.file.allow=always",
    ]
    return subprocess.run(
        ["git", *settings, *arguments], cwd=root, check=True, capture_output=True
    ).stdout.decode()


def sh(root, script):
    """Run a script in which Git has a user and ignores this machine's settings."""
    identity = {f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    environment = os.environ | identity | {"GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(["sh", "-ec", script], cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def texts(root):
    """The text of each file outside `.git`."""
    files = {path: content for path, (_, content) in whole(root).items() if isinstance(content, bytes)}
    return {path: content.decode() for path, content in files.items() if ".git" not in path.split("/")}


def repository(root, files):
    put(root, files)
    git(root, "init", "-q", "--template=", "-b", "main")
    git(root, "add", "-A")
    git(root, "commit", "-qm", "start")


def sandbox(root, tools=None):
    """The start of a command that runs in a container with `root` at /testbed, and a /tmp that lasts."""
    needs.bubblewrap()
    (scratch := root.parent / "container-tmp").mkdir(exist_ok=True)
    system = (
        ["--ro-bind", tools, "/bin"] if tools else ["--ro-bind", "/usr", "/usr", "--ro-bind", "/bin", "/bin"]
    )
    for folder in ("/lib", "/lib64"):
        system += ["--ro-bind-try", folder, folder]
    mounts = ["--dev", "/dev", "--proc", "/proc", "--bind", root, "/testbed", "--bind", scratch, "/tmp"]
    isolation = ["--unshare-user", "--unshare-net", "--clearenv", "--setenv", "PATH", "/usr/bin:/bin"]
    return [shutil.which("bwrap"), *isolation, *map(str, system + mounts), "/bin/sh", "-c"]


def container(root, tools=None, **options):
    """A runner as awkward as real ones: text only, noise on standard error, CRLF, and short commands."""
    needs.bubblewrap()

    def execute(command):
        if len(command) > options.get("max_command", COMMAND_LIMIT):
            raise OSError("Argument list too long")
        noisy = f"printf 'warning: no locale' >&2; {command}; echo logout >&2"
        done = subprocess.run(
            [*sandbox(root, tools), noisy], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return done.returncode, done.stdout.decode(errors="replace").replace("\n", "\r\n")

    return Remote(execute, "/testbed", **options)


def through_shell(folder):
    """A remote workspace on this machine, where paths and processes are the same on both sides."""

    def execute(command):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return Remote(execute, str(folder))


def run_in(workspace, command):
    """Run a command as the agent of a workspace does."""
    return run_command(workspace.where, command, 20)


def saved(name):
    """The files in a save."""
    with zipfile.ZipFile(Path(os.environ["GUARDRAIL_HOME"], "saves", f"{name}.zip")) as archive:
        paths = json.loads(archive.read("save.json"))["paths"]
        return {
            path: archive.read(entry[2])
            for path, entry in paths.items()
            if entry and entry[0] in ("file", "link")
        }


def in_child(function):
    """Call a function in a forked process, and return its exit code."""
    if not (pid := os.fork()):
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def kept():
    """The files in the state folder, by kind, once large copies have been removed in the background."""
    for thread in threading.enumerate():
        if thread.name == "guardrail-removal":
            thread.join()
    home = Path(os.environ["GUARDRAIL_HOME"])
    return {"runs": list(home.glob("runs/*")), "saves": list(home.glob("saves/*.zip"))}
