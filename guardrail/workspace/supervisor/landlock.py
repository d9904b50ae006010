"""Confines a command on Linux without namespaces.

Landlock limits the files that it can open, and refuses every TCP connection. It cannot tell a command's own
servers from the machine's, and it does not cover a file's mode, owner or times. So a seccomp filter passes
those system calls to the supervisor, which answers them.
"""

import ctypes
import errno
import glob
import ipaddress
import os
import socket
import struct
import threading
from contextlib import suppress
from typing import NamedTuple

from landlockpy import AccessFS, AccessNet, Ruleset, Scope, abi_version

from . import Plan, call, drop_privileges
from .namespaces import parents

_READ = AccessFS.EXECUTE | AccessFS.READ_FILE | AccessFS.READ_DIR
_ALL = ~AccessFS.NONE
_OF_FILES = AccessFS.EXECUTE | AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
_OF_FILES |= AccessFS.IOCTL_DEV | AccessFS.RESOLVE_UNIX
_WITH_TCP = 4  # the first versions of Landlock with these features
_WITH_SCOPES = 6


class _Calls(NamedTuple):
    """The numbers of system calls on one kind of processor."""

    architecture: int
    seccomp: int
    socket: int
    connect: int
    send: dict[int, int]  # with the place of their flags among the arguments
    # Those that change a file without opening it for writing, by how they name it:
    by_path: tuple[int, ...]
    by_link: tuple[int, ...]  # a path whose last link is not followed
    by_file: tuple[int, ...]  # an open file
    by_folder: dict[int, int]  # an open folder and a path, with the place of their flags, or 0


_IO_URING_SETUP = 425
_NEWER = {452: 3, 463: 2, 466: 2}  # fchmodat2, setxattrat and removexattrat
_CALLS = {
    "x86_64": _Calls(
        architecture=0xC000003E,
        seccomp=317,
        socket=41,
        connect=42,
        send={44: 3, 46: 2, 307: 3},
        by_path=(76, 90, 92, 132, 188, 197, 235),
        by_link=(94, 189, 198),
        by_file=(91, 93, 190, 199),
        by_folder={260: 4, 261: 0, 268: 0, 280: 3, **_NEWER},
    ),
    "aarch64": _Calls(
        architecture=0xC00000B7,
        seccomp=277,
        socket=198,
        connect=203,
        send={206: 3, 211: 2, 269: 3},
        by_path=(5, 14, 45),
        by_link=(6, 15),
        by_file=(7, 16, 52, 55),
        by_folder={53: 0, 54: 4, 88: 3, **_NEWER},
    ),
}
# Instructions and results of a seccomp filter, and requests to its listener.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_ASK = 0x7FC00000
_REFUSE = 0x00050000 | errno.ENOSYS
_RECEIVE = 0xC0502100
_ANSWER = 0xC0182101
_REPLACE_FILE = 0x40182103


