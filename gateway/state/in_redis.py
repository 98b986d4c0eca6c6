"""The index and the ledger in Redis. Each keeps a local copy, to go on from and refill with."""

import asyncio
import itertools
import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import orjson
from cachetools import TTLCache

from engine.protocol.blocks import Chain, pack
from engine.protocol.events import CacheEvent
from gateway.state.index import Holder, Index, Matches, RemoteMatches
from gateway.state.ledger import Elsewhere, Lease, Ledger, Loads
from gateway.state.redis_link import Check, RedisLink

AUDIT_SECONDS = 1.0
PLACES_PER_AUDIT = 256
MEND_SECONDS = 5.0  # a Redis that is short of memory may lose the same place again at once
FIRST_HAND = ("ram", "disk", "server")
"""No other replica can know better than this one that such a place has lost a block."""


class RedisIndex(Index):
    def __init__(self, link: RedisLink) -> None:
        super().__init__()
        self._link = link
        self._changed: dict[str, dict[str, int]] = {}
        self._unaudited: list[tuple[str, str]] = []
        self._audited_at = time.monotonic()
        self._mended: TTLCache[Holder, None] = TTLCache(math.inf, MEND_SECONDS)
        link.on_refill.append(self._refill)
        link.on_renewal = self._renew
        link.checks.append(self._audit)

    def change(self, owner: str, event: CacheEvent) -> None:
        super().change(owner, event)
        self._write(owner, event)

    def forget(self, owner: str) -> None:
        super().forget(owner)
        self._link.tell("forget", owner)
        self._changed.pop(owner, None)

    async def look_up(self, blocks: Chain, owners: Collection[str]) -> RemoteMatches:
        if not blocks:
            return RemoteMatches()
        version = self._link.written
        own = [
            (owner, place)
            for owner in owners
            for place, held in self.owners.get(owner, {}).items()
            if blocks[0] in held
        ]
        answer = await self._link.ask("look_up", pack(blocks), list(owners), own)
        if answer is None:
            return RemoteMatches()
        damaged, found = answer
        matches = {Holder.at(owner, place): count for owner, place, count in found}
        return RemoteMatches(matches, version, {Holder.at(*holder) for holder in damaged})

    def match(self, blocks: Chain, owners: Collection[str], remote: RemoteMatches) -> Matches:
        def is_newer_here(holder: Holder) -> bool:
            return self._changed.get(holder.owner, {}).get(holder.place, 0) > remote.version

        local = super().match(blocks, owners, remote)
        seen = {
            h: n for h, n in remote.matches.items() if h.owner in owners and not is_newer_here(h)
        }
        return seen | {
            holder: max(count, seen.get(holder, 0))
            for holder, count in local.items()
            if is_newer_here(holder) or holder in remote.damaged or holder.kind in FIRST_HAND
        }

    def _write(self, owner: str, event: CacheEvent) -> None:
        for part in event.parts():
            self._link.tell("change", owner, part.place, part.change, pack(part.blocks))
        self._changed.setdefault(owner, {})[event.place] = self._link.told

    def _audit(self) -> Check | None:
        """Asks of each place in turn whether Redis has evicted it."""
        if time.monotonic() - self._audited_at < AUDIT_SECONDS:
            return None
        self._audited_at = time.monotonic()
        if not self._unaudited:
            self._unaudited = [(o, place) for o, places in self.owners.items() for place in places]
        places = self._unaudited[-PLACES_PER_AUDIT:]
        del self._unaudited[-PLACES_PER_AUDIT:]
        return ("audit", places), self._mend

    def _mend(self, damaged: list[tuple[str, str]]) -> None:
        for owner, place in damaged:
            holder, blocks = Holder.at(owner, place), self.owners.get(owner, {}).get(place)
            if not blocks or holder in self._mended:
                continue
            self._mended[holder] = None
            parts = list(CacheEvent(place, "add", list(blocks)).parts())
            first = pack(parts[0].blocks[:1])  # shows whether it was evicted again halfway
            for part in parts:
                self._link.tell("mend", owner, place, pack(part.blocks), first, part is parts[-1])

    def _renew(self) -> None:
        for owner in self.owners:
            self._link.tell("renew", owner)

    def _refill(self) -> None:
        for owner, places in self._changed.items():
            for place in places:
                blocks = self.owners.get(owner, {}).get(place, ())
                self._write(owner, CacheEvent(place, "hold", list(blocks)))


