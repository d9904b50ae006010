"""guardrail launch"""

import os
import sys
import tempfile
import warnings
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import structlog
import typer

from guardrail.cli.common import ClassifierName, MaxBody, Port, print_json, say
from guardrail.cli.serve import AnthropicUrl, JournalFolder, OpenAIUrl, Workspace
from guardrail.errors import InputError, WorkspaceError
from guardrail.guard import Guard
from guardrail.launch import BaseUrls, Launch, recognise, summary
from guardrail.launch.process import exit_as, run_in_foreground
from guardrail.verdicts.detect import detect_check
from guardrail.viewer.page import page_routes
from guardrail.workspace.home import private

DEFAULT_POLICY, WITHOUT_TESTS = "no-regressions", "default"
# Warnings that are not shown: the opening lines name the check, and the summary names a retry that was held.
_LEFT_OUT = ("guardrail.check_chosen", "guardrail.no_check", "guardrail.tools_block_rollback")
_LEFT_OUT_BY_DEFAULT = (*_LEFT_OUT, "guardrail.not_calibrated")  # by default an alarm only nudges, once


def command(
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as `claude` or `codex`.")],
    policy: Annotated[
        str | None, typer.Option(help=f"A preset's name or a YAML file. Default: {DEFAULT_POLICY}.")
    ] = None,
    port: Port = 0,
    openai_url: OpenAIUrl = None,
    anthropic_url: AnthropicUrl = None,
    workspace: Workspace = None,
    journal: JournalFolder = None,
    classifier: ClassifierName = None,
    store: Annotated[
        str | None,
        typer.Option(envvar="GUARDRAIL_STORE", help="Where sessions' edits are kept for a resume."),
    ] = None,
    max_body: MaxBody = 32,
    json: Annotated[
        bool, typer.Option("--json", help="Print only JSON. The agent's output goes to standard error.")
    ] = False,
) -> None:
    """Run Claude Code, Codex or another agent under the guard, in the present folder."""
    agent = recognise(words, os.environ, Path.cwd())
    upstreams = agent.upstreams(BaseUrls(openai_url, anthropic_url))
    folder = (workspace or agent.workspace()).resolve()
    if not folder.is_dir():
        raise InputError("the workspace is not a folder", folder)
    with _warnings_for_a_person(_LEFT_OUT if policy else _LEFT_OUT_BY_DEFAULT):
        guard, about_check = _choose_guard(policy, classifier, folder)
        launch = Launch(agent, guard, upstreams)
        routes = page_routes(journal, guard)
        settings: dict[str, Any] = {"workspace": folder, "journal": journal, "max_body": max_body * 2**20}
        with (
            tempfile.TemporaryDirectory(prefix="guardrail-") as scratch,
            launch.serving(
                Path(scratch), port, routes, store=store or private("server"), **settings
            ) as pointed,
        ):
            hosts = dict.fromkeys(urlsplit(url).netloc.rpartition("@")[2] for url in upstreams if url)
            _tell(f"Guarding {agent.name} in {folder} with the policy {guard.policy.name}.")
            _tell(f"Its requests go on to {' and '.join(hosts)}. {about_check}")
            if journal:
                _tell(f"See and steer it at http://127.0.0.1:{pointed.port}/view")
            output = sys.stderr.fileno() if json else None
            status = run_in_foreground(pointed.words, pointed.environment, output)
    if json:
        print_json({"status": status, "policy": guard.policy.name, **summary.as_json(launch)})
    if not (json and launch.runs):
        for line in summary.as_lines(launch):
            _tell(line)
    if pointed.advice and launch.runs:
        _tell(pointed.advice)
    exit_as(status)


def _choose_guard(policy: str | None, classifier: str | None, folder: Path) -> tuple[Guard, str]:
    """The guard, and a sentence on its check. The default policy gives way where it could do nothing."""
    guard = Guard(policy or DEFAULT_POLICY, classifier=classifier)
    check = detect_check(folder) if guard.policy.check == "auto" else guard.policy.check
    if not (policy or check):
        why = "No tests were found, so it only nudges. Name a test command as `check:` in a policy."
        return Guard(WITHOUT_TESTS, classifier=classifier), why
    try:
        # What cannot work is refused now, and not in mid-session. Only a request will name the model.
        guard.watch(folder, model="").close()
    except WorkspaceError as error:
        if policy:
            raise
        return Guard(WITHOUT_TESTS, classifier=classifier), f"It only nudges here: {error}."
    if not check:
        return guard, "No tests were found, so no check runs." if guard.policy.check else "No check runs."
    if guard.policy.check_sandbox:
        return guard, f"The check is `{check}`. It runs in a sandbox."
    return guard, f"The check is `{check}`. It runs with your rights, outside the agent's sandbox."


@contextmanager
def _warnings_for_a_person(left_out: Collection[str]) -> Iterator[None]:
    """Print each warning once, but for those `left_out`. In a terminal, wait for the agent to end."""
    seen: set[str] = set()
    later: list[str] = []
    show = later.append if sys.stderr.isatty() else _tell

    def note(text: str) -> None:
        if text not in seen:
            seen.add(text)
            show(f"Warning: {text}")

    def take(_: object, __: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
        name = event.pop("event")
        event.pop("run_id", None)
        if name not in left_out:
            why = event.pop("why", None) or name
            note(" ".join([why, *(f"({key}: {value})" for key, value in event.items())]))
        raise structlog.DropEvent

    before = structlog.get_config()["processors"]
    structlog.configure(processors=[take])
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(str(message).removeprefix("guardrail: "))
            yield
    finally:
        structlog.configure(processors=before)
        for text in later:
            _tell(text)


def _tell(text: str) -> None:
    with suppress(OSError):  # the terminal may be gone, and the exit status is still the agent's
        say(text if text.startswith(" ") else f"guardrail: {text}", stderr=True)
