"""Blocks in RAM. Only the decode thread uses this store.

What the pool holds too is *spare* here, and leaves first, so the two add up to one larger cache.
"""

import sqlite3
from collections.abc import Callable

from engine.cache.stores.catalog import SPARE, Catalog, Claim, Entry
from engine.cache.stores.store import BlockStore, T
from engine.protocol.blocks import BlockHash
from engine.protocol.events import CacheEvent, Publish

ENTRY_OVERHEAD_BYTES = 1024


class RamStore(BlockStore):
    def __init__(self, budget: int, publish: Publish, name: str = "ram") -> None:
        self.name = name
        self.budget = budget
        self.pinned: set[BlockHash] = set()
        """No write displaces these."""
        database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._catalog = Catalog(database)
        self._catalog.create()
        self._blobs: dict[BlockHash, bytes] = {}
        self._entries: dict[BlockHash, Entry] = {}
        self._last_states: set[BlockHash] = set()
        """Checkpoints that ended a slot. Their conversation moves on when it returns."""
        self._lent = 0
        self._publish = publish

    def query(self, question: Callable[[Catalog], T]) -> T:
        return question(self._catalog)

    def read(self, entry: Entry) -> bytes | None:
        return self._blobs[entry.key] if self._entries.get(entry.key) == entry else None

    def write(self, entry: Entry, blob: bytes, claim: Claim) -> bool:
        self.discard(entry)
        size, budget = len(blob) + ENTRY_OVERHEAD_BYTES, self.budget - self._lent
        victims = self._catalog.admit(entry, size, claim, budget, self.pinned)
        if victims is None:
            return False
        self._blobs[entry.key], self._entries[entry.key] = blob, entry
        if entry.is_checkpoint and (claim.is_spare or claim.is_tail_first):
            self._last_states.add(entry.key)
        self._publish(CacheEvent(self.name, "add", [entry.key]))
        self.evictions += len(victims)
        self._release(victims)
        return True

    def touch(self, keys: list[BlockHash], conversation_tokens: int) -> None:
        self._catalog.touch(keys, conversation_tokens)

    def keep(self, entry: Entry, conversation_tokens: int) -> None:
        """It leaves the pool. Time passes as if it were written, so it outlives those before it."""
        self._catalog.age(len(self._blobs.get(entry.key, b"")) / self.budget)
        self.touch([entry.key], conversation_tokens)
        self._catalog.raise_to_children(entry)

    def demote(self, checkpoint: Entry) -> None:
        self._catalog.demote([checkpoint.key])

    def is_last_state(self, checkpoint: Entry) -> bool:
        return checkpoint.key in self._last_states

    def mark_spare(self, restored: list[Entry]) -> None:
        keys = [e.key for e in restored if not e.is_checkpoint or e.key in self._last_states]
        self._catalog.demote(keys, SPARE)

    def discard(self, entry: Entry) -> None:
        if entry.key in self._blobs:
            self._catalog.remove([entry.key])
            self._release([entry.key])

    def lend(self, size: int) -> None:
        """Leave that much of the budget unused, until the next call."""
        self._lent = size
        if self.used_bytes > self.budget - size:
            self._release(self._catalog.shrink(self.budget - size))

    def _release(self, keys: list[BlockHash]) -> None:
        for key in keys:
            del self._blobs[key], self._entries[key]
        self._last_states.difference_update(keys)
        self.used_bytes = self._catalog.used_bytes
        if keys:
            self._publish(CacheEvent(self.name, "drop", keys))
