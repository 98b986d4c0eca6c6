"""Bytes by name, within one budget, in the process. Replicas use `shelves_in_redis.py`.

An entry expires unless it is read. When the budget is used up, the fullest shelves lose their least
recently used entries, and a shelf that holds no more than an equal share loses nothing.
"""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection
from typing import NamedTuple

BUDGET_BYTES = 256 * 2**20
KEPT_SECONDS = 30 * 86400
BOOKKEEPING_BYTES = 1024  # charged for each entry, so that tiny ones are bounded too


class Entry(NamedTuple):
    name: str
    """Its shelf, a slash, and a name on that shelf. A name is written only once."""
    data: bytes
    parent: str = ""
    """An entry that is read whenever this one is."""


class UnavailableError(Exception):
    """Nothing can be said about any entry just now."""


class TooLargeError(Exception):
    """The entries that were asked for exceed the reader's limit."""


def size_of(data: bytes) -> int:
    return len(data) + BOOKKEEPING_BYTES


class Shelves:
    def __init__(self, budget: int = BUDGET_BYTES, seconds: float = KEPT_SECONDS) -> None:
        self._budget = budget
        self._seconds = seconds
        self._last_used: OrderedDict[str, float] = OrderedDict()
        self._shelves: defaultdict[str, OrderedDict[str, Entry]] = defaultdict(OrderedDict)
        self._sizes: Counter[str] = Counter()

    async def write(self, entries: Collection[Entry]) -> bool:
        """Whether there was room for them all."""
        self._expire()
        for entry in entries:
            self._shelves[_shelf_of(entry.name)][entry.name] = entry
            self._sizes[_shelf_of(entry.name)] += size_of(entry.data)
            self._last_used[entry.name] = time.monotonic()
        self._make_room()
        return all(entry.name in self._last_used for entry in entries)

    async def read(self, names: Collection[str], limit: int) -> dict[str, bytes]:
        """Those that exist, and their ancestors."""
        self._expire()
        found: dict[str, bytes] = {}
        for name in names:
            while name in self._last_used and name not in found:
                shelf = self._shelves[_shelf_of(name)]
                shelf.move_to_end(name)
                self._last_used.move_to_end(name)
                self._last_used[name] = time.monotonic()
                found[name] = shelf[name].data
                if (limit := limit - size_of(found[name])) < 0:
                    raise TooLargeError
                name = shelf[name].parent
        return found

    async def delete(self, names: Collection[str]) -> bool:
        """Whether any of them existed."""
        self._expire()
        return sum(self._drop(name) for name in names if name in self._last_used) > 0

    def _expire(self) -> None:
        cutoff = time.monotonic() - self._seconds
        while self._last_used and self._last_used[name := next(iter(self._last_used))] < cutoff:
            self._drop(name)

    def _make_room(self) -> None:
        if (excess := self._sizes.total() - self._budget) <= 0:
            return
        share = self._budget / len(self._sizes)
        for shelf, _ in self._sizes.most_common():
            while excess > 0 and self._sizes[shelf] > share:
                excess -= self._drop(next(iter(self._shelves[shelf])))

    def _drop(self, name: str) -> int:
        shelf = _shelf_of(name)
        size = size_of(self._shelves[shelf].pop(name).data)
        del self._last_used[name]
        self._sizes[shelf] -= size
        if not self._sizes[shelf]:
            del self._sizes[shelf], self._shelves[shelf]
        return size


def _shelf_of(name: str) -> str:
    return name.partition("/")[0]
