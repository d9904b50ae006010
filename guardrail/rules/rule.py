"""A rule, as a policy writes it: its conditions, and then its actions."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from guardrail import register
from guardrail.errors import unknown
from guardrail.monitor.features import FEATURES
from guardrail.monitor.symptoms import SYMPTOMS, Wording
from guardrail.rules.values import (
    Count,
    Duration,
    Number,
    Positive,
    Template,
    checked_template,
    duration,
    listed,
    names,
    number,
)
from guardrail.trajectory.verdict import VERDICT_SIGNALS
from guardrail.util.yaml_file import Invalid, Section, allow_short_forms

# These rarely equal any given number, so a bare number means "at least".
_AMOUNTS = ("tokens", "context_tokens", "cost", "elapsed", "risk")
Lookup = Callable[[str], Any]  # a signal's value; None if it is unknown


def is_users_signal(name: str) -> bool:
    return name in register.feature.named or name in register.symptom.named


def built_in_symptoms() -> dict[str, Wording]:
    """Those whose names no signal of the user's has taken."""
    return {name: wording for name, wording in SYMPTOMS.items() if not is_users_signal(name)}


def symptom_names() -> list[str]:
    return [*built_in_symptoms(), *register.symptom.named]


def is_verdict(name: str) -> bool:
    return name in VERDICT_SIGNALS and not is_users_signal(name)


def is_about_call(name: str) -> bool:
    return name in register.CALL_TESTS and not is_users_signal(name)


def _expanded(when: Any) -> Any:
    if not isinstance(when, Mapping):
        return when
    known = [
        *symptom_names(),
        *register.SIGNALS,
        *FEATURES,
        *register.feature.named,
        *register.CALL_TESTS,
        "any",
    ]
    tests = dict(when)
    for name, test in when.items():
        if name not in known:
            raise Invalid(unknown("signal", name, known), str(name))
        if is_users_signal(name):
            continue
        if name == "any" and not (isinstance(test, Test) or (isinstance(test, Mapping) and "of" in test)):
            if not (isinstance(test, list | tuple) and test):
                raise Invalid("`any` takes a list, as in any: [{loop: true}, {alarm: true}]", name)
            tests[name] = {"of": test}
        elif name == "tool" and not isinstance(test, Mapping | Test):
            tests[name] = {"named": [str(tool) for tool in names(test)]}
        elif name == "matches" and not isinstance(test, Mapping | Test):
            tests[name] = {"contains": [str(text) for text in listed(test)]}
        elif name in _AMOUNTS and not isinstance(test, Mapping | Test | bool) and not _is_expression(test):
            tests[name] = {"at_least": test}
        if name == "elapsed" and isinstance(tests[name], Mapping):
            for bound in tests[name].values():
                duration(bound)
    return tests


def _flags(when: Mapping[str, "Test"]) -> list[str]:
    """The signals that are true or false."""
    flags = ["final", "alarm", *symptom_names(), *filter(is_verdict, when)]
    flags += filter(is_about_call, ("irreversible", "repeated"))
    if not is_users_signal("agrees"):
        flags.append("agrees")
    return flags


def _checked(when: Mapping[str, "Test"]) -> Mapping[str, "Test"]:
    flags = _flags(when)
    for name, test in when.items():
        if test.of and name != "any":
            raise Invalid("a list of conditions goes under `any`", name)
        if bool(test.named or test.contains) != (is_about_call(name) and name not in flags):
            expected = "a text, or a list of texts" if is_about_call(name) else "a number"
            raise Invalid(f"{name} takes {expected}", name)
        if name in flags and test.equals not in (0, 1):
            raise Invalid(f"{name} is true or false", name)
        if name == "risk" and not all(0 <= bound <= 1 for bound in test.bounds):
            raise Invalid("risk lies between 0 and 1; write 0.8 or 80%", name)
    return when


def _is_expression(given: Any) -> bool:
    return isinstance(given, str) and given.lstrip().startswith((">", "<"))


def _short_forms_of_tests(schema: dict[str, Any]) -> None:
    texts = {"type": "array", "items": {"type": "string"}}
    allow_short_forms(
        schema, {"type": ["boolean", "number", "string"]}, texts, schema["properties"].pop("of")
    )


