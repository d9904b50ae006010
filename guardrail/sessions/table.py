"""The sessions of one adapter object or server. A request's is found by its name, or else by its messages."""

import threading
from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from typing import Any

from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.rules.rule import Ability
from guardrail.sessions.apis import HostRequest, Sender
from guardrail.sessions.overlay import ANSWER, CALLS, PROMPT, keys_of, last_reply, link, opening_link
from guardrail.sessions.session import HostConfig, OverlayOptions, Session
from guardrail.sessions.stores import MappingStore, SavedSessions, Store
from guardrail.util.text import shared_length

MAX_SESSIONS = 512  # in memory
MAX_BYTES = 256 * 2**20  # of their transcripts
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


class SessionTable:
    """Any thread may use it.

    Args:
        config: For new runs. It may be replaced with `use`.
        store: Where the sessions outlive the process.
        shares_workspace: Unlock a run's workspace between requests, since another process may get the next.
    """

    def __init__(self, config: HostConfig, store: Store | None = None, shares_workspace: bool = False):
        self.config = config
        self._configs = {config.policy_id: config}
        self.saved = SavedSessions(store)
        self._shares_workspace = shares_workspace
        self._sessions: dict[str, Session] = {}  # the least recently used first
        self._lock = threading.RLock()

    @classmethod
    def for_options(
        cls, guard: Guard, host: str, options: OverlayOptions, cannot: Sequence[Ability] = ()
    ) -> "SessionTable":
        """The table of an adapter that takes `OverlayOptions`. The arguments are those of `HostConfig`."""
        rest: Any = dict(options)
        conversation = rest.pop("conversation", None)
        mapping = rest.pop("store", None)
        if mapping is not None and conversation is None:
            raise InputError("`store` needs `conversation`: a key, or a function that gives one")
        config = HostConfig(guard, host, rest, cannot, conversation)
        if mapping is None:
            return cls(config)
        return cls(config, MappingStore(mapping), shares_workspace=True)

    def use(self, config: HostConfig) -> None:
        """Give new runs another config. Those under way keep theirs."""
        self.config = config
        self._configs[config.policy_id] = config

    # Finding a session

    def get(self, key: str) -> Session | None:
        """The session `key`. It is read from the store if that has a later state of it."""
        with self._lock:
            known = self._sessions.pop(key, None)
            if known:  # put last, so that it stays in memory for now
                self._sessions[key] = known
        if known and (known.lock.locked() or not self.saved.is_outdated(known)):
            return known
        loaded = self.saved.load(key, lambda policy: self._configs.get(policy, self.config))
        with self._lock:
            if loaded is None or self._sessions.get(key) is not known:
                return self._sessions.get(key)
            self._sessions[key] = loaded
        if known:
            known.set_aside()
        return loaded

    def in_memory(self) -> dict[str, Session]:
        with self._lock:
            return dict(self._sessions)

    def keys_for(self, messages: list[Any]) -> list[str]:
        """The keys of a request's `messages`. Those that an earlier request began with are not read again.

        They are also replaced, in place, by that request's objects, which saves memory and comparisons.
        """
        head = keys_of(messages[:_HEAD])
        for session in reversed(self.in_memory().values()):
            earlier, keys = session.local or ([], [])
            if keys[:_HEAD] == head:
                shared = shared_length(earlier, messages)
                messages[:shared] = earlier[:shared]
                return keys_of(messages, max(keys[:shared], head, key=len))
        return keys_of(messages, head)

    def find(self, request: HostRequest, keys: list[str]) -> Session | None:
        """The session of `request`, whose messages have `keys`. One with a name is made if need be.

        Anyone may know a name. So a sender that the session has not seen must also know its messages.
        """
        name = request.name
        if name is not None and (found := self._called(name, request.sender)):
            return found
        found = _most_similar(self._candidates(request, keys), request, keys)
        if found or name is None:
            return found
        return self.new_session(name, request.sender)

    def shared_by(self, name: str, sender: Sender | None) -> Session:
        """The session `name`. Its subagents and side requests share its limit, even if they come first."""
        if found := self._called(name, sender):
            return found
        session = self.acquire(lambda: self.new_session(name, sender))
        session.add_sender(sender)
        self.release(session)
        return session

    def new_session(self, name: str, sender: Sender | None) -> Session:
        session = Session(self.config)
        session.key = _key_for(name, sender)
        session.name = name
        return session

    def origin_of(self, request: HostRequest, keys: list[str]) -> Session | None:
        """The session that a new one with `keys` was copied from. It has the same calls, and edits."""
        own = [each for each in self._linked(_links_to(keys, None)) if _is_same_user(each, request.sender)]
        edited = [each for each in own if each.overlay.edits and _shares_calls(each, keys)]
        return max(edited, key=lambda session: shared_length(keys, session.overlay.keys), default=None)

    def is_paused_reply(self, key: str) -> bool:
        """Whether the message with `key` is a reply that a provider paused, and not a caller's prefill."""
        return any(
            each.overlay.paused and each.overlay.reply_key == key for each in self._linked([link(key)])
        )

    def _called(self, name: str, sender: Sender | None) -> Session | None:
        """The session `name`, if `sender` has already made a request in it."""
        found = self.get(_key_for(name, sender))
        if found or sender is None:
            return found
        linked = self._linked([link(name, sender.credential)])
        return next((each for each in linked if each.name == name and _is_same_user(each, sender)), None)

    def _candidates(self, request: HostRequest, keys: list[str]) -> list[Session]:
        linked = self._linked(_links_to(keys, request.server_id))
        return [each for each in linked if each.name == request.name and _admits(each, request, keys)]

    def _linked(self, links: Collection[str]) -> list[Session]:
        keys = [key for key, session in self.in_memory().items() if not session.links.isdisjoint(links)]
        return list(filter(None, map(self.get, dict.fromkeys(keys + self.saved.find(links)))))

    # Working on a session

    def acquire_for(self, request: HostRequest, keys: list[str]) -> Session:
        """Find or make the session of `request`, whose messages have `keys`, and lock it until `release`."""
        known = None
        if request.name is not None:
            known = self.find(request, keys)
        elif request.session_key:
            known = self.get(request.session_key)
        if known:
            return self.acquire(lambda: known)
        found = self._candidates(request, keys)

        def choose() -> Session:
            free = []
            for each in found:
                # One at work is another request's, unless this one answers its latest, unique calls.
                reply = each.overlay.reply_key or ANSWER
                if not each.lock.locked() or (reply[0] == CALLS and reply in keys[len(each.overlay.keys) :]):
                    free.append(each)
            best = _most_similar(free, request, keys)
            if best is None:
                return Session(self.config)
            state = best.overlay
            has_steps = not best.finished and best.has_steps
            if has_steps or state.failed or keys != state.keys or keys[-1][0] != PROMPT or request.server_id:
                return best
            # The same prompt again starts another conversation, which shares the edits of any earlier turns.
            twin = Session(self.config)
            if last_reply(keys) is not None:
                twin.inherit_edits(best)
            return twin

        return self.acquire(choose)

    def acquire(self, choose: Callable[[], Session]) -> Session:
        """Lock the session that `choose` finds or makes, until `release`. No two threads choose at once."""
        with self._lock:
            session = choose()
            session = self._sessions.setdefault(session.key, session)
            is_free = session.lock.acquire(blocking=False)
        if not is_free:
            session.lock.acquire()
        if session.finished:
            session.config = self.config
        return session

    def release(self, session: Session) -> None:
        try:
            self.put(session)
        finally:
            session.lock.release()

    def take(self, key: str) -> Session | None:
        """Remove a session from memory, so that nobody else gets it until `put`."""
        with self._lock:
            return self._sessions.pop(key, None)

    def put(self, session: Session, key: str | None = None) -> None:
        """Save `session`, and keep it under `key` or its own. Forget it if no later request needs it."""
        key = key or session.key
        if session.run and session.config.observer:
            session.config.observer.changed(session.run)
        if session.finished:
            session.close()
            session.forget_run()
        elif self._shares_workspace:
            session.suspend()
        session.update_links()

        keeps = session.is_worth_keeping
        if session.name or self.saved.is_searchable:
            self.saved.write_spend(session)
            if not keeps:
                self.saved.delete(session.key)
            elif session.has_begun and not self.saved.write(session):
                keeps = False  # the other process's state is loaded at the next request
                session.set_aside()
        with self._lock:
            if keeps:
                self._sessions.setdefault(key, session)
            elif self._sessions.get(key) is session:
                del self._sessions[key]
            surplus = []  # the least recently used, as far as memory is past its limits
            size = sum(each.size for each in self._sessions.values())
            for old_key, oldest in list(self._sessions.items()):
                if len(self._sessions) <= MAX_SESSIONS and size <= MAX_BYTES:
                    break
                if not oldest.lock.locked():
                    surplus.append(self._sessions.pop(old_key))
                    size -= oldest.size
        for oldest in surplus:
            if self.saved.is_searchable and not oldest.version:
                self.saved.write(oldest)
            if oldest.version:
                oldest.set_aside()
            else:
                oldest.close()

    def close(self, ends_runs: bool = False) -> None:
        """End the runs that no store holds, or with `ends_runs` all of them, without waiting for a check."""
        for session in self.in_memory().values():
            ends = ends_runs or self.saved.store is None
            if ends and session.run and session.lock.locked():
                session.run.interrupt()
            session.lock.acquire()
            if session.version and not ends:
                session.set_aside()
                session.lock.release()
                continue
            with self.config.catch_faults():
                session.close()
            self.release(session)
        with self._lock:
            self._sessions.clear()
        self.saved.close()


