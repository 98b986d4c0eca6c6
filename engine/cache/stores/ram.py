"""The RAM tier. Only the engine's thread uses it."""

import sqlite3

from engine.cache.stores.catalog import Catalog, Entry
from engine.protocol.blocks import BlockHash
from engine.protocol.events import CacheEvent, Publish

ENTRY_OVERHEAD_BYTES = 1024


class RamTier:
    def __init__(self, budget: int, publish: Publish) -> None:
        self.budget = budget
        self.used_bytes = 0
        self.evictions = 0
        database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self.catalog = Catalog(database)
        self.catalog.create()
        self._blobs: dict[BlockHash, bytes] = {}
        self._publish = publish

    def read(self, entry: Entry) -> bytes | None:
        return self._blobs.get(entry.key)

    def write(self, entry: Entry, blob: bytes, conversation_tokens: int) -> list[BlockHash]:
        """Keep `blob` if it is worth the room. Returns the keys that it displaced."""
        size = len(blob) + ENTRY_OVERHEAD_BYTES
        victims = self.catalog.admit(entry, size, conversation_tokens, self.budget)
        if victims is None:
            return []
        self._blobs[entry.key] = blob
        self._publish(CacheEvent("ram", "add", [entry.key]))
        self.evictions += len(victims)
        self._release(victims)
        return victims

    def discard(self, entry: Entry) -> None:
        if entry.key in self._blobs:
            self.catalog.remove([entry.key])
            self._release([entry.key])

    def _release(self, keys: list[BlockHash]) -> None:
        for key in keys:
            del self._blobs[key]
        self.used_bytes = self.catalog.used_bytes
        if keys:
            self._publish(CacheEvent("ram", "drop", keys))