class Test(Section, json_schema_extra=_short_forms_of_tests):
    """A value to equal, or bounds to lie within. Under `any`, a list of conditions of which one must hold."""

    equals: Number | None = None
    at_least: Number | None = None
    above: Number | None = None
    below: Number | None = None
    named: tuple[str, ...] | None = None  # globs, of which one must match
    contains: tuple[str, ...] | None = None  # texts, of which one must occur
    of: (
        tuple[Annotated[Mapping[str, "Test"], BeforeValidator(_expanded), AfterValidator(_checked)], ...]
        | None
    ) = None

    @classmethod
    def expand(cls, given: Any) -> Any:
        if isinstance(given, dict | cls):
            return given
        if _is_expression(given):
            raise ValueError("there are no expressions; write {above: x} or {below: x}")
        try:
            return {"equals": float(TypeAdapter(bool).validate_python(given))}
        except ValidationError:
            return {"equals": given}

    @model_validator(mode="before")
    @classmethod
    def _booleans(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {key: float(value) if isinstance(value, bool) else value for key, value in given.items()}
        return given

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if not (self.bounds or self.of or self.named or self.contains):
            raise ValueError("needs a value, {above: x} or {below: x}")
        for word, lower in (("above", self.above), ("at least", self.at_least)):
            if lower is not None and self.below is not None and lower >= self.below:
                raise ValueError(f"nothing is {word} {lower:g} and below {self.below:g}")
        return self

    @property
    def bounds(self) -> list[float]:
        return [bound for bound in (self.equals, self.at_least, self.above, self.below) if bound is not None]

    def holds(self, value: Any) -> bool:
        if self.named:
            return any(fnmatchcase(value, pattern) for pattern in self.named)
        if self.contains:
            return any(text in value for text in self.contains)
        return (
            value is not None
            and (self.equals is None or value == self.equals)
            and (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.below is None or value < self.below)
        )


When = Annotated[Mapping[str, Test], BeforeValidator(_expanded), AfterValidator(_checked)]


def all_tests(when: Mapping[str, Test]) -> Iterator[tuple[str, Test]]:
    """Every test of a signal, those under `any` included."""
    for name, test in when.items():
        if test.of:
            yield from (found for option in test.of for found in all_tests(option))
        else:
            yield name, test


def in_words(when: Mapping[str, Test]) -> str:
    """The conditions as a person would say them, such as `alarm and not final and step above 5`."""
    parts = []
    for name, test in when.items():
        if test.of:
            either = " or ".join(in_words(option) or "always" for option in test.of)
            if len(when) == 1:
                return either
            parts.append(f"({either})")
        elif test.named:
            parts.append(f"{name} is {' or '.join(map(repr, test.named))}")
        elif test.contains:
            parts.append(f"{name} {' or '.join(map(repr, test.contains))}")
        elif name in _flags(when) and test.equals:
            parts.append(name)
        elif name in _flags(when):
            parts.append(f"not {name}")
        else:
            bounds = {"is": test.equals, "at least": test.at_least, "above": test.above, "below": test.below}
            parts += [f"{name} {word} {bound:,.15g}" for word, bound in bounds.items() if bound is not None]
    return " and ".join(parts)


def matching(when: Mapping[str, Test], value: Lookup) -> dict[str, Test] | None:
    """The tests by which the conditions hold, or None if they do not.

    A verdict takes a test run or a model call. So it is looked up last, and only if it can still decide.
    """
    if not could_hold(when, value, is_verdict):
        return None
    matched: dict[str, Test] = {}
    for name in sorted(when, key=lambda name: _expense({name: when[name]})):
        if options := when[name].of:
            results = (matching(option, value) for option in sorted(options, key=_expense))
            found = next((result for result in results if result is not None), None)
        else:
            found = {name: when[name]} if when[name].holds(value(name)) else None
        if found is None:
            return None
        matched |= found
    return matched


def could_hold(when: Mapping[str, Test], value: Lookup, is_open: Callable[[str], bool]) -> bool:
    """Whether the conditions can hold, if each signal for which `is_open` is true may have any value."""
    for name, test in when.items():
        if test.of:
            if not any(could_hold(option, value, is_open) for option in test.of):
                return False
        elif not (is_open(name) or test.holds(value(name))):
            return False
    return True


def _expense(when: Mapping[str, Test]) -> int:
    order = list(VERDICT_SIGNALS)
    return max((order.index(name) for name, _ in all_tests(when) if is_verdict(name)), default=-1)


# What a host may be unable to do: an action, or one of the things that actions need.
Ability = Literal[
    "nudge",
    "rollback",
    "edit_context",
    "fork",
    "retry",
    "switch_model",
    "stop",
    "deny",
    "ask",
    "send_back",  # ask the model again after a final answer
    "review",  # show a call before it runs
    "drop_block",  # add what Anthropic's API needs after a context edit
    "drop_reasoning",  # let the guard remove another model's reasoning from the history
    "workspace",  # give the run files of its own
]

PROGRAMS = ("claude", "codex")  # that the guard can start as a judge or a reviewer


def _word_or_steps(*words: str) -> PlainValidator:
    def validate(value: Any) -> str | int:
        if value in words:
            return str(value)
        if str(value).isdecimal() and int(value) > 0:
            return int(value)
        raise ValueError(f"{unknown('value', value, words)} (or give a number of steps, from 1)")

    return PlainValidator(validate, json_schema_input_type=Literal[words] | int)


def known_model(name: str, *, also: Iterable[str] = ()) -> str:
    provider, _, rest = name.partition(":")
    if name in register.model.named or (provider in ("openai", "anthropic") and rest):
        return name
    known = [*also, *register.model.named, "openai:NAME", "anthropic:NAME"]
    raise ValueError(f"{unknown('model', name, known)} (name your own with guardrail.register.model)")


def known_agent(name: str, judges: bool = True) -> str:
    """As `known_model`, but also an agent program, or with `judges` a registered judge."""
    others = list(PROGRAMS)
    if judges:
        others += register.judge.named
    program, _, model = name.partition(":")
    if name in others or (program in PROGRAMS and model):
        return name
    return known_model(name, also=others)


def _flag_or_template(note: bool | str) -> bool | str:
    if isinstance(note, str) and note.lower() in ("true", "false"):
        return note.lower() == "true"
    if isinstance(note, bool):
        return note
    return checked_template(note)


def _selector(name: str) -> str:
    if name not in (known := [*register.SELECTORS, *register.selector.named]):
        raise ValueError(unknown("selector", name, known))
    return name


Point = Annotated[str | int, _word_or_steps("start", "good", "best", "here")]
SelectorName = Annotated[str, AfterValidator(_selector)]
ModelName = Annotated[str, AfterValidator(known_model)]  # one that the guard calls itself
AgentModel = Annotated[str, Field(min_length=1)]  # one that the host calls


class Nudge(Section):
    """Append a message. With no text, it says what the rule saw."""

    short_key = "text"
    text: Template | None = None
    advisor: ModelName | None = None
    timeout: Duration = 30


class Rollback(Section):
    """Take messages and files back to an earlier checkpoint."""

    to: Point = "good"
    note: bool = True
    text: Template | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.to == "here":
            raise Invalid("a rollback to 'here' would do nothing; use start, good, best or a number", "to")
        if self.text and not self.note:
            raise Invalid("with `note: false` the agent is told nothing, so this would go unused", "text")
        return self


class EditContext(Section):
    """Rewrite the steps before the last `keep_last`. With nothing chosen, it masks outputs."""

    mask_outputs: bool = False
    drop_repeats: bool = False
    drop_dead_ends: bool = False
    restate_task: bool = False
    summarise: ModelName | None = None
    keep_last: Count = 4
    min_tokens: Count = 0
    timeout: Duration = 60
    bound_thinking: Literal["drop_block", "hold"] = "drop_block"

    @classmethod
    def expand(cls, given: Any) -> Any:
        given = super().expand(given)
        edits = {"mask_outputs", "drop_repeats", "drop_dead_ends", "restate_task", "summarise"}
        if isinstance(given, dict) and edits.isdisjoint(given):
            return {"mask_outputs": True, **given}
        return given


class Fork(Section):
    """Make several attempts from one checkpoint, and keep the best."""

    branches: Annotated[int, Field(ge=1, le=64), BeforeValidator(number)] = 3
    origin: Point = Field("good", alias="from")
    steps: Annotated[str | int, _word_or_steps("end")] = 10
    select: Annotated[tuple[SelectorName, ...], BeforeValidator(names, list[str] | str)] = (
        "check",
        "agreement",
    )
    hints: Annotated[tuple[Template, ...], BeforeValidator(listed, list[str] | str)] = ()
    models: Annotated[tuple[AgentModel, ...], BeforeValidator(names, list[str] | str)] = ()
    note: bool = True
    end_early: bool = True
    stop_on_agreement: bool = False
    parallel: bool = False
    judge: Annotated[str, AfterValidator(known_agent)] | None = None
    timeout: Duration = 60

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hints and not self.note:
            raise Invalid("with `note: false` the agent is told nothing, so hints would go unused", "hints")
        return self


class Retry(Section):
    """Take messages and files back to the start. `note` is true, to say what was tried, or a text."""

    model: AgentModel | None = None
    note: Annotated[bool | str, AfterValidator(_flag_or_template)] = False
    show_diff: bool = False


class SwitchModel(Section):
    """Go on from here with another model."""

    short_key = "model"
    model: AgentModel


class Deny(Section):
    """Do not run the call. The agent reads `text`, or else why the rule matched, as the call's result."""

    short_key = "text"
    text: Template | None = None


class AskPerson(Section):
    """Run the call only if a person approves it within `timeout` seconds."""

    timeout: Duration = 120


class Stop(Section):
    """End the run, with `reply` as its last message if one is given."""

    reply: Template | None = None


def _short_forms_of_actions(schema: dict[str, Any]) -> None:
    for name in ("nudge", "switch_model", "deny"):
        schema["properties"][name]["anyOf"].append({"type": "string"})
    allow_short_forms(schema, {"type": "string"})
    schema.update(minProperties=1, maxProperties=1)


class Action(Section, json_schema_extra=_short_forms_of_actions):
    """An action's name, or a mapping from that name to its options."""

    nudge: Nudge | None = None
    rollback: Rollback | None = None
    edit_context: EditContext | None = None
    fork: Fork | None = None
    stop: Stop | None = None
    retry: Retry | None = None
    switch_model: SwitchModel | None = None
    deny: Deny | None = None
    ask: AskPerson | None = None
    custom: str | None = None

    @classmethod
    def expand(cls, given: Any) -> Any:
        if isinstance(given, cls):
            return given
        if isinstance(given, str):
            built_in = given in register.ACTIONS and given not in register.action.named
            given = {given: {}} if built_in else {"custom": given}
        if not isinstance(given, dict) or len(given) != 1:
            raise ValueError("give one action here; to escalate, make a list of them")
        ((name, options),) = given.items()
        if name == "custom" and str(options) not in register.action.named:
            raise ValueError(unknown("action", options, [*register.ACTIONS, *register.action.named]))
        if name != "custom" and name not in register.ACTIONS:
            raise Invalid(unknown("action", name, register.ACTIONS), str(name))
        if options is None or options is True:
            return {name: {}}
        return {name: options}

    @property
    def name(self) -> str:
        return self.custom or next(name for name in register.ACTIONS if getattr(self, name))

    @property
    def goes_back(self) -> bool:
        """Whether it returns to earlier messages and files."""
        return bool(self.rollback or self.fork or self.retry)

    @property
    def models(self) -> tuple[str, ...]:
        """The models that it gives the agent."""
        options = self.retry or self.switch_model
        if options and options.model:
            return (options.model,)
        if not self.fork:
            return ()
        return self.fork.models

    @property
    def host_needs(self) -> list[str]:
        """What a host must be able to do for it."""
        needs = [self.name]
        if self.retry:
            needs.append("rollback")
        if self.models:
            needs.append("switch_model")
        return needs


class Rule(Section):
    name: str = ""
    when: When = Field(default_factory=dict)
    before: When | None = None  # in place of `when`: the rule sees each call before it runs
    do: Annotated[tuple[Action, ...], BeforeValidator(listed, list[Action] | Action), Field(min_length=1)]
    cooldown: Count = 5
    times: Positive | None = None
    shadow: bool = False

    @model_validator(mode="after")
    def _after_a_step_or_before_a_call(self) -> Self:
        if self.before is not None and self.when:
            raise Invalid("a rule has `when` or `before`, not both; `before` can test any signal", "when")
        if self.before is None and "when" not in self.model_fields_set:
            raise Invalid("a rule needs `when`, or `before` to see calls before they run")
        if name := next((name for name, _ in all_tests(self.when) if is_about_call(name)), None):
            raise Invalid(
                f"{name!r} tests a call before it runs; write `before` in place of `when`", "when", name
            )
        for index, action in enumerate(self.do):
            if self.before is not None and not (action.deny or action.ask or action.stop):
                raise Invalid(f"a `before` rule can deny, ask or stop, but not {action.name}", "do", index)
            if self.before is None and (action.deny or action.ask):
                raise Invalid(
                    f"{action.name} acts before a call; write `before` in place of `when`", "do", index
                )
        return self

    @property
    def tests(self) -> Iterator[tuple[str, Test]]:
        return all_tests(self.before or self.when)

    @property
    def sends_back(self) -> bool:
        """Whether it is written to refuse a final answer."""
        at_finish = any(
            name in ("final", "broken_reply", "promised_more", "false_success") and test.equals
            for name, test in all_tests(self.when)
        )
        return at_finish and not all(action.stop for action in self.do)

    @property
    def tests_a_verdict(self) -> bool:
        return any(is_verdict(name) for name, _ in self.tests)
