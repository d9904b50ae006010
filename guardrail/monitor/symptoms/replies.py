"""Replies that are neither a call nor an answer."""

import re

from guardrail.monitor.reading import OwnWords, Symptom
from guardrail.trajectory.speakers import has_open_fence
from guardrail.trajectory.step import Step

_ENDS = 2000  # a call written as text opens near the start of the text, or closes near its end

# The call syntaxes of common chat templates. After a backtick, one is only being talked about.
_MARKUP = re.compile(
    r"""(?<!`)(?:</?(?:\w{1,12}:)?(?:tool_calls?|function_calls?|tool_use|tool_code)>|<function[= ]["\w]
    |<(?:\w{1,12}:)?invoke\ name=|<parameter(?:=|\ name=)|\[TOOL_(?:CALLS|REQUEST)\]|<｜tool▁call
    |<\|(?:python_tag|tool_call)|\bto=functions\.|```tool_(?:code|call))""",
    re.VERBOSE,
)
_JSON_CALL = re.compile(
    r'"(?:name|tool|tool_name|function)"\s{0,9}:\s{0,9}"[\w.-]{1,80}"\s{0,9},\s{0,40}'
    r'"(?:arguments|parameters|args|input|tool_input)"\s{0,9}:\s{0,9}["{](?!\s{0,40}"type": ?"object")'
)


def broken_reply(step: Step, number: int) -> Symptom | None:
    """The symptom, if the reply in `step` cannot be used. `number` is the step's number in the run."""
    if step.ending in ("paused", "stopped", "unknown"):
        return None
    if step.cut_off:
        fault: str | None = "it was cut off"
    elif step.ending == "failed":
        fault = "the provider could not finish it"
    elif not step.ends_turn or step.opaque or (step.calls and not step.text.strip()):
        fault = None
    else:
        fault = _fault(step.text, step.has_stop_reason)
    return Symptom(number, {"seen": OwnWords(fault)}) if fault else None


def _fault(text: str, has_stop_reason: bool) -> str | None:
    head, tail = text[:_ENDS].lstrip(), text[-_ENDS:].rstrip()
    thinking = head.startswith("<think>")
    if not (head or tail) or (thinking and tail.endswith("</think>")):
        return "it was empty"
    ends_in_json = tail.rstrip("`\n ").endswith(("}", "]")) or head.startswith(("{", "["))
    if any(_MARKUP.search(end) or (ends_in_json and _JSON_CALL.search(end)) for end in {head, tail}):
        return "it wrote a tool call as plain text, so nothing was run"
    # Small models often end a whole answer without closing its fence, so a stop reason is believed first.
    if len(text) <= 50 * _ENDS and (
        (thinking and "</think>" not in text) or (not has_stop_reason and has_open_fence(text))
    ):
        return "it was cut off"
    return None
