"""Saves and restores one server's slots, and tells the index which file holds what.

A file's name has its tenant and its KV identity in it, and a reader makes up the name from its own.
So however stale the index is, nobody can be given another tenant's tokens or another model's KV.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from cachetools import LRUCache

from engine.protocol.blocks import Chain
from engine.protocol.errors import RequestError
from gateway.backends.backend import Backend
from gateway.backends.llama_server.api import file_name
from gateway.backends.llama_server.contents import Contents
from gateway.backends.llama_server.payoff import Payoff
from gateway.backends.llama_server.rotation import Rotation, SlotFile
from gateway.backends.llama_server.server import Server
from gateway.backends.llama_server.slots import SlotLease
from gateway.backends.load import smoothed
from gateway.backends.profile import digest
from gateway.state.index import Holder, Kind

CONVERSATION: Kind = "file"
PREAMBLE: Kind = "preamble"
REMEMBERED_TIPS = 32_768
TIPS_LOOKED_BACK = 32


class Outgrown:
    """Knows the files whose conversation has since been saved at a later turn, by any server."""

    def __init__(self) -> None:
        self._is_outgrown = LRUCache[str, bool](REMEMBERED_TIPS)

    def saved(self, blocks: Chain) -> str:
        """Returns the new file's tip."""
        for block in blocks[-TIPS_LOOKED_BACK:]:
            self._is_outgrown[block.hex()] = block != blocks[-1]
        return blocks[-1].hex()

    def has(self, file: SlotFile) -> bool:
        return file.kind == CONVERSATION and bool(self._is_outgrown.get(file.tip))


