"""The work in one slot while it is leased: saving what is there, and bringing in what is wanted."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from engine.cache.blocks import BLOCK_TOKENS, Chain, pack, unpack
from engine.tokens import NO_TOKENS, Tokens
from gateway.backends.placement import Placement
from gateway.backends.probes import slot_action
from gateway.routing.keepers.base import SlotTakenError
from gateway.routing.keepers.lever import Lever
from gateway.routing.keepers.pinned import Tenancy
from gateway.routing.keepers.preambles import WORTH_PRIMING_BLOCKS, preamble_of
from gateway.routing.keepers.ring import Ring
from gateway.routing.keepers.shelf import CONVERSATION, PREAMBLE, Shelf
from gateway.state.index import Holder, leading
from gateway.usage import Usage

WORTH_SAVING_TOKENS = 32


class Note(BaseModel):
    """What a slot's last user leaves for its next, who may be at another replica."""

    blocks: str = ""
    tokens: int = 0
    adapters: str | None = None
    """The `lora` field that the contents were computed with. None if nobody knows."""
    ring: Ring = Ring()


@dataclass
class Levers:
    pinning: Lever = field(default_factory=lambda: Lever(trust=0.75))
    rewinding: Lever = field(default_factory=lambda: Lever(trust=0.5))
    """Window and hybrid models can only go on from the very end of what a slot holds."""


class Expectation(NamedTuple):
    tokens: int
    lever: Lever
    """The one that is to blame if they are not reused."""
    file: Holder | None = None


