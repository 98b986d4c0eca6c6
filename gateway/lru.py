"""A dictionary that forgets what has not been used for longest."""

from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Lru(Generic[K, V]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._weight = 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def get(self, key: K) -> V | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: K, value: V, weight: int = 1) -> list[K]:
        """Returns the keys that were forgotten to make room."""
        _, replaced = self._entries.pop(key, (value, 0))
        self._entries[key] = (value, weight)
        self._weight += weight - replaced
        forgotten = []
        while self._weight > self._capacity:
            oldest, (_, freed) = self._entries.popitem(last=False)
            self._weight -= freed
            forgotten.append(oldest)
        return forgotten
