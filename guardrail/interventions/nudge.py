"""Append a message."""

from guardrail.agent.ask import UNTRUSTED, digest
from guardrail.agent.model import ModelError
from guardrail.rules.actions import Nudge
from guardrail.rules.match import Match
from guardrail.rules.policy import Agent
from guardrail.state.run_state import Details, Plan, RunState
from guardrail.util.text import quote

ADVICE_LIMIT = 1500
STEPS_SHOWN = 12
_PROMPT = """You advise an agent that is working on a task and may be going wrong. {untrusted}

The task: {task}

Its latest steps:
{steps}

A monitor noticed that {reason}.

In at most four sentences, tell the agent what you see and what to reconsider. Dictate no command."""


def plan(state: RunState, match: Match, options: Nudge) -> Plan:
    details: Details = {"text": match.fill(options.text) if options.text else match.default_nudge}
    if options.advisor:
        steps = digest(state.history.steps[-STEPS_SHOWN:])
        task = quote(state.task, 2000)
        prompt = _PROMPT.format(untrusted=UNTRUSTED, task=task, steps=steps, reason=match.reason)
        try:
            advice = state.ask(Agent(model=options.advisor, timeout=options.timeout), prompt)
            details.update(text=advice[:ADVICE_LIMIT], advised=True)
        except ModelError as error:
            details.update(advised=False, error=str(error))
    return Plan(details, lambda: state.add_note(details["text"]))
