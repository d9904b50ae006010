"""One small run, as each tool would log it: it lists the files, runs the tests and answers."""

import json

from guardrail.trajectory.readers import read_runs

TASK, LISTING, RED = "Fix the adder.", "adder.py", "1 failed in 0.01s"
PATCH = "--- a/adder.py\n+++ b/adder.py\n@@ -1 +1 @@\n-a - b\n+a + b\n"
STEPS = [("Look.", "ls", LISTING), ("Test.", "pytest", RED)]
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


def write(path, content):
    """Lines where the name says `.jsonl` or `.txt`, and otherwise one indented document."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".jsonl", ".txt"):
        path.write_text("".join(json.dumps(record) + "\n" for record in content))
    else:
        path.write_text(json.dumps(content, indent=1))
    return path


def only(path, labels=None):
    (run,) = read_runs([path], labels)
    return run


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, command, name="bash"):
    function = {"name": name, "arguments": json.dumps({"command": command})}
    return {"id": call_id, "type": "function", "function": function}


def completion(message, response_id="r"):
    choices = [{"message": message, "finish_reason": "stop"}]
    return {"id": response_id, "model": "m", "created": 1767225600, "choices": choices, "usage": USAGE}


def chat():
    messages = [said("system", "You fix code."), said("user", TASK)]
    for text, command, output in STEPS:
        messages.append(said("assistant", text, tool_calls=[call(command, command)]))
        messages.append(said("tool", output, tool_call_id=command))
    return [*messages, said("assistant", "Done.")]


def anthropic():
    messages = [said("user", TASK)]
    for text, command, output in STEPS:
        use = {"type": "tool_use", "id": command, "name": "Bash", "input": {"command": command}}
        messages.append(said("assistant", [{"type": "text", "text": text}, use]))
        messages.append(said("user", [{"type": "tool_result", "tool_use_id": command, "content": output}]))
    return [*messages, said("assistant", [{"type": "text", "text": "Done."}])]


def responses():
    items = [said("user", [{"type": "input_text", "text": TASK}], type="message")]
    for text, command, output in STEPS:
        items.append(said("assistant", [{"type": "output_text", "text": text}], type="message"))
        items.append({"type": "function_call", "call_id": command, **call(command, command)["function"]})
        items.append({"type": "function_call_output", "call_id": command, "output": output})
    return [*items, said("assistant", [{"type": "output_text", "text": "Done."}], type="message")]


def run(**fields):
    return {"run_id": "r1", "task_id": "t1", "success": True, "messages": chat(), **fields}


def atif():
    steps = [{"source": "user", "message": TASK, "timestamp": "2026-01-01T00:00:00Z"}]
    for text, command, output in STEPS:
        calls = [{"tool_call_id": command, "function_name": "bash", "arguments": {"command": command}}]
        seen = {"results": [{"source_call_id": command, "content": output}]}
        metrics = {**USAGE, "cost_usd": 0.25}
        steps.append(
            {"source": "agent", "message": text, "tool_calls": calls, "observation": seen, "metrics": metrics}
        )
    steps.append({"source": "agent", "message": "Done."})
    agent = {"name": "fixer", "model_name": "m"}
    return {"schema_version": "ATIF-v1.6", "session_id": "s1", "agent": agent, "steps": steps}


def mini(messages, version):
    info = {"exit_status": "Submitted", "submission": PATCH, "model_stats": {"instance_cost": 0.5}}
    for message in messages:
        if message.get("role") == "assistant":
            message["extra"] = {"response": completion({"reasoning": "Hm."})}
    return {"trajectory_format": f"mini-swe-agent-{version}", "info": info, "messages": messages}


def fenced():
    messages = [said("user", TASK)]
    for text, command, output in STEPS:
        messages += [said("assistant", f"{text}\n```bash\n{command}\n```"), said("user", output)]
    return [*messages, said("assistant", "Done.")]


def swe_agent():
    history = [said("system", "You fix code."), said("user", "A demo.", is_demo=True), said("user", TASK)]
    steps = [{"thought": text, "action": f"{command}\n", "observation": out} for text, command, out in STEPS]
    steps.append({"thought": "Done.", "action": "", "observation": ""})
    stats = {"total_cost": 9.0, "instance_cost": 0.5, "tokens_sent": 200, "tokens_received": 20}
    return {"history": history, "trajectory": steps, "info": {"submission": PATCH, "model_stats": stats}}


def openhands_events():
    def event(source, **more):
        events.append({"id": len(events), "source": source, "message": "", **more})

    events = []
    event("environment", observation="agent_state_changed", content="", extras={})
    event("user", action="message", args={"content": TASK}, timestamp="2026-01-01T00:00:00+00:00")
    for text, command, output in STEPS:
        reply = said("assistant", text, tool_calls=[call(command, command, "execute_bash")])
        metadata = {"tool_call_id": command, "model_response": completion(reply, command)}
        event("agent", action="run", args={"command": command}, tool_call_metadata=metadata)
        event("agent", observation="run", cause=len(events) - 1, content=output, extras={"exit_code": 0})
    event("agent", action="message", args={"content": "Done."})
    return events


def openhands_output():
    history = [{"action": "message", "content": TASK, "wait_for_response": False}]
    for text, command, output in STEPS:
        history.append({"action": "run", "command": command, "thought": text})
        history.append({"observation": "run", "content": output, "exit_code": 0})
    history.append({"action": "message", "content": "Done."})
    more = {"metrics": {"accumulated_cost": 0.5}, "metadata": {"llm_config": {"model": "m"}}}
    return {"instance_id": "a__b-1", "history": history, "test_result": {"git_patch": PATCH}, **more}


def openhands_sdk():
    def message(source, text):
        return {"kind": "MessageEvent", "source": source, "llm_message": {"content": [{"text": text}]}}

    events = [message("user", TASK)]
    for text, command, output in STEPS:
        ids = {"tool_name": "terminal", "tool_call_id": command, "llm_response_id": command}
        events.append(
            {"kind": "ActionEvent", "thought": [{"text": text}], "action": {"command": command}, **ids}
        )
        events.append({"kind": "ObservationEvent", "observation": {"content": [{"text": output}]}, **ids})
    return [*events, message("agent", "Done.")]


def openhands_call(messages=None):
    *sent, reply = messages or chat()
    return {"messages": sent, "response": completion(reply), "kwargs": {}, "timestamp": 1767225600.0}


def claude_line(role, content, reply_id=None, **more):
    model = {"id": reply_id, "model": "m", "usage": {"input_tokens": 100, "output_tokens": 10}}
    message = said(role, content, **(model if reply_id else {}))
    return {"type": role, "sessionId": "s1", "timestamp": "2026-01-01T00:00:00Z", "message": message, **more}


def claude_code():
    lines = [{"type": "summary", "summary": "Another session"}]
    for number, message in enumerate(anthropic()):
        if message["role"] == "user":
            lines.append(claude_line("user", message["content"]))
        else:
            lines += [claude_line("assistant", [block], f"m{number}") for block in message["content"]]
    return lines


def codex_session():
    def line(kind, **payload):
        return {"type": kind, "payload": payload}

    lines = [line("session_meta", id="s1", timestamp="2026-01-01T00:00:00Z"), line("turn_context", model="m")]
    spent = 0
    for item in [said("user", "# AGENTS.md instructions for /app\nBe brief."), *responses()]:
        lines.append(line("response_item", **item))
        if item.get("type") == "function_call":
            spent += 110
            info = {"total_token_usage": {"total_tokens": spent}, "last_token_usage": USAGE}
            lines += [line("event_msg", type="token_count", info=info)] * 2
    return lines


def codex_exec():
    lines = [{"type": "thread.started", "thread_id": "s1"}]
    for text, command, output in STEPS:
        ran = {"id": command, "type": "command_execution", "command": command}
        lines.append({"type": "item.completed", "item": {"type": "agent_message", "text": text}})
        lines.append({"type": "item.started", "item": ran})
        lines.append({"type": "item.completed", "item": {**ran, "aggregated_output": output, "exit_code": 0}})
    lines.append({"type": "item.completed", "item": {"type": "agent_message", "text": "Done."}})
    return [*lines, {"type": "turn.completed", "usage": {"input_tokens": 200, "output_tokens": 20}}]


def tau_1():
    messages = [said("system", "# Retail agent policy"), *chat()[1:]]
    return [{"task_id": 0, "trial": 2, "reward": 1.0, "info": {}, "traj": messages}]


def tau_2():
    messages = [said("assistant", "Hi! How can I help you today?"), said("user", TASK)]
    for text, command, output in STEPS:
        calls = [{"id": command, "name": "bash", "arguments": {"command": command}}]
        messages.append(said("assistant", text, tool_calls=calls, usage=USAGE))
        messages.append(said("tool", output, id=command, requestor="assistant"))
    messages.append(said("user", None, tool_calls=[{"id": "u", "name": "reboot", "arguments": {}}]))
    messages += [said("tool", "Rebooted.", id="u", requestor="user"), said("assistant", "Done.")]
    run = {
        "id": "s1",
        "task_id": "0",
        "reward_info": {"reward": 0.5},
        "agent_cost": 0.5,
        "messages": messages,
    }
    info = {"agent_info": {"llm": "m"}, "environment_info": {"domain_name": "telecom", "policy": "Be kind."}}
    return {"info": info, "simulations": [run]}


def gemini_messages():
    messages = [{"id": "u", "type": "user", "content": [{"text": TASK}]}]
    tokens = {"input": 100, "output": 6, "thoughts": 4, "cached": 40}
    for text, command, output in STEPS:
        result = [{"functionResponse": {"response": {"output": f"Output: {output}"}}}]
        made = {"id": command, "name": "run_shell_command", "args": {"command": command}, "result": result}
        messages.append(
            {"id": command, "type": "gemini", "content": text, "toolCalls": [made], "tokens": tokens}
        )
    return [*messages, {"id": "end", "type": "gemini", "content": "Done.", "model": "m"}]


GEMINI = {"sessionId": "s1", "projectHash": "ab", "startTime": "2026-01-01T00:00:00Z"}


def gemini_lines():
    lines = [GEMINI, {"id": "c", "type": "user", "content": "/model flash"}]
    for message in gemini_messages():
        lines += [{**message, "toolCalls": None}, {"$set": {"lastUpdated": "now"}}, message]
    return lines


def opencode():
    tokens = {"input": 60, "output": 10, "reasoning": 0, "cache": {"read": 40, "write": 0}}
    finish = {"type": "step-finish", "tokens": tokens, "cost": 0.25}
    messages = [{"info": {"role": "user"}, "parts": [{"type": "text", "text": TASK}]}]
    for text, command, output in STEPS:
        state = {
            "status": "completed",
            "input": {"command": command},
            "output": output,
            "metadata": {"exit": 0},
        }
        parts = [
            {"type": "text", "text": text},
            {"type": "tool", "tool": "bash", "callID": command, "state": state},
        ]
        messages.append({"info": {"role": "assistant", "modelID": "m"}, "parts": [*parts, finish]})
    messages.append({"info": {"role": "assistant"}, "parts": [{"type": "text", "text": "Done."}]})
    return {
        "info": {"id": "ses_1", "projectID": "p", "time": {"created": 1767225600000}},
        "messages": messages,
    }


def texts(*parts):
    return [{"type": "text", "text": part} for part in parts]


def cline_session():
    messages = anthropic()
    messages[0]["content"] = texts(f'<user_input mode="act">{TASK}</user_input>')
    for reply, answer in zip(messages[1:5:2], messages[2:5:2], strict=True):
        use, result = reply["content"][1], answer["content"][0]
        use |= {"name": "run_commands", "input": {"commands": [use["id"]]}}
        result["content"] = [{"query": use["id"], "result": result["content"], "success": True}]
        reply |= {"modelInfo": {"id": "m"}, "metrics": {"inputTokens": 100, "outputTokens": 10, "cost": 0.25}}
    return {"version": 1, "updated_at": "2026-01-01T00:00:00Z", "sessionId": "s1", "messages": messages}


def cline_history():
    context = "<environment_details>\n# Open Tabs\n</environment_details>"
    messages = [said("user", texts(f"<task>\n{TASK}\n</task>", context))]
    for text, command, output in STEPS:
        use = f"{text}\n\n<execute_command>\n<command>{command}</command>\n</execute_command>"
        result = texts(
            f"[execute_command for '{command}'] Result:", f"Command executed.\nOutput:\n{output}", context
        )
        messages += [said("assistant", texts(use)), said("user", result)]
    return [*messages, said("assistant", texts("Done."))]


def inspect_log():
    messages = chat()
    for message in messages[2:5:2]:
        command = message["tool_calls"][0]["id"]
        message["tool_calls"] = [{"id": command, "function": "bash", "arguments": {"cmd": command}}]
    sample = {"id": 7, "epoch": 2, "messages": messages, "scores": {"tests": {"value": "I"}}}
    sample["model_usage"] = {"m": {"total_tokens": 220}}
    return {"eval": {"task": "sums", "model": "m", "created": "2026-01-01T00:00:00Z"}, "samples": [sample]}


def genai(message):
    """A message as the present GenAI conventions write it."""
    if message["role"] == "tool":
        parts = [
            {"type": "tool_call_response", "id": message["tool_call_id"], "response": message["content"]}
        ]
    else:
        parts = [{"type": "text", "content": message["content"]}]
        parts += [
            {"type": "tool_call", "id": c["id"], **c["function"]} for c in message.get("tool_calls", ())
        ]
    return {"role": message["role"], "parts": parts}


def flattened(name, value):
    if not isinstance(value, dict | list):
        return {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for at, part in parts for key, leaf in flattened(f"{name}.{at}", part).items()}


def spans(convention, trace="t1"):
    """A span for each model call, as the console exporter prints them."""
    messages, made = chat(), []
    for at in (2, 4, 6):
        sent, got = messages[:at], messages[at : at + 1]
        attributes = {
            "gen_ai.request.model": "m",
            "gen_ai.usage.input_tokens": 100,
            "gen_ai.usage.output_tokens": 10,
        }
        for keys, part in (
            (("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt"), sent),
            (("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion"), got),
        ):
            attributes |= {
                "genai": {keys[0]: json.dumps([genai(message) for message in part])},
                "openinference": flattened(keys[1], [{"message": message} for message in part]),
                "indexed": flattened(keys[2], part),
                "request": {keys[2]: json.dumps({"messages": part})},
            }[convention]
        made.append(
            {
                "context": {"trace_id": trace},
                "start_time": f"2026-01-01T00:00:0{at - 2}Z",
                "attributes": attributes,
            }
        )
    return made


def otlp():
    def typed(span):
        pairs = [
            {"key": key, "value": {"stringValue": str(value)}} for key, value in span["attributes"].items()
        ]
        return {
            "traceId": "t1",
            "startTimeUnixNano": f"176722560{span['start_time'][-2]}000000000",
            "attributes": pairs,
        }

    return [
        {"resourceSpans": [{"scopeSpans": [{"spans": [typed(span)]}]}]} for span in reversed(spans("genai"))
    ]


def every_format():
    """File names that give nothing away, but for whether the content is lines."""
    return {
        "runs.jsonl": [run()],
        "run-list.json": [run()],
        "chat.json": chat(),
        "chat-lines.jsonl": chat(),
        "anthropic.json": anthropic(),
        "responses.json": responses(),
        "atif.json": atif(),
        "mini-1.json": mini(fenced(), "1"),
        "mini-2.json": mini([*chat(), said("exit", "")], "1.1"),
        "swe-agent.traj": swe_agent(),
        "openhands-events.json": openhands_events(),
        "openhands-output.jsonl": [openhands_output()],
        "openhands-sdk.jsonl": openhands_sdk(),
        "openhands-call.json": openhands_call(),
        "claude-code.jsonl": claude_code(),
        "codex-session.jsonl": codex_session(),
        "codex-exec.txt": codex_exec(),
        "tau-1.json": tau_1(),
        "tau-2.json": tau_2(),
        "gemini.json": {**GEMINI, "messages": gemini_messages()},
        "gemini.jsonl": gemini_lines(),
        "opencode.json": opencode(),
        "cline-session.json": cline_session(),
        "cline-history.json": cline_history(),
        "inspect.json": inspect_log(),
        "otlp.jsonl": otlp(),
        "spans-openinference.jsonl": spans("openinference"),
        "spans-indexed.json": spans("indexed"),
        "spans-request.jsonl": spans("request"),
    }
