"""The results of tau-bench 1 and 2, and the system prompts by which its two speakers are known."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from guardrail.trajectory.messages import Json, dig, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import name_from, passed, recorded, warn
from guardrail.trajectory.recorded import RecordedRun

_POLICY = re.compile(r"# (airline|retail) agent policy", re.IGNORECASE)
AGENT_PROMPT = re.compile(
    r"\A<instructions>\s+You are a customer service agent that helps the user"
    r"|^# (?:Airline|Retail|Telecom) [Aa]gent [Pp]olicy$",
    re.MULTILINE,
)
USER_PROMPT = re.compile(
    r"# User Simulation Guidelines\s+You are playing the role of a customer"
    r"|You are an? user interacting with an agent\."
)


def is_run(record: Json) -> bool:
    return "traj" in record and "reward" in record


def is_results(record: Json) -> bool:
    return isinstance(record.get("simulations"), list) or {"messages", "termination_reason"} <= record.keys()


def read_run(record: Json, path: Path) -> Iterator[RecordedRun]:
    """Version 1. A run that crashed has no messages, so the file's name may have to tell the domain."""
    domain = next((name for name in ("airline", "retail") if name in path.name), None)
    if named := _POLICY.search(text_of(dig(record, "traj", 0, "content"))):
        domain = named[1].lower()
    yield recorded(
        _with_calls(record["traj"]),
        task_id=_task(domain, record),
        trial=record.get("trial"),
        success=passed(record["reward"]),
        agent="tau-bench",
        benchmark=_joined("tau-bench", domain),
    )


def read_results(record: Json, path: Path) -> Iterator[RecordedRun]:
    """Version 2: all simulations in one file, or one by itself."""
    environment = dig(record, "info", "environment_info")
    agent = dig(record, "info", "agent_info")
    domain = dig(environment, "domain_name")
    policy = dig(environment, "policy")
    for simulation in record.get("simulations", [record]):
        logged = simulation["messages"]
        if logged is None:  # a voice run, which has audio ticks in their place
            warn(f"simulation {simulation.get('id')} has no messages, so only its reward counts", path)
            logged = []
        if dig(logged, 0, "role") == "assistant" and not logged[0].get("tool_calls"):
            logged = logged[1:]  # a fixed greeting, which no model wrote
        messages = [message for entry in logged for message in _messages(entry)]
        if policy:
            messages.insert(0, chat.system(policy))
        yield recorded(
            messages,
            run_id=simulation.get("id"),
            task_id=_task(domain, simulation),
            trial=simulation.get("trial"),
            success=passed(dig(simulation, "reward_info", "reward")),
            agent=dig(agent, "implementation") or "tau2-bench",
            model=dig(agent, "llm"),
            benchmark=_joined("tau2-bench", domain),
            started=simulation.get("start_time"),
            cost=simulation.get("agent_cost"),
        )


def _task(domain: str | None, run: Json) -> str:
    """Every domain counts its tasks from 0."""
    task = name_from(run.get("task_id"), "task_id")
    return task and _joined(domain, task)


def _joined(*names: str | None) -> str:
    return "-".join(filter(None, names))


def _messages(entry: Json) -> Iterator[Json]:
    """The simulated user calls tools too, out of the agent's sight."""
    role = entry["role"]
    content = entry.get("content")
    if role == "assistant":
        yield chat.reply(
            content,
            [chat.call(c.get("id"), c["name"], c.get("arguments")) for c in entry.get("tool_calls") or ()],
            reasoning_content=dig(entry, "raw_data", "message", "reasoning_content"),
            usage=entry.get("usage"),
            finish_reason=dig(entry, "raw_data", "finish_reason"),
        )
    elif role == "tool":
        for seen in entry.get("tool_messages") or [entry]:
            if seen.get("requestor") != "user":
                yield chat.result(seen.get("id"), seen.get("content"), seen.get("error"))
    elif content and not entry.get("tool_calls"):
        yield chat.prompt(role, content)


def _with_calls(logged: list[Json]) -> list[Json]:
    """The `act` and `react` strategies write a call as text, and get its result in the user's role."""
    messages: list[Json] = []
    for message in logged:
        content = message.get("content")
        if message.get("role") == "user" and str(content).startswith("API output: ") and messages:
            thought, _, action = text_of(messages[-1].get("content")).rpartition("Action:")
            sent = json.loads(action)
            call_id = f"call_{len(messages)}"
            messages[-1] = chat.reply(thought.strip(), [chat.call(call_id, sent["name"], sent["arguments"])])
            message = chat.result(call_id, str(content).removeprefix("API output: "))
        messages.append(message)
    return messages
