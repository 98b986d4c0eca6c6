"""What a keeper is, and the two that never name a slot."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from engine.cache.blocks import BlockHash
from engine.cache.events import CacheEvent
from gateway.backends.backend import Backend
from gateway.backends.placement import Placement
from gateway.lru import Lru
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import Holder, Index, Matches

BELIEVED_BLOCKS = 16_384  # about what llama-server's default RAM cache holds of a small model


class SlotTakenError(Exception):
    """A slot is not as the plan had it, so the request must be placed again."""


class Keeper:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def owners(self) -> list[str]:
        """The owners in the index whose blocks this backend may be able to use."""
        return [self.backend.owner]

    def leases(self) -> list[str]:
        return []

    def has_room(self, leased: Collection[str]) -> bool:
        return self.backend.load.active < self.backend.profile.slots

    def usable(
        self, matches: Matches, fingerprint: Fingerprint, leased: Collection[str]
    ) -> Matches:
        return matches

    def hand_over_seconds(self, tokens: int) -> float | None:
        """The time to save an idle slot for another server to restore. None if it cannot."""
        return None

    def reserve(self, placement: Placement, leased: Collection[str]) -> None:
        """Called as the request leaves the queue, before any other can be placed."""

    def unreserve(self, placement: Placement) -> None:
        pass

    def on_progress(self) -> None:
        """A request has been prepared, or has begun to reply."""

    def is_about_to_offer(
        self, offer: Placement, flights: dict[Placement, int], leased: Collection[str], blocks: int
    ) -> bool:
        """Whether a short wait will bring a clearly longer match than `blocks`."""
        return False

    @asynccontextmanager
    async def hold(self, placement: Placement) -> AsyncIterator[None]:
        """Surrounds the request itself. Sets `placement.fields`, and reads its usage afterwards."""
        yield


class WorkerKeeper(Keeper):
    def owners(self) -> list[str]:
        return [*filter(None, (self.backend.owner, self.backend.disk_owner))]


class LooseKeeper(Keeper):
    """Naming a slot would skip llama-server's own RAM cache, so only the server is chosen."""

    def __init__(self, backend: Backend, index: Index) -> None:
        super().__init__(backend)
        self._index = index
        self._believed = Lru[BlockHash, None](BELIEVED_BLOCKS)

    def usable(
        self, matches: Matches, fingerprint: Fingerprint, leased: Collection[str]
    ) -> Matches:
        return {holder: count for holder, count in matches.items() if holder.place == "server"}

    @asynccontextmanager
    async def hold(self, placement: Placement) -> AsyncIterator[None]:
        # Recorded beforehand, since the client's next turn may reach another replica at once.
        blocks, owner = placement.fingerprint.blocks, self.backend.owner
        known = placement.matches.get(Holder(owner, "server"), 0)
        if new := blocks[known:]:
            self._index.change(owner, CacheEvent("server", "add", new))
        try:
            yield
        finally:
            # Heads are touched last, so that they are forgotten last.
            if gone := [
                old for block in reversed(blocks) for old in self._believed.put(block, None)
            ]:
                self._index.change(owner, CacheEvent("server", "drop", gone))
