"""The guard's notes to the agent, and where an API accepts them.

A note is a user message at the end of the transcript, with two exceptions:

- Anthropic lets only the assistant follow a system message, so a note goes before trailing ones.
- Some chat templates need the user and the assistant to alternate, so a short filler in the assistant's
  role goes before the note.
"""

from collections.abc import Sequence

from guardrail.trajectory.content import get
from guardrail.trajectory.dialects import FILLER, Message, parse_message
from guardrail.trajectory.transcript import Checkpoint

NOTE_MARK = "[guardrail]"
NOT_RUN = f"{NOTE_MARK} This call was not run."  # opens the result of a denied call
_FILLER = {"role": "assistant", "content": FILLER}
_ALTERNATING_MODELS = (
    *("gemma", "mistral", "mixtral", "ministral", "magistral", "devstral", "codestral", "pixtral"),
    "llama-2",
)


def note(text: str) -> Message:
    """`text` as a message from the guard, in the one form that all three dialects accept."""
    return {"role": "user", "content": f"{NOTE_MARK} {text}"}


def needs_alternation(model: str | None) -> bool:
    """Whether the name `model` is that of a family whose chat template needs roles to alternate."""
    return any(family in (model or "").lower() for family in _ALTERNATING_MODELS)


def add_note(path: Sequence[Checkpoint], text: str, alternate: bool) -> list[Checkpoint]:
    """A copy of `path` that ends with a note. An empty last reply is dropped, since providers refuse one.

    Args:
        path: The transcript.
        text: What the note says.
        alternate: Whether the user and the assistant must alternate.
    """
    last = path[-1]
    if last.step.empty:
        last = last.with_messages(last.messages[last.length :], 0)
    at = len(last.messages)
    while at > last.length and parse_message(last.messages[at - 1]).role == "system":
        at -= 1
    if len(path) == 1 and not at:  # nothing but the system prompt
        return [last.followed_by(note(text))]
    added = [note(text)]
    before = last.messages[at - 1] if at else _last_message(path[:-1])
    if _needs_filler(before, alternate):
        added.insert(0, dict(_FILLER))
    return [*path[:-1], last.with_messages([*last.messages[:at], *added, *last.messages[at:]])]


def with_fillers(path: Sequence[Checkpoint], depths: Sequence[int], alternate: bool) -> list[Checkpoint]:
    """A copy of `path` in which the notes that dropped steps left behind may follow what they now follow.

    Args:
        path: The transcript.
        depths: The steps whose reply and results were dropped, in order.
        alternate: Whether the user and the assistant must alternate.
    """
    path = list(path)
    for depth in depths:
        messages = path[depth].messages
        starts_with_note = bool(messages) and get(messages[0], "role") == "user"
        if starts_with_note and _needs_filler(_last_message(path[:depth]), alternate):
            path[depth] = path[depth].with_messages([dict(_FILLER), *messages])
    return path


def alternating(messages: Sequence[Message]) -> list[Message]:
    """`messages` with a filler before each note that needs one for the roles to alternate."""
    filled: list[Message] = []
    for message in messages:
        if filled and _is_note(message) and _needs_filler(filled[-1], alternate=True):
            filled.append(dict(_FILLER))
        filled.append(message)
    return filled


def _is_note(message: Message) -> bool:
    content = get(message, "content")
    return get(message, "role") == "user" and isinstance(content, str) and content.startswith(NOTE_MARK)


def _needs_filler(before: Message | None, alternate: bool) -> bool:
    role = get(before, "role")
    is_output = str(get(before, "type")).endswith("_output")  # the Agents SDK may send it as a Chat message
    return role == "system" or (alternate and (is_output or role in ("user", "tool", "function")))


def _last_message(path: Sequence[Checkpoint]) -> Message | None:
    return next((checkpoint.messages[-1] for checkpoint in reversed(path) if checkpoint.messages), None)


def without_last_notes(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint without the notes, and their fillers, at its end."""
    kept = list(checkpoint.messages)
    for at in reversed(range(checkpoint.length, len(kept))):
        if get(kept[at], "content") == FILLER or _is_note(kept[at]):
            del kept[at]
        elif get(kept[at], "role") != "system":
            break
    if len(kept) == len(checkpoint.messages):
        return checkpoint
    return checkpoint.with_messages(kept)