class SlotFiles:
    def __init__(
        self, server: Server, backends: Callable[[], list[Backend]], outgrown: Outgrown
    ) -> None:
        self.seconds_per_token = 0.0
        self._server = server
        self._backends = backends
        self._outgrown = outgrown
        self._slot_budget = server.backend.slot_file_budget // server.backend.profile.slots
        self._sharing = defaultdict[str, Payoff](lambda: Payoff(trust=0.5))
        self._bytes_per_token = 0

    def neighbours(self) -> list[Backend]:
        """Servers of the same model count as sharing our folder until a restore fails."""
        own = self._server.backend
        return [
            other
            for other in self._backends()
            if (other.profile.model, other.team) == (own.profile.model, own.team)
            if self._sharing[other.lasting_name].pays
        ]

    def sources(self) -> dict[str, tuple[str, str]]:
        """The writer and the KV identity behind each owner in the index whose files we can use."""
        process = self._server.process
        usable = [(other.lasting_name, process.kv_identity) for other in self.neighbours()]
        return {_owner(*source): source for source in [*usable, (self._server.name, process.id)]}

    def is_ours(self, file: Holder) -> bool:
        return file.owner.startswith(_owner(self._server.name, ""))

    def has_room_for(self, tokens: int) -> bool:
        return 2 * tokens * self._bytes_per_token <= self._slot_budget

    def latest(self, lease: SlotLease) -> Holder | None:
        live = lease.rotation.live
        return self._holder(lease.slot, live[-1]) if live else None

    async def save(self, lease: SlotLease, kind: Kind, contents: Contents) -> Holder | None:
        """None if the disk is full, the model cannot be saved, or the slot had been cleared."""
        server, slot = self._server, lease.slot
        # The canary says nothing of the projector, so images stay with the process that saw them.
        identity = server.process.id if contents.has_media else server.process.kv_identity
        number = lease.rotation.next_number(identity, contents.tenant)
        file = SlotFile(number, kind, identity, contents.tenant)
        for stale in (CONVERSATION, PREAMBLE):  # from before the rotation was last lost
            self._publish(slot, file._replace(kind=stale), None)
        await server.watch.confirm_boot()
        try:
            saved = await server.api.act(slot, "save", self._name(slot, file))
        except RequestError:
            return None
        if not (saved["n_saved"] and saved["n_written"]):  # older builds fail with 0 bytes
            return None
        if contents.is_doubtful and saved["n_saved"] != contents.tokens:
            contents.proof = None
        contents.tokens, contents.is_counted = saved["n_saved"], True
        contents.unsaved_tokens, contents.is_doubtful = 0, False

        file = file._replace(size=saved["n_written"], tip=self._outgrown.saved(contents.chain))
        self._bytes_per_token = file.size // contents.tokens
        pace = saved["timings"]["save_ms"] / 1000 / contents.tokens
        self.seconds_per_token = smoothed(self.seconds_per_token, pace, over=4)
        self._publish(slot, file, contents)
        for retired in lease.rotation.add(file, self._slot_budget, self._outgrown.has):
            self._publish(slot, retired, None)
        lease.record_rotation()
        return self._holder(slot, file)

    async def restore(self, slot: int, file: Holder, tenant: str) -> Contents | None:
        server = self._server
        if not (source := self.sources().get(file.owner)):
            return None
        (writer, identity), numbers = source, file.number
        name, tokens = _file_name(writer, identity, tenant, numbers), 0
        record, _ = await asyncio.gather(
            server.ledger.read(f"{writer}|file|{numbers}"), server.watch.confirm_boot()
        )
        with suppress(RequestError):
            tokens = (await server.api.act(slot, "restore", name))["n_restored"]
        if writer != server.name:
            self._sharing[writer].judge(has_paid=tokens > 0)
        elif not tokens:
            server.index.set_blocks(file, [])
        if not tokens:
            return None
        recorded = Contents.parse(record)
        is_as_recorded = recorded and (recorded.tenant, recorded.tokens) == (tenant, tokens)
        proof = recorded.proof if recorded and is_as_recorded else None
        return Contents(process=server.process.id, tenant=tenant, tokens=tokens, proof=proof)

    async def empty_surplus(self, lease: SlotLease) -> bool:
        """Overwrite the files that are over budget with an empty slot. Says whether it had to."""
        api, rotation = self._server.api, lease.rotation
        if not (surplus := rotation.surplus(self._slot_budget)):
            return False
        lease.note = None
        with suppress(RequestError):
            await api.act(lease.slot, "erase")
            for file in surplus:
                await api.act(lease.slot, "save", self._name(lease.slot, file))
                rotation.retired.remove(file)
        lease.record_rotation()
        return True

    async def recall(self, slot: int, rotation: Rotation, outdated: str | None) -> None:
        """Put what was saved before the gateway started back in the index.

        Not the files of an `outdated` canary: the last may have been saved after the model changed.
        """
        server = self._server
        for file in rotation.live:
            holder = self._holder(slot, file)
            if file.kv_identity == outdated:
                self._publish(slot, file, None)
            elif holder.place not in server.index.owners.get(holder.owner, ()):
                contents = Contents.parse(await server.ledger.read(self._record(slot, file)))
                server.index.set_blocks(holder, contents.chain if contents else [])

    def _publish(self, slot: int, file: SlotFile, contents: Contents | None) -> None:
        record = contents.model_dump_json() if contents else ""
        self._server.ledger.write(self._record(slot, file), record)
        self._server.index.set_blocks(self._holder(slot, file), contents.chain if contents else [])

    def _holder(self, slot: int, file: SlotFile) -> Holder:
        owner = _owner(self._server.name, file.kv_identity)
        return Holder(owner, file.kind, f"{slot}-{file.number}")

    def _record(self, slot: int, file: SlotFile) -> str:
        return f"{self._server.name}|file|{slot}-{file.number}"

    def _name(self, slot: int, file: SlotFile) -> str:
        return _file_name(self._server.name, file.kv_identity, file.tenant, f"{slot}-{file.number}")


def _file_name(server: str, kv_identity: str, tenant: str, numbers: str) -> str:
    return file_name(server, f"{digest(kv_identity, tenant)[:24]}-{numbers}")


def _owner(server: str, kv_identity: str) -> str:
    return f"files/{server}/{kv_identity}"
