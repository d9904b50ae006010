"""Lets a command in a sandbox with no network reach the guard's server, by way of a Unix socket.

This file is also run inside the sandbox, as a script, so it imports only the standard library.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def forward(listener: socket.socket, connect: Callable[[], socket.socket]) -> None:
    """In the background, join each connection to `listener` with a new one from `connect`."""

    def accept() -> None:
        with suppress(OSError):  # the listener was shut down
            while True:
                threading.Thread(target=_join, args=(listener.accept()[0], connect), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def _join(near: socket.socket, connect: Callable[[], socket.socket]) -> None:
    with suppress(OSError), near, connect() as far:
        back = threading.Thread(target=_copy, args=(far, near), daemon=True)
        back.start()
        _copy(near, far)
        back.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def main(folder: Path) -> int:
    """Run the command that `command.json` in `folder` describes. Its `port` leads to the socket."""
    command = json.loads((folder / "command.json").read_text(encoding="utf-8"))

    def connect() -> socket.socket:
        far = socket.socket(socket.AF_UNIX)
        far.connect(str(folder / "socket"))
        return far

    if command["isolated"]:
        forward(socket.create_server(("127.0.0.1", command["port"])), connect)
    try:
        return subprocess.call(command["words"], env=os.environ | command["variables"])
    except OSError as error:
        print(f"{error}; list the program's folder under `mounts`")
        return 127


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent))
