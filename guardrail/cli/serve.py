"""guardrail serve"""

import gc
import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from guardrail.cli.common import (
    AllowHost,
    ClassifierName,
    Host,
    Json,
    MaxBody,
    PolicyName,
    Port,
    Token,
    print_json,
    say,
)
from guardrail.errors import InputError
from guardrail.launch.agents.base import ANTHROPIC_URL, OPENAI_URL
from guardrail.server import Server, ServerSettings
from guardrail.server.access import Access
from guardrail.server.settings import PolicyWatcher
from guardrail.viewer.page import page_routes
from guardrail.workspace.home import private

OPEN_FILES = 10_240
PROVIDERS = {"openai": OPENAI_URL, "anthropic": ANTHROPIC_URL}

OpenAIUrl = Annotated[str | None, typer.Option("--openai-url", help="The base URL for OpenAI's APIs.")]
AnthropicUrl = Annotated[
    str | None, typer.Option("--anthropic-url", help="The base URL for Anthropic's API.")
]
Workspace = Annotated[Path | None, typer.Option("--workspace", help="The agent's folder.")]
JournalFolder = Annotated[Path | None, typer.Option("--journal", help="A folder for the journals.")]


def command(
    policy: PolicyName = "default",
    port: Port = 8787,
    openai_url: OpenAIUrl = None,
    anthropic_url: AnthropicUrl = None,
    workspace: Workspace = None,
    journal: JournalFolder = None,
    classifier: ClassifierName = None,
    store: Annotated[
        str | None,
        typer.Option(envvar="GUARDRAIL_STORE", help="Where conversations are kept: a folder or redis://..."),
    ] = None,
    host: Host = "127.0.0.1",
    token: Token = None,
    allow_host: AllowHost = None,
    max_body: MaxBody = 32,
    json: Json = False,
) -> None:
    """Guard any agent that calls OpenAI's or Anthropic's API through this proxy."""
    access = Access(host, token, allow_host or ())
    watcher = PolicyWatcher(policy, classifier)
    if workspace is None and (needs := watcher.guard.policy.needs_workspace):
        raise InputError(
            f"{needs} needs the agent's folder: pass --workspace, or say `files: none` in the policy"
        )
    # If any URL is given, no other is assumed, so that a gateway's key cannot go to a provider.
    flags = {"openai": openai_url, "anthropic": anthropic_url}
    variables = {name: os.environ.get(f"{name.upper()}_BASE_URL") or None for name in PROVIDERS}
    urls = next((given for given in (flags, variables) if any(given.values())), dict(PROVIDERS))
    settings = ServerSettings(
        watcher.guard,
        urls["openai"],
        urls["anthropic"],
        workspace,
        journal,
        store=store or private("server"),
        reload=watcher.changed,
        max_body=max_body * 2**20,
    )
    server = Server(settings, port, access, page_routes(journal, watcher.guard))
    if json:
        addresses = {name: getattr(server, name) for name in ("url", "openai_url", "anthropic_url")}
        print_json({**addresses, "view_url": f"{server.page_url}/view"})
    else:
        say(f"Guarding with the policy {watcher.guard.policy.name!r}. Point your agent here:")
        for provider, url in (("openai", server.openai_url), ("anthropic", server.anthropic_url)):
            if urls[provider]:
                say(f"  {provider.upper()}_BASE_URL={url}")
        if journal:
            say(f"See and steer its runs at {server.page_url}/view")
    sys.stdout.flush()
    # Each stream takes two file descriptors, and a shell often allows only 256 or 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    gc.freeze()  # or each full collection would walk all that was imported, in the middle of a request
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again once it has stopped
    with suppress(KeyboardInterrupt):
        server.run()
