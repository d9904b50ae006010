"""Finds the session that a request belongs to, by its name or else by its messages."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from guardrail.sessions.apis import HostRequest
from guardrail.sessions.overlay import ANSWER, CALLS, PROMPT, keys_of, last_reply, link, opening_link
from guardrail.sessions.session import Sender, Session
from guardrail.sessions.table import SessionTable
from guardrail.util.text import shared_length

_HEAD = 12  # messages, by which to guess which earlier request a new one extends
_LONGEST_REPLY = 40  # in messages


class Similarity(IntEnum):
    """How surely a request continues a session."""

    NONE = 0
    RELATED = 1  # the caller went back, took another reply, reworded the reply, or added replies of its own
    SAME_REQUEST = 2
    TRIMMED = 3
    RETRY = 4
    NEXT_REQUEST = 5


def keys_for(table: SessionTable, messages: list[Any]) -> list[str]:
    """The keys of a request's `messages`. Those that an earlier request began with are not read again.

    They are also replaced, in place, by that request's objects, which saves memory and comparisons.
    """
    head = keys_of(messages[:_HEAD])
    for session in reversed(table.in_memory().values()):
        earlier, keys = session.local or ([], [])
        if keys[:_HEAD] == head:
            shared = shared_length(earlier, messages)
            messages[:shared] = earlier[:shared]
            return keys_of(messages, max(keys[:shared], head, key=len))
    return keys_of(messages, head)


def acquire_session(table: SessionTable, request: HostRequest, keys: list[str]) -> Session:
    """Find or create the session of `request`, whose messages have `keys`, and lock it until its release."""
    if request.name is not None:
        session = named_session(table, request, keys)
        return table.acquire(lambda: session)
    if request.session_key and (known := table.get(request.session_key)):
        return table.acquire(lambda: known)

    found = _candidates(table, request, keys)

    def choose() -> Session:
        best = _most_similar([each for each in found if _is_free(each, keys)], request, keys)
        if best is None:
            return Session(table.config)
        state = best.overlay
        has_steps = not best.finished and (best.run is None or best.run.steps)
        if has_steps or state.failed or keys != state.keys or keys[-1][0] != PROMPT or request.server_id:
            return best
        # The same prompt again starts another conversation, which shares the edits of any earlier turns.
        twin = Session(table.config)
        if last_reply(keys) is not None:
            twin.inherit_edits(best)
        return twin

    return table.acquire(choose)


def find_session(table: SessionTable, request: HostRequest, keys: list[str]) -> Session | None:
    """The session of a side request. It is not locked, and a request with no name may have none."""
    if request.name is not None:
        return named_session(table, request, keys)
    return _most_similar(_candidates(table, request, keys), request, keys)


def named_session(table: SessionTable, request: HostRequest, keys: list[str]) -> Session:
    """Anyone may know a name. So a sender that the session has not seen must also know its messages."""
    assert request.name is not None
    found = session_called(table, request.name, request.sender)
    found = found or _most_similar(_candidates(table, request, keys), request, keys)
    return found or new_session(table, request.name, request.sender)


def session_called(table: SessionTable, name: str, sender: Sender | None) -> Session | None:
    """The session `name`, if `sender` has already made a request in it."""
    found = table.get(_key_for(name, sender))
    if found or sender is None:
        return found
    for session in table.linked([link(name, sender.credential)]):
        if session.name == name and _is_same_user(session, sender):
            return session
    return None


def new_session(table: SessionTable, name: str, sender: Sender | None) -> Session:
    session = Session(table.config)
    session.key = _key_for(name, sender)
    session.name = name
    return session


def origin_of(table: SessionTable, request: HostRequest, keys: list[str]) -> Session | None:
    """The session that a new one with `keys` was copied from. It has the same calls, and edits."""
    edited = [
        session
        for session in table.linked(_links_to(keys, None))
        if session.overlay.edits and _shares_calls(session, keys) and _is_same_user(session, request.sender)
    ]
    return max(edited, key=lambda session: shared_length(keys, session.overlay.keys), default=None)


def is_paused_reply(table: SessionTable, key: str) -> bool:
    """Whether the message with `key` is a reply that a provider paused, and not a caller's prefill."""
    return any(each.overlay.paused and each.overlay.reply_key == key for each in table.linked([link(key)]))


