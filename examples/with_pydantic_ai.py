"""pydantic-ai."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from scripted import POLICY, TASK, bash, provider

from guardrail import Guard
from guardrail.integrations import run_of
from guardrail.integrations.pydantic_ai import GuardrailCapability

with provider() as server:
    model = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=server.openai_url, api_key="none"))
    agent = Agent(model, tools=[bash], capabilities=[GuardrailCapability(Guard(POLICY))])
    run = run_of(agent.run_sync(TASK))

for made in run.interventions:
    print(f"step {made.step}: {made.action} ({made.reason})")
print(f"{run.outcome}, risk {run.risk:.2f}")
