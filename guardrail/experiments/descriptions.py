"""What an arm does, in words."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from guardrail.rules.policy import Policy
from guardrail.rules.rule import Action, Test, built_in_symptoms, is_users_signal
from guardrail.util.text import count, quote, shorten

UNGUARDED = "The agent alone, with no guard."
_FLAGS = {  # when false, and when true
    "alarm": ("the risk is below the alarm", "the risk is above the alarm"),
    "final": ("the work is not yet handed in", "the work is handed in"),
    "check_passes": ("the check fails", "the check passes"),
    "regression": ("no test has broken", "a test that passed at the start fails"),
    "added_test_fails": ("no added test fails", "a test that the work added fails"),
    "unsolved": ("the check shows the request solved", "the check shows the request unsolved"),
    "rejected": ("the judge accepts the work", "the judge rejects the work"),
    "review_passes": ("a finding of the reviewer fails", "no finding of the reviewer fails"),
    "repeated": ("the call is new", "the same call was made before"),
}
_ACTIONS = {
    "nudge": "give the agent a note",
    "edit_context": "edit the agent's context",
    "retry": "start again",
    "switch_model": "go on",
    "deny": "deny the call",
    "ask": "ask a person",
}
_POINTS = {"start": "the start", "good": "the last good step", "best": "the best step"}


def describe_policy(policy: Policy) -> str:
    """A sentence for the first model, the limits and each rule of `policy`."""
    sentences = []
    if policy.model:
        sentences.append(f"Starts with {policy.model}.")
    if policy.limits.any:
        limits = policy.limits.model_dump(exclude_none=True)
        sentences.append(f"Limits: {', '.join(f'{name} {value:,}' for name, value in limits.items())}.")
    for rule in policy.rules:
        if rule.shadow:
            continue
        text = "After any step" if rule.before is None else "Before any call"
        if rule.before:
            text = f"Before a call where {_conditions(rule.before)}"
        elif rule.when:
            text = f"When {_conditions(rule.when)}"
        text += f": {', then '.join(map(_action, rule.do))}"
        if rule.times == 1:
            text += ", at most once"
        elif rule.times:
            text += f", at most {rule.times:,} times"
        sentences.append(f"{text} (rule {rule.name}).")
    return " ".join(sentences) or "Only watches the agent."


def with_differences(descriptions: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, str]:
    """Where arms have the same description, add each one's `settings` that differ among them."""
    found = dict(descriptions)
    for name, text in descriptions.items():
        alike = [settings[other] for other in descriptions if descriptions[other] == text]
        if own := differences(settings[name], alike):
            found[name] += f" With {own}."
    return found


def differences(own: Mapping[str, Any], all_arms: Iterable[Mapping[str, Any]]) -> str:
    """An arm's `own` value of each setting that is not the same in `all_arms`."""
    values = dict(_flattened(own))
    others = [dict(_flattened(settings)) for settings in all_arms]
    parts = []
    for key in dict.fromkeys(key for other in others for key in other):
        value = values.get(key)
        if any(other.get(key) != value for other in others):
            shown = "not set" if value is None else shorten(str(value), 300)
            parts.append(f"{key}: {shown}")
    return ", ".join(parts)


def _flattened(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value inside nested mappings and lists, under a key such as `rules.1.times`."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(inner, f"{path}.{key}")
    elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        yield from _flattened(dict(enumerate(value, 1)), path)
    else:
        yield path.lstrip("."), value


def _action(action: Action) -> str:
    name = _ACTIONS.get(action.name, action.name)
    if action.rollback:
        to = action.rollback.to
        if isinstance(to, int):
            name = f"roll back {count(to, 'step')}"
        else:
            name = f"roll back to {_POINTS[to]}"
        name += " with a note" if action.rollback.note else " with no note"
    elif action.nudge and action.nudge.text:
        name = f"tell the agent {quote(action.nudge.text, 100)}"
    elif action.fork:
        name = f"try {action.fork.branches} branches and keep the best"
    if action.models:
        name += f" with {', '.join(action.models)}"
    return name


def _conditions(tests: Mapping[str, Test]) -> str:
    return " and ".join(clause for name, test in tests.items() for clause in _clauses(name, test))


def _clauses(name: str, test: Test) -> Iterator[str]:
    symptoms = built_in_symptoms()
    if test.of:
        # In brackets, since each has its own "and" and "or".
        yield "either " + " or ".join(f"({_conditions(tests)})" for tests in test.of)
    elif test.named:
        yield f"the tool is {' or '.join(test.named)}"
    elif test.contains:
        yield f"the arguments hold {' or '.join(test.contains)}"
    elif name in symptoms and test.equals:
        yield symptoms[name].meaning
    elif name == "sent_back" and test.equals == 0:
        yield "no answer has been sent back"
    elif name in symptoms:
        yield f"there is no {name}"
    elif name in _FLAGS and not is_users_signal(name):
        yield _FLAGS[name][bool(test.equals)]
    else:
        bounds = {"": test.equals, "at least ": test.at_least, "above ": test.above, "below ": test.below}
        yield from (f"{name} is {word}{value:,g}" for word, value in bounds.items() if value is not None)
