"""Tells whether a reply ends the run, and writes such a reply as the run's last step."""

from collections.abc import Mapping

from guardrail.sessions.apis import HostRequest, ParsedReply, tool_results
from guardrail.sessions.denials import call_ids
from guardrail.trajectory.dialects import CALLER_LIMIT, Message, ending_of, parse_message
from guardrail.trajectory.split import call_in_text, ends_turn, has_open_fence, spans, to_steps
from guardrail.trajectory.step import Kind

_SUBMISSION_RESULT = "(This call was not run.)"
_MARKED = "guardrail_marked"  # on a message to which the guard has added its response's stop reason


def final_step(request: HostRequest, reply: ParsedReply, tools: Mapping[str, Kind]) -> list[Message]:
    """The messages of the run's last step if the `reply` to `request` ends the run, and otherwise none.

    `tools` gives the kinds of the user's own tools.
    """
    reason, ending = reply.stop_reason, ending_of(reply.stop_reason)
    if ending == "paused" or not (reply.messages or reason):
        return []
    messages = list(reply.messages)
    if len(spans(messages)) == 1:  # there is no reply among them, but the turn is over
        if messages:  # such as a changed setting, so the response is not empty
            reason, ending = "no_reply", "unknown"
        messages.append({"role": "assistant", "content": ""})
    # Without its stop reason, a whole answer with an open fence would be taken to be cut off.
    if ending != "complete" or (reason and has_open_fence(parse_message(messages[-1]).text)):
        at_limit = ending == "cut_off" and request.limits_tokens
        messages[-1] = with_stop_reason(messages[-1], CALLER_LIMIT if at_limit else reason)
    steps = to_steps(messages, tools)
    if ends_turn(messages):
        is_command = not request.has_tools and call_in_text(steps[-1].text, "", established=False)
        return [] if is_command else messages
    calls = [call for step in steps for call in step.calls if not call.hosted]
    if request.ends_by_tool and calls and all(call.submits for call in calls):
        return [*messages, *tool_results(request.api, dict.fromkeys(call_ids(messages), _SUBMISSION_RESULT))]
    return []


def with_stop_reason(message: Message, reason: str | None) -> Message:
    """`message` with its response's stop `reason`, since a run reads only messages."""
    return {**message, "finish_reason": reason, _MARKED: True}


def without_stop_reason(message: Message) -> Message:
    """`message` as it was before `with_stop_reason`."""
    if not (isinstance(message, dict) and _MARKED in message):
        return message
    return {key: value for key, value in message.items() if key not in ("finish_reason", _MARKED)}
