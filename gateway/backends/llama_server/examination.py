"""Gets to know a process, once for all the replicas and for all of the gateway's restarts."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from engine.protocol.errors import RequestError
from gateway.backends.driver import PlaceAgainError
from gateway.backends.llama_server.api import SlotView
from gateway.backends.llama_server.process import Process
from gateway.backends.llama_server.server import Server
from gateway.backends.llama_server.slots import SlotLease, Slots
from gateway.backends.llama_server.trials import Trials, keeps_embedded_texts

WAIT_FOR_QUIET_SECONDS = 3.0
LOOK_AGAIN_SECONDS = 0.05
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5.0, 600.0


class Examination:
    def __init__(self, server: Server, slots: Slots) -> None:
        self._server = server
        self._slots = slots
        self._api, self._ledger, self._watch = server.api, server.ledger, server.watch
        self._has_run = False
        self._shows_slots = True
        self._next_try, self._pause = 0.0, FIRST_PAUSE_SECONDS

    @property
    def is_due(self) -> bool:
        return self._is_unfinished and time.monotonic() > self._next_try

    @property
    def _is_unfinished(self) -> bool:
        """Whether something that matters now could not be tried, since the server was busy."""
        server, process = self._server, self._watch.process
        is_untried = self._lacks_embedding_trial or (
            process.ram_search is None and server.tenants.is_mixed
        )
        if server.may_use_files:
            is_untried |= process.keeps_slots is None or (
                process.keeps_slots and (process.canary is None or self._lacks_ram_search)
            )
        return is_untried and self._shows_slots

    def doubt(self, canary: str) -> None:
        """The model's file has changed. If that was done in place, so has the running model."""
        process = self._watch.process
        if process.canary == canary:
            process.canary, process.earlier_canary = None, canary
            process.is_in_doubt = True
            self._publish()
            self._watch.is_outdated = True

    async def run(self) -> str | None:
        """Returns the canary that the server had before, if it has just proved to have another."""
        async with self._alone():
            is_new = await self._identify()
            was_measured = self._watch.process.canary is not None
            try:
                # Without Redis, a slot's lease would be worth nothing.
                if (is_new or self._is_unfinished) and self._ledger.presence.is_current:
                    with suppress(RequestError):
                        await self._try_out()
            finally:
                self._publish()
                if self._is_unfinished:
                    self._next_try = time.monotonic() + self._pause
                    self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        process = self._watch.process
        if was_measured or process.canary in (None, process.earlier_canary):
            return None
        return process.earlier_canary

    @property
    def _lacks_ram_search(self) -> bool:
        return self._watch.process.ram_search is None and self._server.tenants.may_mix

    @property
    def _lacks_embedding_trial(self) -> bool:
        server = self._server
        is_unknown = server.process.keeps_embedded_texts is None
        return is_unknown and server.api.embeds and server.tenants.may_mix

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        name = f"{self._server.name}|examination"
        while not await self._ledger.lease(name):  # noqa: ASYNC110
            await asyncio.sleep(LOOK_AGAIN_SECONDS)
        try:
            yield
        finally:
            self._ledger.release(name)

    async def _identify(self) -> bool:
        """Says whether the process is one that nobody has met before."""
        backend, own = self._api.backend, self._watch.process
        adapters, slots = await self._api.adapters(), await self._api.slots()
        recorded = await self._server.recorded_process()
        self._shows_slots = bool(slots)
        if recorded and recorded.id == own.id:
            recorded.tasks = own.tasks
        # Without a boot id, a restart that nobody watched leaves no trace.
        known = [recorded, own] if backend.profile.boot or self._has_run else []
        process = next(
            (
                one
                for one in known
                if one and (one.owner, one.adapters) == (backend.owner, adapters)
                if one.goes_on_in(slots)
            ),
            None,
        )
        self._watch.process = process or Process(owner=backend.owner, adapters=adapters)
        self._watch.process.see(slots)
        if recorded and not process:
            self._watch.process.earlier_canary = recorded.canary or recorded.earlier_canary
        if not (process or self._server.is_visited):
            await self._server.tenants.begin(recorded, is_unused=_is_unused(slots))
        if process and process.is_in_doubt:  # its slots and its RAM cache may be of the old weights
            process.id, process.is_in_doubt = Process().id, False
            await self._server.tenants.disown()
        await self._server.tenants.enrol()
        self._has_run, self._watch.is_outdated = True, False
        return process is None

    async def _try_out(self) -> None:
        process = self._watch.process
        if not self._shows_slots:
            return
        deadline = time.monotonic() + WAIT_FOR_QUIET_SECONDS
        while not await self._is_quiet():
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(LOOK_AGAIN_SECONDS)
        async with AsyncExitStack() as stack:
            leases: dict[int, SlotLease] = {}
            for number in range(self._api.backend.profile.slots):
                with suppress(PlaceAgainError):
                    leases[number] = await stack.enter_async_context(self._slots.lease(number))
            if self._lacks_embedding_trial:
                is_unused = _is_unused(await self._api.slots())
                process.keeps_embedded_texts = await keeps_embedded_texts(
                    self._api, is_unused=is_unused
                )
            slots = await self._api.slots()
            idle = [slot for slot in slots if slot.number in leases and not slot.is_busy]
            sizes = {s.number: await self._api.tokens_in(s) if s.has_served else 0 for s in idle}
            if process.keeps_slots is None:
                process.keeps_slots = await self._keeps_slots(sizes, leases, _is_unused(slots))
            if idle and len(idle) == len(slots) and not self._is_serving:
                number = min(sizes, key=lambda number: (sizes[number] != 0, -number))
                await self._try_quietly(leases[number], is_spare=sizes[number] == 0)
            self._watch.process.see(await self._api.slots())

    async def _is_quiet(self) -> bool:
        """Requests to the process before this one may still hold leases on its slots."""
        is_leased = any(self._ledger.held[self._slots.lease_name(n)] for n in self._slots.numbers)
        if self._is_serving or is_leased:
            return False
        return not any(slot.is_busy for slot in await self._api.slots())

    @property
    def _is_serving(self) -> bool:
        return self._api.backend.load.active > 0

    async def _keeps_slots(
        self, sizes: dict[int, int | None], leases: dict[int, SlotLease], is_unused: bool
    ) -> bool | None:
        if self._api.backend.profile.slots == 1:
            return True
        if len(sizes) < 2:
            return None
        witness, *_, other = sorted(sizes, key=lambda number: sizes[number] == 0)
        is_spare = sizes[other] == 0
        if not is_spare and (self._server.is_visited or not self._api.has_slot_actions):
            return len(sizes) == self._api.backend.profile.slots or None  # all are full at once
        planted = Trials(self._api, witness, is_unused=is_unused) if sizes[witness] == 0 else None
        if planted:
            leases[witness].note = None
            await planted.occupy()
        async with self._borrowing(leases[other], is_spare=is_spare):
            await Trials(self._api, other, is_unused=is_unused).occupy()
        after = (await self._api.slots())[witness]
        if planted and after.tokens is None:
            return await planted.is_still_occupied()
        size = None if after.is_busy else await self._api.tokens_in(after)
        return None if size is None else size > 0

    async def _try_quietly(self, lease: SlotLease, *, is_spare: bool) -> None:
        """Other requests would share the trials' batches and their RAM cache, and so spoil them."""
        server, process = self._server, self._watch.process
        wants_canary = server.may_use_files and process.keeps_slots and process.canary is None
        may_borrow = self._api.has_slot_actions or server.tenants.is_mixed
        if not (wants_canary or self._lacks_ram_search):
            return
        if not is_spare and (server.is_visited or not may_borrow):
            return
        before, found = await self._api.slots(), process.model_copy()
        trials = Trials(self._api, lease.slot, is_unused=_is_unused(before))
        async with self._borrowing(lease, is_spare=is_spare):
            if self._lacks_ram_search:
                found.ram_search = await trials.ram_search()
                found.keeps_adapters_apart = bool(
                    process.adapters and await trials.keeps_adapters_apart()
                )
            if wants_canary:
                found.canary = await trials.canary()
            after = await self._api.slots()
        others = ((b, a) for b, a in zip(before, after, strict=True) if a.number != lease.slot)
        if not any(b.is_busy or a.task != b.task for b, a in others):
            await self._watch.confirm_boot()
            self._watch.process = found

    @asynccontextmanager
    async def _borrowing(self, lease: SlotLease, *, is_spare: bool) -> AsyncIterator[None]:
        """Whatever the slot holds is put back afterwards, where the server can do that."""
        note, lease.note, file = lease.note, None, self._api.probe_file
        is_kept = not is_spare and self._api.has_slot_actions
        if is_kept:
            await self._api.act(lease.slot, "save", file)
        yield
        if is_kept and not self._watch.process.adapters:  # a file does not say which it had
            await self._watch.confirm_boot()
            await self._api.act(lease.slot, "restore", file)
            lease.note = note
        elif self._api.has_slot_actions:
            await self._api.act(lease.slot, "erase")

    def _publish(self) -> None:
        if self._ledger.presence.is_current and not self._server.is_visited:
            self._server.record_process()


def _is_unused(slots: list[SlotView]) -> bool:
    return bool(slots) and not any(slot.has_served for slot in slots)
