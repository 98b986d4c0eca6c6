"""Whose prompts a process holds. Until it has had a second tenant, nothing needs keeping apart.

A tenant is a cache scope with one choice of adapters. KV must never pass from one to another.
"""

import time

from gateway.auth.keys import User
from gateway.backends.attempt import Ticket
from gateway.backends.backend import Backend
from gateway.backends.driver import Surroundings
from gateway.backends.llama_server.process import Process, ProcessWatch
from gateway.backends.profile import digest

SCOPE, ADAPTERS = "scope:", "adapters:"
UNKNOWN = "unknown"


class Tenants:
    def __init__(self, backend: Backend, surroundings: Surroundings, watch: ProcessWatch) -> None:
        self._backend = backend
        self._keyring = surroundings.keyring
        self._ledger = surroundings.state.ledger
        self._watch = watch
        self._record = f"{backend.lasting_name}|tenants"
        self._listed: list[str] = []
        self._known_to_all: list[str] = []

    def name_of(self, ticket: Ticket) -> str:
        return digest(self._words(ticket))[:24]

    async def begin(self, previous: Process | None, *, is_unused: bool) -> None:
        """A process that has served before we met it may hold what its predecessor was sent."""
        process = self._watch.process
        process.known_since = previous.known_since if previous else time.time()
        if is_unused and self._ledger.presence.is_current:
            process.known_since = time.time()
            self._listed = []
            self._ledger.write(self._record, "")
            await self._ledger.settle()
        elif not previous:
            doubts = {SCOPE: self._backend.driver.is_shared, ADAPTERS: bool(process.adapters)}
            unknown = (kind + UNKNOWN for kind, is_in_doubt in doubts.items() if is_in_doubt)
            await self._ledger.enrol(self._record, *unknown)

    async def disown(self) -> None:
        """From now on, nobody may reuse what the process holds so far."""
        await self._ledger.enrol(self._record, SCOPE + UNKNOWN)
        await self.enrol()

    async def enrol(self, ticket: Ticket | None = None) -> None:
        """Before a request is sent, so that every later one knows of it."""
        words = self._words(ticket) if ticket else []
        if self._has_many(ADAPTERS):  # clients could make up any number more
            words = words[:1]
        self._listed = await self._ledger.enrol(self._record, *words)
        if self._ledger.presence.is_current:
            self._known_to_all = self._listed

    def has_scope(self, scope: str) -> bool:
        return SCOPE + scope in self._listed

    def must_turn_away(self, user: User) -> bool:
        """While a replica is missing, each side allows for every scope but a new observer's."""
        known, presence = _of_kind(SCOPE, self._known_to_all), self._ledger.presence
        is_known = SCOPE + user.scope in known or len(known) > 1
        if (
            is_known
            or user.scope in self._keyring.asking_scopes
            or not self._backend.driver.is_shared
        ):
            return False
        return not presence.is_current or (presence.may_be_unknown and not self.has_many_scopes)

    @property
    def may_mix(self) -> bool:
        return self._backend.driver.is_shared or bool(self._watch.process.adapters) or self.is_mixed

    @property
    def is_mixed(self) -> bool:
        return self.has_many_scopes or self.has_many_adapters

    @property
    def has_many_scopes(self) -> bool:
        if not self._backend.driver.is_shared or self._is_complete:
            return self._has_many(SCOPE)
        presence = self._ledger.presence
        possible = {SCOPE + scope for scope in self._keyring.asking_scopes}
        possible |= _of_kind(SCOPE, self._listed)
        return len(possible) > 1 or not (presence.is_current or presence.is_alone)

    @property
    def has_many_adapters(self) -> bool:
        has_any = bool(self._watch.process.adapters)
        return has_any and (self._has_many(ADAPTERS) or not self._is_complete)

    @property
    def _is_complete(self) -> bool:
        """A replica without Redis can neither read the list nor add to it."""
        presence = self._ledger.presence
        return presence.is_current and presence.strays_until < self._watch.process.known_since

    def _has_many(self, kind: str) -> bool:
        return len(_of_kind(kind, self._listed)) > 1

    def _words(self, ticket: Ticket) -> list[str]:
        defaults = self._watch.process.adapters
        chosen = ticket.call.adapters
        adapters = digest(defaults, chosen)[:16] if defaults else ""
        return [SCOPE + ticket.user.scope, ADAPTERS + adapters]


def _of_kind(kind: str, words: list[str]) -> set[str]:
    return {word for word in words if word.startswith(kind)}
