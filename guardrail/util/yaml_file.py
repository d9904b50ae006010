"""Read a YAML file into a pydantic model, with errors that name the line."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from guardrail.errors import InputError, unknown

MAX_BYTES = 1_000_000
MAX_DEPTH = 40
MAX_VALUES = 50_000
Model = TypeVar("Model", bound=BaseModel)
Location = Sequence[str | int]


class Invalid(ValueError):
    """Raised by a validator to point at a key or an item below its own place in the file."""

    def __init__(self, cause: str, *location: str | int):
        super().__init__(cause)
        self.location = location


class Section(BaseModel):
    """A mapping in a user's file. A key that it does not know is refused, with the nearest that it does."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)
    short_key: ClassVar[str | None] = None  # the key that a plain text in place of the mapping is for

    @model_validator(mode="wrap")
    @classmethod
    def _known_keys(cls, given: Any, validate: Any) -> Self:
        given = cls.expand(given)
        if isinstance(given, dict):
            keys = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in keys:
                    raise Invalid(unknown("key", key, keys), str(key))
        section: Self = validate(given)
        return section

    @classmethod
    def expand(cls, given: Any) -> Any:
        """Turn a short form into the full mapping. A key left empty means all the defaults."""
        if cls.short_key and isinstance(given, str):
            return {cls.short_key: given}
        if given is None:
            return {}
        return given


def allow_short_forms(schema: dict[str, Any], *forms: dict[str, Any]) -> None:
    """Add `forms` to a section's JSON schema, so that editors accept what `Section.expand` does."""
    full = {key: schema.pop(key) for key in ("properties", "type", "additionalProperties")}
    schema["anyOf"] = [*forms, full]


def percent(value: Any) -> Any:
    """Read `10%` as 0.1."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    return value


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(percent, json_schema_input_type=float | str)]


def load(path: str | os.PathLike[str], model: type[Model], context: dict[str, Any] | None = None) -> Model:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(error.strerror or str(error), path) from None
    if len(content) > MAX_BYTES:
        raise InputError(f"larger than the limit of {MAX_BYTES:,} bytes", path)
    try:
        _check_depth_and_tags(content)
        loader = yaml.SafeLoader(content)
        root = loader.get_single_node()
        if root:
            _check_keys_and_size(root)
        data = loader.construct_document(root) if root else {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise InputError(_syntax_cause(error, content), path, line) from None
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise InputError(f"not UTF-8 text ({error.reason}); save it as UTF-8", path, line) from None
    except ValueError as error:  # a date or a number that YAML's own constructors refuse
        raise InputError(str(error), path) from None
    return validate(data, model, context, path, root)


def validate(
    data: Any,
    model: type[Model],
    context: dict[str, Any] | None = None,
    path: str | os.PathLike[str] | None = None,
    root: yaml.Node | None = None,
) -> Model:
    try:
        return model.model_validate(data, context=context)
    except ValidationError as errors:
        error = errors.errors()[0]
    raised = error.get("ctx", {}).get("error")
    location = error["loc"]
    if raised:
        cause = str(raised)
        location = (*location, *getattr(raised, "location", ()))
    elif error["type"] == "literal_error":
        cause = unknown("value", error["input"], error["ctx"]["expected"].split("'")[1::2])
    elif error["type"] == "missing":
        cause = "is required"
    elif error["input"] is None:
        cause = "has no value; give one, or remove the line"
    else:
        expected = "should be a mapping of keys to values" if error["type"] == "model_type" else error["msg"]
        cause = f"{expected.removeprefix('Input ')}, not {str(error['input'])[:60]!r}"
    key = next((part for part in reversed(error["loc"]) if isinstance(part, str)), None)
    if key:
        cause = f"{key}: {cause}"
    line = _line(root, location) if root else None
    raise InputError(cause, path, line)


def _line(node: yaml.Node, location: Location) -> int:
    line = node.start_mark.line
    for part in location:  # parts that a short form left out of the file are passed over
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.value == part:
                    node = value
                    line = key.start_mark.line
        elif isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
            node = node.value[part]
            line = node.start_mark.line
    return int(line) + 1


def _check_depth_and_tags(content: bytes) -> None:
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _refusal(f"nested deeper than the limit of {MAX_DEPTH}", event.start_mark)
        if (getattr(event, "tag", None) or "").startswith("!"):  # a lone ! would even be dropped in silence
            raise _refusal("unsupported tag", event.start_mark)


def _check_keys_and_size(root: yaml.Node) -> None:
    pending = [root]
    count = 1
    while pending:
        node = pending.pop()
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise _refusal("a key must be plain text; quote a text that has braces", key.start_mark)
                if value.value == "" and re.fullmatch(r"\d{3}(\.\d+)?", key.value):  # as in {above: 200,000}
                    raise _refusal(
                        "a comma ends a value inside braces; write 200000, not 200,000", key.start_mark
                    )
                if key.value in lines:
                    cause = f"key {key.value!r} is repeated; it is also on line {lines[key.value]}"
                    raise _refusal(cause, key.start_mark)
                lines[key.value] = key.start_mark.line + 1
                children.append(value)
        count += len(children)
        if count > MAX_VALUES:
            raise _refusal(f"more than the limit of {MAX_VALUES:,} values, aliases expanded", node.start_mark)
        pending += children


def _refusal(cause: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=mark)


def _syntax_cause(error: yaml.MarkedYAMLError, content: bytes) -> str:
    if "\N{NO-BREAK SPACE}".encode() in content:
        return f"{error.problem}; the file has a no-break space, and YAML needs plain ones"
    if content.lstrip().startswith(b"```"):
        return "the file begins with a Markdown code fence; remove the ``` lines"
    if "'\\t'" in str(error.problem):
        return "a tab; YAML needs spaces"
    mark = error.context_mark if "alias" in str(error.context) else error.problem_mark
    rest = ""
    if mark:
        rest = (mark.buffer or "")[mark.pointer : mark.pointer + 200]
    value = re.match(r"[*@%`][^\r\n,\]}\0]*|!(?!!)[^\r\n,\]}\0]*", rest)
    if value and "constructor" not in str(error):
        return f'a leading {rest[0]} is special in YAML; put the value in quotes: "{value[0].strip()}"'
    if error.context:
        return f"{error.problem} ({error.context})"
    return str(error.problem)
