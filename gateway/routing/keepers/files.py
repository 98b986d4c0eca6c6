"""Gives a llama-server what our engine has, by way of its slot files.

A conversation is saved before its slot is reused, and restored when it returns. A long system
prompt is computed once, saved, and restored into any slot of any server that shares the folder.
"""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress

from pydantic import BaseModel, ValidationError

from engine.cache.blocks import BLOCK_TOKENS, Chain, pack, unpack
from engine.tokens import NO_TOKENS, Tokens
from gateway.backends.backend import Backend
from gateway.routing.fingerprints import Fingerprint
from gateway.routing.index import Holder, Matches, leading
from gateway.routing.keepers.base import SlotTakenError
from gateway.routing.keepers.lever import Lever
from gateway.routing.keepers.pinned import PinnedKeeper, Slots, Tenancy
from gateway.routing.keepers.preambles import WORTH_PRIMING_BLOCKS, preamble_of
from gateway.routing.keepers.ring import Ring
from gateway.routing.keepers.shelf import CONVERSATION, PREAMBLE, Shelf
from gateway.routing.ticket import Placement
from gateway.usage import Usage

WORTH_SAVING_TOKENS = 32
OTHERS_SAVE_SECONDS = 1.0  # after which another replica's slot is running, not being saved


class Note(BaseModel):
    blocks: str = ""
    tokens: int = 0
    ring: Ring = Ring()


class FileKeeper(PinnedKeeper):
    def __init__(self, backend: Backend, slots: Slots, fleet: Callable[[], list[Backend]]) -> None:
        super().__init__(backend, slots)
        self.pinning = Lever(trust=0.75)
        # Window and hybrid models can only go on from the very end of what a slot holds.
        self.rewinding = Lever(trust=0.5)
        self._shelf = Shelf(backend, slots.index, fleet)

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
        preparing = {n: one for n, one in self.slots.reserved.items() if one.is_preparing}
        saving = set(preparing)
        if offer.started - offer.ticket.arrived < OTHERS_SAVE_SECONDS:
            saving |= {slot for slot, name in enumerate(self.leases()) if name in leased}
        return any(offer.matches.get(self.holder(slot), 0) > blocks for slot in saving) or any(
            flights.get(one, 0) >= blocks + WORTH_PRIMING_BLOCKS for one in preparing.values()
        )

    @asynccontextmanager
    async def use(self, placement: Placement, tenancy: Tenancy) -> AsyncIterator[None]:
        note = Note()
        with suppress(ValidationError):  # empty, or left by a GuardKeeper
            note = Note.model_validate_json(tenancy.note)
        try:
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
        finally:
            tenancy.note = note.model_dump_json()

    async def _prepare(
        self, placement: Placement, slot: int, note: Note
    ) -> tuple[Holder | None, int, Lever]:
        """Returns the file that was restored, the tokens now expected, and the lever at stake."""
        fingerprint, held = placement.fingerprint, unpack(note.blocks)
        in_slot = leading(fingerprint.blocks, {*held})
        if placement.source == self.holder(slot) and in_slot < placement.matches[placement.source]:
            if held:  # another replica has used the slot since the request was looked up
                self.record(placement.source, held)
                raise SlotTakenError
            in_slot = placement.matches[placement.source]
        if held and in_slot == len(held) and fingerprint.is_own(in_slot):
            return None, min(note.tokens, fingerprint.tokens_in(in_slot)), self.pinning
        if held and in_slot < len(held) and note.tokens >= WORTH_SAVING_TOKENS:
            await self._save(slot, note, CONVERSATION, held, note.tokens)
        if await self._shelf.empty_surplus(slot, note.ring) or not self.rewinding.pays:
            in_slot = 0
        note.blocks = ""
        self.record(self.holder(slot), [])

        source = placement.source
        is_file = source is not None and not source.place.startswith("slot:")
        in_file = placement.matches[source] if source and is_file else 0
        preamble = NO_TOKENS if fingerprint.is_own(in_file) else await preamble_of(placement)
        wanted = len(preamble) // BLOCK_TOKENS
        restored = None
        # A file with the preamble alone is the only sure thing until rewinding has proved itself.
        is_exact = bool(source and source.place.startswith(PREAMBLE) and in_file == wanted)
        if source and (in_file > in_slot or (is_exact and in_file == in_slot)):
            restored = source if await self._shelf.restore(slot, source) else None
            in_slot = in_file if restored else 0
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

    async def _save(self, slot: int, note: Note, kind: str, blocks: Chain, tokens: int) -> None:
        if not self._shelf.has_room_for(tokens):
            self.pinning.give_up()  # the server's own RAM cache may do better than losing it
        elif not await self._shelf.save(slot, note.ring, kind, blocks, tokens):
            self.pinning.judge(has_paid=False)