class Landlock:
    """Made before the fork. The child calls `confine`, and the supervisor `watch`."""

    def __init__(self, plan: Plan):
        self._plan = plan
        self._calls = _CALLS.get(os.uname().machine)
        self._supervisor, self._child = socket.socketpair()

    def confine(self) -> None:
        plan = self._plan
        if abi_version() < 2:  # the first version refuses to move a file between folders
            raise OSError("Landlock is off, or older than Linux 5.19")
        handled = _ALL if plan.isolated else ~(_READ | AccessFS.IOCTL_DEV | AccessFS.RESOLVE_UNIX)
        scopes = Scope.SIGNAL if plan.isolated else Scope.NONE
        network = AccessNet.NONE
        if plan.network:
            handled &= ~AccessFS.RESOLVE_UNIX
        else:
            scopes |= Scope.ABSTRACT_UNIX_SOCKET
            network = AccessNet.CONNECT_TCP | AccessNet.CONNECT_SEND_UDP
        with Ruleset(handled_fs=handled, handled_net=network, scoped=scopes) as rules:
            for path, (source, writable) in plan.mounts.items():
                rights = _ALL if writable else _READ
                if not source:
                    rights = AccessFS.READ_DIR
                if not os.path.isdir(path):
                    rights &= _OF_FILES
                with suppress(FileNotFoundError, PermissionError):
                    rules.allow_path(path, rights)
            rules.restrict()
        if plan.isolated:
            drop_privileges()
        try:
            socket.send_fds(self._child, [b"."], [self._filter()])
        except OSError:  # as under another supervisor. Then not even its own servers can be reached.
            if not plan.network and abi_version() < _WITH_TCP:
                raise

    def watch(self) -> None:
        self._child.close()
        for listener in socket.recv_fds(self._supervisor, 1, 1)[1]:
            threading.Thread(target=self._serve, args=(listener,), daemon=True).start()

    def _filter(self) -> int:
        """Install the filter, and return its listener."""
        calls = self._calls
        if not calls:
            raise OSError("there is no seccomp filter for this processor")
        asked = [*calls.by_path, *calls.by_link, *calls.by_file, *calls.by_folder]
        foreign = _ALLOW if self._plan.network else _REFUSE  # 32-bit programs have other numbers
        program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, calls.architecture), (_RETURN, 0, 0, foreign)]
        program += [(_LOAD, 0, 0, 0), (_IF_ANY_BIT, 0, 1, 0x40000000), (_RETURN, 0, 0, foreign)]
        if not self._plan.network:
            asked += [calls.socket, calls.connect]
            # These are the ways to connect without `connect`.
            program += [(_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _REFUSE)]
            for number, flags in calls.send.items():
                program += [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, 16 + 8 * flags)]
                program += [(_IF_ANY_BIT, 0, 1, socket.MSG_FASTOPEN), (_RETURN, 0, 0, _REFUSE)]
                program += [(_RETURN, 0, 0, _ALLOW)]
        for number in asked:
            program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ASK)]
        program += [(_RETURN, 0, 0, _ALLOW)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        return call("syscall", calls.seccomp, 1, 8, header, about="seccomp")  # a filter with a new listener

    def _serve(self, listener: int) -> None:
        assert self._calls
        while True:
            request = ctypes.create_string_buffer(80)
            try:
                call("ioctl", listener, _RECEIVE, request)
            except OSError:  # the caller was interrupted, or has ended
                continue
            id, pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", request.raw)
            error = 0
            proceed = True  # whether the kernel is still to carry out the call
            try:
                if number == self._calls.socket:
                    _check_socket(*arguments[:3])
                elif number == self._calls.connect:
                    proceed = self._connect(listener, id, pid, arguments)
                else:
                    self._check_change(pid, number, arguments)
            except OSError as refusal:
                error = refusal.errno or errno.EPERM
                proceed = False
            except (ValueError, OverflowError, struct.error):
                error = errno.EINVAL
                proceed = False
            with suppress(OSError):
                call("ioctl", listener, _ANSWER, struct.pack("QqiI", id, 0, -error, proceed))

    def _check_change(self, pid: int, number: int, arguments: list[int]) -> None:
        assert self._calls
        folder = ctypes.c_int(arguments[0]).value
        follow = number not in self._calls.by_link
        if number in self._calls.by_file:
            address = 0
        elif number in self._calls.by_folder:
            address = arguments[1]
            flags = self._calls.by_folder[number]
            follow = not (flags and arguments[flags] & 0x100)  # AT_SYMLINK_NOFOLLOW
        else:
            folder = -1
            address = arguments[0]
        name = _memory(pid, address, 4096) if address else b""
        path = _resolve(pid, folder, name, follow)
        if os.path.lexists(path) and not self._plan.may_write(path):
            raise OSError(errno.EACCES, path)

    def _connect(self, listener: int, id: int, pid: int, arguments: list[int]) -> bool:
        """Allow a connection only to the command's own servers. Returns whether it is still to be made."""
        address = _memory(pid, arguments[1], min(arguments[2], 128))
        (family,) = struct.unpack_from("H", address)
        if family == socket.AF_UNIX:
            if address[2:3] == b"\0":  # an abstract socket, which Landlock's scope checks
                allowed = abi_version() >= _WITH_SCOPES
            else:
                allowed = self._plan.may_write(_resolve(pid, -1, address[2:], follow=True))
            if not allowed:
                raise OSError(errno.ECONNREFUSED, "not the command's own socket")
        if family not in (socket.AF_INET, socket.AF_INET6):
            return True

        packed = address[4:8] if family == socket.AF_INET else address[8:24]
        host = ipaddress.ip_address(packed)
        plain = getattr(host, "ipv4_mapped", None) or host
        port = int.from_bytes(address[2:4], "big")
        if not (plain.is_loopback or plain.is_unspecified):
            raise OSError(errno.ENETUNREACH, str(host))
        if not _is_own_port(port):
            raise OSError(errno.ECONNREFUSED, str(host))
        # The caller could change the address after we have read it. So we connect, and hand over the socket.
        number = ctypes.c_int(arguments[0]).value
        with open(f"/proc/{pid}/fdinfo/{number}") as info:
            flags = int(info.read().split()[3], 8)
        with socket.socket(family) as connection:
            connection.settimeout(2)
            connection.connect((str(host), port))
            connection.setblocking(not flags & os.O_NONBLOCK)
            replacement = struct.pack("QIIII", id, 1, connection.fileno(), number, flags & os.O_CLOEXEC)
            call("ioctl", listener, _REPLACE_FILE, replacement)
        return False


def _check_socket(family: int, kind: int, protocol: int) -> None:
    is_tcp = kind & 0xF == socket.SOCK_STREAM and protocol in (0, socket.IPPROTO_TCP)
    if family in (socket.AF_INET, socket.AF_INET6) and is_tcp:
        return
    if family not in (socket.AF_UNIX, socket.AF_NETLINK):
        raise OSError(errno.ENETUNREACH, "not a local socket")


def _memory(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _resolve(pid: int, folder: int, name: bytes, follow: bool) -> str:
    """The real path that a process means by a name, in its open `folder` or else in its current one."""
    start = f"/proc/{pid}/fd/{folder}" if folder >= 0 else f"/proc/{pid}/cwd"
    text = os.fsdecode(name.partition(b"\0")[0])
    path = os.path.join(start, text.replace("/proc/self/", f"/proc/{pid}/"))
    if follow or not os.path.islink(path):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _is_own_port(port: int) -> bool:
    """Whether something listens on the port, and all that does was started by the command."""
    listening = set()
    for table in glob.glob("/proc/net/tcp") + glob.glob("/proc/net/tcp6"):
        with open(table) as rows:
            for row in map(str.split, rows):
                if row[3] == "0A" and row[1].endswith(f":{port:04X}"):
                    listening.add(f"socket:[{row[9]}]")
    if not listening:
        return False
    parent_of = parents()
    family = [os.getpid()]
    for member in family:
        family += [pid for pid, parent in parent_of.items() if parent == member]
        for file in glob.glob(f"/proc/{member}/fd/*"):
            with suppress(OSError):
                listening.discard(os.readlink(file))
    return not listening
