"""What a person can do to a listed run, from the page or the command line."""

from pathlib import Path

from guardrail.errors import InputError
from guardrail.state.steering import Steering
from guardrail.viewer.index import RunIndex
from guardrail.viewer.summary import RunOverview

NUDGE_LIMIT = 10_000  # characters


def nudge(run: RunOverview, text: str) -> None:
    """Have the agent of `run` read `text` after its next step."""
    if not text.strip() or len(text) > NUDGE_LIMIT:
        raise InputError(f"a nudge needs a text, of at most {NUDGE_LIMIT:,} characters")
    _steering(run).send(Path(run.file), "nudge", text)


def stop(run: RunOverview) -> None:
    """End `run` after its next step. A call that it is asking about is denied, so that the step can end."""
    steering = _steering(run)
    steering.send(Path(run.file), "stop")
    for question in run.questions:
        steering.answer(Path(run.file), question["id"], False)


def answer(run: RunOverview, question_id: str, approved: bool) -> None:
    """Tell `run` whether the call in the question with `question_id` is `approved`."""
    if not _steering(run).answer(Path(run.file), question_id, approved):
        raise InputError("the run is no longer waiting for this answer")


def pause(index: RunIndex, paused: bool) -> None:
    """Hold every rule's action in the journal folders of `index` if `paused`, or else allow them again."""
    for folder in index.journal_folders:
        Steering(folder).pause(paused)


def _steering(run: RunOverview) -> Steering:
    if not run.is_journal:
        raise InputError("only a run that writes a guardrail journal can be steered", run.file)
    if not run.is_open:
        raise InputError(f"run {run.run_id!r} has already ended ({run.outcome})")
    return Steering(Path(run.file).parent)
