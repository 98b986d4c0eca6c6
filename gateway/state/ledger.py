"""What replicas must agree on: leases, token allowances and the load on each backend."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

Loads = dict[str, tuple[int, float]]
"""For each backend, the requests in flight and the seconds of prefill ahead."""


class Lease(NamedTuple):
    name: str
    note: str
    """What the last holder left for the next."""
    is_certain: bool = True
    """False if other replicas could not be asked, so that the note may be out of date."""


class Elsewhere(NamedTuple):
    """What the other replicas are doing."""

    leased: frozenset[str] = frozenset()
    loads: Loads = {}


class Ledger:
    """The ledger of a gateway that is on its own."""

    def __init__(self) -> None:
        self.held = Counter[str]()
        self._notes: dict[str, str] = {}
        self._debts: dict[str, tuple[float, float]] = {}

    async def lease(self, name: str, capacity: int = 1) -> Lease | None:
        if self.held[name] >= capacity:
            return None
        self.held[name] += 1
        return Lease(name, self._notes.pop(name, ""))

    def release(self, name: str, note: str = "") -> None:
        self.held[name] -= 1
        if note:
            self._notes[name] = note

    @contextmanager
    def marking(self, name: str) -> Iterator[None]:
        """Other replicas see the name as leased. Nobody is asked, so it costs no round trip."""
        yield

    def spend(self, name: str, tokens: int, per_minute: int) -> None:
        self._debts[name] = (max(0.0, self._own_debt(name, per_minute) + tokens), time.monotonic())

    async def debt(self, name: str, per_minute: int) -> float:
        """The tokens spent and not yet forgiven, which happens steadily at `per_minute`."""
        return self._own_debt(name, per_minute)

    def report(self, loads: Loads) -> None:
        """Tell the other replicas about our own requests."""

    async def elsewhere(self, leases: Collection[str]) -> Elsewhere:
        return Elsewhere()

    async def settle(self) -> None:
        """Wait until the other replicas can see all that has been done here."""

    def _own_debt(self, name: str, per_minute: int) -> float:
        debt, since = self._debts.get(name, (0.0, 0.0))
        return max(0.0, debt - (time.monotonic() - since) * per_minute / 60)
