"""One request's work in a leased slot: saving what is there, and bringing in what is wanted."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from engine.protocol.blocks import BLOCK_TOKENS, pack
from engine.protocol.tokens import NO_TOKENS, Tokens
from gateway.backends.attempt import Attempt
from gateway.backends.driver import PlaceAgainError
from gateway.backends.llama_server.contents import Contents
from gateway.backends.llama_server.guard import Guard, exact_tokens, several_completions
from gateway.backends.llama_server.payoff import Payoff
from gateway.backends.llama_server.preambles import WORTH_PRIMING_BLOCKS, preamble_of
from gateway.backends.llama_server.server import Server
from gateway.backends.llama_server.slot_files import CONVERSATION, PREAMBLE, SlotFiles
from gateway.backends.llama_server.slots import SlotLease
from gateway.backends.load import ASSUMED_SPEED
from gateway.state.index import Holder, Kind, leading

UNNOTICED_SECONDS = 0.05


class Expectation(NamedTuple):
    tokens: int
    payoff: Payoff
    """The one that is to blame if they are not reused."""
    file: Holder | None = None


class LeasedSlot:
    def __init__(
        self, server: Server, files: SlotFiles, lease: SlotLease, attempt: Attempt
    ) -> None:
        self._server = server
        self._files = files
        self._lease = lease
        self._attempt = attempt
        self._guard = Guard(server, lease, attempt)
        self._prompt = NO_TOKENS
        """Only where the guard needs it, now or once a second tenant has come."""

    async def vacate(self) -> Holder | None:
        """Put the conversation in a file, for a request that runs on another server."""
        await self._guard.check_note()
        self._check_plan()
        note = self._lease.note
        if not (note and self._files.has_room_for(note.tokens)):
            return None
        if file := await self._save_conversation():
            self._leave()
            await self._files.empty_surplus(self._lease)
        return file

    async def prepare(self) -> Expectation:
        server, attempt, guard = self._server, self._attempt, self._guard
        if guard.may_need_tokens:
            self._prompt = await exact_tokens(attempt)
        await guard.check_note()
        self._check_plan()
        if server.is_guarded and not guard.allows_reuse(self._prompt):
            await self._save_conversation()
            self._leave()
            await self._files.empty_surplus(self._lease)
            await guard.start_afresh(self._prompt)
            return Expectation(0, server.restoring)
        expected = await self._bring_in()
        if server.tenants.may_mix and not server.is_guarded:
            await server.tenants.enrol()  # another replica may have brought a second by now
        kept = await guard.isolate(self._prompt)
        return expected if kept is None else expected._replace(tokens=min(expected.tokens, kept))

    @contextmanager
    def running(self, expected: Expectation) -> Iterator[None]:
        attempt, lease, guard = self._attempt, self._lease, self._guard
        call, usage, before = attempt.ticket.call, attempt.outcome.usage, lease.note
        lease.note = note = guard.contents(
            blocks=pack(attempt.fingerprint.blocks),
            tokens=attempt.fingerprint.tokens,
            is_counted=False,
            unsaved_tokens=attempt.fingerprint.tokens,
            proof=guard.proof_of(self._prompt[: guard.proven(self._prompt)]),
            has_adapters=bool(self._server.process.adapters and call.adapters),
            has_media=call.has_media,
        )
        self._server.index.set_blocks(lease.holder, attempt.fingerprint.blocks)
        try:
            yield
        finally:
            if not attempt.outcome.is_prefilling:
                note.proof = guard.proof_of(self._prompt)
            if guard.is_among_strays:
                lease.note = None
        if not usage.is_reported or several_completions(call):
            return
        note.tokens = usage.prompt + max(0, usage.generated - 1)
        note.is_counted = not usage.has_run_on
        note.unsaved_tokens = usage.computed + usage.generated
        note.unsaved_tokens += before.unsaved_tokens if before else 0
        note.proof = guard.proof_of(self._prompt) if len(self._prompt) == usage.prompt else None
        if note.tokens >= attempt.backend.profile.context:  # so its KV may have been shifted
            lease.note = None
        self._judge(expected)

    async def save_early(self) -> None:
        """For a server that may go at any moment: save once that is cheaper than the loss."""
        note, speed = self._lease.note, self._server.backend.load.measured_speed or ASSUMED_SPEED
        at_stake = max(UNNOTICED_SECONDS, note.unsaved_tokens / speed if note else 0)
        if note and note.tokens * self._files.seconds_per_token <= at_stake:
            await self._save_conversation()

    async def _bring_in(self) -> Expectation:
        server, attempt, note = self._server, self._attempt, self._lease.note
        fingerprint, source = attempt.fingerprint, attempt.candidate.source
        held, is_planned_here = note.chain if note else [], source == self._lease.holder
        # The index stands in for a lost note. The server compares real tokens anyway.
        in_slot = (
            attempt.candidate.matched if is_planned_here else leading(fingerprint.blocks, {*held})
        )
        if server.is_guarded and not self._guard.is_ours:
            in_slot = 0
        if fingerprint.is_own(in_slot) and in_slot >= max(len(held), attempt.candidate.matched):
            tokens = min(note.tokens if note else 0, fingerprint.tokens_in(in_slot))
            return Expectation(tokens, server.restoring)

        saved = await self._save_conversation() if in_slot < len(held) else None
        self._leave()
        file = None if is_planned_here else source
        if saved and await self._files.empty_surplus(self._lease):
            in_slot = 0  # emptying erases the slot
            file = saved if is_planned_here else source
        if attempt.reservation.handed_over:
            if not (file := await asyncio.shield(attempt.reservation.handed_over)):
                raise PlaceAgainError
            await server.watch.confirm_slots()
        return await self._fill(file, in_slot if server.rewinding.pays else 0)

    async def _fill(self, file: Holder | None, in_slot: int) -> Expectation:
        """Restore the file if it has more than the slot, and prime what a preamble still lacks."""
        server, attempt = self._server, self._attempt
        fingerprint, in_file = attempt.fingerprint, attempt.candidate.matched if file else 0
        is_new = server.uses_files and not fingerprint.is_own(in_file)
        preamble = await preamble_of(attempt) if is_new else NO_TOKENS
        wanted = len(preamble) // BLOCK_TOKENS
        # A file with the preamble alone is the only sure thing until rewinding has proved itself.
        is_exact = bool(file and file.kind == PREAMBLE and in_file == wanted)
        restored = None
        if file and (in_file > in_slot or (is_exact and in_file == in_slot)):
            restored = await self._restore(file)
            in_slot = in_file if restored else 0
        if wanted >= in_slot + WORTH_PRIMING_BLOCKS:
            await self._prime(preamble)
            return Expectation(len(preamble), server.restoring)
        is_whole = restored and (is_exact or fingerprint.is_own(in_slot))
        payoff = server.restoring if is_whole else server.rewinding
        return Expectation(fingerprint.tokens_in(in_slot), payoff, restored)

    async def _restore(self, file: Holder) -> Holder | None:
        attempt, lease = self._attempt, self._lease
        await self._guard.choose_adapters()
        self._guard.check_lease()
        lease.note = None
        lease.note = await self._files.restore(lease.slot, file, self._guard.tenant)
        if lease.note:
            return file
        is_foreign = not self._files.is_ours(file)
        if is_foreign and attempt.fingerprint.is_own(attempt.candidate.matched):
            attempt.reservation.is_misplaced = True
            raise PlaceAgainError
        return None

    async def _prime(self, preamble: Tokens) -> None:
        await self._guard.isolate(preamble)
        note = await self._guard.compute(preamble)
        note.blocks = pack(self._attempt.fingerprint.blocks[: len(preamble) // BLOCK_TOKENS])
        await self._save(PREAMBLE, note)
        note.blocks = ""

    async def _save_conversation(self) -> Holder | None:
        note = self._lease.note
        if not (note and note.blocks and self._server.uses_files) or note.has_adapters:
            return None
        if not note.unsaved_tokens:
            return self._files.latest(self._lease)
        return await self._save(CONVERSATION, note) if note.is_worth_saving else None

    async def _save(self, kind: Kind, note: Contents) -> Holder | None:
        server = self._server
        if not self._files.has_room_for(note.tokens):
            if not server.is_guarded:
                server.restoring.give_up()  # the server's RAM cache may do better than losing it
            return None
        self._guard.check_lease()
        if not (file := await self._files.save(self._lease, kind, note)):
            server.restoring.judge(has_paid=False)
        return file

    def _check_plan(self) -> None:
        """Another replica may have used the slot since the request was looked up."""
        attempt, lease = self._attempt, self._lease
        if attempt.candidate.source != lease.holder:
            return
        held = lease.note.chain if lease.note else []
        is_believed = lease.note is None and not self._server.is_guarded
        if (
            not is_believed
            and leading(attempt.fingerprint.blocks, {*held}) < attempt.candidate.matched
        ):
            self._server.index.set_blocks(lease.holder, held)
            raise PlaceAgainError

    def _judge(self, expected: Expectation) -> None:
        usage, primed = self._attempt.outcome.usage, self._attempt.reservation.primed
        if self._attempt.ticket.call.may_reuse and expected.tokens >= BLOCK_TOKENS:
            has_paid = usage.cached + primed >= min(expected.tokens, usage.prompt) / 2
            expected.payoff.judge(has_paid=has_paid)
            if expected.file and not has_paid and expected.payoff is self._server.restoring:
                self._server.index.set_blocks(expected.file, [])

    def _leave(self) -> None:
        """The slot's conversation is about to go, so nobody should be sent here for it."""
        if self._lease.note:
            self._lease.note.blocks = ""
        self._server.index.set_blocks(self._lease.holder, [])
