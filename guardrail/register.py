"""Give a Python callable a name that policies can use. Register before the policy is loaded.

@register.feature("calls_made")
def calls_made(steps):
    return sum(len(step.calls) for step in steps)
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from guardrail.errors import InputError
from guardrail.monitor.features import FEATURES
from guardrail.monitor.spend import SPEND_SIGNALS
from guardrail.trajectory.messages import Message
from guardrail.trajectory.step import Step
from guardrail.trajectory.verdict import VERDICT_SIGNALS


@dataclass(frozen=True)
class Branch:
    """One attempt, as a selector or a judge sees it."""

    index: int  # from 1; 0 is the attempt that was under way
    steps: Sequence[Step] = ()  # since the fork's origin; for a judge, all of them
    messages: Sequence[Message] = ()  # its whole transcript
    patch: str | None = None  # a unified diff from the start of the run; None where there are no files
    answer: str | None = None  # its final answer, if it gave one
    risk: float = 0.0
    passed: bool | None = None  # whether `check` passes, if there is one
    votes: int = 1  # how many attempts reached these files and were merged into this one
    tests_passed: int = 0  # ranks attempts on which `check` fails


Feature = Callable[[Sequence[Step]], float]  # of the surviving steps
SymptomTest = Callable[[Sequence[Step]], bool | str]  # a text says what was seen
Selector = Callable[[Sequence[Branch]], Sequence[float]]  # a score for each branch; the highest stay
CustomAction = Callable[[Any], str | Mapping[str, Any] | None]  # of the Run: a built-in action, as in YAML
Model = Callable[[str], str]  # a prompt in, a reply out
JudgeFunction = Callable[[Branch], bool | str]  # True accepts the work; False, or a reason, turns it down

# The names of the first release cannot be registered. A user's name outranks any that was added later.
_FIRST_ACTIONS = ("nudge", "rollback", "edit_context", "fork", "stop")
_FIRST_SIGNALS = {
    "step": "steps executed so far, abandoned ones too",
    "final": "the step hands in the work",
    "risk": "the classifier's risk of failure, 0 to 1",
    "alarm": "the risk is above the threshold that `false_alarms` sets",
    "divergence": "how far the run has left every passing reference run, 0 to 1",
    **SPEND_SIGNALS,
}
_FIRST_SYMPTOMS = (
    *("loop", "error_streak", "edit_thrash", "wasted_orientation", "wrong_file", "untested_edits"),
    *("failing_at_finish", "test_tampering", "broken_reply"),
)
ACTIONS = (*_FIRST_ACTIONS, "retry", "switch_model", "deny", "ask")
SELECTORS = ("check", "agreement", "risk", "shortest", "judge")
CALL_TESTS = {  # only under `before`
    "tool": "the tool's name, or a glob",
    "matches": "text in the call's arguments",
    "irreversible": "the policy lists the tool as irreversible, or it is a command such as `git push`",
    "repeated": "the same call was made before",
}
SIGNALS = {
    **_FIRST_SIGNALS,
    **{name: signal.meaning for name, signal in VERDICT_SIGNALS.items()},
    "cost": "dollars spent so far, abandoned steps and the guard's own calls included",
    "attempt": "1, plus the retries so far",
    "attempt_step": "surviving steps of this attempt",
    "agrees": "this final answer makes the same change as an earlier attempt that no verdict turned down",
    "sent_back": "final answers that were sent back so far",
}
T = TypeVar("T")


class Registry(Generic[T]):
    """Named callables of one kind. Call it with a name to get a decorator."""

    def __init__(self, kind: str, built_in: Sequence[str]):
        self.kind = kind
        self.built_in = built_in
        self.named: dict[str, T] = {}

    def __call__(self, name: str) -> Callable[[T], T]:
        if not isinstance(name, str) or not name.isidentifier() or name in self.built_in:
            raise InputError(f"a {self.kind} needs a plain name that is not built in, not {name!r}")

        def keep(function: T) -> T:
            self.named[name] = function
            return function

        return keep


# In rules, a feature of yours outranks a built-in one, so that a release that adds one breaks nothing.
feature: Registry[Feature] = Registry("feature", (*_FIRST_SIGNALS, *_FIRST_SYMPTOMS))
symptom: Registry[SymptomTest] = Registry("symptom", (*_FIRST_SIGNALS, *FEATURES, *_FIRST_SYMPTOMS))
selector: Registry[Selector] = Registry("selector", SELECTORS)
action: Registry[CustomAction] = Registry("action", _FIRST_ACTIONS)
judge: Registry[JudgeFunction] = Registry("judge", ())
model: Registry[Model] = Registry("model", ())
