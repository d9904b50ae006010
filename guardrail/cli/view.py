"""`guardrail view`."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from starlette.routing import Router

from guardrail.cli.common import (
    AllowHost,
    ClassifierName,
    Host,
    Json,
    Labels,
    Port,
    Runs,
    SkipBroken,
    Token,
    print_json,
    say,
)
from guardrail.cli.reports import PolicyToRead
from guardrail.cli.runs import read_index
from guardrail.guard import Guard
from guardrail.server.access import Access, AccessMiddleware
from guardrail.server.listener import Listener
from guardrail.util.text import count
from guardrail.viewer.actions import DEFAULT_FILE, PageLabels
from guardrail.viewer.page import RunsPage


def command(
    runs: Runs,
    port: Port = 8788,
    labels: Labels = None,
    save_labels: Annotated[
        Path, typer.Option(help="Where labels go for runs that have no journal.")
    ] = DEFAULT_FILE,
    policy: PolicyToRead = None,
    classifier: ClassifierName = None,
    host: Host = "127.0.0.1",
    token: Token = None,
    allow_host: AllowHost = None,
    skip_broken: SkipBroken = False,
    json: Json = False,
) -> None:
    """Serve a page that shows runs as they happen, and lets you label and steer them."""
    access, verdicts = Access(host, token, allow_host or ()), PageLabels(labels, save_labels)
    index, found = read_index(runs, skip_broken, Guard(policy or "observe", classifier=classifier))
    listener = Listener(AccessMiddleware(Router(RunsPage(index, verdicts).routes), access), host, port)
    if json:
        print_json({"url": listener.url, "runs": len(found)})
    else:
        say(f"Showing {count(len(found), 'run')} at {listener.url}")
        say(f"{'The browser asks for a password: give the token. ' if token else ''}Ctrl-C stops this.")
    sys.stdout.flush()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again once it has stopped
    with suppress(KeyboardInterrupt):
        listener.run()
