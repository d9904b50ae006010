"""`guardrail steer`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail.cli.common import Json, print_json, say
from guardrail.cli.runs import describe_question, read_index
from guardrail.errors import InputError, unknown
from guardrail.util.text import count, shorten
from guardrail.viewer import actions
from guardrail.viewer.summary import RunOverview

command = typer.Typer(help="Steer live runs through their journal folder.", rich_markup_mode=None)

Journals = Annotated[Path, typer.Argument(help="A folder of journals, or one journal.")]
RunId = Annotated[str, typer.Argument(help="The run, as `guardrail runs` lists it.")]
QuestionId = Annotated[
    str | None, typer.Option("--question", metavar="ID", help="Which call, if the run asks about several.")
]


@command.command()
def nudge(journals: Journals, run_id: RunId, text: str, json: Json = False) -> None:
    """Give the agent a note, after its next step."""
    run = _find(journals, run_id)
    actions.nudge(run, text)
    _report(
        json,
        f"{run_id} gets the note after its next step.{_silence_warning(run)}",
        run_id=run_id,
        action="nudge",
    )


@command.command()
def stop(journals: Journals, run_id: RunId, json: Json = False) -> None:
    """End a run after its next step."""
    run = _find(journals, run_id)
    actions.stop(run)
    _report(json, f"{run_id} stops after its next step.{_silence_warning(run)}", run_id=run_id, action="stop")


@command.command()
def pause(journals: Journals, json: Json = False) -> None:
    """Hold every rule's action, for all runs of this folder. Limits and `before` rules still apply."""
    actions.pause(read_index([journals], skip_broken=True)[0], True)
    _report(json, "Interventions are paused. Limits and `before` rules still apply.", paused=True)


@command.command()
def resume(journals: Journals, json: Json = False) -> None:
    """Let rules act again."""
    actions.pause(read_index([journals], skip_broken=True)[0], False)
    _report(json, "Rules act again.", paused=False)


@command.command()
def approve(journals: Journals, run_id: RunId, question: QuestionId = None, json: Json = False) -> None:
    """Allow the call that a run is asking about."""
    _answer(_find(journals, run_id), question, True, json)


@command.command()
def deny(journals: Journals, run_id: RunId, question: QuestionId = None, json: Json = False) -> None:
    """Refuse the call that a run is asking about."""
    _answer(_find(journals, run_id), question, False, json)


def _answer(run: RunOverview, question_id: str | None, approved: bool, as_json: bool) -> None:
    questions = [question for question in run.questions if question_id in (None, question["id"])]
    if not questions:
        raise InputError(f"run {run.run_id!r} is not waiting for that answer; it may have timed out")
    if len(questions) > 1:
        listed = "".join(f"\n  {question['id']}: {describe_question(question)}" for question in questions)
        raise InputError(f"this run asks about {count(len(questions), 'call')}; give --question:{listed}")
    actions.answer(run, questions[0]["id"], approved)
    said = f"{'Approved' if approved else 'Denied'}: {describe_question(questions[0])}"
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


def _silence_warning(run: RunOverview) -> str:
    return " It has been silent for a while, and may have died." if run.state == "unfinished" else ""


def _report(as_json: bool, sentence: str, **fields: Any) -> None:
    if as_json:
        print_json(fields)
    else:
        say(sentence)
