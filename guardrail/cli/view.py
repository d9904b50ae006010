"""The commands that watch and steer live runs."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail.cli.common import (
    AllowHost,
    ClassifierName,
    Host,
    Json,
    Labels,
    Port,
    SkipBroken,
    Token,
    print_json,
    say,
)
from guardrail.cli.reports import PolicyToRead
from guardrail.cli.runs import ProjectRuns, describe_question, read_index
from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.server.access import Access, page_server
from guardrail.state.steering import require_person
from guardrail.util.text import count, shorten
from guardrail.viewer import actions
from guardrail.viewer.actions import DEFAULT_FILE, PageLabels
from guardrail.viewer.page import RunsPage
from guardrail.viewer.summary import RunOverview


def view(
    runs: ProjectRuns = None,
    port: Port = 8788,
    labels: Labels = None,
    save_labels: Annotated[
        Path, typer.Option(help="Where labels go for runs that have no journal.")
    ] = DEFAULT_FILE,
    policy: PolicyToRead = "observe",
    classifier: ClassifierName = None,
    host: Host = "127.0.0.1",
    token: Token = None,
    allow_host: AllowHost = None,
    skip_broken: SkipBroken = False,
    json: Json = False,
) -> None:
    """Serve a page that shows runs as they happen, and lets you label and steer them."""
    access = Access(host, token, allow_host or ())
    verdicts = PageLabels(labels, save_labels)
    index, found = read_index(runs, skip_broken, Guard(policy, classifier=classifier))
    listener = page_server(RunsPage(index, verdicts).routes, port, access)
    if json:
        print_json({"url": listener.url, "runs": len(found)})
    else:
        say(f"Showing {count(len(found), 'run')} at {listener.url}")
        advice = "Ctrl-C stops this."
        if token:
            advice = f"The browser asks for a password: give the token. {advice}"
        say(advice)
    sys.stdout.flush()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again once it has stopped
    with suppress(KeyboardInterrupt):
        listener.run()


steer = typer.Typer(help="Steer live runs through their journal folder.", rich_markup_mode=None)

Journals = Annotated[Path, typer.Argument(help="A folder of journals, or one journal.")]
RunId = Annotated[str, typer.Argument(help="The run, as `guardrail runs` lists it.")]
QuestionId = Annotated[
    str | None, typer.Option("--question", metavar="ID", help="Which call, if the run asks about several.")
]


@steer.command()
def nudge(journals: Journals, run_id: RunId, text: str, json: Json = False) -> None:
    """Give the agent a note, after its next step."""
    _report(json, actions.nudge(_find(journals, run_id), text), run_id=run_id, action="nudge", received=False)


@steer.command()
def stop(journals: Journals, run_id: RunId, json: Json = False) -> None:
    """End a run after its next step."""
    _report(json, actions.stop(_find(journals, run_id)), run_id=run_id, action="stop", received=False)


@steer.command()
def pause(journals: Journals, json: Json = False) -> None:
    """Hold every rule's action, for all runs of this folder. Limits and `before` rules still apply."""
    index, runs = read_index([journals], skip_broken=True)
    for run in runs:
        if run.is_open:
            require_person(run.process, run.client)
    _report(json, actions.pause(index, True), paused=True)


@steer.command()
def resume(journals: Journals, json: Json = False) -> None:
    """Let rules act again."""
    index, _ = read_index([journals], skip_broken=True)
    _report(json, actions.pause(index, False), paused=False)


@steer.command()
def approve(journals: Journals, run_id: RunId, question: QuestionId = None, json: Json = False) -> None:
    """Allow the call that a run is asking about."""
    _answer(_find(journals, run_id), question, True, json)


@steer.command()
def deny(journals: Journals, run_id: RunId, question: QuestionId = None, json: Json = False) -> None:
    """Refuse the call that a run is asking about."""
    _answer(_find(journals, run_id), question, False, json)


def _answer(run: RunOverview, question_id: str | None, approved: bool, as_json: bool) -> None:
    questions = [question for question in run.questions if question_id in (None, question["id"])]
    if not questions:
        raise InputError(f"run {run.run_id!r} is not waiting for that answer; it may have timed out or ended")
    if len(questions) > 1:
        listed = "".join(f"\n  {question['id']}: {describe_question(question)}" for question in questions)
        raise InputError(f"this run asks about {count(len(questions), 'call')}; give --question:{listed}")
    said = f"{actions.answer(run, questions[0]['id'], approved)}: {describe_question(questions[0])}"
    _report(as_json, said, run_id=run.run_id, approved=approved, question=questions[0])


def _find(journals: Path, run_id: str) -> RunOverview:
    """Of several runs with this id, the one that has not ended. Another broken file must not prevent it."""
    _, runs = read_index([journals], skip_broken=True)
    named = [run for run in runs if run.run_id == run_id]
    if not named:
        known = [run.run_id for run in runs if run.is_open]
        raise InputError(shorten(unknown("live run", run_id, known), 400), journals)
    live = [run for run in named if run.state in ("waiting", "running")] or [r for r in named if r.is_open]
    if len(live) > 1:
        cause = f"{len(live)} live runs have the id {run_id!r}; name one's file, such as {live[-1].file}"
        raise InputError(cause, journals)
    return (live or named)[0]


def _report(as_json: bool, sentence: str, **fields: Any) -> None:
    if as_json:
        print_json(fields)
    else:
        say(sentence)
