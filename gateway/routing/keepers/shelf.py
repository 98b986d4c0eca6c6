"""Saves and restores one server's slots, and tells the index which file holds what."""

from collections.abc import Callable
from contextlib import suppress

from engine.cache.blocks import Chain
from engine.errors import RequestError
from gateway.backends.backend import Backend
from gateway.backends.load import smoothed
from gateway.backends.probes import file_name, slot_action
from gateway.lru import Lru
from gateway.routing.keepers.lever import Lever
from gateway.routing.keepers.ring import Ring, SlotFile
from gateway.state.index import Holder, Index

CONVERSATION, PREAMBLE = "file", "preamble"
REMEMBERED_TIPS = 32_768
TIPS_LOOKED_BACK = 32


class Outgrown:
    """Knows the files whose conversation has since been saved at a later turn, by any shelf."""

    def __init__(self) -> None:
        self._tips = Lru[str, bool](REMEMBERED_TIPS)

    def saved(self, blocks: Chain) -> str:
        """Returns the new file's tip."""
        for block in blocks[-TIPS_LOOKED_BACK:]:
            is_outgrown = block != blocks[-1]
            self._tips.put(block.hex(), is_outgrown)
        return blocks[-1].hex()

    def has(self, file: SlotFile) -> bool:
        return file.place.startswith(CONVERSATION) and bool(self._tips.get(file.tip))


class Shelf:
    def __init__(
        self, backend: Backend, index: Index, fleet: Callable[[], list[Backend]], outgrown: Outgrown
    ) -> None:
        self._outgrown = outgrown
        self.backend = backend
        self.index = index
        self._fleet = fleet
        self._slot_budget = backend.slot_file_budget // backend.profile.slots
        self._reading: dict[str, Lever] = {}
        self._bytes_per_token = 0
        self.seconds_per_token = 0.0

    def writers(self) -> dict[str, Backend]:
        """Servers with the very same model count as sharing our folder until a restore fails."""

        def kinship(backend: Backend) -> tuple[str | None, ...]:
            return backend.profile.identity, backend.abilities.adapters, backend.team

        return {
            peer.owner: peer
            for peer in self._fleet()
            if kinship(peer) == kinship(self.backend)
            if self._reading.setdefault(peer.owner, Lever(trust=0.5)).pays
        }

    def has_room_for(self, tokens: int) -> bool:
        return 2 * tokens * self._bytes_per_token <= self._slot_budget

    async def save(
        self, slot: int, ring: Ring, kind: str, blocks: Chain, tokens: int
    ) -> Holder | None:
        """None if the disk is full, the model cannot be saved, or the slot had been cleared."""
        number = ring.next_number()
        name = f"{slot}-{number}"
        for stale in (CONVERSATION, PREAMBLE):  # from before the ring was last lost
            self._record(f"{stale}:{name}", [])
        try:
            saved = await slot_action(self.backend, slot, "save", file_name(self.backend, name))
        except RequestError:
            return None
        if not (saved["n_saved"] and saved["n_written"]):  # older builds fail with 0 bytes
            return None
        file = SlotFile(number, f"{kind}:{name}", saved["n_written"], self._outgrown.saved(blocks))
        tokens = max(saved["n_saved"], tokens)
        self._bytes_per_token = file.size // tokens
        pace = saved["timings"]["save_ms"] / 1000 / tokens
        self.seconds_per_token = smoothed(self.seconds_per_token, pace, over=4)
        self._record(file.place, blocks)
        for retired in ring.add(file, self._slot_budget, self._outgrown.has):
            self._record(retired.place, [])
        return Holder(self.backend.owner, file.place)

    async def restore(self, slot: int, file: Holder) -> bool:
        if not (writer := self.writers().get(file.owner)):
            return False
        name, is_restored = file_name(writer, file.place.partition(":")[2]), False
        with suppress(RequestError):
            restored = await slot_action(self.backend, slot, "restore", name)
            is_restored = restored["n_restored"] > 0
        if writer is not self.backend:
            self._reading[writer.owner].judge(has_paid=is_restored)
        elif not is_restored:
            self._record(file.place, [])
        return is_restored

    async def empty_surplus(self, slot: int, ring: Ring) -> bool:
        """Overwrite the files that are over budget with an empty slot. Says whether it had to."""
        surplus = ring.take_surplus(self._slot_budget)
        with suppress(RequestError):
            if surplus:
                await slot_action(self.backend, slot, "erase")
            for file in surplus:
                name = file_name(self.backend, f"{slot}-{file.number}")
                await slot_action(self.backend, slot, "save", name)
        return bool(surplus)

    def _record(self, place: str, blocks: Chain) -> None:
        self.index.hold(Holder(self.backend.owner, place), blocks)
