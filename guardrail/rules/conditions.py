"""The `when` of a rule: names, each with a test."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, ValidationError, model_validator

from guardrail import register
from guardrail.errors import unknown
from guardrail.monitor.features import FEATURES
from guardrail.monitor.symptoms import SYMPTOMS
from guardrail.util.yaml_file import Invalid, Section, percent

Number = Annotated[float, BeforeValidator(percent, json_schema_input_type=float | str)]


def _written(schema: dict[str, Any]) -> None:
    full = {key: schema.pop(key) for key in ("properties", "type", "additionalProperties")}
    schema["anyOf"] = [{"type": ["boolean", "number", "string"]}, full]


class Test(Section, json_schema_extra=_written):
    """A value to equal, or bounds to lie strictly within."""

    equals: Number | None = None
    above: Number | None = None
    below: Number | None = None

    @classmethod
    def expand(cls, given: Any) -> Any:
        if isinstance(given, dict | cls):
            return given
        if isinstance(given, str) and given.lstrip().startswith((">", "<")):
            raise ValueError("there are no expressions; write {above: x} or {below: x}")
        try:
            return {"equals": TypeAdapter(bool).validate_python(given)}
        except ValidationError:
            return {"equals": given}

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if self.equals is None and self.above is None and self.below is None:
            raise ValueError("needs a value, {above: x} or {below: x}")
        if self.above is not None and self.below is not None and self.above >= self.below:
            raise ValueError(f"nothing is above {self.above:g} and below {self.below:g}")
        return self

    def holds(self, value: float | None) -> bool:
        return (
            value is not None
            and (self.equals is None or value == self.equals)
            and (self.above is None or value > self.above)
            and (self.below is None or value < self.below)
        )


def symptom_names() -> list[str]:
    return [*SYMPTOMS, *register.symptom.named]


def _checked(when: Mapping[str, Test]) -> Mapping[str, Test]:
    flags = ["final", "alarm", *symptom_names()]
    names = [*flags, *register.SIGNALS, *FEATURES, *register.feature.named]
    for name, test in when.items():
        if name not in names:
            raise Invalid(unknown("signal", name, names), name)
        if name in flags and test.equals not in (0, 1):
            raise Invalid(f"{name} is true or false", name)
        if name == "risk" and not all(
            0 <= (bound or 0) <= 1 for bound in (test.equals, test.above, test.below)
        ):
            raise Invalid("risk lies between 0 and 1; write 0.8 or 80%", name)
    return when


When = Annotated[Mapping[str, Test], AfterValidator(_checked)]
