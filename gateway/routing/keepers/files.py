"""Gives a llama-server what our engine has, by way of its slot files.

A conversation is saved before its slot is reused, and restored when it returns. A long system
prompt is computed once, saved, and restored into any slot of any server that shares the folder.
An idle conversation moves to a less busy server in the same way.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractContextManager, asynccontextmanager, suppress

from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.backends.placement import Placement
from gateway.routing.keepers.base import SlotTakenError
from gateway.routing.keepers.leased_slot import LeasedSlot, Levers
from gateway.routing.keepers.pinned import PinnedKeeper, Slots, Tenancy
from gateway.routing.keepers.preambles import WORTH_PRIMING_BLOCKS
from gateway.routing.keepers.shelf import CONVERSATION, PREAMBLE, Shelf
from gateway.routing.keepers.spacing import Spacing
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import Holder, Matches, Sighting

EXTRA_SAVE_CHANCE = 0.5  # the slot that is avoided often needs saving just as much
NEXT_LOOK_SECONDS = 1.0  # a request far back in the queue gets none, and must not wait for one


class FileKeeper(PinnedKeeper):
    def __init__(
        self, shelf: Shelf, slots: Slots, keeper_of: Callable[[Backend], "FileKeeper"]
    ) -> None:
        super().__init__(shelf.backend, slots)
        self.levers = Levers()
        self._shelf = shelf
        self._keeper_of = keeper_of
        self._spacing = Spacing()

    def owners(self) -> list[str]:
        return list(self._shelf.writers())

    def leases(self) -> list[str]:
        return [*super().leases(), *map(self._running_mark, range(self.backend.profile.slots))]

    def usable(
        self, matches: Matches, fingerprint: Fingerprint, leased: Collection[str]
    ) -> Matches:
        files = {h: n for h, n in matches.items() if h.place.startswith((CONVERSATION, PREAMBLE))}
        found = super().usable(matches, fingerprint, leased)
        if self.levers.rewinding.pays:
            # Where a file is as good, a slot with someone else's conversation is left in peace.
            best_file = max(files.values(), default=0)
            return files | {
                h: n for h, n in found.items() if n > best_file or fingerprint.is_own(n)
            }
        whole = (files | found).items()
        return {h: n for h, n in whole if fingerprint.is_own(n) or h.place.startswith(PREAMBLE)}

    def is_about_to_offer(
        self, offer: Placement, flights: dict[Placement, int], leased: Collection[str], blocks: int
    ) -> bool:
        """A slot with a longer match is being saved, or the prompt's preamble is being primed."""
        preparing = {slot: one for slot, one in self.slots.reserved.items() if one.is_preparing}
        if any(flights.get(one, 0) >= blocks + WORTH_PRIMING_BLOCKS for one in preparing.values()):
            return True
        return any(
            offer.matches.get(self.holder(slot), 0) > blocks for slot in preparing
        ) or self._is_saved_elsewhere(offer, leased, blocks)

    def hand_over_seconds(self, tokens: int) -> float | None:
        return tokens * self._shelf.seconds_per_token if self._shelf.has_room_for(tokens) else None

    def reserve(self, placement: Placement, leased: Collection[str]) -> None:
        super().reserve(placement, leased)
        self.on_progress()
        if placement.lender and placement.source and (slot := placement.source.slot) is not None:
            lender = self._keeper_of(placement.lender)
            lender.slots.reserved[slot] = placement
            lender.on_progress()
            # A task, so that both slots are leased in one round trip, and both are saved at once.
            placement.handed_over = asyncio.create_task(lender.hand_over(placement, slot))

    def is_slow(self, slot: int, placement: Placement) -> bool:
        """Two replies must stand to gain more than the save that avoiding the slot may cost."""
        slowdown = self._spacing.slowdown(slot, self.slots.reserved, placement.started)
        saving = placement.fingerprint.tokens * self._shelf.seconds_per_token
        return 2 * slowdown * self.backend.load.reply_seconds > EXTRA_SAVE_CHANCE * saving

    def unreserve(self, placement: Placement) -> None:
        super().unreserve(placement)
        self.on_progress()

    def on_progress(self) -> None:
        self._spacing.watch(self.slots.reserved, time.monotonic())

    async def hand_over(self, placement: Placement, slot: int) -> Holder | None:
        """Empty a reserved slot into a file. This runs to its end even if the request goes away."""
        file = None
        try:
            with suppress(BackendError):
                async with self.lease(slot) as tenancy:
                    with self._work_in(tenancy) as leased:
                        file = await leased.vacate(placement)
            placement.ticket.may_move &= file is not None
        except SlotTakenError:
            pass  # another replica came first, which says nothing against the next move
        finally:
            del self.slots.reserved[slot]
            self.on_progress()
        return file

    @asynccontextmanager
    async def use(self, placement: Placement, tenancy: Tenancy) -> AsyncIterator[None]:
        with self._work_in(tenancy) as leased:
            expected = await leased.prepare(placement)
            mark = self._running_mark(tenancy.slot)
            with leased.running(placement, expected), self.slots.ledger.marking(mark):
                yield

    def _is_saved_elsewhere(self, offer: Placement, leased: Collection[str], blocks: int) -> bool:
        """Another replica is saving a longer match, or may have done so since the last look-up."""
        ticket = offer.ticket
        if offer.started - ticket.looked_up > NEXT_LOOK_SECONDS:
            return False
        sighting = ticket.sightings.get(self.backend.profile.identity) or Sighting()
        for slot in range(self.backend.profile.slots):
            seen, known = (m.get(self.holder(slot), 0) for m in (sighting.matches, offer.matches))
            is_taken = self.lease_name(slot) in leased or known < seen
            was_running = self._running_mark(slot) in ticket.leased
            if max(seen, known) > blocks and is_taken and not was_running:
                return True
        return False

    def _work_in(self, tenancy: Tenancy) -> AbstractContextManager[LeasedSlot]:
        holder = self.holder(tenancy.slot)
        return LeasedSlot(holder, tenancy, self._shelf, self.levers).leaving_a_note()

    def _running_mark(self, slot: int) -> str:
        """Tells other replicas that a leased slot is past being saved, so not worth waiting for."""
        return f"{self.lease_name(slot)}|running"
