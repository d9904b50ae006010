"""Harbor's trials, and its trajectory format, ATIF.

A trial is a folder with an agent's logs under `agent/`, and the reward under `verifier/`. A trial of several
steps has those two folders once for each step, under `steps/NAME/`.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from guardrail.errors import InputError
from guardrail.trajectory.acts import describe
from guardrail.trajectory.messages import Json, blocks_of, dig, read_content, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import first, name_from, passed, recorded, total, warn
from guardrail.trajectory.readers.records import value_in
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.split import person_texts_in, spans
from guardrail.util.text import quote

_REWARDS = ("verifier/reward.json", "verifier/reward.txt", "reward.json", "reward.txt")
_TRIAL_NAME = re.compile(r"(.+)__[A-Za-z0-9]{7}")


def is_trial(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    if any((folder / name).is_file() for name in _REWARDS[:2]):
        return True  # one that timed out early may have nothing else
    marks = [name for name in (*_REWARDS[2:], "trial.log", "result.json") if (folder / name).is_file()]
    if "trial.log" in marks and "result.json" in marks:
        return True
    return bool(marks) and ((folder / "agent").is_dir() or any(folder.glob("steps/*/agent")))


def trial_of(log: Path) -> Path | None:
    if is_trial(log):
        return log.resolve()
    rewards = _REWARDS if log.name.startswith("trajectory.json") else _REWARDS[:2]
    if any((log.parent / name).is_file() for name in rewards):
        return log.resolve().parent
    return next(
        (up.parent for up in log.resolve().parents if up.name == "agent" and is_trial(up.parent)), None
    )


def steps_of(trial: Path) -> list[Path]:
    """The folder of each step, in the order in which they ran. A plain trial is its own only step."""
    folders = {step.name: step for step in sorted(trial.glob("steps/*")) if step.is_dir()}
    if not folders:
        return [trial]
    order = [str(dig(step, "step_name")) for step in blocks_of(dig(_result(trial), "step_results"))]
    return [folders[name] for name in dict.fromkeys([*order, *folders]) if name in folders]


def logs_of(step: Path) -> list[Path]:
    """A trial holds one run in several logs. The fullest comes first, and a subagent's last."""

    def preference(log: Path) -> tuple[bool, bool, bool]:
        return log.name != "trajectory.json", log.name.startswith("agent-"), "sessions" not in log.parts[-6:]

    files = (step / "agent").rglob("*") if (step / "agent").is_dir() else step.glob("*")
    return sorted(sorted(file for file in files if file.is_file()), key=preference)


def joined(steps: list[RecordedRun]) -> RecordedRun:
    """The steps of a trial as one run. An agent that resumes its session logs the earlier steps again."""
    kept = [steps[0]]
    for step in steps[1:]:
        if step.messages[: len(kept[-1].messages)] == kept[-1].messages and step.run_id == kept[-1].run_id:
            kept.pop()
        kept.append(step)
    return replace(
        steps[0],
        messages=[message for step in kept for message in step.messages],
        tokens=sum(step.tokens or 0 for step in kept) or None,
        cost=total(step.cost for step in kept),
    )


def agent_of(trial: Path) -> tuple[str | None, str | None]:
    """The agent and the model as Harbor names them, which may differ from the names in the agent's log."""
    info = dig(_result(trial), "agent_info")
    agent = dig(info, "name")
    model = dig(info, "model_info", "name")
    return name_from(agent, "name") or None, name_from(model, "name") or None


def add_trial(run: RecordedRun, trial: Path) -> None:
    """Give a run its trial's name, task and label. `trial` may also be the folder of one step."""
    whole = trial
    run.run_id = trial.name
    if trial.parent.name == "steps" and is_trial(trial.parent.parent):
        whole = trial.parent.parent
        run.run_id = f"{whole.name}/{trial.name}"
    run.task_id = name_from(dig(_result(whole), "task_name"), "task_name") or run.task_id
    if not run.task_id and (in_folder_name := _TRIAL_NAME.fullmatch(whole.name)):
        run.task_id = in_folder_name[1]
    if not run.task_id and (said := person_texts_in(spans(run.messages)[0].parsed)):
        # Trials of one task are given the same instruction.
        run.task_id = f"task-{hashlib.sha256(ascii(said[-1].split()).encode()).hexdigest()[:8]}"
    if (success := _success(trial)) is not None:
        run.success = success


def trial_named_by(session_id: str) -> str:
    """Harbor makes the id of an agent's session from the name of its trial."""
    return session_id.removesuffix("__agent")


def _success(trial: Path) -> bool | None:
    for file in (trial / name for name in _REWARDS):
        if (reward := value_in(file)) is not None:
            return _label(reward, file)
    if (rewards := dig(_result(trial), "verifier_result", "rewards")) is not None:
        return _label(rewards, trial / "result.json")
    labels = {_success(step) for step in steps_of(trial) if step != trial}
    if False in labels:
        return False
    return labels == {True} or None


