"""The index and the ledger in Redis. Each keeps a local copy, to go on from and refill with."""

import asyncio
import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import orjson

from engine.protocol.blocks import Chain, pack
from engine.protocol.events import CacheEvent
from gateway.state.index import Holder, Index, Matches, RemoteMatches
from gateway.state.ledger import Elsewhere, Lease, Ledger, Loads
from gateway.state.redis_link import RedisLink


class RedisIndex(Index):
    def __init__(self, link: RedisLink) -> None:
        super().__init__()
        self._link = link
        self._changed: dict[str, dict[str, int]] = {}
        link.on_refill.append(self._refill)
        link.on_renewal = self._renew

    def change(self, owner: str, event: CacheEvent) -> None:
        super().change(owner, event)
        self._write(owner, event)

    def forget(self, owner: str) -> None:
        super().forget(owner)
        self._link.tell("forget", owner)
        self._changed.pop(owner, None)

    async def look_up(self, blocks: Chain, owners: Collection[str]) -> RemoteMatches:
        version = self._link.written
        found = await self._link.ask("match", pack(blocks), list(owners)) if blocks else None
        if found is None:
            return RemoteMatches()
        return RemoteMatches(
            {Holder.at(owner, place): count for owner, place, count in found}, version
        )

    def match(self, blocks: Chain, owners: Collection[str], remote: RemoteMatches) -> Matches:
        def is_newer_here(holder: Holder) -> bool:
            return self._changed.get(holder.owner, {}).get(holder.place, 0) > remote.version

        local = super().match(blocks, owners, remote)
        seen = {
            h: n for h, n in remote.matches.items() if h.owner in owners and not is_newer_here(h)
        }
        return seen | {holder: count for holder, count in local.items() if is_newer_here(holder)}

    def _write(self, owner: str, event: CacheEvent) -> None:
        for part in event.parts():
            self._link.tell("change", owner, part.place, part.change, pack(part.blocks))
        self._changed.setdefault(owner, {})[event.place] = self._link.told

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
        link.on_refill.append(self._refill)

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
            if value is not None and self._is_in_redis(name):
                self._keep(name, value)
                return str(value)
        return await super().read(name)

    def write(self, name: str, value: str) -> None:
        super().write(name, value)
        self._link.tell("write", name, value)
        self._changed[name] = self._link.told

    async def enrol(self, name: str, *words: str) -> list[str]:
        self._lists.add(name)
        if (listed := await self._link.ask("enrol", name, words)) is not None:
            self._keep(name, listed)
        return await super().enrol(name, *words)

    def spend(self, name: str, tokens: int, per_minute: int) -> None:
        super().spend(name, tokens, per_minute)
        self._link.tell("spend", name, tokens, per_minute)

    async def debt(self, name: str, per_minute: int) -> float:
        shared = await self._link.ask("spend", name, 0, per_minute)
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
            elif self._is_in_redis(name):
                self._link.tell("refill", name, value)
            else:
                self.write(name, value)

    def _is_in_redis(self, name: str) -> bool:
        """Questions overtake writes, so our own last change may not have arrived."""
        return self._changed.get(name, 0) <= self._link.written

    def _tell_held(self, name: str, *note: str) -> None:
        """Without a note, the one in Redis stays as it is."""
        self._link.tell("hold", name, next(self._serials), self.held[name], *note)
