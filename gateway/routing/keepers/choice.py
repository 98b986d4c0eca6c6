"""Picks a backend's keeper. That changes as the server shows what pays, and as keys change."""

from gateway.backends.backend import Backend
from gateway.backends.fleet import Fleet
from gateway.models import Models
from gateway.routing.keepers.base import Keeper, LooseKeeper, WorkerKeeper
from gateway.routing.keepers.files import FileKeeper
from gateway.routing.keepers.guard import GuardKeeper
from gateway.routing.keepers.pinned import Slots
from gateway.routing.keepers.shelf import Outgrown, Shelf
from gateway.state.index import Index
from gateway.state.ledger import Ledger


class Keepers:
    def __init__(self, fleet: Fleet, models: Models, index: Index, ledger: Ledger) -> None:
        self._fleet = fleet
        self._models = models
        self._index = index
        self._ledger = ledger
        self._outgrown = Outgrown()
        self._made: dict[Backend, tuple[LooseKeeper, FileKeeper, GuardKeeper]] = {}

    def of(self, backend: Backend) -> Keeper:
        if backend.profile.kind == "worker":
            return WorkerKeeper(backend)
        loose, files, guard = self._made.get(backend) or self._make(backend)
        if backend.profile.kind == "llama-server" and self._models.is_guarded(backend):
            return guard
        can = backend.abilities
        may_pin = can.has_slot_files and can.keeps_slots and files.levers.pinning.pays
        return files if may_pin else loose

    def _files(self, backend: Backend) -> FileKeeper:
        return self._made[backend][1]

    def _make(self, backend: Backend) -> tuple[LooseKeeper, FileKeeper, GuardKeeper]:
        current = self._fleet.backends
        self._made = {known: made for known, made in self._made.items() if known in current}
        slots = Slots(self._index, self._ledger)
        shelf = Shelf(backend, self._index, lambda: self._fleet.backends, self._outgrown)
        self._made[backend] = (
            LooseKeeper(backend, self._index),
            FileKeeper(shelf, slots, self._files),
            GuardKeeper(backend, slots),
        )
        return self._made[backend]
