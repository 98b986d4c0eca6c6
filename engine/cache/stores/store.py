"""What the tiers ask of each place that keeps blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from engine.cache.stores.catalog import Catalog, Claim, Entry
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

    @property
    def places(self) -> Sequence["BlockStore"]:
        """Where to look for what it has been given."""
        return [self]

    @abstractmethod
    def query(self, question: Callable[[Catalog], T]) -> T | None:
        """None if the catalog cannot be read now."""

    @abstractmethod
    def read(self, entry: Entry) -> bytes | memoryview | None:
        """Only what was written for the same scope and tokens."""

    @abstractmethod
    def write(self, entry: Entry, blob: bytes, claim: Claim) -> bool:
        """False if it is refused at once."""

    @abstractmethod
    def touch(self, keys: list[BlockHash], conversation_tokens: int) -> None: ...

    @abstractmethod
    def demote(self, checkpoint: Entry) -> None:
        """Have it leave first, unless it is used again."""

    @abstractmethod
    def discard(self, entry: Entry) -> None: ...

    def is_behind(self) -> bool:
        """Whether a store that writes in the background should be given time to catch up."""
        return False

    def catch_up(self, seconds: float) -> bool:
        """Give the writing that long. False once it is done, or stuck."""
        return False

    def close(self) -> None:
        return
