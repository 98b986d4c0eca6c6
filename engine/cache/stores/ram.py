"""Blocks in RAM. Only the decode thread uses this store."""

import sqlite3
from collections.abc import Callable

from engine.cache.stores.catalog import Catalog, Entry
from engine.cache.stores.store import BlockStore, T
from engine.protocol.blocks import BlockHash
from engine.protocol.events import CacheEvent, Publish

ENTRY_OVERHEAD_BYTES = 1024


class RamStore(BlockStore):
    name = "ram"

    def __init__(self, budget: int, publish: Publish) -> None:
        self.budget = budget
        database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._catalog = Catalog(database)
        self._catalog.create()
        self._blobs: dict[BlockHash, bytes] = {}
        self._publish = publish

    def query(self, question: Callable[[Catalog], T]) -> T:
        return question(self._catalog)

    def read(self, entry: Entry) -> bytes | None:
        return self._blobs.get(entry.key)

    in_memory = read

    def write(self, entry: Entry, blob: bytes, conversation_tokens: int) -> list[BlockHash] | None:
        size = len(blob) + ENTRY_OVERHEAD_BYTES
        victims = self._catalog.admit(entry, size, conversation_tokens, self.budget)
        if victims is not None:
            self._blobs[entry.key] = blob
            self._publish(CacheEvent(self.name, "add", [entry.key]))
            self.evictions += len(victims)
            self._release(victims)
        return victims

    def touch(self, keys: list[BlockHash], conversation_tokens: int) -> None:
        self._catalog.touch(keys, conversation_tokens)

    def demote(self, checkpoint: Entry) -> None:
        self._catalog.demote(checkpoint.key)

    def discard(self, entry: Entry) -> None:
        if entry.key in self._blobs:
            self._catalog.remove([entry.key])
            self._release([entry.key])

    def _release(self, keys: list[BlockHash]) -> None:
        for key in keys:
            del self._blobs[key]
        self.used_bytes = self._catalog.used_bytes
        if keys:
            self._publish(CacheEvent(self.name, "drop", keys))