def _key_for(name: str, sender: Sender | None) -> str:
    return f"{name}#{sender.credential}#{sender.user}" if sender else name


def _most_similar(sessions: list[Session], request: HostRequest, keys: list[str]) -> Session | None:
    if request.server_id:
        return next((each for each in sessions if request.server_id in each.overlay.server_ids), None)
    best = max(sessions, key=lambda session: _similarity(session, keys), default=None)
    if best and _similarity(best, keys):
        return best
    return None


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
    if keys == before and state.failed:
        return Similarity.RETRY
    if keys == before:
        return Similarity.SAME_REQUEST
    if not before or reply_at is None:
        return Similarity.NONE
    if keys[reply_at] == state.summary_key:
        return Similarity.TRIMMED

    extends = reply_at >= len(before) and keys[: len(before)] == before
    if keys[reply_at] == reply:
        if extends:
            return Similarity.NEXT_REQUEST
        # Calls and compactions are unique. A plain answer also needs the message that came before it.
        if reply[0] == CALLS or state.paused or before[-1] in keys[max(reply_at - 3, 0) : reply_at]:
            return Similarity.TRIMMED
        return Similarity.NONE

    if _shares_calls(session, keys) or (extends and reply and reply[0] == CALLS and reply in keys):
        return Similarity.RELATED
    adds_one_reply = extends and last_reply(keys[len(before) : reply_at]) is None
    may_be_reworded = not session.finished and (not reply or CALLS not in (reply[0], keys[reply_at][0]))
    if adds_one_reply and may_be_reworded:
        return Similarity.RELATED
    return Similarity.NONE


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
