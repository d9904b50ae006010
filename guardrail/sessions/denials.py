"""Keeps denied calls from the caller, and shows them to the model with their results."""

from collections.abc import Collection, Sequence
from typing import Any

from guardrail.sessions.apis import Api, tool_results
from guardrail.trajectory.content import to_json
from guardrail.trajectory.dialects import Message, parse_message
from guardrail.trajectory.split import spans
from guardrail.trajectory.wire import Json


def call_ids(messages: Sequence[Message]) -> list[str]:
    """The ids of the calls in `messages` that the caller must answer."""
    return [request.id for message in messages for request in parse_message(message).requests]


def without_calls(api: Api, response: Any, denied: Collection[str]) -> Json:
    """A JSON copy of a whole `response` of `api`, without the calls whose ids are `denied`."""
    body: Json = to_json(response)
    if api == "chat":
        message = body["choices"][0]["message"]
        message["tool_calls"] = [call for call in message["tool_calls"] if call.get("id") not in denied]
    elif api == "responses":
        body["output"] = [item for item in body["output"] if set(call_ids([item])).isdisjoint(denied)]
    else:
        body["content"] = [block for block in body["content"] if block.get("id") not in denied]
    return body


def with_denied_calls(
    api: Api, messages: list[Message], reply: list[Message], denied: dict[str, str]
) -> list[Message]:
    """The caller's `messages` with the whole `reply` in place of its part, and the `denied` results."""
    made, end = set(call_ids(reply)), len(messages)
    for span in reversed(spans(messages)):
        start, results = end - len(span.messages), list(span.messages[span.replies :])
        if results and not made.isdisjoint(call_ids(span.messages)):
            answered = {result.id for parsed in span.parsed for result in parsed.results}
            if not answered.isdisjoint(denied):  # the request is a retry, and has them already
                return messages
            added = tool_results(api, denied)
            if api == "anthropic":  # all the results go in one message
                first = results.pop(0)
                added = [{**first, "content": [*added[0]["content"], *first["content"]]}]
            return [*messages[:start], *reply, *added, *results, *messages[end:]]
        end = start
    return messages
