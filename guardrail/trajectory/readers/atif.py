"""ATIF, the trajectory format of Harbor."""

import re
from collections.abc import Iterator
from pathlib import Path

from guardrail.trajectory.acts import describe
from guardrail.trajectory.content import read_content, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import Json, dig, first, recorded, total
from guardrail.trajectory.readers.notices import warn
from guardrail.trajectory.recorded import RecordedRun


def is_trajectory(record: Json) -> bool:
    return str(record.get("schema_version")).startswith("ATIF")


def read(record: Json, path: Path) -> Iterator[RecordedRun]:
    steps = [step for step in record["steps"] if not dig(step, "extra", "is_sidechain")]
    agent, totals = dig(record, "agent", "name"), record.get("final_metrics") or {}
    if record.get("continued_trajectory_ref"):
        warn("the run goes on in a continuation file, whose steps are not joined to it", path)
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
        yield (chat.user if step["source"] == "user" else chat.system)(step.get("message"))
        return
    calls = [
        chat.call(call.get("tool_call_id"), call["function_name"], call.get("arguments"))
        for call in step.get("tool_calls") or ()
    ]
    metrics = step.get("metrics") or {}
    yield chat.reply(
        step.get("message"),
        calls,
        reasoning_content=step.get("reasoning_content"),
        usage={key: metrics[key] for key in ("prompt_tokens", "completion_tokens") if key in metrics},
        finish_reason=dig(step, "extra", "stop_reason"),
    )
    results = dig(step, "observation", "results") or []
    if (
        len(calls) > 1
        and len(results) == 1
        and dig(step, "tool_calls", 0, "arguments", "keystrokes") is not None
    ):
        typed = [dig(call, "arguments", "keystrokes") or "" for call in step["tool_calls"]]
        outputs = _split_screen(text_of(results[0].get("content")), typed)
        yield from (chat.result(call["id"], output) for call, output in zip(calls, outputs, strict=True))
        return
    for seen in results:
        text = read_content(seen.get("content")).text
        if not calls:
            yield chat.system(text)
        elif agent == "claude-code":
            yield chat.result(seen.get("source_call_id"), *_as_the_model_saw(text))
        else:
            yield chat.result(seen.get("source_call_id"), text)


def _split_screen(screen: str, typed: list[str]) -> list[str]:
    """Terminus shows one screen for a batch of commands. Each one's output follows its echo."""
    starts, at = {}, 0
    for number, keys in enumerate(typed):
        first_line = keys.strip().partition("\n")[0][:40]
        if first_line and (echo := re.compile(f"[#$%] {re.escape(first_line)}").search(screen, at)):
            starts[number], at = echo.start() + 2, echo.end()
    outputs, ends = [""] * len(typed), [*starts.values(), len(screen)]
    for (number, start), end in zip(starts.items(), ends[1:], strict=True):
        outputs[number] = screen[start:end].partition("\n")[2]
    # What stands before the first echo is the output of a command whose echo has scrolled away.
    if earlier := range(min(starts, default=len(typed))):
        kinds = [describe("bash", {"command": typed[number]}, None, False, {}).kind for number in earlier]
        owner = max(earlier, key=lambda n: (kinds[n] == "test", kinds[n] != "other", n))
        outputs[owner] = screen[: ends[0]]
    return outputs


def _as_the_model_saw(text: str) -> tuple[str, bool]:
    """Harbor appends Claude Code's own record of a result, which says it all again."""
    shown = text.removesuffix("\n\n[error] tool reported failure")
    return shown.partition("\n\n[stdout]\n")[0].partition("\n\n[metadata] {")[0], shown != text
