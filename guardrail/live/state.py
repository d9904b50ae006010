"""A run as JSON, and back. Readings are not stored: they follow from the steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from guardrail.errors import InputError, too_new
from guardrail.interventions.attempts import Attempt
from guardrail.interventions.fork import Forking
from guardrail.monitor.spend import Spend
from guardrail.rules.actions import Fork
from guardrail.rules.ledger import Ledger
from guardrail.trajectory.dialects import plain
from guardrail.trajectory.journal import Journal
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.step import Call, Step, Usage
from guardrail.trajectory.transcript import Checkpoint
from guardrail.util import yaml_file
from guardrail.workspace import Tracker

if TYPE_CHECKING:
    from guardrail.run import Run

FORMAT, MARK = 1, "guardrail_state"
_RUN = ("run_id", "task_id", "done", "outcome", "cannot")
_STEERING = ("held_out", "answered", "stopped_by", "reply")
Json = dict[str, Any]


def dump(run: Run) -> Json:
    scene, steering, recorder = run._scene, run._steering, run._recorder
    table: dict[int, tuple[int, Checkpoint]] = {}  # branches share most of their checkpoints

    def numbered(path: Sequence[Checkpoint]) -> list[int]:
        return [table.setdefault(id(checkpoint), (len(table), checkpoint))[0] for checkpoint in path]

    def attempt(made: Attempt) -> Json:
        return {**_fields(made), "path": numbered(made.path)}

    state: Json = {MARK: FORMAT, "path": numbered(scene.trail.path), "fork": None}
    if fork := steering.fork:
        options = fork.options.model_dump(by_alias=True)
        attempts = {"home": attempt(fork.home), "attempts": [attempt(made) for made in fork.attempts]}
        state["fork"] = {**_fields(fork), **attempts, "options": options}
    state.update(
        {name: getattr(run, name) for name in _RUN},
        steering={name: getattr(steering, name) for name in _STEERING},
        decisions=[_fields(made) for made in (*steering.interventions, *steering.held)],
        checkpoints=[_checkpoint(checkpoint) for _, checkpoint in table.values()],
        bill=_fields(scene.bill),
        ledger=_fields(scene.ledger),
        drop_block=scene.drop_block,
        verdicts=scene.files.verdicts,
        where=str(run.workspace) if isinstance(run.workspace, Path) else None,
        workspace=scene.files.workspace.state() if scene.files.workspace else scene.files.suspended,
        tracker=scene.files.tracker.state() if scene.files.tracker and not run.done else None,
        journal=str(recorder.journal.path) if recorder.journal else None,
        logged=sorted(recorder.logged),
    )
    return dict(plain(state))


def check(state: object) -> None:
    if not isinstance(state, Mapping) or MARK not in state:
        raise InputError("this is not what run.state() returns")
    if state[MARK] > FORMAT:
        raise InputError(f"this state's {too_new(state[MARK], FORMAT)}")


def load(run: Run, state: Mapping[str, Any]) -> None:
    state = plain(state)  # a copy, so that one state can be resumed again
    scene, steering, recorder = run._scene, run._steering, run._recorder
    table = [_read_checkpoint(checkpoint) for checkpoint in state["checkpoints"]]

    def attempt(made: Json) -> Attempt:
        return Attempt(**{**made, "path": [table[number] for number in made["path"]]})

    scene.trail.install([table[number] for number in state["path"]])
    scene.bill, scene.ledger = Spend(**state["bill"]), Ledger(**state["ledger"])
    scene.drop_block, scene.files.verdicts = state["drop_block"], state["verdicts"]
    if fork := state["fork"]:
        attempts = {"home": attempt(fork["home"]), "attempts": [attempt(made) for made in fork["attempts"]]}
        steering.fork = Forking(**{**fork, **attempts, "options": yaml_file.validate(fork["options"], Fork)})
    vars(steering).update(state["steering"])
    for made in state["decisions"]:
        (steering.held if made["held"] else steering.interventions).append(Intervention(**made))
    vars(run).update({name: state[name] for name in _RUN})
    recorder.logged = set(state["logged"])
    recorder.journal = Journal(Path(state["journal"])) if state["journal"] else None
    scene.files.suspended = state["workspace"]
    if state["tracker"] and scene.files.where is not None:
        with recorder.shield("workspace"):
            scene.files.tracker = Tracker(scene.files.where, resume=state["tracker"])
    with recorder.shield("monitor"):
        run.reading = scene.trail.read()


def _fields(value: Any) -> Json:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _checkpoint(checkpoint: Checkpoint) -> Json:
    step, folded = checkpoint.step, checkpoint.folded
    written = {
        **_fields(step),
        "calls": [*map(_fields, step.calls)],
        "usage": step.usage and _fields(step.usage),
    }
    return {**_fields(checkpoint), "step": written, "folded": folded and _checkpoint(folded)}


def _read_checkpoint(stored: Json) -> Checkpoint:
    step, folded = stored["step"], stored["folded"]
    calls = tuple(Call(**_tupled(call)) for call in step["calls"])
    read = Step(**{**step, "calls": calls, "usage": step["usage"] and Usage(**step["usage"])})
    return Checkpoint(**{**_tupled(stored), "step": read, "folded": folded and _read_checkpoint(folded)})


def _tupled(stored: Json) -> Json:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
