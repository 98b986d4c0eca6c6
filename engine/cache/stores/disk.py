"""Blocks in a folder that every worker on the machine shares. Any fault in it is a miss.

A file is a checksum followed by llama.cpp's state bytes. Files change only inside a write
transaction on the catalog, which is therefore also the lock between processes.
"""

import logging
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_128

from engine.cache.stores.catalog import Catalog, Claim, Entry
from engine.cache.stores.catalog_file import CatalogFile, is_locked, is_passing
from engine.cache.stores.ram import RamStore
from engine.cache.stores.store import BlockStore, T
from engine.protocol.blocks import HASH_BYTES, BlockHash
from engine.protocol.events import CacheEvent, Publish
from engine.protocol.settings import DISK_FOLDER

SUFFIX = ".kv"
# The budget covers all that the folder takes: rounding to file-system blocks, and the catalog.
ENTRY_OVERHEAD_BYTES = 6 * 1024
CATALOG_OVERHEAD_BYTES = 96 * 1024
# With this much unwritten, saves wait if they can. With twice as much, they are refused.
BACKLOG_BYTES = 64 * 2**20
MOST_QUEUED_HINTS = 4096
GATHER_SECONDS = 0.02  # each transaction rewrites a dozen pages, so changes share one
STUCK_SECONDS = 3.0

Change = Callable[[Catalog], None]

log = logging.getLogger(__name__)


