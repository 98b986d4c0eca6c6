"""A llama-server that the gateway has started, and so knows the flags of and will stop."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

from engine.protocol.admission import Demand, fit_together
from gateway.backends.attempt import Attempt, Candidate
from gateway.backends.driver import PlaceAgainError
from gateway.backends.llama_server.contents import Contents
from gateway.backends.llama_server.driver import LlamaServerDriver
from gateway.backends.llama_server.slot_files import CONVERSATION
from gateway.backends.llama_server.slots import RETRY_SECONDS, SlotLease

ASSUMED_REPLY_TOKENS = 1024


class SupervisedDriver(LlamaServerDriver):
    """Where slots share one pool, the server would drop idle ones unsaved to make room."""

    def fits_pool(self, candidate: Candidate, running: Collection[Attempt]) -> bool:
        everyone = [candidate, *(attempt.candidate for attempt in running)]
        demands = [Demand(self._cells(one), 0) for one in everyone]
        return not self.backend.has_one_pool or fit_together(demands, self.backend.profile.context)

    @asynccontextmanager
    async def hold(self, attempt: Attempt) -> AsyncIterator[None]:
        if self.backend.has_one_pool and attempt.reservation.slot is not None:
            await asyncio.shield(self._make_room())
        async with super().hold(attempt):
            yield

    async def save_cache(self) -> None:
        for slot in self.slots.numbers if self.backend.is_up else ():
            while self.ledger.held[self.slots.lease_name(slot)]:  # noqa: ASYNC110
                await asyncio.sleep(RETRY_SECONDS)
            with suppress(PlaceAgainError):
                async with self.slots.lease(slot) as lease:
                    await self._save(lease)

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
        limit = candidate.ticket.call.reply_limit or ASSUMED_REPLY_TOKENS
        return candidate.fingerprint.tokens + min(limit, ASSUMED_REPLY_TOKENS)
