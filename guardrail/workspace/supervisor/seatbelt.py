"""Confines a command on macOS, with Seatbelt. This has not been tested on a Mac."""

import os
import re
import subprocess
from contextlib import suppress

from nono_py import AccessMode, CapabilitySet, apply

from . import Plan


def confine(plan: Plan) -> None:
    ports = [] if plan.network else _listening_ports()
    apply(capabilities(plan, ports))


def capabilities(plan: Plan, machine_ports: list[int]) -> CapabilitySet:
    """What the command may do. Of the loopback's ports, those in `machine_ports` are refused."""
    allowed = CapabilitySet()
    for path, (source, writable) in plan.mounts.items():
        if not source:
            allowed.platform_rule(f"(allow file-read-data (literal {_quoted(path)}))")
            continue
        allow = allowed.allow_path if os.path.isdir(path) else allowed.allow_file
        mode = AccessMode.READ_WRITE if writable else AccessMode.READ
        with suppress(FileNotFoundError, PermissionError):
            allow(path, mode)
    allowed.platform_rule("(allow file-read-metadata)")  # programs look for settings in the folders above
    allowed.platform_rule("(allow ipc-posix-sem*)")  # for multiprocessing
    if plan.network:
        return allowed

    allowed.block_network()
    allowed.allow_localhost_port(1)  # with any port allowed, the library lets a command open servers
    allowed.platform_rule('(allow network-outbound (remote tcp "localhost:*"))')
    for port in machine_ports:
        allowed.platform_rule(f'(deny network-outbound (remote tcp "localhost:{port}"))')
    for path in filter(plan.may_write, plan.mounts):
        allowed.platform_rule(f"(allow network-outbound (subpath {_quoted(path)}))")  # its own Unix sockets
    return allowed


def _quoted(path: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", path) + '"'


def _listening_ports() -> list[int]:
    table = subprocess.check_output(["/usr/sbin/netstat", "-an", "-p", "tcp"], text=True)
    return sorted({int(port) for port in re.findall(r"\.(\d+)\s+\S+\s+LISTEN", table)})
