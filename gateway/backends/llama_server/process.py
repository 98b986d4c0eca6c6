"""Which process is answering at a server's address, and whether it is still the same one."""

import secrets
import time

from pydantic import Field

from gateway.backends.client import StaleError
from gateway.backends.llama_server.api import Api, SlotView
from gateway.backends.llama_server.records import Record
from gateway.backends.llama_server.trials import RamSearch
from gateway.backends.profile import boot_of


class Process(Record):
    """One loading of a model, with what trials have shown of it. None is for not yet known."""

    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    owner: str = ""
    adapters: str = ""
    tasks: dict[int, int] = {}
    """The latest task that each slot has been seen with."""
    known_since: float = 0.0
    """From when every tenant that it has had is on its list."""
    canary: str | None = None
    earlier_canary: str | None = None
    is_in_doubt: bool = False
    """Whether that earlier one was its own, rather than its predecessor's."""
    keeps_slots: bool | None = None
    """By default, llama-server clears every idle slot whenever a request starts in another."""
    ram_search: RamSearch | None = None
    keeps_adapters_apart: bool | None = None
    keeps_embedded_texts: bool | None = None

    @property
    def kv_identity(self) -> str:
        """Equal only for processes that have been shown to compute the same values."""
        return self.canary or self.id

    def goes_on_in(self, slots: list[SlotView]) -> bool:
        """A server that wakes from sleep loads its model anew, and only its slots show that."""
        return all(slot.task >= self.tasks.get(slot.number, -1) for slot in slots)

    def see(self, slots: list[SlotView]) -> None:
        self.tasks = {slot.number: slot.task for slot in slots}


class ProcessWatch:
    """Asks just before anything relies on the answer, since a restart can fit between two polls."""

    def __init__(self, api: Api) -> None:
        self.process = Process(known_since=time.time())
        self.is_outdated = True
        self._api = api

    def compare(self, recorded: Process | None) -> None:
        """Another replica may have learnt more, or have noticed a change first."""
        if recorded and recorded.id == self.process.id:
            self.process = recorded.model_copy(update={"tasks": self.process.tasks})
        self._require(recorded is None or recorded.id == self.process.id)

    async def confirm_boot(self) -> None:
        """Cheap, since the server answers this without waiting for a batch."""
        backend = self._api.backend
        self._require(await boot_of(backend.client, backend.profile) == backend.profile.boot)

    async def confirm_adapters(self) -> None:
        """Their default scales can be changed while the server runs."""
        if self.process.adapters:
            self._require(await self._api.adapters() == self.process.adapters)

    async def confirm_slots(self) -> None:
        known = self.process.model_copy()  # an answer to a later question may come first
        slots = await self._api.slots()
        self._require(known.goes_on_in(slots) and known.id == self.process.id)
        self.process.see(slots)

    def _require(self, is_same: bool) -> None:
        self.is_outdated |= not is_same
        if self.is_outdated:
            raise StaleError("it has restarted, or its model has changed")
