"""A run's state as JSON, and back. Readings are not stored: they follow from the steps."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from guardrail.attempts import Attempt, RuleStop
from guardrail.errors import InputError, too_new
from guardrail.monitor.self_calibration import Calibration
from guardrail.monitor.spend import ModelCall, Spend
from guardrail.rules.rule import Fork
from guardrail.state.recorder import Recorder
from guardrail.state.run_state import ForkState, Ledger, RunState
from guardrail.trajectory.journal import Journal
from guardrail.trajectory.messages import Json, to_json
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.step import Call, Step, Usage
from guardrail.trajectory.transcript import Checkpoint
from guardrail.trajectory.verdict import Verdict
from guardrail.util import yaml_file
from guardrail.workspace import Tracker
from guardrail.workspace.effects import Subagent

FORMAT = 4
MARK = "guardrail_state"
Dumped = dict[int, tuple[object, Any]]  # objects that never change, by id(), each with its JSON


def _names(kind: Any, *left_out: str) -> list[str]:
    names = getattr(kind, "_fields", None) or [field.name for field in fields(kind)]
    return [name for name in names if name not in left_out]


# Fields are stored under their own names, so renaming one takes a new format and a step in `upgraded`.
_FIELDS: dict[type, list[str]] = {
    Usage: _names(Usage),
    Call: _names(Call, "changes"),
    Step: _names(Step),
    Checkpoint: _names(Checkpoint),
    Intervention: _names(Intervention),
    Spend: _names(Spend, "calls", "step_costs"),
    Calibration: _names(Calibration),
    Ledger: _names(Ledger),
}
# Those fields of `RunState` and of `Attempt` that are JSON as they are.
_PLAIN_STATE = (
    *("task_id", "host_model", "chosen_model", "held_out", "cannot", "branch", "attempt_origin"),
    *("environment", "reviewed", "drop_block", "limit", "outcome"),
)
_PLAIN_ATTEMPT = ("name", "index", "ending", "model", "environment", "passed", "tests_passed")


def dump(state: RunState, recorder: Recorder, dumped: Dumped) -> Json:
    """What is in `dumped` from the last call is not converted again, and is the same object in the result."""
    earlier = dumped.copy()
    dumped.clear()

    def dump_once(value: object) -> Any:
        dumped[id(value)] = earlier.get(id(value)) or (value, to_json(_dump(value)))
        return dumped[id(value)][1]

    table: dict[int, tuple[int, Checkpoint]] = {}  # by id(), since branches share most of their checkpoints

    def dump_path(path: Sequence[Checkpoint]) -> list[int]:
        return [table.setdefault(id(checkpoint), (len(table), checkpoint))[0] for checkpoint in path]

    def dump_attempt(attempt: Attempt) -> Json:
        plain = {name: getattr(attempt, name) for name in _PLAIN_ATTEMPT}
        return {**plain, "path": dump_path(attempt.path), "answered": attempt.answered, "stop": attempt.stop}

    def dump_fork(fork: ForkState) -> Json:
        return {
            **vars(fork),
            "options": fork.options.model_dump(by_alias=True),
            "first": dump_attempt(fork.first),
            "branches": [dump_attempt(attempt) for attempt in fork.branches],
        }

    files = state.files
    where = str(files.where) if isinstance(files.where, Path) else None
    workspace = files.workspace.state() if files.workspace else files.suspended
    journal = recorder.journal
    stored = {
        MARK: FORMAT,
        "run_id": state.log.run_id,
        "done": state.outcome is not None,
        **{name: getattr(state, name) for name in _PLAIN_STATE},
        "path": dump_path(state.history.path),
        "answered": state.answered,
        "stop": state.stop,
        "fork": state.fork and dump_fork(state.fork),
        "retried": [dump_attempt(attempt) for attempt in state.retried],
        "subagents": state.subagents.copy(),
        "decisions": [_dump(decision) for decision in (*state.interventions, *state.held)],
        "spend": _dump(state.spend),
        "ledger": _dump(state.ledger),
        "verdicts": {number: asdict(verdict) for number, verdict in state.verdicts.items()},
        "confidences": state.confidences,
        "calibrations": {model: _dump(found) for model, found in state.calibrations.items()},
        "calls_made": sorted(state.calls_made),
        "where": where,
        "workspace": workspace,
        "has_tools": files.has_tools,
        "tracker": files.tracker and files.tracker.state(),
        "journal": journal and str(journal.path),
        "journal_backup": journal and b64encode(journal.backup).decode(),
        "logged": sorted(state.log.logged),
    }
    return {
        **to_json(stored),
        "results": dict(state.verifiers.cache.values),
        "checkpoints": [dump_once(checkpoint) for _, checkpoint in table.values()],
        "model_calls": [dump_once(call) for call in state.spend.calls],
    }


def load(stored: Json, state: RunState, recorder: Recorder) -> None:
    """Fill a new state and its recorder from the result of `upgraded`."""
    checkpoints = [_load_checkpoint(checkpoint) for checkpoint in stored["checkpoints"]]

    def load_attempt(attempt: Json) -> Attempt:
        path = [checkpoints[number] for number in attempt["path"]]
        plain = {name: attempt[name] for name in _PLAIN_ATTEMPT}
        return replace(state.attempt_at(path, attempt["answered"]), stop=_load_stop(attempt), **plain)

    for name in _PLAIN_STATE:
        setattr(state, name, stored[name])
    state.switch_to(
        [checkpoints[number] for number in stored["path"]], stored["answered"], _load_stop(stored)
    )
    state.verdicts = {int(number): Verdict.from_stored(each) for number, each in stored["verdicts"].items()}
    state.confidences = {int(number): value for number, value in stored["confidences"].items()}
    state.calibrations = {model: _load(Calibration, each) for model, each in stored["calibrations"].items()}
    state.subagents = {run_id: Subagent(*each) for run_id, each in stored["subagents"].items()}
    state.calls_made = set(stored["calls_made"])
    state.log.logged = set(stored["logged"])
    state.ledger = _load(Ledger, stored["ledger"])
    calls = [ModelCall(step, model, _load(Usage, usage)) for step, model, usage in stored["model_calls"]]
    state.spend = _load(Spend, stored["spend"], calls=calls)
    decisions = [_load(Intervention, decision) for decision in stored["decisions"]]
    state.interventions = [decision for decision in decisions if not decision.held]
    state.held = [decision for decision in decisions if decision.held]

    state.retried = [load_attempt(attempt) for attempt in stored["retried"]]
    if fork := stored["fork"]:
        state.fork = _load(
            ForkState,
            fork,
            options=yaml_file.validate(fork["options"], Fork),
            first=load_attempt(fork["first"]),
            branches=[load_attempt(attempt) for attempt in fork["branches"]],
        )

    if stored["journal"]:
        recorder.journal = Journal.resume(Path(stored["journal"]), b64decode(stored["journal_backup"]))
    state.files.suspended = stored["workspace"]
    # Without it, a person's edit before a new attempt's first call would pass for the agent's.
    state.files.has_tools = stored["has_tools"]
    if stored["tracker"] and state.files.where is not None:
        with state.log.catch("workspace"):
            state.files.tracker = Tracker(state.files.where, resume=stored["tracker"])


def without_files(stored: Mapping[str, Any]) -> Json:
    """The state of a run that goes on with no workspace. Its other attempts are of no use without one."""
    stored = upgraded(stored)
    files = dict.fromkeys(("where", "workspace", "tracker", "fork"))
    return {**stored, **files, "branch": 0, "retried": [], "cannot": [*stored["cannot"], "workspace"]}


def _dump(value: Any) -> Any:
    if names := _FIELDS.get(type(value)):
        return {name: _dump(getattr(value, name)) for name in names}
    if isinstance(value, tuple):
        return [_dump(item) for item in value]
    return value


def _load(kind: type, stored: Json, **loaded: Any) -> Any:
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    return kind(**values | loaded)


def _load_checkpoint(stored: Json) -> Any:
    step = stored["step"]
    calls = tuple(_load(Call, call) for call in step["calls"])
    step = _load(Step, step, calls=calls, usage=step["usage"] and _load(Usage, step["usage"]))
    before_summary = stored["before_summary"] and _load_checkpoint(stored["before_summary"])
    return _load(Checkpoint, stored, step=step, before_summary=before_summary)


def _load_stop(stored: Json) -> RuleStop | None:
    if not stored["stop"]:
        return None
    return RuleStop(*stored["stop"])


# Earlier formats


def upgraded(given: object) -> Json:
    """A copy of a state that any release stored, in today's format."""
    if not isinstance(given, Mapping) or MARK not in given:
        raise InputError("this is not what run.state() returns")
    if given[MARK] > FORMAT:
        raise InputError(f"this state's {too_new(given[MARK], FORMAT)}")
    stored: Json = to_json(given)
    if stored[MARK] == 1:
        _from_format_1(stored)
    if stored[MARK] == 2:
        _from_format_2(stored)
    if stored[MARK] == 3:
        _from_format_3(stored)
    return stored