class LeasedSlot:
    def __init__(self, holder: Holder, tenancy: Tenancy, shelf: Shelf, levers: Levers) -> None:
        self._holder = holder
        self._tenancy = tenancy
        self._number = tenancy.slot
        self._shelf = shelf
        self._levers = levers
        self._note = Note()
        with suppress(ValidationError):  # empty, or left by a GuardKeeper
            self._note = Note.model_validate_json(tenancy.note)
        if not shelf.backend.abilities.adapters:
            self._note.adapters = ""
        elif not tenancy.is_certain:
            self._note.adapters = None

    @contextmanager
    def leaving_a_note(self) -> Iterator["LeasedSlot"]:
        try:
            yield self
        finally:
            self._tenancy.note = self._note.model_dump_json()

    async def vacate(self, placement: Placement) -> Holder | None:
        """Put the conversation in a file, for a request that runs on another server."""
        self._check_plan(placement)
        if not self._shelf.has_room_for(self._note.tokens):
            return None
        if file := await self._save_conversation():
            self._hold([])
            await self._shelf.empty_surplus(self._number, self._note.ring)
        return file

    async def prepare(self, placement: Placement) -> Expectation:
        self._check_plan(placement)
        fingerprint, note, source = placement.fingerprint, self._note, placement.source
        held = unpack(note.blocks)
        is_planned_here = source == self._holder
        # The index stands in for a lost note. The server compares real tokens anyway.
        in_slot = placement.matched if is_planned_here else leading(fingerprint.blocks, {*held})
        is_same_model = note.adapters == self._adapters_of(placement)
        is_next_turn = fingerprint.is_own(in_slot) and in_slot >= max(len(held), placement.matched)
        if is_next_turn and is_same_model:
            expected = min(note.tokens, fingerprint.tokens_in(in_slot))
            return Expectation(expected, self._levers.pinning)

        saved = await self._save_conversation() if in_slot < len(held) else None
        self._hold([])
        if not is_same_model:  # older builds would reuse another adapter's tokens
            await slot_action(self._shelf.backend, self._number, "erase")
            note.adapters, in_slot = self._adapters_of(placement), 0
        file = None if is_planned_here else source
        if saved and await self._shelf.empty_surplus(self._number, note.ring):
            in_slot = 0  # emptying erases the slot
            file = saved if is_planned_here else source
        if placement.handed_over and not (file := await asyncio.shield(placement.handed_over)):
            raise SlotTakenError
        return await self._fill(placement, file, in_slot if self._levers.rewinding.pays else 0)

    @contextmanager
    def running(self, placement: Placement, expected: Expectation) -> Iterator[None]:
        self._hold(placement.fingerprint.blocks)
        self._note.tokens = placement.fingerprint.tokens
        yield
        usage = placement.usage
        self._note.tokens = usage.prompt + usage.generated
        if usage.is_reported and placement.ticket.may_reuse and expected.tokens >= BLOCK_TOKENS:
            has_paid = usage.cached + usage.primed >= min(expected.tokens, usage.prompt) / 2
            expected.lever.judge(has_paid=has_paid)
            if expected.file and not has_paid and expected.lever is self._levers.pinning:
                self._shelf.index.hold(expected.file, [])

    def _check_plan(self, placement: Placement) -> None:
        """Another replica may have used the slot since the request was looked up."""
        held = unpack(self._note.blocks) if placement.source == self._holder else []
        if held and leading(placement.fingerprint.blocks, {*held}) < placement.matched:
            self._hold(held)
            raise SlotTakenError

    def _adapters_of(self, placement: Placement) -> str:
        has_adapters = self._shelf.backend.abilities.adapters
        return str(placement.ticket.call.body.get("lora") or "") if has_adapters else ""

    async def _fill(self, placement: Placement, file: Holder | None, in_slot: int) -> Expectation:
        """Restore the file if it has more than the slot, and prime what a preamble still lacks."""
        fingerprint, in_file = placement.fingerprint, placement.matched if file else 0
        preamble = NO_TOKENS if fingerprint.is_own(in_file) else await preamble_of(placement)
        wanted = len(preamble) // BLOCK_TOKENS
        # A file with the preamble alone is the only sure thing until rewinding has proved itself.
        is_exact = bool(file and file.place.startswith(PREAMBLE) and in_file == wanted)
        restored = None
        if file and (in_file > in_slot or (is_exact and in_file == in_slot)):
            restored = await self._restore(placement, file)
            in_slot = in_file if restored else 0
        if wanted >= in_slot + WORTH_PRIMING_BLOCKS:
            await self._prime(placement, preamble)
            return Expectation(len(preamble), self._levers.pinning)
        is_whole = restored and (is_exact or fingerprint.is_own(in_slot))
        lever = self._levers.pinning if is_whole else self._levers.rewinding
        return Expectation(fingerprint.tokens_in(in_slot), lever, restored)

    async def _restore(self, placement: Placement, file: Holder) -> Holder | None:
        if await self._shelf.restore(self._number, file):
            return file
        if file.owner != self._holder.owner and placement.fingerprint.is_own(placement.matched):
            placement.ticket.failed_at.add(placement.backend.name)  # its writer may still read it
            raise SlotTakenError
        return None

    async def _prime(self, placement: Placement, preamble: Tokens) -> None:
        backend, priming = placement.backend, Usage()
        body = {"prompt": preamble.tolist(), "n_predict": 0, "cache_prompt": True}
        priming.read(await backend.post("/completion", body | {"id_slot": self._number}))
        placement.usage.primed = priming.computed
        backend.load.time_prefill(priming.computed, priming.prompt_seconds)
        blocks = placement.fingerprint.blocks[: len(preamble) // BLOCK_TOKENS]
        await self._save(PREAMBLE, blocks, len(preamble))

    async def _save_conversation(self) -> Holder | None:
        """A file does not say which adapters it was computed with, so only plain ones are saved."""
        note = self._note
        if note.blocks and note.adapters == "" and note.tokens >= WORTH_SAVING_TOKENS:
            return await self._save(CONVERSATION, unpack(note.blocks), note.tokens)
        return None

    async def _save(self, kind: str, blocks: Chain, tokens: int) -> Holder | None:
        if not self._shelf.has_room_for(tokens):
            self._levers.pinning.give_up()  # the server's RAM cache may do better than losing it
            return None
        file = await self._shelf.save(self._number, self._note.ring, kind, blocks, tokens)
        if not file:
            self._levers.pinning.judge(has_paid=False)
        return file

    def _hold(self, blocks: Chain) -> None:
        self._note.blocks = pack(blocks)
        self._shelf.index.hold(self._holder, blocks)
