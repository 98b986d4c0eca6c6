"""Blocks in a folder that every worker on the machine shares. Any fault in it is a miss.

A file is a checksum followed by llama.cpp's state bytes. Files change only inside a write
transaction on the catalog, which is therefore also the lock between processes.
"""

import logging
import os
import socket
import sqlite3
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_128

from engine.cache.stores.catalog import Catalog, Entry
from engine.cache.stores.store import BlockStore, T
from engine.protocol.blocks import HASH_BYTES, BlockHash
from engine.protocol.events import CacheEvent, Publish
from engine.protocol.settings import DISK_FOLDER

SUFFIX = ".kv"
# The budget covers all that the folder takes: rounding to file-system blocks, and the catalog.
ENTRY_OVERHEAD_BYTES = 6 * 1024
CATALOG_OVERHEAD_BYTES = 96 * 1024
LOCK_WAIT_SECONDS = {"read": 0.25, "write": 10.0}
PASSING_FAULTS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
}

log = logging.getLogger(__name__)


class DiskStore(BlockStore):
    """Changes are made by a thread of its own, in order."""

    name = "disk"

    def __init__(self, cache_dir: Path, budget: int, publish: Publish = lambda _: None) -> None:
        self.folder = cache_dir / DISK_FOLDER
        location = f"{socket.gethostname()}:{self.folder.resolve()}"
        self.shared_as = xxh3_64_hexdigest(location.encode())
        self.budget = budget
        self._entry_budget = max(0, budget - CATALOG_OVERHEAD_BYTES)
        self._catalog_path = self.folder / "catalog.sqlite"
        self._publish = publish
        self._is_failing = False
        self._writer = ThreadPoolExecutor(1, "disk")
        self._unwritten: dict[BlockHash, Future[bool]] = {}

    def query(self, question: Callable[[Catalog], T]) -> T | None:
        return self._transact("read", lambda catalog: question(catalog) if catalog.exists else None)

    def read(self, entry: Entry) -> memoryview | None:
        try:
            data = memoryview(self._path(entry.key).read_bytes())
        except OSError:
            return None
        blob = data[HASH_BYTES:]
        return blob if data[:HASH_BYTES] == _checksum(entry, blob) else None

    def write(self, entry: Entry, blob: bytes, conversation_tokens: int) -> list[BlockHash]:
        def store(catalog: Catalog) -> None:
            if catalog.covers(entry):
                return
            size = len(blob) + ENTRY_OVERHEAD_BYTES
            victims = catalog.admit(entry, size, conversation_tokens, self._entry_budget)
            if victims is not None:
                self.evictions += len(victims)
                self._delete(victims)
                self._write_file(entry, blob)
                self._publish(CacheEvent(self.name, "add", [entry.key]))
                self._is_failing = False

        if entry.key not in self._unwritten:
            self._unwritten[entry.key] = write = self._writer.submit(self._change, store)
            write.add_done_callback(lambda _: self._unwritten.pop(entry.key))
        return []

    def finish_writing(self, keys: list[BlockHash]) -> None:
        for write in filter(None, map(self._unwritten.get, keys)):
            write.result()

    def close(self) -> None:
        self._writer.shutdown()

    def touch(self, keys: list[BlockHash], conversation_tokens: int) -> None:
        self._writer.submit(self._change, lambda catalog: catalog.touch(keys, conversation_tokens))

    def demote(self, checkpoint: Entry) -> None:
        self._writer.submit(self._change, lambda catalog: catalog.demote(checkpoint.key))

    def discard(self, entry: Entry) -> None:
        def remove(catalog: Catalog) -> None:
            catalog.remove([entry.key])
            self._delete([entry.key])

        self._writer.submit(self._change, remove)

    def tidy(self) -> bool:
        """Drop what a crash left behind and what exceeds the budget. Returns whether it could."""

        def sweep(catalog: Catalog) -> None:
            self._delete(catalog.shrink(self._entry_budget))
            self._match_files_to(catalog)

        # The first try may only find that the catalog is damaged, and remove it.
        return self._change(sweep) or self._change(sweep)

    def _change(self, action: Callable[[Catalog], None]) -> bool:
        def change(catalog: Catalog) -> bool:
            if not catalog.exists:
                catalog.create()
                self._match_files_to(catalog)
            action(catalog)
            self.used_bytes = catalog.used_bytes
            return True

        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._catalog_path.exists():
                self._catalog_path.touch(mode=0o600)
        return bool(self._transact("write", change))

    def _transact(self, mode: str, action: Callable[[Catalog], T]) -> T | None:
        # Connecting anew each time suits any thread, and survives the folder being replaced.
        address = f"{self._catalog_path.absolute().as_uri()}?mode=rw"
        try:
            database = sqlite3.connect(address, LOCK_WAIT_SECONDS[mode], uri=True)
            with closing(database), database:
                database.execute("PRAGMA synchronous = OFF")
                if mode == "write" and not self._catalog_path.stat().st_size:
                    database.execute("PRAGMA auto_vacuum = FULL")
                database.execute("BEGIN IMMEDIATE" if mode == "write" else "BEGIN")
                return action(Catalog(database))
        except Exception as error:  # SQLite does not check values, so damage can raise anything
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if not isinstance(error, OSError) and code not in PASSING_FAULTS:
                with suppress(OSError):
                    self._catalog_path.unlink()
                self._publish(CacheEvent(self.name, "hold", []))
            if mode == "write" and not self._is_failing:
                self._is_failing = True
                log.warning("cannot write to the disk cache in %s: %s", self.folder, error)
            return None

    def _write_file(self, entry: Entry, blob: bytes) -> None:
        unfinished = self.folder / f"unfinished{SUFFIX}"
        try:
            with os.fdopen(
                os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb"
            ) as file:
                file.writelines([_checksum(entry, blob), blob])
            unfinished.replace(self._path(entry.key))
        finally:
            unfinished.unlink(missing_ok=True)

    def _match_files_to(self, catalog: Catalog) -> None:
        listed = {key.hex() + SUFFIX: key for key in catalog.all_keys()}
        present = {path.name for path in self.folder.glob(f"*{SUFFIX}")}
        for name in present - listed.keys():
            (self.folder / name).unlink()
        catalog.remove([listed[name] for name in listed.keys() - present])

    def _delete(self, keys: list[BlockHash]) -> None:
        for key in keys:
            self._path(key).unlink(missing_ok=True)
        if keys:
            self._publish(CacheEvent(self.name, "drop", keys))

    def _path(self, key: BlockHash) -> Path:
        return self.folder / (key.hex() + SUFFIX)


def _checksum(entry: Entry, blob: bytes | memoryview) -> bytes:
    """Covers the name too, so that one prefix's file can never pass for another's."""
    digest = xxh3_128(entry.root + entry.key)
    digest.update(blob)
    return digest.digest()
