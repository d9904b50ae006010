"""Every item, block and stop reason that the SDKs declare, and invented ones, through every host.

Each case runs with no guard and under `observe`. Every third, and each stop reason, gets another preset too.
Hosts other than the plain clients take a share of the cases. With EVERY_CASE=1 in the environment, each host
takes each case under each preset, which needs some minutes.
"""

import asyncio
import json
import re
import traceback
from functools import partial

import pytest
from host_rows import (
    APIS,
    EVERY_CASE,
    ROWS,
    TASK,
    CannedProvider,
    Job,
    agents_parts,
    hook_answer,
    langchain_agent,
    langgraph_agent,
    mini_agent,
    pydantic_agent,
    sdk_client,
)
from sdk_samples import CASES, Case, answer

from guardrail import Guard, Policy
from guardrail.hook.events import Event
from guardrail.integrations import run_of
from guardrail.rules.policy import presets
from guardrail.trajectory.messages import ending_of

SLOW = ("mini", "pydantic", "langgraph", "agents-responses-stream")
EMPTIED_BY_LANGCHAIN = ("chat-field-hologram", "chat-annotations")  # the guard sees an empty reply
USER = {"role": "user", "content": TASK}
MORE = {"role": "user", "content": "And now?"}
RANDOM_ID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")  # LangChain gives these to messages


def is_paused(case):
    return ending_of(case.stop_reason) == "paused"


def client(job, api, stream):
    sdk = sdk_client(api, job.provider, max_retries=0)
    sdk = job.guard.wrap(sdk, **job.options) if job.guard else sdk
    create = {
        "chat": lambda sent: sdk.chat.completions.create(
            model="m", messages=sent, max_tokens=9, stream=stream
        ),
        "responses": lambda sent: sdk.responses.create(
            model="m", input=sent, max_output_tokens=9, stream=stream
        ),
        "anthropic": lambda sent: sdk.beta.messages.create(
            model="m", messages=sent, max_tokens=9, stream=stream
        ),
    }[api]

    def play(case):
        follows = case.after or ([] if is_paused(case) else [MORE])
        results, runs = [], []
        for sent in ([USER], [USER, *case.reply, *follows]):
            result = create(sent)
            results.append([part.to_dict(warnings=False) for part in (result if stream else [result])])
            runs.append(job.guard and run_of(result))
        if job.guard and job.guard.policy.name == "observe":
            assert runs[1].outcome == "finished" and runs[0].done, case
            if case.after or is_paused(case):
                assert runs[0] is runs[1]
        return results

    return play


def graph(build, job, api):
    from langchain_core.messages import HumanMessage

    agent = build(api, job, max_tokens=9)

    def play(case):
        messages = agent.invoke({"messages": [HumanMessage(TASK)]})["messages"]
        assert not job.guard or run_of({"messages": messages}).done
        return [message.model_dump(exclude={"id"}, warnings=False) for message in messages]

    return play


def agents_sdk(job, api, stream):
    import agents

    agent, config = agents_parts(api, job)
    agent.tools = [agents.function_tool(lambda: "found", name_override=name) for name in ("lookup", "grep")]
    agent.model_settings = agents.ModelSettings(max_tokens=9)

    async def run():
        if not stream:
            return await agents.Runner.run(agent, TASK, run_config=config)
        result = agents.Runner.run_streamed(agent, TASK, run_config=config)
        async for _ in result.stream_events():
            pass
        return result

    def play(case):
        result = asyncio.run(run())
        return result.to_input_list(), result.last_response_id, result.context_wrapper.usage.total_tokens

    return play


def pydantic_ai(job, api):
    agent = pydantic_agent(api, job, model_settings={"max_tokens": 9})

    def play(case):
        result = agent.run_sync(TASK)
        return result.output, [[part.part_kind for part in one.parts] for one in result.all_messages()]

    return play


def mini(job, api):
    job.limit = 2

    def play(case):
        agent = mini_agent(api, "local", job)
        return agent.run(TASK)["exit_status"], len(agent.messages)

    return play


