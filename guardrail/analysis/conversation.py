"""A run in the conversational form that TRL and chat templates read, whatever dialect it was in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from guardrail.trajectory.dialects import Message, ParsedMessage, arguments_of
from guardrail.trajectory.split import spans

Json = dict[str, Any]


class Conversation(NamedTuple):
    """Calls have no ids here: they differ between runs that are otherwise the same."""

    messages: list[Json]
    replies: list[int]  # the index of each step's reply

    def context(self, step: int) -> list[Json]:
        return self.messages[: self.replies[step]]

    def reply(self, step: int) -> Json:
        return self.messages[self.replies[step]]


def conversation(messages: Sequence[Message]) -> Conversation:
    found = Conversation([], [])
    for span in spans(messages):
        reply, after = span.views[: span.replies], span.views[span.replies :]
        if reply:
            found.replies.append(len(found.messages))
            found.messages.append(_reply(reply))
        # With no ids, results must stand in the order of their calls.
        results = [result for seen in after for result in seen.results]
        for request in (request for part in reply for request in part.requests):
            if result := next((r for r in results if r.id == request.id or not r.id), None):
                results.remove(result)
                found.messages.append({"role": "tool", "name": request.name, "content": result.text})
        found.messages.extend(
            {"role": "system" if seen.role == "system" else "user", "content": seen.text}
            for seen in after
            if seen.text
        )
    return found


def _reply(parts: Sequence[ParsedMessage]) -> Json:
    message: Json = {"role": "assistant", "content": "\n".join(part.text for part in parts if part.text)}
    if reasoning := "\n".join(part.reasoning for part in parts if part.reasoning):
        message["reasoning_content"] = reasoning
    if requests := [request for part in parts for request in part.requests]:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": request.name, "arguments": dict(arguments_of(request))}}
            for request in requests
        ]
    return message
