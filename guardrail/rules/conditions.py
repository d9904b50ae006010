"""The `when` of a rule: signals, each with a test."""

from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, ValidationError, model_validator

from guardrail import register
from guardrail.errors import unknown
from guardrail.monitor.features import FEATURES
from guardrail.rules.values import Number, duration, listed, names
from guardrail.trajectory.verdict import VERDICT_SIGNALS
from guardrail.util.yaml_file import Invalid, Section, allow_short_forms

# These rarely equal any given number, so a bare number means "at least".
_AMOUNTS = ("tokens", "context_tokens", "cost", "elapsed", "risk")
Lookup = Callable[[str], Any]  # a signal's value; None if it is unknown


def symptom_names() -> list[str]:
    return [*register.built_in_symptoms(), *register.symptom.named]


def is_verdict(name: str) -> bool:
    return name in VERDICT_SIGNALS and not register.is_users_signal(name)


def is_about_call(name: str) -> bool:
    return name in register.CALL_TESTS and not register.is_users_signal(name)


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
        if register.is_users_signal(name):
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
    if not register.is_users_signal("agrees"):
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


def _short_forms(schema: dict[str, Any]) -> None:
    texts = {"type": "array", "items": {"type": "string"}}
    allow_short_forms(
        schema, {"type": ["boolean", "number", "string"]}, texts, schema["properties"].pop("of")
    )


class Test(Section, json_schema_extra=_short_forms):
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
