"""What the tiers ask of each place that keeps blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from engine.cache.stores.catalog import Catalog, Entry
from engine.protocol.blocks import BlockHash

T = TypeVar("T")


class BlockStore(ABC):
    name: str
    """As in the metrics and the cache events."""
    shared_as: str | None = None
    """Set if it outlives the worker. It is then equal for all the workers that use this store."""
    budget: int
    used_bytes = 0
    evictions = 0

    @abstractmethod
    def query(self, question: Callable[[Catalog], T]) -> T | None:
        """None if the catalog cannot be read now."""

    @abstractmethod
    def read(self, entry: Entry) -> bytes | memoryview | None: ...

    @abstractmethod
    def write(self, entry: Entry, blob: bytes, conversation_tokens: int) -> list[BlockHash] | None:
        """Returns the keys that it displaced at once, or None if it is not worth the room."""

    @abstractmethod
    def touch(self, keys: list[BlockHash], conversation_tokens: int) -> None: ...

    @abstractmethod
    def demote(self, checkpoint: Entry) -> None:
        """Have it leave first, unless it is used again."""

    @abstractmethod
    def discard(self, entry: Entry) -> None: ...

    def in_memory(self, entry: Entry) -> bytes | None:
        return None

    def finish_writing(self, keys: list[BlockHash]) -> None:
        """For a store that writes in the background."""
        return

    def close(self) -> None:
        return