class RedisLedger(Ledger):
    def __init__(self, link: RedisLink) -> None:
        super().__init__()
        self._link = link
        self.presence = link.roster
        self._serials = itertools.count(1)
        self._changed: dict[str, int] = {}
        self._lists: set[str] = set()
        link.on_refill.insert(0, self._refill)  # before the index, which is far larger
        link.checks.append(self._follow_lists)

    async def lease(self, name: str, capacity: int = 1) -> Lease | None:
        own = await super().lease(name, capacity)
        if own is None:
            return None
        try:
            answer = await self._link.ask(
                "lease", name, next(self._serials), self.held[name], capacity
            )
        except asyncio.CancelledError:
            self.release(name)
            raise
        if answer is False:
            super().release(name)
            # A release in the meantime has told Redis a count that included this lease.
            self._tell_held(name)
            return None
        if answer is None:
            return own._replace(term=None)
        is_still_ours, note = answer
        term = self.presence.term if self.presence.is_current else None
        return Lease(name, own.note if is_still_ours else note, term)

    def release(self, name: str, note: str = "") -> None:
        super().release(name, note)
        self._tell_held(name, note)

    @contextmanager
    def marking(self, name: str) -> Iterator[None]:
        self.held[name] += 1
        self._tell_held(name)
        try:
            yield
        finally:
            self.release(name)

    async def peek(self, name: str) -> str:
        return str(await self._link.ask("read", name) or "")

    async def read(self, name: str) -> str:
        if self._is_in_redis(name):
            value = await self._link.ask("read", name)
            is_missing = value is None or not (value or self.presence.is_current)
            if not is_missing and self._is_in_redis(name):
                self._keep(name, value)
                return str(value)
        return await super().read(name)

    def write(self, name: str, value: str) -> None:
        super().write(name, value)
        self._link.tell("write", name, value)
        self._changed[name] = self._link.told

    async def enrol(self, name: str, *words: str) -> list[str]:
        self._lists.add(name)
        if not self.presence.is_current:  # Redis may have yet to be refilled
            words = (*self._records.get(name, "").split(), *words)
        if (listed := await self._link.ask("enrol", name, words)) is not None:
            self._keep(name, listed)
        return await super().enrol(name, *words)

    def spend(self, name: str, tokens: int, per_minute: int) -> None:
        super().spend(name, tokens, per_minute)
        self._link.tell("spend", name, tokens, per_minute)

    async def debt(self, name: str, per_minute: int) -> float:
        shared = await self._link.ask("debt", name, per_minute)
        return max(float(shared or 0), await super().debt(name, per_minute))

    def report(self, loads: Loads) -> None:
        self._link.report(orjson.dumps(loads).decode())

    async def elsewhere(self, leases: Collection[str]) -> Elsewhere:
        leased, reports = await self._link.ask("elsewhere", list(leases)) or ((), ())
        loads: Loads = {}
        for report in reports:
            for backend, (active, backlog) in orjson.loads(report).items():
                so_far = loads.get(backend, (0, 0.0))
                loads[backend] = (so_far[0] + active, so_far[1] + backlog)
        return Elsewhere(frozenset(leased), loads)

    async def settle(self) -> None:
        await self._link.settle()

    def _refill(self) -> None:
        # The notes are dropped: nobody knows who used those slots in the meantime.
        for name in self.held:
            self._tell_held(name, "")
            self._keep(name, "")
        for name in {*self._records, *self._changed}:
            value = self._records.get(name, "")
            if name in self._lists:
                self._link.tell("enrol", name, value.split())
            elif not self._is_in_redis(name):
                self.write(name, value)
            elif value:
                self._link.tell("refill", name, value)
        for name, debt in self._debts.items():
            if tokens := self._own_debt(name, debt.per_minute):
                self._link.tell("owe_at_least", name, tokens, debt.per_minute)

    def _follow_lists(self) -> Check:
        """A replica that has left the roster cannot refill its words, so we must have them."""

        def merge(lists: dict[str, str]) -> None:
            for name, listed in dict(lists).items():
                if self._is_in_redis(name):
                    words = f"{listed} {self._records.get(name, '')}".split()
                    self._keep(name, " ".join(dict.fromkeys(words)))

        return ("lists", list(self._lists)), merge

    def _is_in_redis(self, name: str) -> bool:
        """Questions overtake writes, so our own last change may not have arrived."""
        return self._changed.get(name, 0) <= self._link.written

    def _tell_held(self, name: str, *note: str) -> None:
        """Without a note, the one in Redis stays as it is."""
        self._link.tell("hold", name, next(self._serials), self.held[name], *note)
