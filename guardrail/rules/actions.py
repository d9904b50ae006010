"""What a rule can do, as a policy writes it."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from guardrail import register
from guardrail.errors import unknown
from guardrail.rules.values import Count, Duration, Template, checked_template, listed, names, number
from guardrail.util.yaml_file import Invalid, Section, allow_short_forms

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


def _short_forms(schema: dict[str, Any]) -> None:
    for name in ("nudge", "switch_model", "deny"):
        schema["properties"][name]["anyOf"].append({"type": "string"})
    allow_short_forms(schema, {"type": "string"})
    schema.update(minProperties=1, maxProperties=1)


class Action(Section, json_schema_extra=_short_forms):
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