def _key_for(name: str, sender: Sender | None) -> str:
    return f"{name}#{sender.credential}#{sender.user}" if sender else name


def _candidates(table: SessionTable, request: HostRequest, keys: list[str]) -> list[Session]:
    linked = table.linked(_links_to(keys, request.server_id))
    return [each for each in linked if each.name == request.name and _admits(each, request, keys)]


def _most_similar(sessions: list[Session], request: HostRequest, keys: list[str]) -> Session | None:
    if request.server_id:
        return next((each for each in sessions if request.server_id in each.overlay.server_ids), None)
    best = max(sessions, key=lambda session: _similarity(session, keys), default=None)
    return best if best and _similarity(best, keys) else None


def _is_free(session: Session, keys: list[str]) -> bool:
    """A session at work is another request's, unless this one answers its latest calls, which are unique."""
    reply = session.overlay.reply_key or ANSWER
    return not session.lock.locked() or (reply[0] == CALLS and reply in keys[len(session.overlay.keys) :])


def _admits(session: Session, request: HostRequest, keys: list[str]) -> bool:
    """A new credential is a refreshed token if the request holds what the model has said in the session."""
    sender = request.sender
    if not _is_same_user(session, sender):
        return False
    if sender is None or sender.credential in session.credentials:
        return True
    if request.server_id:
        return request.server_id in session.overlay.server_ids
    return _shares_calls(session, keys) or _similarity(session, keys) >= Similarity.TRIMMED


def _is_same_user(session: Session, sender: Sender | None) -> bool:
    return sender is None or None in (sender.user, session.user) or sender.user == session.user


def _shares_calls(session: Session, keys: list[str]) -> bool:
    return any(key[0] == CALLS for key in keys[: shared_length(keys, session.overlay.keys)])


def _similarity(session: Session, keys: list[str]) -> Similarity:
    state = session.overlay
    before = state.keys
    reply = state.reply_key
    reply_at = last_reply(keys)
    if keys == before:
        return Similarity.RETRY if state.failed else Similarity.SAME_REQUEST
    if not before or reply_at is None:
        return Similarity.NONE
    if keys[reply_at] == state.summary_key:
        return Similarity.TRIMMED

    extends = reply_at >= len(before) and keys[: len(before)] == before
    if keys[reply_at] == reply:
        if extends:
            return Similarity.NEXT_REQUEST
        # Calls and compactions are unique. A plain answer also needs the message that came before it.
        unique = reply[0] == CALLS or state.paused or before[-1] in keys[max(reply_at - 3, 0) : reply_at]
        return Similarity.TRIMMED if unique else Similarity.NONE

    if _shares_calls(session, keys) or (extends and reply and reply[0] == CALLS and reply in keys):
        return Similarity.RELATED
    adds_one_reply = extends and last_reply(keys[len(before) : reply_at]) is None
    may_be_reworded = not session.finished and (not reply or CALLS not in (reply[0], keys[reply_at][0]))
    return Similarity.RELATED if adds_one_reply and may_be_reworded else Similarity.NONE


def _links_to(keys: Sequence[str], server_id: str | None) -> set[str]:
    """The links that the session of a request may have. They only narrow the search."""
    if server_id:
        return {link(server_id)}
    links = {link(*keys)}
    reply_at = last_reply(keys)
    if reply_at is None:
        return links
    links |= {link(keys[reply_at]), *opening_link(keys)}
    links |= {link(before, keys[reply_at]) for before in keys[max(reply_at - 3, 0) : reply_at]}
    # The request before this reply. A reply may hold the results of calls that the provider ran.
    links |= {link(key) for key in keys[max(reply_at - 3, 0) : reply_at] if key[0] == CALLS}
    for length in range(reply_at, max(reply_at - _LONGEST_REPLY, 0), -1):
        links.add(link(*keys[:length]))
        if keys[length - 1][0] not in (ANSWER, CALLS):
            break
    return links
