"""Names a slot for each request, and never one that is busy here or at another replica."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field

from gateway.backends.backend import Backend
from gateway.backends.placement import Placement
from gateway.routing.keepers.base import Keeper, SlotTakenError
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import Holder, Index, Matches
from gateway.state.ledger import Ledger


@dataclass
class Slots:
    """A server's slots, as all of its keepers see them."""

    index: Index
    ledger: Ledger
    reserved: dict[int, Placement] = field(default_factory=dict)
    last_used: dict[int, float] = field(default_factory=dict)


@dataclass
class Tenancy:
    slot: int
    note: str
    """Comes from the slot's last user, and goes to its next."""
    is_certain: bool


class PinnedKeeper(Keeper, ABC):
    def __init__(self, backend: Backend, slots: Slots) -> None:
        super().__init__(backend)
        self.slots = slots

    @abstractmethod
    def use(self, placement: Placement, tenancy: Tenancy) -> AbstractAsyncContextManager[None]:
        """Surrounds the request, while its slot is leased."""

    def leases(self) -> list[str]:
        return [self.lease_name(slot) for slot in range(self.backend.profile.slots)]

    def has_room(self, leased: Collection[str]) -> bool:
        return super().has_room(leased) and bool(self._free(leased))

    def usable(
        self, matches: Matches, fingerprint: Fingerprint, leased: Collection[str]
    ) -> Matches:
        free = map(self.holder, self._free(leased))
        return {holder: matches[holder] for holder in free if holder in matches}

    def reserve(self, placement: Placement, leased: Collection[str]) -> None:
        if not placement.ticket.call.generates:
            return
        holding = self.slots.index.owners.get(self.backend.owner, {})

        def preference(slot: int) -> tuple[bool, bool, bool, float]:
            holder = self.holder(slot)
            is_empty = holder.place not in holding and holder not in placement.matches
            is_slow, last_used = self.is_slow(slot, placement), self.slots.last_used.get(slot, 0.0)
            return holder != placement.source, is_slow, not is_empty, last_used

        placement.slot = slot = min(self._free(leased), key=preference)
        placement.is_preparing = True
        self.slots.reserved[slot] = placement

    def is_slow(self, slot: int, placement: Placement) -> bool:
        """Whether the slot is worth avoiding, even if it is empty."""
        return False

    def unreserve(self, placement: Placement) -> None:
        if placement.slot is not None:
            del self.slots.reserved[placement.slot]
            self.slots.last_used[placement.slot] = placement.started

    @asynccontextmanager
    async def hold(self, placement: Placement) -> AsyncIterator[None]:
        if placement.slot is None:
            yield
            return
        placement.fields["id_slot"] = placement.usage.slot = placement.slot
        async with self.lease(placement.slot) as tenancy, self.use(placement, tenancy):
            placement.prepared()
            yield
        # The client's next turn may reach another replica, which must find the slot free.
        await self.slots.ledger.settle()

    @asynccontextmanager
    async def lease(self, slot: int) -> AsyncIterator[Tenancy]:
        lease = await self.slots.ledger.lease(self.lease_name(slot))
        if lease is None:
            raise SlotTakenError
        tenancy = Tenancy(slot, lease.note, lease.is_certain)
        try:
            yield tenancy
        finally:
            self.slots.ledger.release(lease.name, tenancy.note)

    def holder(self, slot: int) -> Holder:
        return Holder(self.backend.owner, f"slot:{slot}")

    def lease_name(self, slot: int) -> str:
        return f"{self.backend.owner}|{slot}"

    def _free(self, leased: Collection[str]) -> list[int]:
        unreserved = (n for n in range(self.backend.profile.slots) if n not in self.slots.reserved)
        return [slot for slot in unreserved if self.lease_name(slot) not in leased]
