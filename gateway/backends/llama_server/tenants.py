"""Whose prompts a process holds. Until it has had a second tenant, nothing needs keeping apart.

A tenant is a cache scope with one choice of adapters. KV must never pass from one to another.
"""

import time

from gateway.backends.backend import Backend
from gateway.backends.driver import Surroundings
from gateway.backends.llama_server.process import Process, ProcessWatch
from gateway.backends.placement import Ticket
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

    def name_of(self, ticket: Ticket) -> str:
        return digest(self._words(ticket))[:24]

    async def begin(self, previous: Process | None, *, is_unused: bool) -> None:
        """A process that has served before we met it may hold what its predecessor was sent."""
        process = self._watch.process
        process.known_since = previous.known_since if previous else time.time()
        if is_unused and self._ledger.presence.is_current:
            process.known_since = time.time()
            self._ledger.write(self._record, "")
            await self._ledger.settle()
        elif not previous:
            doubts = {SCOPE: self._may_mix_scopes, ADAPTERS: bool(process.adapters)}
            unknown = (kind + UNKNOWN for kind, is_in_doubt in doubts.items() if is_in_doubt)
            await self._ledger.enrol(self._record, *unknown)

    async def enrol(self, ticket: Ticket | None = None) -> None:
        """Before a request is sent, so that every later one knows of it."""
        self._listed = await self._ledger.enrol(
            self._record, *self._words(ticket) if ticket else ()
        )

    def has_scope(self, scope: str) -> bool:
        return SCOPE + scope in self._listed

    @property
    def may_mix(self) -> bool:
        return self._may_mix_scopes or bool(self._watch.process.adapters) or self.is_mixed

    @property
    def is_mixed(self) -> bool:
        return self.has_many_scopes or self.has_many_adapters

    @property
    def has_many_scopes(self) -> bool:
        return self._has_many(SCOPE) or (self._may_mix_scopes and not self._is_complete)

    @property
    def has_many_adapters(self) -> bool:
        has_any = bool(self._watch.process.adapters)
        return has_any and (self._has_many(ADAPTERS) or not self._is_complete)

    @property
    def _may_mix_scopes(self) -> bool:
        return self._backend.team is None and self._keyring.has_many_scopes

    @property
    def _is_complete(self) -> bool:
        """A replica without Redis can neither read the list nor add to it."""
        presence = self._ledger.presence
        return presence.is_current and presence.strays_until < self._watch.process.known_since

    def _has_many(self, kind: str) -> bool:
        return sum(word.startswith(kind) for word in self._listed) > 1

    def _words(self, ticket: Ticket) -> list[str]:
        defaults = self._watch.process.adapters
        chosen = ticket.call.body.get("lora") or None
        adapters = digest(defaults, chosen)[:16] if defaults else ""
        return [SCOPE + ticket.user.scope, ADAPTERS + adapters]
