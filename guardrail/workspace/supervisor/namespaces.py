"""Confines a command with Linux's namespaces, and mounts the overlays of a copy. It needs Linux 5.12."""

import ctypes
import os
import signal

from . import Plan, call, drop_privileges

_NEW_MOUNTS = 0x00020000
_NEW_HOSTNAME = 0x04000000
_NEW_IPC = 0x08000000
_NEW_USERS = 0x10000000
_NEW_PIDS = 0x20000000
_NEW_NETWORK = 0x40000000
# These three system calls have the same number on every processor.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_MOUNT_SETATTR = 442
_CURRENT_FOLDER = -100
_RECURSIVE = 0x8000
_NEW_ROOT = "/tmp"  # any folder serves, since all that will be shown is opened before it is covered
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "/dev/ptmx": "pts/ptmx",
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}
_KERNEL_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi")  # in /proc; root could write them


def enter(plan: Plan) -> None:
    """In the supervisor: gain the right to mount, and make the namespaces that its child will be in."""
    for namespace in plan.namespaces:
        if not os.path.samestat(os.fstat(namespace), os.stat("/proc/self/ns/user")):
            call("setns", namespace, 0)
        os.close(namespace)
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        user = os.geteuid()
        group = os.getegid()
        call("unshare", _NEW_USERS | _NEW_MOUNTS, about="user namespaces")
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text.encode())
    call("mount", None, b"/", None, 0x84000, None)  # MS_REC | MS_SLAVE: no mount of ours reaches the machine
    if plan.isolated:
        call("unshare", _NEW_PIDS)


def mount_overlays(plan: Plan, lifeline: int) -> None:
    """Send back the namespaces and the plan's folder as open files. The mounts last as long as those."""
    import socket

    for lowers, upper, work, target in plan.overlays:
        # Open files stand in for the paths, in which a comma or a colon would be misread.
        layers = [f"/proc/self/fd/{os.open(path, os.O_PATH)}" for path in (upper, work, *lowers)]
        options = f"upperdir={layers[0]},workdir={layers[1]},lowerdir={':'.join(layers[2:])}"
        os.makedirs(target, exist_ok=True)
        _mount("overlay", target, f"{options},userxattr,volatile")
        for layer in layers:
            os.close(int(os.path.basename(layer)))
    for target, (source, _) in plan.mounts.items():
        _attach(_detached(source, writable=True), target)
    files = [os.open(path, os.O_RDONLY) for path in ("/proc/self/ns/user", "/proc/self/ns/mnt", plan.folder)]
    socket.send_fds(socket.socket(fileno=lifeline), [b"mounted"], files)


def confine(plan: Plan, lifeline: int) -> None:
    """In the supervisor's child. It returns in the process that is to run the command."""
    call("unshare", _NEW_MOUNTS)
    if not plan.isolated:
        _show(plan.mounts, "")
        return

    call("unshare", _NEW_IPC | _NEW_HOSTNAME)
    call("sethostname", b"localhost", 9)
    if not plan.network:
        call("unshare", _NEW_NETWORK)
        inet = call("socket", 2, 2, 0)
        call("ioctl", inet, 0x8914, ctypes.create_string_buffer(b"lo".ljust(16, b"\0") + b"\1", 40))  # up
        os.close(inet)
    _change_root(plan)
    drop_privileges()
    call("prctl", 4, 0, 0, 0, 0)  # PR_SET_DUMPABLE: /proc/1 would lead to the guard's own Python

    # This process is the first of its namespace, so all others there die when it ends.
    if command := os.fork():
        os.close(lifeline)
        for forwarded in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(forwarded, lambda number, _: os.kill(command, number))
        while (ended := os.wait())[0] != command:
            pass
        os._exit(exit_code(ended[1]))


def exit_code(status: int) -> int:
    """As a shell reports it."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def parents() -> dict[int, int]:
    """The parent of each process."""
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                found[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
    return found


def _change_root(plan: Plan) -> None:
    devices = {f"/dev/{name}": (f"/dev/{name}", False) for name in _DEVICES if os.path.exists(f"/dev/{name}")}
    _show({"/": ("", True), **devices, "/dev/shm": ("", True), **plan.mounts}, _NEW_ROOT)
    for path, target in (_DEVICE_LINKS | plan.links).items():
        if not os.path.lexists(_NEW_ROOT + path):
            _make_folder(os.path.dirname(_NEW_ROOT + path))
            try:
                os.symlink(target, _NEW_ROOT + path)
            except FileExistsError:  # another command in this copy is starting too
                continue

    os.chdir(_NEW_ROOT)
    os.makedirs("dev/pts", exist_ok=True)
    _mount("devpts", "dev/pts", "newinstance,ptmxmode=0666")
    os.makedirs("proc", exist_ok=True)
    _mount("proc", "proc", "")
    for name in _KERNEL_SETTINGS:
        if os.path.exists(path := f"{_NEW_ROOT}/proc/{name}"):
            _attach(_detached(path, writable=False), path)
    call("pivot_root", b".", b".")
    call("umount2", b".", 2)  # MNT_DETACH, of the machine's root
    call("mount", None, b"/", None, 0x1027, None)  # MS_BIND | MS_REMOUNT, read-only, no set-id or devices


def _show(mounts: dict[str, tuple[str, bool]], root: str) -> None:
    trees = {target: _detached(source, writable) for target, (source, writable) in mounts.items() if source}
    for target in sorted(mounts):  # a folder comes before what is in it
        place = os.path.normpath(root + target)
        if target in trees:
            _attach(trees[target], place)
        elif target == "/":
            _mount("tmpfs", place, "mode=755")
        else:
            _make_folder(place)
            _mount("tmpfs", place, "")


def _mount(kind: str, target: str, options: str) -> None:
    name = kind.encode()
    call("mount", name, os.fsencode(target), name, 2, options.encode(), about=f"{kind} at {target}")  # nosuid


def _detached(source: str, writable: bool) -> int:
    """A mount of `source`, with all that is mounted in it, that is not yet anywhere."""
    flags = 1 | os.O_CLOEXEC | _RECURSIVE  # OPEN_TREE_CLONE
    tree = call("syscall", _OPEN_TREE, _CURRENT_FOLDER, os.fsencode(source), flags, about=source)
    if not writable:
        read_only = (ctypes.c_uint64 * 4)(1)
        call("syscall", _MOUNT_SETATTR, tree, b"", 0x1000 | _RECURSIVE, read_only, 32, about=source)
    return tree


def _attach(tree: int, target: str) -> None:
    if os.path.isdir(tree):
        _make_folder(target)
    else:
        _make_folder(os.path.dirname(target))
        if not os.path.lexists(target):
            try:  # noqa: SIM105 (contextlib is slow to import)
                os.mknod(target)
            except FileExistsError:  # another command in this copy is starting too
                pass
    call("syscall", _MOVE_MOUNT, tree, b"", _CURRENT_FOLDER, os.fsencode(target), 4, about=target)
    os.close(tree)


def _make_folder(path: str) -> None:
    """An earlier command may have left a link on the way, which could lead anywhere."""
    if os.path.realpath(path) != path:
        raise OSError(f"a link is in the way of {path}")
    os.makedirs(path, exist_ok=True)
