"""A run's state as JSON, and back. Readings are not stored: they follow from the steps."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from guardrail.attempts import Attempt, RuleStop
from guardrail.errors import InputError, too_new
from guardrail.monitor.self_calibration import Calibration
from guardrail.monitor.spend import ModelCall, Spend
from guardrail.rules.actions import Fork
from guardrail.rules.ledger import Ledger
from guardrail.state.recorder import Recorder
from guardrail.state.run_state import ForkState, RunState, Subagent
from guardrail.trajectory.content import to_json
from guardrail.trajectory.journal import Journal
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.step import Call, Step, Usage
from guardrail.trajectory.transcript import Checkpoint
from guardrail.trajectory.verdict import Verdict
from guardrail.util import yaml_file
from guardrail.workspace import Tracker

FORMAT, MARK = 2, "guardrail_state"
Json = dict[str, Any]
Dumped = dict[int, tuple[object, Any]]  # objects that never change, by id(), each with its JSON


def _keys(same: str, **renamed: str) -> dict[str, str]:
    return {**{key: key for key in same.split()}, **renamed}


# By class, each stored key and the field that it fills. A key never changes: when a field is renamed, write
# `key="new_name"`. A field that a later release adds needs a default, since older states lack its key.
KEYS: dict[type, dict[str, str]] = {
    Usage: _keys("input output cached cache_write record"),
    Call: _keys(
        "name arguments result kind command files edited ran_tests failed waits submits side_effect hosted"
        " awaits_verdict"
    ),
    Step: _keys("text reasoning calls prompt cut_off usage ending opaque has_stop_reason"),
    Checkpoint: _keys(
        "number step messages length size style open final handed_in risk alarm files summary",
        moment="taken_at",
        said="person_texts",
        sealed="summarised_by_host",
        folded="before_summary",
    ),
    Intervention: _keys("step action rule reason details held"),
    Spend: _keys(
        "steps unread_steps tokens guard_tokens started"
        " counted_tokens counted_size estimated priced_calls priced_cost"
    ),
    Calibration: _keys("threshold false_alarms basis runs record entry peak"),
    Ledger: _keys(
        "interventions extra_steps retries sent_back acted_at fired stage", rests_until="cooldown_until"
    ),
}


def dump(state: RunState, recorder: Recorder, dumped: Dumped | None = None) -> Json:
    """What is in `dumped` from the last call is not converted again, and is the same object in the result."""
    dumped = {} if dumped is None else dumped
    earlier = dumped.copy()
    dumped.clear()

    def dump_once(value: object) -> Any:
        dumped[id(value)] = earlier.get(id(value)) or (value, to_json(_dump(value)))
        return dumped[id(value)][1]

    table: dict[int, tuple[int, Checkpoint]] = {}  # by id(), since branches share most of their checkpoints

    def dump_path(path: Sequence[Checkpoint]) -> list[int]:
        return [table.setdefault(id(checkpoint), (len(table), checkpoint))[0] for checkpoint in path]

    def dump_attempt(attempt: Attempt) -> Json:
        return {
            "name": attempt.name,
            "index": attempt.index,
            "environment": attempt.environment,
            "path": dump_path(attempt.path),
            "ending": attempt.ending,
            "passed": attempt.passed,
            "tests_passed": attempt.tests_passed,
            "model": attempt.model,
            "finished": attempt.answered,
            **_dump_stop(attempt.stop),
        }

    files, fork = state.files, state.fork
    stored = {
        MARK: FORMAT,
        "run_id": state.log.run_id,
        "task_id": state.task_id,
        "model": state.host_model,
        "done": state.outcome is not None,
        "outcome": state.outcome,
        "cannot": list(state.cannot),
        "path": dump_path(state.history.path),
        "fork": fork
        and {
            "rule": fork.rule,
            "options": fork.options.model_dump(by_alias=True),
            "origin": fork.origin,
            "home": dump_attempt(fork.first),
            "lesson": fork.lesson,
            "hints": fork.hints,
            "attempts": [dump_attempt(attempt) for attempt in fork.branches],
            "branch": state.branch,
        },
        "retried": [dump_attempt(attempt) for attempt in state.retried],
        "attempt_origin": state.attempt_origin,
        "subagents": {run_id: list(subagent) for run_id, subagent in state.subagents.copy().items()},
        "steering": {"held_out": state.held_out, "answered": state.answered, **_dump_stop(state.stop)},
        "decisions": [_dump(decision) for decision in (*state.interventions, *state.held)],
        "bill": _dump(state.spend),
        "step_verdicts": {number: asdict(verdict) for number, verdict in state.verdicts.items()},
        "confidences": state.confidences,
        "calibrations": {model: _dump(found) for model, found in state.calibrations.items()},
        "chosen_model": state.chosen_model,
        "calls_made": sorted(state.calls_made),
        "reviewed": state.reviewed,
        "limit": state.limit,
        "ledger": _dump(state.ledger),
        "drop_block": state.drop_block,
        "environment": state.environment,
        "where": str(files.where) if isinstance(files.where, Path) else None,
        "workspace": files.workspace.state() if files.workspace else files.suspended,
        "tracker": files.tracker.state() if files.tracker else None,
        "journal": str(recorder.journal.path) if recorder.journal else None,
        "journal_backup": b64encode(recorder.journal.backup).decode() if recorder.journal else None,
        "logged": sorted(state.log.logged),
    }
    return {
        **to_json(stored),
        "results": dict(state.verifiers.cache.values),
        "checkpoints": [dump_once(checkpoint) for _, checkpoint in table.values()],
        "model_calls": [dump_once(call) for call in state.spend.calls],
    }


def without_files(stored: Mapping[str, Any]) -> Json:
    """The state of a run that goes on with no workspace. Its other attempts are of no use without one."""
    files = dict.fromkeys(("where", "workspace", "tracker", "fork"))
    return {**stored, **files, "retried": [], "cannot": [*stored["cannot"], "workspace"]}


def validate(stored: object) -> None:
    if not isinstance(stored, Mapping) or MARK not in stored:
        raise InputError("this is not what run.state() returns")
    if stored[MARK] > FORMAT:
        raise InputError(f"this state's {too_new(stored[MARK], FORMAT)}")


def load(stored: Mapping[str, Any], state: RunState, recorder: Recorder) -> None:
    """Fill a new state and its recorder."""
    stored = to_json(stored)  # a copy, so that one state can be resumed again
    checkpoints = [_load_checkpoint(checkpoint) for checkpoint in stored["checkpoints"]]

    def load_attempt(attempt: Json) -> Attempt:
        path = [checkpoints[number] for number in attempt["path"]]
        return replace(
            state.attempt_at(path, attempt["finished"]),
            name=attempt.get("name", str(attempt["index"])),
            index=attempt["index"],
            environment=attempt.get("environment", ""),
            ending=attempt["ending"],
            stop=_load_stop(attempt),
            passed=attempt["passed"],
            tests_passed=attempt.get("tests_passed", 0),
            model=attempt.get("model"),
        )

    state.verdicts = {int(n): Verdict.from_stored(v) for n, v in stored.get("step_verdicts", {}).items()}
    steering = stored["steering"]
    state.switch_to([checkpoints[n] for n in stored["path"]], steering["answered"], _load_stop(steering))
    if fork := stored["fork"]:
        state.branch = fork["branch"]
        state.fork = ForkState(
            rule=fork["rule"],
            options=yaml_file.validate(fork["options"], Fork),
            origin=fork["origin"],
            first=load_attempt(fork["home"]),
            lesson=fork["lesson"],
            hints=fork["hints"],
            branches=[load_attempt(attempt) for attempt in fork["attempts"]],
        )
    for decision in stored["decisions"]:
        (state.held if decision["held"] else state.interventions).append(_load(Intervention, decision))
    state.task_id, state.outcome, state.cannot = stored["task_id"], stored["outcome"], stored["cannot"]
    state.host_model = stored.get("model")
    state.held_out, state.drop_block = steering["held_out"], stored["drop_block"]
    state.spend, state.ledger = _load(Spend, stored["bill"]), _load(Ledger, stored["ledger"])
    state.environment = stored.get("environment", "")
    if stored[MARK] == 1:  # it does not say what each step used
        state.spend.priced_cost, state.spend.estimated = None, not state.spend.counted_tokens
    else:
        state.spend.calls = [
            ModelCall(step, m, _load(Usage, usage)) for step, m, usage in stored["model_calls"]
        ]
        state.retried = [load_attempt(attempt) for attempt in stored["retried"]]
        state.chosen_model, state.limit = stored["chosen_model"], stored["limit"]
        state.calls_made, state.reviewed = set(stored["calls_made"]), stored["reviewed"]
        state.attempt_origin = stored["attempt_origin"]
    state.confidences = {int(number): value for number, value in stored.get("confidences", {}).items()}
    state.calibrations = {model: _load(Calibration, c) for model, c in stored.get("calibrations", {}).items()}
    state.subagents = {run_id: Subagent(*each) for run_id, each in stored.get("subagents", {}).items()}
    state.log.logged = set(stored["logged"])
    if stored["journal"]:
        recorder.journal = Journal.resume(
            Path(stored["journal"]), b64decode(stored.get("journal_backup", ""))
        )
    state.files.suspended = stored["workspace"]
    if stored["tracker"] and state.files.where is not None:
        with state.log.catch("workspace"):
            state.files.tracker = Tracker(state.files.where, resume=stored["tracker"])


def _dump(value: Any) -> Any:
    if keys := KEYS.get(type(value)):
        return {key: _dump(getattr(value, name)) for key, name in keys.items()}
    return [_dump(item) for item in value] if isinstance(value, tuple) else value


def _load(kind: type, stored: Json, **loaded: Any) -> Any:
    fields = {name: stored[key] for key, name in KEYS[kind].items() if key in stored}
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()} | loaded)


def _load_checkpoint(stored: Json) -> Any:
    step, folded = stored["step"], stored["folded"]
    calls = tuple(_load(Call, call) for call in step["calls"])
    step = _load(Step, step, calls=calls, usage=step["usage"] and _load(Usage, step["usage"]))
    return _load(Checkpoint, stored, step=step, before_summary=folded and _load_checkpoint(folded))


def _dump_stop(stop: RuleStop | None) -> Json:
    return {"stopped_by": stop and stop.rule, "reply": stop and stop.reply}


def _load_stop(stored: Json) -> RuleStop | None:
    return RuleStop(stored["stopped_by"], stored["reply"]) if stored["stopped_by"] else None
