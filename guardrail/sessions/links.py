"""Short texts that a conversation and its next request have in common, to look it up among very many.

They only narrow the search. `conversations.py` decides whether a request continues a conversation.
"""

import hashlib
from collections.abc import Sequence

from guardrail.sessions.edits import ANSWER, CALLS, last_reply
from guardrail.sessions.table import OverlayState

_REACH = 40  # messages that one reply may consist of


def links_of(state: OverlayState) -> set[str]:
    """The links of a conversation in `state`."""
    links = {_link(*state.keys), *_opening(state.keys), *(_link(each) for each in state.server_ids if each)}
    if state.reply_key and state.keys:
        is_unique = state.reply_key[0] == CALLS or state.paused
        links.add(_link(state.reply_key) if is_unique else _link(state.keys[-1], state.reply_key))
    return links


def links_to(keys: Sequence[str], server_id: str | None) -> set[str]:
    """The links that a request with the message `keys`, which continues `server_id`, may have come by."""
    if server_id:
        return {_link(server_id)}
    links, reply_at = {_link(*keys)}, last_reply(keys)
    if reply_at is None:
        return links
    links |= {_link(keys[reply_at]), *_opening(keys)}
    links |= {_link(before, keys[reply_at]) for before in keys[max(reply_at - 3, 0) : reply_at]}
    for length in range(reply_at, max(reply_at - _REACH, 0), -1):  # the request that this reply answered
        links.add(_link(*keys[:length]))
        if keys[length - 1][0] not in (ANSWER, CALLS):
            break
    return links


def _opening(keys: Sequence[str]) -> list[str]:
    """A link for the messages up to the first call, which stay when a caller goes back."""
    first = next((at for at, key in enumerate(keys) if key[0] == CALLS), None)
    return [] if first is None else [_link("opening", *keys[: first + 1])]


def _link(*parts: str) -> str:
    return hashlib.blake2b(" ".join(parts).encode(errors="replace"), digest_size=12).hexdigest()
