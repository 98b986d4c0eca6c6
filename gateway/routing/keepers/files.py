"""Gives a llama-server what our engine has, by way of its slot files.

A conversation is saved before its slot is reused, and restored when it returns. A long system
prompt is computed once, saved, and restored into any slot of any server that shares the folder.
An idle conversation moves to a less busy server in the same way.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

from engine.cache.blocks import BLOCK_TOKENS, Chain, pack, unpack
from engine.tokens import NO_TOKENS, Tokens
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.routing.fingerprints import Fingerprint
from gateway.routing.index import Holder, Matches, Sighting, leading
from gateway.routing.keepers.base import SlotTakenError
from gateway.routing.keepers.lever import Lever
from gateway.routing.keepers.note import Note, note_of
from gateway.routing.keepers.pinned import PinnedKeeper, Slots, Tenancy
from gateway.routing.keepers.preambles import WORTH_PRIMING_BLOCKS, preamble_of
from gateway.routing.keepers.shelf import CONVERSATION, PREAMBLE, Shelf
from gateway.routing.load import ASSUMED_SPEED
from gateway.routing.ticket import Placement
from gateway.usage import Usage

WORTH_SAVING_TOKENS = 32
OTHERS_SAVE_SECONDS = 1.0  # after which another replica's slot is running, not being saved


class FileKeeper(PinnedKeeper):
    def __init__(
        self,
        backend: Backend,
        slots: Slots,
        shelf: Shelf,
        keeper_of: Callable[[Backend], "FileKeeper"],
    ) -> None:
        super().__init__(backend, slots)
        self._keeper_of = keeper_of
        self.pinning = Lever(trust=0.75)
        # Window and hybrid models can only go on from the very end of what a slot holds.
        self.rewinding = Lever(trust=0.5)
        self._shelf = shelf

    def owners(self) -> list[str]:
        return list(self._shelf.writers())

    def usable(
        self, matches: Matches, fingerprint: Fingerprint, leased: Collection[str]
    ) -> Matches:
        files = {h: n for h, n in matches.items() if h.place.startswith((CONVERSATION, PREAMBLE))}
        found = super().usable(matches, fingerprint, leased)
        if self.rewinding.pays:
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
        for slot, one in self.slots.reserved.items():
            is_saving = offer.matches.get(self.holder(slot), 0) > blocks
            is_priming = flights.get(one, 0) >= blocks + WORTH_PRIMING_BLOCKS
            if one.is_preparing and (is_saving or is_priming):
                return True
        return self._is_saved_elsewhere(offer, leased, blocks)

    def hand_over_seconds(self, tokens: int) -> float | None:
        return tokens * self._shelf.seconds_per_token if self._shelf.has_room_for(tokens) else None

    def reserve(self, placement: Placement, leased: Collection[str]) -> None:
        super().reserve(placement, leased)
        if placement.lender and placement.source and (slot := placement.source.slot) is not None:
            placement.handed_over = self._keeper_of(placement.lender).hand_over(placement, slot)

    def hand_over(self, placement: Placement, slot: int) -> asyncio.Task[Holder | None]:
        """Empty an idle slot into a file. This runs to its end even if the request goes away."""

        async def save() -> Holder | None:
            try:
                async with self.lease(slot) as tenancy:
                    with note_of(tenancy) as note:
                        return await self._vacate(placement, slot, note)
            except SlotTakenError:
                return None
            except BackendError:
                self.record(self.holder(slot), [])
                return None
            finally:
                del self.slots.reserved[slot]

        self.slots.reserved[slot] = placement
        return asyncio.create_task(save())

    @asynccontextmanager
    async def use(self, placement: Placement, tenancy: Tenancy) -> AsyncIterator[None]:
        with note_of(tenancy) as note:
            source, expected, lever = await self._prepare(placement, tenancy.slot, note)
            blocks = [] if placement.ticket.call.body.get("lora") else placement.fingerprint.blocks
            note.blocks, note.tokens = pack(blocks), placement.fingerprint.tokens
            self.record(self.holder(tenancy.slot), blocks)
            yield
            usage = placement.usage
            note.tokens = usage.prompt + usage.generated
            may_reuse = placement.ticket.call.body.get("cache_prompt") is not False
            if usage.is_reported and may_reuse and expected >= BLOCK_TOKENS:
                has_paid = usage.cached + usage.primed >= min(expected, usage.prompt) / 2
                lever.judge(has_paid=has_paid)
                if source and not has_paid and lever is self.pinning:
                    self.record(source, [])

    def _is_saved_elsewhere(self, offer: Placement, leased: Collection[str], blocks: int) -> bool:
        """Another replica may be saving a longer match, or has done so since the look-up.

        It may as well be running a request in that slot, so the wait is limited.
        """
        ticket, fingerprint, longest = offer.ticket, offer.fingerprint, 0
        sighting = ticket.sightings.get(self.backend.profile.identity) or Sighting()
        for slot, name in enumerate(self.leases()):
            seen, known = (m.get(self.holder(slot), 0) for m in (sighting.matches, offer.matches))
            if name in leased or seen > known:
                longest = max(longest, seen, known)
        if longest <= blocks:
            return False
        patience = OTHERS_SAVE_SECONDS
        if fingerprint.is_own(longest):
            at_stake = fingerprint.tokens_in(longest) - fingerprint.tokens_in(blocks)
            patience += at_stake / (self.backend.load.measured_speed or ASSUMED_SPEED)
        ticket.hoping_since = ticket.hoping_since or offer.started
        return offer.started - ticket.hoping_since < patience

    def _held(self, placement: Placement, slot: int, note: Note) -> Chain:
        """What a slot holds. If the plan counts on it, the index stands in for a lost note."""
        held = unpack(note.blocks)
        if placement.source != self.holder(slot):
            return held
        planned = placement.fingerprint.blocks[: placement.matched]
        if held and planned[-1] not in held:  # another replica has used it since the look-up
            self.record(placement.source, held)
            raise SlotTakenError
        return held or planned

    async def _vacate(self, placement: Placement, slot: int, note: Note) -> Holder | None:
        held, tokens = self._held(placement, slot, note), max(note.tokens, placement.predicted)
        if file := await self._save(slot, note, CONVERSATION, held, tokens):
            note.blocks = ""
            self.record(self.holder(slot), [])
        else:
            placement.ticket.failed_at.add(placement.backend.name)
        return file

    async def _prepare(
        self, placement: Placement, slot: int, note: Note
    ) -> tuple[Holder | None, int, Lever]:
        """Returns the file that was restored, the tokens now expected, and the lever at stake."""
        fingerprint, held = placement.fingerprint, self._held(placement, slot, note)
        in_slot = leading(fingerprint.blocks, {*held})
        in_file = 0 if placement.source == self.holder(slot) else placement.matched
        if held and in_file <= in_slot == len(held) and fingerprint.is_own(in_slot):
            return None, min(note.tokens, fingerprint.tokens_in(in_slot)), self.pinning
        if in_slot < len(held) and note.tokens >= WORTH_SAVING_TOKENS:
            await self._save(slot, note, CONVERSATION, held, note.tokens)
        is_needed = placement.source == self.holder(slot)
        is_emptied = not is_needed and await self._shelf.empty_surplus(slot, note.ring)
        if is_emptied or not self.rewinding.pays:
            in_slot = 0
        note.blocks = ""
        self.record(self.holder(slot), [])

        source = placement.source
        if placement.handed_over and not (source := await asyncio.shield(placement.handed_over)):
            raise SlotTakenError
        preamble = NO_TOKENS if fingerprint.is_own(in_file) else await preamble_of(placement)
        wanted = len(preamble) // BLOCK_TOKENS
        restored = None
        # A file with the preamble alone is the only sure thing until rewinding has proved itself.
        is_exact = bool(source and source.place.startswith(PREAMBLE) and in_file == wanted)
        if source and (in_file > in_slot or (is_exact and in_file == in_slot)):
            restored = source if await self._shelf.restore(slot, source) else None
            in_slot = in_file if restored else 0
            if not restored and fingerprint.is_own(in_file) and source.owner != self.backend.owner:
                placement.ticket.failed_at.add(self.backend.name)  # its writer may still read it
                raise SlotTakenError
        if wanted >= in_slot + WORTH_PRIMING_BLOCKS:
            await self._prime(placement, slot, note, preamble)
            return None, len(preamble), self.pinning
        is_whole = restored is not None and (is_exact or fingerprint.is_own(in_slot))
        return (
            restored,
            fingerprint.tokens_in(in_slot),
            self.pinning if is_whole else self.rewinding,
        )

    async def _prime(self, placement: Placement, slot: int, note: Note, preamble: Tokens) -> None:
        body = {"prompt": preamble.tolist(), "n_predict": 0, "id_slot": slot, "cache_prompt": True}
        priming = Usage()
        priming.read(await self.backend.post("/completion", body))
        placement.usage.primed = priming.computed
        self.backend.load.time_prefill(priming.computed, priming.prompt_seconds)
        blocks = placement.fingerprint.blocks[: len(preamble) // BLOCK_TOKENS]
        await self._save(slot, note, PREAMBLE, blocks, len(preamble))

    async def _save(
        self, slot: int, note: Note, kind: str, blocks: Chain, tokens: int
    ) -> Holder | None:
        if not self._shelf.has_room_for(tokens):
            self.pinning.give_up()  # the server's own RAM cache may do better than losing it
            return None
        if not (file := await self._shelf.save(slot, note.ring, kind, blocks, tokens)):
            self.pinning.judge(has_paid=False)
        return file