class DiskStore(BlockStore):
    """Changes are made by a thread of its own, in order. No other thread waits for a lock."""

    name = "disk"

    def __init__(self, cache_dir: Path, budget: int, publish: Publish = lambda _: None) -> None:
        self.folder = cache_dir / DISK_FOLDER
        location = f"{socket.gethostname()}:{self.folder.resolve()}"
        self.shared_as = xxh3_64_hexdigest(location.encode())
        self.budget = budget
        self._entry_budget = max(0, budget - CATALOG_OVERHEAD_BYTES)
        self._catalog = CatalogFile(self.folder / "catalog.sqlite")
        self._publish = publish
        self._is_failing = False
        self._is_suspect = False
        self._writer = ThreadPoolExecutor(1, "disk")
        self._closing = threading.Event()
        self._changes = deque[tuple[Change, Entry | None]]()
        """The writer takes each off only when it is done."""
        self._progressed = time.monotonic()
        self._written = deque[Entry]()
        self._backlog = RamStore(sys.maxsize, lambda _: None, self.name)
        """What is still to be written. It is the caller's alone, so look-ups see no gap."""

    @property
    def places(self) -> Sequence[BlockStore]:
        self._forget_written()
        return [self._backlog, self] if self._backlog.used_bytes else [self]

    def query(self, question: Callable[[Catalog], T]) -> T | None:
        try:
            return self._catalog.read(question)
        except Exception as error:  # SQLite does not check values, so damage can raise anything
            if not (is_passing(error) or self._is_suspect or self._closing.is_set()):
                self._is_suspect = True
                self._writer.submit(self._examine)
            return None

    def read(self, entry: Entry) -> memoryview | None:
        return self._read_file(entry) if self.query(lambda catalog: catalog.lists(entry)) else None

    def write(self, entry: Entry, blob: bytes, claim: Claim) -> bool:
        def store(catalog: Catalog) -> None:
            if catalog.covers(entry):
                return
            shorter = None if entry.is_checkpoint else catalog.shorter(entry)
            size = len(blob) + ENTRY_OVERHEAD_BYTES
            victims = catalog.admit(entry, size, lasting, self._entry_budget)
            if victims is None:
                return
            self.evictions += len(victims)
            self._delete([key for key in victims if not (shorter and key == shorter.key)])
            try:
                self._write_file(entry, blob, shorter)
            except OSError as error:
                catalog.remove([entry.key])
                self._warn(error)
            else:
                self._publish(CacheEvent(self.name, "add", [entry.key]))
                self._is_failing = False
            self._delete([shorter.key] if shorter else [])

        self._forget_written()
        if self._backlog.used_bytes >= 2 * BACKLOG_BYTES:
            return False
        lasting = Claim(claim.conversation_tokens, is_tail_first=claim.is_tail_first)
        self._backlog.write(entry, blob, Claim(0, is_spare=True))
        self._submit(store, entry)
        return True

    def is_behind(self) -> bool:
        self._forget_written()
        return self._backlog.used_bytes >= BACKLOG_BYTES and not self._is_stuck()

    def catch_up(self, seconds: float) -> bool:
        if is_working := bool(self._changes) and not self._is_stuck():
            time.sleep(seconds)
        self._forget_written()
        return is_working

    def close(self) -> None:
        self._closing.set()
        self._writer.shutdown()

    def touch(self, keys: list[BlockHash], conversation_tokens: int) -> None:
        if len(self._changes) < MOST_QUEUED_HINTS and not self._is_stuck():
            self._submit(lambda catalog: catalog.touch(keys, conversation_tokens))

    def demote(self, checkpoint: Entry) -> None:
        if len(self._changes) < MOST_QUEUED_HINTS:
            self._submit(lambda catalog: catalog.demote([checkpoint.key]))

    def discard(self, entry: Entry) -> None:
        def remove(catalog: Catalog) -> None:
            catalog.remove([entry.key])
            self._delete([entry.key])

        self._backlog.discard(entry)
        self._submit(remove)

    def tidy(self) -> bool:
        """Drop what a crash left behind and what exceeds the budget. Returns whether it could."""
        # The first try may only find that the catalog is damaged, and remove it.
        return not (self._change([self._sweep]) and self._change([self._sweep]))

    def _is_stuck(self) -> bool:
        return bool(self._changes) and time.monotonic() - self._progressed > STUCK_SECONDS

    def _forget_written(self) -> None:
        while self._written:
            self._backlog.discard(self._written.popleft())

    def _submit(self, change: Change, entry: Entry | None = None) -> None:
        if not self._changes:
            self._progressed = time.monotonic()
        self._changes.append((change, entry))
        self._writer.submit(self._make_changes)

    # The writer's side.

    def _make_changes(self) -> None:
        if self._changes and self._backlog.used_bytes < BACKLOG_BYTES // 4:
            self._closing.wait(GATHER_SECONDS)
        while changes := self._changes.copy():
            error = self._change([change for change, _ in changes])
            if error and is_locked(error) and not (self._closing.is_set() and self._is_stuck()):
                continue
            self._progressed = time.monotonic()
            self._written.extend(entry for _, entry in changes if entry)
            for _ in changes:
                self._changes.popleft()
            return

    def _change(self, changes: list[Change]) -> Exception | None:
        def change_all(catalog: Catalog) -> None:
            if not catalog.exists:
                catalog.create()
                self._match_files_to(catalog)
            for change in changes:
                change(catalog)
            self.used_bytes = catalog.used_bytes

        try:
            self._catalog.change(change_all)
        except Exception as error:
            self._warn(error)
            if not is_passing(error):
                self._examine()
            if not is_locked(error) and changes != [self._sweep]:
                self._change([self._sweep])  # the catalog was rolled back, and the files were not
            return error
        return None

    def _examine(self) -> None:
        """An exception proves nothing. The cache is everyone's, so only real damage empties it."""
        if self._catalog.remove_if_damaged():
            self._publish(CacheEvent(self.name, "hold", []))
        self._is_suspect = False

    def _sweep(self, catalog: Catalog) -> None:
        self._delete(catalog.shrink(self._entry_budget))
        self._match_files_to(catalog)

    def _warn(self, error: Exception) -> None:
        if not self._is_failing:
            self._is_failing = True
            log.warning("cannot write to the disk cache in %s: %s", self.folder, error)

    def _read_file(self, entry: Entry) -> memoryview | None:
        try:
            data = memoryview(self._path(entry.key).read_bytes())
        except OSError:
            return None
        blob = data[HASH_BYTES:]
        return blob if data[:HASH_BYTES] == _checksum(entry, blob) else None

    def _write_file(self, entry: Entry, blob: bytes, shorter: Entry | None) -> None:
        """If the file of `shorter` is the start of `blob`, only the rest is written."""
        unfinished, written = self.folder / f"unfinished{SUFFIX}", 0
        try:
            if shorter and (start := self._read_file(shorter)) and blob.startswith(start):
                self._path(shorter.key).replace(unfinished)
                written = len(start)
            with os.fdopen(os.open(unfinished, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(_checksum(entry, blob))
                file.seek(HASH_BYTES + written)
                file.write(memoryview(blob)[written:])
                file.truncate()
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