def _from_format_1(stored: Json) -> None:
    # It does not say what each step used, so the cost is unknown.
    stored["bill"].update(priced_cost=None, estimated=not stored["bill"]["counted_tokens"])
    stored.update(model_calls=[], retried=[], calls_made=[], step_verdicts={}, reviewed={})
    stored.update(chosen_model=None, limit=None, attempt_origin=0, model=stored.get("model"))
    stored[MARK] = 2


def _from_format_2(stored: Json) -> None:
    def rename(record: Json, **new_names: str) -> Json:
        for old, new in new_names.items():
            record[new] = record.pop(old)
        return record

    def with_stop(record: Json) -> Json:
        rule = record.pop("stopped_by")
        reply = record.pop("reply")
        return {**record, "stop": [rule, reply] if rule else None}

    def upgrade_attempt(attempt: Json, name: int) -> Json:
        defaults = {"name": str(name), "environment": "", "tests_passed": 0, "model": None}
        return defaults | with_stop(rename(attempt, finished="answered"))

    for checkpoint in stored["checkpoints"]:
        while checkpoint:
            rename(checkpoint, moment="taken_at", said="person_texts", sealed="summarised_by_host")
            checkpoint = rename(checkpoint, folded="before_summary")["before_summary"]

    stored["branch"] = 0
    if fork := stored["fork"]:
        stored["branch"] = fork.pop("branch")
        fork["first"] = upgrade_attempt(fork.pop("home"), 0)
        fork["branches"] = [upgrade_attempt(each, each["index"]) for each in fork.pop("attempts")]
    stored["retried"] = [upgrade_attempt(each, number) for number, each in enumerate(stored["retried"], 1)]

    stored.update(with_stop(stored.pop("steering")))
    rename(stored, model="host_model", bill="spend", step_verdicts="verdicts")
    rename(stored["ledger"], rests_until="cooldown_until")
    stored["spend"] = {name: value for name, value in stored["spend"].items() if name in _FIELDS[Spend]}
    # Its results of checks lack today's evidence, so a check that is needed again is run again.
    stored.update(results={}, environment="", subagents={})
    for name, default in (("confidences", {}), ("calibrations", {}), ("journal_backup", "")):
        stored.setdefault(name, default)
    stored[MARK] = 3


def _from_format_3(stored: Json) -> None:
    stored["has_tools"] = False
    if stored["fork"]:
        stored["fork"]["restored"] = {}
    stored[MARK] = 4
