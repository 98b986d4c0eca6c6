"""A server's slots: which are free, here and at other replicas, and the lease on one of them."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

from gateway.backends.attempt import Attempt, Candidate
from gateway.backends.driver import PlaceAgainError
from gateway.backends.llama_server.contents import Contents
from gateway.backends.llama_server.rotation import Rotation
from gateway.backends.llama_server.server import Server
from gateway.state.index import Holder, RemoteMatches
from gateway.state.ledger import Lease

RETRY_SECONDS = 0.02
NEXT_LOOK_SECONDS = 1.0  # a request far back in the queue gets none, and must not wait for one

T = TypeVar("T")


class SlotLease:
    """Replicas without Redis keep to the last slot, which nobody trusts while there are any."""

    def __init__(self, server: Server, slot: int, lease: Lease) -> None:
        self.slot = slot
        self.holder = _holder(server, slot)
        self.is_open_to_strays = slot == server.backend.profile.slots - 1
        self.rotation = Rotation()
        self.note = Contents.parse(lease.note)
        """What the slot holds, if that is known. It goes to the slot's next user."""
        self._server = server
        self._lease = lease
        self._work: asyncio.Future[Any] | None = None
        if note := self.note:
            note.is_doubtful |= lease.is_inherited
            is_stale = server.is_guarded and not self._is_private_since(note.noted_at)
            if is_stale or note.process != server.process.id:
                self.note = None

    @property
    def is_private(self) -> bool:
        """Whether nobody else can have used the slot since the lease began."""
        return self._is_private_since(time.time())

    def record_rotation(self) -> None:
        record = _rotation_record(self._server, self.slot)
        self._server.ledger.write(record, self.rotation.model_dump_json())

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """A call that was cut off could still reach the slot after its next user's."""
        task = asyncio.create_task(work)
        self.outlast(task)
        return await asyncio.shield(task)

    def outlast(self, work: asyncio.Future[Any]) -> None:
        """Keep the slot until this ends, even if the request that leased it has gone."""
        self._work = work
        work.add_done_callback(lambda _: work.cancelled() or work.exception())

    def release(self, _: object = None) -> None:
        if self._work and not self._work.done():
            self._work.add_done_callback(self.release)
            return
        text = ""
        if self.note and (self.is_private or not self._server.is_guarded):
            self.note.noted_at = time.time()
            text = self.note.model_dump_json()
        self._server.ledger.release(self._lease.name, text)

    def _is_private_since(self, moment: float) -> bool:
        ledger = self._server.ledger
        has_strays = self.is_open_to_strays and ledger.presence.strays_until > moment
        return ledger.is_valid(self._lease) and not has_strays


class Slots:
    def __init__(self, server: Server) -> None:
        self.numbers = range(server.backend.profile.slots)
        self.reserved: dict[int, Attempt] = {}
        self.last_used: dict[int, float] = {}
        self._wanting_all = asyncio.Lock()
        self.server = server

    def holder(self, slot: int) -> Holder:
        return _holder(self.server, slot)

    def lease_name(self, slot: int) -> str:
        """The same after a restart, since a request to the old process may reach the new one."""
        return f"{self.server.name}|slot|{slot}"

    def running_mark(self, slot: int) -> str:
        """Tells other replicas that a leased slot is past being saved, so not worth waiting for."""
        return f"{self.lease_name(slot)}|running"

    def free(self, leased: Collection[str]) -> list[int]:
        if self._wanting_all.locked():
            return []
        held = self.server.ledger.held
        unreserved = (slot for slot in self.allowed() if slot not in self.reserved)
        names = {slot: self.lease_name(slot) for slot in unreserved}
        return [slot for slot, name in names.items() if name not in leased and not held[name]]

    def allowed(self) -> range:
        presence = self.server.ledger.presence
        if not self.server.is_guarded:
            return self.numbers
        if not presence.is_current:
            return self.numbers[-1:] if presence.may_stray else range(0)
        has_strays = presence.strays_until > time.time()
        return (self.numbers[:-1] if has_strays else None) or self.numbers

    @asynccontextmanager
    async def lease(self, slot: int) -> AsyncIterator[SlotLease]:
        reading = asyncio.create_task(self.rotation(slot))  # so that it shares the round trip
        if not (taken := await self.server.ledger.lease(self.lease_name(slot))):
            raise PlaceAgainError
        lease = SlotLease(self.server, slot, taken)
        try:
            lease.rotation = await reading
            yield lease
        finally:
            lease.release()

    @asynccontextmanager
    async def lease_all(self) -> AsyncIterator[list[SlotLease]]:
        """Waits for each in turn, so that two who do this cannot hold each other up."""
        async with self._wanting_all, AsyncExitStack() as stack:
            leases: list[SlotLease] = []
            while len(leases) < len(self.numbers):
                try:
                    leases.append(await stack.enter_async_context(self.lease(len(leases))))
                except PlaceAgainError:
                    await asyncio.sleep(RETRY_SECONDS)
            yield leases

    async def rotation(self, slot: int) -> Rotation:
        record = await self.server.ledger.read(_rotation_record(self.server, slot))
        return Rotation.parse(record) or Rotation()

    async def recall(self, slot: int) -> None:
        """Put what the slot was left with before the gateway started back in the index."""
        server = self.server
        if note := Contents.parse(await server.ledger.peek(self.lease_name(slot))):
            is_current = note.process == server.process.id
            server.index.set_blocks(self.holder(slot), note.chain if is_current else [])

    def is_saved_elsewhere(
        self, candidate: Candidate, leased: Collection[str], blocks: int
    ) -> bool:
        """Another replica is saving a longer match, or may have done so since the last look-up."""
        ticket = candidate.ticket
        if time.monotonic() - ticket.looked_up > NEXT_LOOK_SECONDS:
            return False
        remote = ticket.remote_matches.get(candidate.backend.profile.identity) or RemoteMatches()
        for slot in self.numbers:
            seen, known = (m.get(self.holder(slot), 0) for m in (remote.matches, candidate.matches))
            is_taken = self.lease_name(slot) in leased or known < seen
            was_running = self.running_mark(slot) in ticket.leased
            if max(seen, known) > blocks and is_taken and not was_running:
                return True
        return False


def _holder(server: Server, slot: int) -> Holder:
    return Holder(server.backend.owner, "slot", str(slot))


def _rotation_record(server: Server, slot: int) -> str:
    return f"{server.name}|files|{slot}"
