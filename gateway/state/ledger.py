"""What replicas must agree on: leases, records, token allowances and the load on each backend."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import contextmanager
from typing import NamedTuple

from gateway.state.presence import Presence

Loads = dict[str, tuple[int, float]]
"""For each backend, the requests in flight and the seconds of prefill ahead."""


class Lease(NamedTuple):
    name: str
    note: str
    """What the last holder left for the next."""
    term: int | None = 0
    """The spell of contact with the other replicas that it dates from. None if there was none."""
    is_inherited: bool = False
    """The note was left before this gateway started, so much may have happened since."""


class Elsewhere(NamedTuple):
    """What the other replicas are doing."""

    leased: frozenset[str] = frozenset()
    loads: Loads = {}


class Debt(NamedTuple):
    tokens: float
    since: float
    per_minute: int


class Ledger:
    """The ledger of a gateway that is on its own. A lease's note is the record of the same name."""

    def __init__(self, records: MutableMapping[str, str] | None = None) -> None:
        self.held = Counter[str]()
        self.presence = Presence()
        self._records = {} if records is None else records
        self._inherited = set(self._records)
        self._debts: dict[str, Debt] = {}

    async def lease(self, name: str, capacity: int = 1) -> Lease | None:
        if self.held[name] >= capacity:
            return None
        self.held[name] += 1
        is_inherited = name in self._inherited
        self._inherited.discard(name)
        return Lease(name, self._records.pop(name, ""), is_inherited=is_inherited)

    def release(self, name: str, note: str = "") -> None:
        self.held[name] -= 1
        self._keep(name, note)

    def is_valid(self, lease: Lease) -> bool:
        """Whether the other replicas are sure to have respected it, from its start until now."""
        return lease.term == self.presence.term and self.presence.is_current

    @contextmanager
    def marking(self, name: str) -> Iterator[None]:
        """Other replicas see the name as leased. Nobody is asked, so it costs no round trip."""
        yield

    async def peek(self, name: str) -> str:
        """A lease's note, which may be out of date at once."""
        return self._records.get(name, "")

    async def read(self, name: str) -> str:
        return self._records.get(name, "")

    def write(self, name: str, value: str) -> None:
        """An empty value deletes the record."""
        self._keep(name, value)

    async def enrol(self, name: str, *words: str) -> list[str]:
        """Add what is new to a list of words. Returns the list, oldest first."""
        listed = list(dict.fromkeys([*self._records.get(name, "").split(), *words]))
        self._keep(name, " ".join(listed))
        return listed

    def spend(self, name: str, tokens: int, per_minute: int) -> None:
        owed = max(0.0, self._own_debt(name, per_minute) + tokens)
        self._debts[name] = Debt(owed, time.monotonic(), per_minute)

    async def debt(self, name: str, per_minute: int) -> float:
        """The tokens spent and not yet forgiven, which happens steadily at `per_minute`."""
        return self._own_debt(name, per_minute)

    def report(self, loads: Loads) -> None:
        """Tell the other replicas about our own requests."""

    async def elsewhere(self, leases: Collection[str]) -> Elsewhere:
        return Elsewhere()

    async def settle(self) -> None:
        """Wait until the other replicas can see all that has been done here."""

    def _keep(self, name: str, value: str) -> None:
        if value:
            self._records[name] = value
        else:
            self._records.pop(name, None)

    def _own_debt(self, name: str, per_minute: int) -> float:
        debt, since, _ = self._debts.get(name, (0.0, 0.0, 0))
        return max(0.0, debt - (time.monotonic() - since) * per_minute / 60)
