"""A llama-server that the gateway has started, and so knows the flags of and will stop."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from weakref import WeakKeyDictionary

from engine.protocol.errors import RequestError
from gateway.backends.attempt import Attempt, Candidate, Ticket
from gateway.backends.backend import Backend
from gateway.backends.driver import PlaceAgainError, Surroundings
from gateway.backends.llama_server.contents import Contents
from gateway.backends.llama_server.driver import LlamaServerDriver
from gateway.backends.llama_server.guard import exact_tokens
from gateway.backends.llama_server.slot_files import CONVERSATION, Outgrown
from gateway.backends.llama_server.slots import RETRY_SECONDS, SlotLease

ASSUMED_REPLY_TOKENS = 1024
POOL_IS_FULL = "Context size has been exceeded"


class SupervisedDriver(LlamaServerDriver):
    """Where slots share one pool, the server would drop idle ones unsaved to make room."""

    def __init__(self, backend: Backend, surroundings: Surroundings, outgrown: Outgrown) -> None:
        super().__init__(backend, surroundings, outgrown)
        self._counted = WeakKeyDictionary[Ticket, int]()
        """A request's cells, where they are known better than by its fingerprint's estimate."""
        self._in_pool: set[Attempt] = set()

    def fits_pool(self, candidate: Candidate, running: Collection[Attempt]) -> bool:
        cells = sum(map(self._cells, [candidate, *(attempt.candidate for attempt in running)]))
        return not (self.backend.has_one_pool and running) or cells <= self.backend.profile.context

    @asynccontextmanager
    async def hold(self, attempt: Attempt) -> AsyncIterator[None]:
        ticket, context = attempt.ticket, self.backend.profile.context
        try:
            if self.backend.has_one_pool and ticket.call.generates:
                await self._enter_pool(attempt)
            async with super().hold(attempt):
                yield
        except RequestError as error:
            is_new = self._counted.get(ticket, 0) < context and not attempt.outcome.chunks
            if not (self.backend.has_one_pool and is_new and POOL_IS_FULL in error.message):
                raise
            self._counted[ticket] = context  # so that it runs alone
            raise PlaceAgainError from None
        finally:
            self._in_pool.discard(attempt)

    async def save_cache(self) -> None:
        for slot in self.slots.numbers if self.backend.is_up else ():
            while self.ledger.held[self.slots.lease_name(slot)]:  # noqa: ASYNC110
                await asyncio.sleep(RETRY_SECONDS)
            with suppress(PlaceAgainError):
                async with self.slots.lease(slot) as lease:
                    await self._save(lease)

    async def _enter_pool(self, attempt: Attempt) -> None:
        """If the pool overflowed, every request in it would fail."""
        ticket = attempt.ticket
        if ticket not in self._counted and (tokens := len(await exact_tokens(attempt))):
            self._counted[ticket] = tokens + _reply_cells(ticket)
        if not self.fits_pool(attempt.candidate, self._in_pool):
            raise PlaceAgainError
        self._in_pool.add(attempt)
        if attempt.reservation.slot is not None:
            await asyncio.shield(self._make_room())

    async def _make_room(self) -> None:
        slots = self.slots
        by_age = sorted(slots.numbers, key=lambda slot: slots.last_used.get(slot, 0.0))
        notes = await asyncio.gather(*(self.ledger.peek(slots.lease_name(n)) for n in by_age))
        held = {
            n: note.tokens
            for n, t in zip(by_age, notes, strict=True)
            if (note := Contents.parse(t))
        }
        needed = {slot: self._cells(one.candidate) for slot, one in slots.reserved.items()}
        excess = sum((held | needed).values()) - self.backend.profile.context
        for slot, tokens in held.items():
            if excess > 0 and slot not in slots.reserved:
                with suppress(PlaceAgainError):
                    async with slots.lease(slot) as lease:
                        await self._save(lease)
                        lease.note = None
                        self.index.set_blocks(lease.holder, [])
                        await self.server.api.act(slot, "erase")
                    self.surroundings.changed.set()
                excess -= tokens

    async def _save(self, lease: SlotLease) -> None:
        note, server = lease.note, self.server
        is_trusted = server.uses_files and (lease.is_private or not server.is_guarded)
        if note and note.is_worth_saving and is_trusted and self._files.has_room_for(note.tokens):
            await self._files.save(lease, CONVERSATION, note)
            if await self._files.empty_surplus(lease):
                self.index.set_blocks(lease.holder, [])

    def _cells(self, candidate: Candidate) -> int:
        ticket = candidate.ticket
        return self._counted.get(ticket) or candidate.fingerprint.tokens + _reply_cells(ticket)


def _reply_cells(ticket: Ticket) -> int:
    return min(ticket.call.reply_limit or ASSUMED_REPLY_TOKENS, ASSUMED_REPLY_TOKENS)
