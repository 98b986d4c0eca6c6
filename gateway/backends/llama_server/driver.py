"""A llama-server is driven in one of two ways, and may change from one to the other.

Where its slots keep their contents and can be saved, or where tenants must be kept apart, each
request names a slot. Otherwise the server chooses, since naming one would skip its RAM cache.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

from engine.protocol.errors import RequestError
from gateway.auth.keys import User
from gateway.backends.affinity import Affinity
from gateway.backends.attempt import Placement
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.backends.driver import Driver, PlaceAgainError, Surroundings, takes_late_system
from gateway.backends.llama_server import advice
from gateway.backends.llama_server.abandoned import if_abandoned
from gateway.backends.llama_server.examination import Examination
from gateway.backends.llama_server.guard import Guard, several_completions
from gateway.backends.llama_server.leased_slot import LeasedSlot
from gateway.backends.llama_server.preambles import WORTH_PRIMING_BLOCKS
from gateway.backends.llama_server.server import Server
from gateway.backends.llama_server.slot_files import PREAMBLE, Outgrown, SlotFiles
from gateway.backends.llama_server.slots import SlotLease, Slots
from gateway.backends.llama_server.spacing import Spacing
from gateway.request.calls import AUDIO, Call
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import Holder, Matches

EXTRA_SAVE_CHANCE = 0.5  # the slot that is avoided often needs saving just as much
ANY_NUMBER = 2**30


class LlamaServerDriver(Driver):
    def __init__(self, backend: Backend, surroundings: Surroundings, outgrown: Outgrown) -> None:
        super().__init__(backend, surroundings)
        self.server = server = Server(backend, surroundings)
        self.slots = Slots(server)
        self._files = SlotFiles(server, surroundings.backends, outgrown)
        self.examination = Examination(server, self.slots)
        self._affinity = Affinity(backend.owner, self.index)
        self._spacing = Spacing()
        self._unnamed = f"{server.name}|unnamed"
        """Leased by each request that names no slot."""

    @property
    def wants_probing(self) -> bool:
        return self.server.watch.is_outdated or self.examination.is_due

    @property
    def is_probed(self) -> bool:
        return not self.server.watch.is_outdated

    async def probe(self) -> None:
        await self.server.api.find_routes()
        self.embeds = self.server.api.embeds
        outdated = await self.examination.run()
        for other in self.surroundings.backends():
            if outdated and isinstance(other.driver, LlamaServerDriver):
                other.driver.examination.doubt(outdated)
        for slot in self.slots.numbers if self._names_slots else ():
            await self.slots.recall(slot)
            await self._files.recall(slot, await self.slots.rotation(slot), outdated)
        self.takes_late_system = await takes_late_system(self.backend)

    def refusal(self, user: User, call: Call) -> RequestError | None:
        server, presence = self.server, self.ledger.presence
        if not server.touches_slots(call):
            return None
        is_cut_off = presence.has_strayed_too_long or (presence.may_stray and not call.generates)
        if server.tenants.must_turn_away(user) or (is_cut_off and server.is_guarded):
            message = "Scopes cannot be kept apart on this server while a gateway has lost Redis."
            return RequestError(message, status=503, retry_after=5)
        if (
            call.path in AUDIO and server.is_guarded
        ):  # it would go to any slot that the server likes
            return RequestError("Audio needs a server that is reserved for one team.", status=403)
        if (
            call.generates
            and server.tenants.has_many_scopes
            and (param := several_completions(call))
        ):
            message = f"{param}: a server that teams share gives one completion for each request"
            return RequestError(message, param=param)
        return None

    def is_worth_warming(self, scope: str) -> bool:
        return (
            self.server.is_steerable or not self.is_shared or self.server.tenants.has_scope(scope)
        )

    def summary(self) -> str:
        return advice.summary(self.server)

    def advice(self) -> str:
        return advice.shortfall(self.server)

    def owners(self) -> list[str]:
        return [self.backend.owner, *(self._files.sources() if self.server.uses_files else ())]

    def peers(self) -> list[Backend]:
        neighbours = self._files.neighbours() if self.server.uses_files else ()
        return [other for other in neighbours if self._computes_like(other)] or [self.backend]

    def leases(self) -> list[str]:
        if not self._names_slots:
            return []
        names = (self.slots.lease_name, self.slots.running_mark)
        return [self._unnamed, *(name(slot) for name in names for slot in self.slots.numbers)]

    def has_room(self, leased: Collection[str]) -> bool:
        if self._names_slots and (self._waits_for_unnamed(leased) or not self.slots.free(leased)):
            return False
        return super().has_room(leased)

    def usable(
        self, matches: Matches, fingerprint: Fingerprint, leased: Collection[str]
    ) -> Matches:
        if not self._names_slots:
            return self._affinity.usable(matches)
        if self.server.is_guarded and not self.ledger.presence.is_current:
            return {}
        files = {h: n for h, n in matches.items() if h.owner != self.backend.owner}
        free = map(self.slots.holder, self.slots.free(leased))
        found = {holder: matches[holder] for holder in free if holder in matches}
        if self.server.rewinding.pays:
            # Where a file is as good, a slot with someone else's conversation is left in peace.
            best_file = max(files.values(), default=0)
            return files | {
                h: n for h, n in found.items() if n > best_file or fingerprint.is_own(n)
            }
        whole = (files | found).items()
        return {h: n for h, n in whole if fingerprint.is_own(n) or h.place.startswith(PREAMBLE)}

    def hand_over_seconds(self, tokens: int) -> float | None:
        can_save = self.server.uses_files and self._files.has_room_for(tokens)
        return tokens * self._files.seconds_per_token if can_save else None

    def is_about_to_offer(
        self, offer: Placement, flights: dict[Placement, int], leased: Collection[str], blocks: int
    ) -> bool:
        """A slot with a longer match is being saved, or the prompt's preamble is being primed."""
        if not self.server.uses_files:
            return False
        preparing = {slot: one for slot, one in self.slots.reserved.items() if one.is_preparing}
        if any(flights.get(one, 0) >= blocks + WORTH_PRIMING_BLOCKS for one in preparing.values()):
            return True
        return any(
            offer.matches.get(self.slots.holder(slot), 0) > blocks for slot in preparing
        ) or self.slots.is_saved_elsewhere(offer, leased, blocks)

    def reserve(self, placement: Placement, leased: Collection[str]) -> None:
        if not (placement.ticket.call.generates and self._names_slots):
            return
        holding = self.index.owners.get(self.backend.owner, {})

        def preference(slot: int) -> tuple[bool, bool, bool, float]:
            holder = self.slots.holder(slot)
            is_empty = holder.place not in holding and holder not in placement.matches
            is_slow, last_used = self._is_slow(slot, placement), self.slots.last_used.get(slot, 0.0)
            return holder != placement.source, is_slow, not is_empty, last_used

        placement.slot = min(self.slots.free(leased), key=preference, default=None)
        if placement.slot is None:  # the last moment of a spell without Redis has just passed
            return
        placement.is_preparing = True
        self.slots.reserved[placement.slot] = placement
        self.on_progress()
        lender = placement.lender and placement.lender.driver
        if isinstance(lender, LlamaServerDriver) and placement.source:
            # A task, so that both slots are leased in one round trip, and both are saved at once.
            placement.handed_over = lender.begin_hand_over(placement, placement.source)

    def begin_hand_over(self, placement: Placement, source: Holder) -> asyncio.Task[Holder | None]:
        assert source.slot is not None
        self.slots.reserved[source.slot] = placement
        self.on_progress()
        return asyncio.create_task(self._hand_over(placement, source.slot))

    @asynccontextmanager
    async def hold(self, placement: Placement) -> AsyncIterator[None]:
        try:
            async with self._surround(placement):
                yield
        except RequestError:
            if self.backend.profile.is_routed:  # which refuses a model that it has just unloaded
                await self.server.watch.confirm_boot()
            raise

    def on_progress(self) -> None:
        self._spacing.watch(self.slots.reserved, time.monotonic())

    def unreserve(self, placement: Placement) -> None:
        if placement.slot is not None:
            del self.slots.reserved[placement.slot]
            self.slots.last_used[placement.slot] = placement.started
            self.on_progress()

    @property
    def _names_slots(self) -> bool:
        return self.server.uses_files or self.server.is_guarded

    def _surround(self, placement: Placement) -> AbstractAsyncContextManager[None]:
        call = placement.ticket.call
        if not self.server.touches_slots(call):
            return super().hold(placement)
        if placement.slot is not None:
            return self._in_named_slot(placement, placement.slot)
        if self.server.is_guarded and not call.reuses_cache:
            return self._in_all_slots(placement)
        return self._in_any_slot(placement)

    @asynccontextmanager
    async def _in_all_slots(self, placement: Placement) -> AsyncIterator[None]:
        """An embedding cannot name a slot, so none may hold another tenant's tokens."""
        await self.server.watch.confirm_boot()
        await self.server.tenants.enrol(placement.ticket)
        async with self.slots.lease_all() as leases:
            if not self.ledger.presence.is_current:
                raise PlaceAgainError
            for lease in leases:
                await lease.finish(Guard(self.server, lease, placement).take_over())

            def keep_all(arrival: asyncio.Future[None]) -> None:
                for lease in leases:
                    lease.outlast(arrival)

            with if_abandoned(self.server, placement, self.slots.numbers, keep_all):
                yield

    @asynccontextmanager
    async def _in_any_slot(self, placement: Placement) -> AsyncIterator[None]:
        server = self.server
        enrolling = asyncio.create_task(server.tenants.enrol(placement.ticket))
        await self.ledger.lease(self._unnamed, ANY_NUMBER)
        arrivals: list[asyncio.Future[None]] = []
        try:
            await enrolling
            if server.tenants.may_mix:
                await server.watch.confirm_boot()
                await server.watch.confirm_adapters()
            if server.is_guarded:
                raise PlaceAgainError
            with (
                self._affinity.running(placement),
                if_abandoned(server, placement, self.slots.numbers, arrivals.append),
            ):
                yield
        finally:
            if arrivals:
                arrivals[0].add_done_callback(lambda _: self.ledger.release(self._unnamed))
            else:
                self.ledger.release(self._unnamed)

    @asynccontextmanager
    async def _in_named_slot(self, placement: Placement, slot: int) -> AsyncIterator[None]:
        # Shifting KV to new positions changes it, and a file would pass that on.
        placement.fields |= {"id_slot": slot, "n_cache_reuse": 0}
        placement.usage.slot = slot
        async with self._lease(placement, slot) as lease:
            leased = LeasedSlot(self.server, self._files, lease, placement)
            expected = await lease.finish(leased.prepare())
            with (
                leased.running(expected),
                self.ledger.marking(self.slots.running_mark(slot)),
                if_abandoned(self.server, placement, [slot], lease.outlast),
            ):
                placement.prepared()
                yield
            if self.backend.profile.is_routed:
                with suppress(BackendError, PlaceAgainError):
                    await lease.finish(leased.save_early())
        # The client's next turn may reach another replica, which must find the slot free.
        await self.ledger.settle()

    @asynccontextmanager
    async def _lease(self, placement: Placement, slot: int) -> AsyncIterator[SlotLease]:
        server, ticket = self.server, placement.ticket
        asking = asyncio.gather(
            server.recorded_process(),
            self.ledger.elsewhere([self._unnamed]),
            server.tenants.enrol(ticket),
        )
        async with self.slots.lease(slot) as lease:
            recorded, elsewhere, _ = await asking
            server.watch.compare(recorded)
            is_blocked = self._waits_for_unnamed(elsewhere.leased)
            if (
                is_blocked
                or slot not in self.slots.allowed()
                or self.refusal(ticket.user, ticket.call)
            ):
                raise PlaceAgainError
            await server.watch.confirm_boot()
            await server.watch.confirm_adapters()
            # A reply that is still running shows that the model has not been loaded anew.
            if server.may_use_files and all(p.is_preparing for p in self.slots.reserved.values()):
                await server.watch.confirm_slots()
            yield lease

    async def _hand_over(self, placement: Placement, slot: int) -> Holder | None:
        """Empty a reserved slot into a file. This runs to its end even if the request goes away."""
        file = None
        try:
            with suppress(BackendError, RequestError):
                async with self._lease(placement, slot) as lease:
                    file = await LeasedSlot(self.server, self._files, lease, placement).vacate()
            placement.ticket.may_move &= file is not None
        except PlaceAgainError:
            pass  # another replica came first, which says nothing against the next move
        finally:
            del self.slots.reserved[slot]
            self.on_progress()
        return file

    def _waits_for_unnamed(self, leased: Collection[str]) -> bool:
        """Requests from before the second tenant came could still land in any slot."""
        has_unnamed = self._unnamed in leased or self.ledger.held[self._unnamed] > 0
        return has_unnamed and self.server.is_guarded

    def _computes_like(self, other: Backend) -> bool:
        driver, identity = other.driver, self.server.process.kv_identity
        return (
            isinstance(driver, LlamaServerDriver) and driver.server.process.kv_identity == identity
        )

    def _is_slow(self, slot: int, placement: Placement) -> bool:
        """Two replies must stand to gain more than the save that avoiding the slot may cost."""
        slowdown = self._spacing.slowdown(slot, self.slots.reserved, placement.started)
        saving = placement.fingerprint.tokens * self._files.seconds_per_token
        is_costly = 2 * slowdown * self.backend.load.reply_seconds > EXTRA_SAVE_CHANCE * saving
        return is_costly and self.server.uses_files
