"""Go on from here: with a message appended, or with another model."""

from guardrail.agent.ask import UNTRUSTED, digest
from guardrail.agent.model import ModelError
from guardrail.errors import Held
from guardrail.rules.match import Match
from guardrail.rules.policy import Agent
from guardrail.rules.rule import Nudge, SwitchModel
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
    text = match.fill(options.text) if options.text else match.default_nudge
    details: Details = {"text": text}
    review = _review_to_send(state, match)
    if review:
        details["review"] = review
    if options.advisor:
        steps = digest(state.history.steps[-STEPS_SHOWN:])
        task = quote(state.task, 2000)
        prompt = _PROMPT.format(untrusted=UNTRUSTED, task=task, steps=steps, reason=match.reason)
        try:
            advice = state.ask(Agent(model=options.advisor, timeout=options.timeout), prompt)
            details.update(text=advice[:ADVICE_LIMIT], advised=True)
        except ModelError as error:
            details.update(advised=False, error=str(error))

    def apply() -> None:
        if review and state.answered and "retry" not in state.cannot:
            state.retried.append(state.as_attempt("revised"))  # it comes back if the revision is worse
        state.add_note(details["text"])

    return Plan(details, apply)


def _review_to_send(state: RunState, match: Match) -> str | None:
    """The id of the review whose findings the rule is about. Unless it has `times`, it sends them once."""
    if not (state.evidence and "review_passes" in match.tests and match.signals["review_passes"] == 0):
        return None
    for check in state.evidence.checks:
        if check.kind != "review":
            continue
        if check.status != "rejected":
            raise Held("the agent has disputed every finding that still fails")
        review = str(check.details["id"])
        if not match.rule.times and any(made.details.get("review") == review for made in state.interventions):
            raise Held("the agent was sent these findings already")
        return review
    return None


def plan_switch(state: RunState, match: Match, options: SwitchModel) -> Plan:
    model = state.policy.resolve_model(options.model)
    if model == state.model:
        raise Held(f"the model is already {model}")

    def apply() -> None:
        state.use_model(model)
        if state.answered:  # the new model needs something to reply to
            state.add_note(match.default_nudge)

    return Plan({"model": model, "previous_model": state.model}, apply)
