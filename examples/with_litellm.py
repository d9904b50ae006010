"""LiteLLM, by way of a wrapped client. For a provider without OpenAI's API, see docs/hosts.md."""

import json

import litellm
from openai import OpenAI
from scripted import POLICY, SCHEMA, TASK, bash, provider

from guardrail import Guard
from guardrail.integrations import run_of

tools = [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}]
messages = [{"role": "user", "content": TASK}]

with provider() as server:
    client = Guard(POLICY).wrap(OpenAI(base_url=server.openai_url, api_key="none"))
    while True:
        response = litellm.completion(model="openai/scripted", messages=messages, tools=tools, client=client)
        reply = response.choices[0].message
        messages.append(reply.model_dump())
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            output = bash(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
    run = run_of(response)

for made in run.interventions:
    print(f"step {made.step}: {made.action} ({made.reason})")
print(f"{run.outcome}, risk {run.risk:.2f}")