def _label(reward: Any, file: Path) -> bool | None:
    if isinstance(reward, dict):
        if "reward" not in reward and len(reward) > 1:
            return None  # partial scores, and no word of which one decides
        reward = reward.get("reward", next(iter(reward.values()), None))
    try:
        return passed(reward)
    except InputError as error:
        raise InputError(error.cause, file) from None


def _result(trial: Path) -> Any:
    return value_in(trial / "result.json")


def is_trajectory(record: Json) -> bool:
    return str(record.get("schema_version")).startswith("ATIF")


def is_continuation(record: Json, path: Path) -> bool:
    """Whether this file goes on from a `trajectory.json` beside it, with which it is read."""
    is_named_so = path.name.startswith("trajectory.cont-")
    return is_named_so and is_trajectory(record) and path.with_name("trajectory.json").is_file()


def read(record: Json, path: Path) -> Iterator[RecordedRun]:
    steps = list(record["steps"])
    totals = record.get("final_metrics") or {}
    # An agent that summarises its context may go on in another file, which opens with copied steps.
    files = [path]
    part = record
    while name := part.get("continued_trajectory_ref"):
        file = path.with_name(Path(name).name)
        if file in files or not (part := value_in(file)):
            warn(f"the run goes on in {quote(file.name)}, which is missing", path)
            break
        files.append(file)
        steps += [step for step in part["steps"] if not step.get("is_copied_context")]
        totals = part.get("final_metrics") or {}  # they count from the start of the run
    steps = [step for step in steps if not dig(step, "extra", "is_sidechain")]
    agent = dig(record, "agent", "name")
    yield recorded(
        [message for step in steps for message in _messages(step, agent)],
        run_id=record.get("session_id"),
        agent=agent,
        model=dig(record, "agent", "model_name") or first(steps, "model_name"),
        started=first(steps, "timestamp"),
        tokens=total(totals.get(key) for key in ("total_prompt_tokens", "total_completion_tokens")),
        cost=totals.get("total_cost_usd") or total(dig(step, "metrics", "cost_usd") for step in steps),
    )


def _messages(step: Json, agent: str | None) -> Iterator[Json]:
    if step["source"] != "agent":
        yield chat.prompt(step["source"], step.get("message"))
        return
    calls = step.get("tool_calls") or []
    metrics = step.get("metrics") or {}
    yield chat.reply(
        step.get("message"),
        [chat.call(call.get("tool_call_id"), call["function_name"], call.get("arguments")) for call in calls],
        reasoning_content=step.get("reasoning_content"),
        usage={key: metrics[key] for key in ("prompt_tokens", "completion_tokens") if key in metrics},
        finish_reason=dig(step, "extra", "stop_reason"),
    )
    results = dig(step, "observation", "results") or []
    typed = [dig(call, "arguments", "keystrokes") for call in calls]
    if len(calls) > 1 and len(results) == 1 and typed[0] is not None:
        outputs = _split_screen(text_of(results[0].get("content")), [keys or "" for keys in typed])
        for call, output in zip(calls, outputs, strict=True):
            yield chat.result(call.get("tool_call_id"), output)
        return
    for result in results:
        text = read_content(result.get("content")).text
        if not calls:
            yield chat.system(text)
        elif agent == "claude-code":  # Harbor appends Claude Code's own record, which says it all again
            shown = text.removesuffix("\n\n[error] tool reported failure")
            output = shown.partition("\n\n[stdout]\n")[0].partition("\n\n[metadata] {")[0]
            yield chat.result(result.get("source_call_id"), output, failed=shown != text)
        else:
            yield chat.result(result.get("source_call_id"), text)


def _split_screen(screen: str, typed: list[str]) -> list[str]:
    """Terminus shows one screen for a batch of commands. Each one's output follows its echo."""
    starts = {}
    at = 0
    for number, keys in enumerate(typed):
        first_line = keys.strip().partition("\n")[0][:40]
        if first_line and (echo := re.compile(f"[#$%] {re.escape(first_line)}").search(screen, at)):
            starts[number] = echo.start() + 2
            at = echo.end()
    outputs = [""] * len(typed)
    ends = [*starts.values(), len(screen)]
    for (number, start), end in zip(starts.items(), ends[1:], strict=True):
        outputs[number] = screen[start:end].partition("\n")[2]
    # What stands before the first echo is the output of a command whose echo has scrolled away.
    if earlier := range(min(starts, default=len(typed))):
        kinds = [describe("bash", {"command": typed[number]}, None, False, {}).kind for number in earlier]
        owner = max(earlier, key=lambda n: (kinds[n] == "test", kinds[n] != "other", n))
        outputs[owner] = screen[: ends[0]]
    return outputs