def claude_code(job, api):
    transcript = job.folder / "transcript.jsonl"

    def hook(name, **fields):
        event = Event(hook_event_name=name, session_id="s", transcript_path=str(transcript), **fields)
        output = hook_answer(job.guard, event, job.options) if job.guard else {}
        return {} if output.keys() == {"systemMessage"} else output  # the verdict, for the person alone

    def play(case):
        transcript.write_text(json.dumps({"type": "assistant", "message": case.response()}))
        blocks, outputs = case.reply[0]["content"], [hook("UserPromptSubmit", prompt=TASK)]
        if not case.after:
            text = "".join(block["text"] for block in blocks if block["type"] == "text")
            return [*outputs, hook("Stop", last_assistant_message=text)]
        result = case.after[0]["content"][0]
        use = {"tool_name": "grep", "tool_use_id": result["tool_use_id"], "tool_response": result["content"]}
        return [*outputs, hook("PostToolBatch", tool_calls=[use])]

    return play


HOSTS = {
    **{f"client-{api}": partial(client, api=api, stream=False) for api in APIS},
    **{f"client-{api}-stream": partial(client, api=api, stream=True) for api in APIS},
    **{f"langchain-{api}": partial(graph, langchain_agent, api=api) for api in APIS},
    **{f"langgraph-{api}": partial(graph, langgraph_agent, api=api) for api in APIS},
    **{f"agents-{api}": partial(agents_sdk, api=api, stream=False) for api in APIS[:2]},
    "agents-responses-stream": partial(agents_sdk, api="responses", stream=True),
    **{f"pydantic-{api}": partial(pydantic_ai, api=api) for api in APIS},
    **{f"mini-{api}": partial(mini, api=api) for api in APIS},
    "claude-anthropic": partial(claude_code, api="anthropic"),
}


def jobs_for(host, provider, folder):
    """A job for each preset that the host can follow. Those that run tests get a check that passes."""
    cannot = next(row.cannot for row in ROWS if row.name == "claude-code") if "claude" in host else ()
    for name in presets():
        policy = Policy.load(name)
        if not {action.name for _, action in policy.actions()} & set(cannot):
            (workspace := folder / name).mkdir()
            files = {"check": "true"} if policy.check else {"files": "none"}
            guard = Guard({"extends": name, "name": name, "on_error": "raise", **files})
            yield name, Job(provider, workspace, guard, {"workspace": workspace} if policy.check else {})


def outcome(provider, play, case):
    """What the provider received and what the caller got. Some hosts raise on some types, guarded or not."""
    provider.requests.clear()
    provider.responses = case.response(), Case("", case.api, [answer(case.api, number=2)]).response(2)
    try:
        result = play(case)
    except Exception as error:
        if traceback.extract_tb(error.__traceback__)[-1].filename == __file__:
            raise
        result = type(error)
    return [RANDOM_ID.sub(b"", request.body) for request in provider.requests], result


@pytest.mark.filterwarnings("ignore:guardrail. rule", "ignore:Pydantic serializer")
@pytest.mark.parametrize("host", HOSTS)
def test_nothing_is_lost_and_observe_changes_no_byte(host, tmp_path):
    api = HOSTS[host].keywords["api"]
    cases = [case for case in CASES if case.api == api]
    if not host.startswith(("client", "claude")):  # the others make their own input
        cases = [case for case in cases if not case.name.startswith(("input-", "user-", "result-"))]
    if not EVERY_CASE and host not in [f"client-{api}" for api in APIS]:
        cases = cases[list(HOSTS).index(host) % 6 :: 18 if host.startswith(SLOW) else 9]
    with CannedProvider() as provider:
        unguarded = HOSTS[host](Job(provider, tmp_path, None, {}))
        plays = {name: HOSTS[host](job) for name, job in jobs_for(host, provider, tmp_path)}
        others = sorted(plays.keys() - {"observe"})
        for number, case in enumerate(cases, list(HOSTS).index(host)):
            expected = outcome(provider, unguarded, case)
            assert outcome(provider, plays["observe"], case) == expected, case
            share = [others[number // 3 % len(others)]] if number % 3 == 0 or case.stop_reason else []
            for name in others if EVERY_CASE else share:
                sent, result = outcome(provider, plays[name], case)
                if (sent, result) == expected:
                    continue
                if ending_of(case.stop_reason) == "failed":  # it may be sent back, and then is in the request
                    assert all(b"Half an" in body for body in sent[1:2]), (name, case)
                elif "apply_patch" in case.name and name in ("verify", "retry", "ladder"):
                    assert sent[: len(expected[0])] == expected[0], (
                        name,
                        case,
                    )  # an untested edit may follow
                elif not (host.startswith("lang") and str(case) in EMPTIED_BY_LANGCHAIN):
                    assert (sent, result) == expected, (name, case)
