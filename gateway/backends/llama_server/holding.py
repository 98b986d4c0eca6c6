"""Holds the slots that a request may use, from before it is sent until it has ended."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress

from engine.protocol.errors import RequestError
from gateway.backends.affinity import Affinity
from gateway.backends.attempt import Attempt
from gateway.backends.client import BackendError
from gateway.backends.driver import Driver, PlaceAgainError
from gateway.backends.llama_server.abandoned import if_abandoned
from gateway.backends.llama_server.guard import Guard
from gateway.backends.llama_server.leased_slot import LeasedSlot
from gateway.backends.llama_server.server import Server
from gateway.backends.llama_server.slot_files import SlotFiles
from gateway.backends.llama_server.slots import SlotLease, Slots
from gateway.state.index import Holder

ANY_NUMBER = 2**30


class Holding:
    def __init__(
        self, driver: Driver, server: Server, slots: Slots, files: SlotFiles, affinity: Affinity
    ) -> None:
        self.unnamed = f"{server.name}|unnamed"
        """Leased by each request that names no slot."""
        self._driver = driver
        self._server = server
        self._ledger = server.ledger
        self._slots = slots
        self._files = files
        self._affinity = affinity

    def surround(self, attempt: Attempt) -> AbstractAsyncContextManager[None]:
        call = attempt.ticket.call
        if not self._server.touches_slots(call):
            return nullcontext()
        if attempt.reservation.slot is not None:
            return self._in_named_slot(attempt, attempt.reservation.slot)
        if self._server.is_guarded and not call.reuses_cache:
            return self._in_all_slots(attempt)
        return self._in_any_slot(attempt)

    @asynccontextmanager
    async def _in_all_slots(self, attempt: Attempt) -> AsyncIterator[None]:
        """An embedding cannot name a slot, so none may hold another tenant's tokens."""
        await self._server.watch.confirm_boot()
        await self._server.tenants.enrol(attempt.ticket)
        async with self._slots.lease_all() as leases:
            if not self._ledger.presence.is_current:
                raise PlaceAgainError
            for lease in leases:
                await lease.finish(Guard(self._server, lease, attempt).take_over())

            def keep_all(arrival: asyncio.Future[None]) -> None:
                for lease in leases:
                    lease.outlast(arrival)

            with if_abandoned(self._server, attempt, self._slots.numbers, keep_all):
                yield

    @asynccontextmanager
    async def _in_any_slot(self, attempt: Attempt) -> AsyncIterator[None]:
        server = self._server
        enrolling = asyncio.create_task(server.tenants.enrol(attempt.ticket))
        await self._ledger.lease(self.unnamed, ANY_NUMBER)
        arrivals: list[asyncio.Future[None]] = []
        try:
            await enrolling
            if server.tenants.may_mix:
                await server.watch.confirm_boot()
                await server.watch.confirm_adapters()
            if server.is_guarded:
                raise PlaceAgainError
            with (
                self._affinity.running(attempt),
                if_abandoned(server, attempt, self._slots.numbers, arrivals.append),
            ):
                yield
        finally:
            if arrivals:
                arrivals[0].add_done_callback(lambda _: self._ledger.release(self.unnamed))
            else:
                self._ledger.release(self.unnamed)

    @asynccontextmanager
    async def _in_named_slot(self, attempt: Attempt, slot: int) -> AsyncIterator[None]:
        # Shifting KV to new positions changes it, and a file would pass that on.
        attempt.reservation.fields |= {"id_slot": slot, "n_cache_reuse": 0}
        async with self._lease(attempt, slot) as lease:
            leased = LeasedSlot(self._server, self._files, lease, attempt)
            expected = await lease.finish(leased.prepare())
            with (
                leased.running(expected),
                self._ledger.marking(self._slots.running_mark(slot)),
                if_abandoned(self._server, attempt, [slot], lease.outlast),
            ):
                attempt.reservation.is_preparing = False
                self._driver.surroundings.changed.set()
                yield
            if self._server.backend.profile.is_routed:
                with suppress(BackendError, PlaceAgainError):
                    await lease.finish(leased.save_early())
        # The client's next turn may reach another replica, which must find the slot free.
        await self._ledger.settle()

    @asynccontextmanager
    async def _lease(self, attempt: Attempt, slot: int) -> AsyncIterator[SlotLease]:
        server, ticket = self._server, attempt.ticket
        asking = asyncio.gather(
            server.recorded_process(),
            self._ledger.elsewhere([self.unnamed]),
            server.tenants.enrol(ticket),
        )
        async with self._slots.lease(slot) as lease:
            recorded, elsewhere, _ = await asking
            server.watch.compare(recorded)
            is_blocked = self.waits_for_unnamed(elsewhere.leased)
            if (
                is_blocked
                or slot not in self._slots.allowed()
                or self._driver.refusal(ticket.user, ticket.call)
            ):
                raise PlaceAgainError
            await server.watch.confirm_boot()
            await server.watch.confirm_adapters()
            reserved = self._slots.reserved.values()
            # A reply that is still running shows that the model has not been loaded anew.
            if server.may_use_files and all(one.reservation.is_preparing for one in reserved):
                await server.watch.confirm_slots()
            yield lease

    async def hand_over(self, attempt: Attempt, slot: int) -> Holder | None:
        """Empty a reserved slot into a file. This runs to its end even if the request goes away."""
        file = None
        try:
            with suppress(BackendError, RequestError):
                async with self._lease(attempt, slot) as lease:
                    file = await LeasedSlot(self._server, self._files, lease, attempt).vacate()
            attempt.reservation.has_move_failed = file is None
        except PlaceAgainError:
            pass  # another replica came first, which says nothing against the next move
        finally:
            del self._slots.reserved[slot]
        return file

    def waits_for_unnamed(self, leased: Collection[str]) -> bool:
        """Requests from before the second tenant came could still land in any slot."""
        has_unnamed = self.unnamed in leased or self._ledger.held[self.unnamed] > 0
        return has_unnamed and self._server.is_guarded
