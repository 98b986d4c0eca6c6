"""The one queue. Whoever has had the fewest tokens computed, for their weight, goes next."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from gateway.auth.keys import User

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self, kind_of: Callable[[T], str]) -> None:
        """Items of one kind that cannot start never hide those of another."""
        self._kind_of = kind_of
        self._lines: dict[str, deque[T]] = {}
        self._served: dict[str, float] = {}
        self._clock = 0.0

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def waiting(self, user: User) -> int:
        return len(self._lines.get(user.name, ()))

    def add(self, user: User, item: T) -> None:
        if user.name not in self._lines:
            # Time away earns no credit, or a newcomer could shut the others out.
            self._served[user.name] = max(self._served.get(user.name, 0.0), self._clock)
        self._lines.setdefault(user.name, deque()).append(item)

    def remove(self, user: User, item: T) -> None:
        line = self._lines[user.name]
        line.remove(item)
        if not line:
            del self._lines[user.name]

    def in_order(self, most_each: int) -> Iterator[T]:
        """Offers the items in fair order. `start` and `charge` may be called along the way."""
        lines = {name: self._first(line, most_each)[::-1] for name, line in self._lines.items()}
        heap = [(self._served[name], rank, name) for rank, name in enumerate(reversed(lines))]
        heapq.heapify(heap)
        while heap:
            _, rank, name = heapq.heappop(heap)
            yield lines[name].pop()
            if lines[name]:
                heapq.heappush(heap, (self._served[name], rank, name))

    def start(self, user: User, item: T) -> bool:
        """Take the item out. Returns whether that kept others waiting, and so is to be charged."""
        self.remove(user, item)
        self._clock = max(
            self._clock, min(self._served[name] for name in [user.name, *self._lines])
        )
        return any(name != user.name for name in self._lines)

    def charge(self, user: User, tokens: int) -> None:
        self._served[user.name] += tokens / user.weight

    def _first(self, line: deque[T], most_of_a_kind: int) -> list[T]:
        first, seen = [], Counter[str]()
        for item in line:
            seen[kind := self._kind_of(item)] += 1
            if seen[kind] <= most_of_a_kind:
                first.append(item)
        return first
