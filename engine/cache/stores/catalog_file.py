"""The catalog of a folder that several processes share. Any of them may stop at any moment."""

import sqlite3
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from engine.cache.stores.catalog import Catalog
from engine.cache.stores.store import T

LOCK_WAIT_SECONDS = 1.0
PASSING_FAULTS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_READONLY,
}


def is_locked(error: Exception) -> bool:
    return _code(error) == sqlite3.SQLITE_BUSY


def is_passing(error: Exception) -> bool:
    """Whether the error says nothing about the catalog's content."""
    return isinstance(error, OSError | MemoryError) or _code(error) in PASSING_FAULTS


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class CatalogFile:
    """Connecting anew each time suits any thread, and survives the folder being replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._committing = threading.Lock()

    def read(self, question: Callable[[Catalog], T]) -> T | None:
        """Never waits for another process. Half of its change can only look like a miss."""
        try:
            return self._ask(question, "mode=rw")
        except sqlite3.OperationalError as error:
            if not is_locked(error):
                raise
        with self._committing:
            return self._ask(question, "immutable=1")

    def change(self, action: Callable[[Catalog], None]) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._path.exists():
                self._path.touch(mode=0o600)
        with self._connect("mode=rw", LOCK_WAIT_SECONDS) as database:
            database.execute("PRAGMA synchronous = OFF")
            if not self._path.stat().st_size:
                database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("BEGIN EXCLUSIVE")  # so the commit has no reader left to wait for
            action(Catalog(database))
            with self._committing:
                database.execute("COMMIT")

    def remove_if_damaged(self) -> bool:
        try:
            with self._connect("mode=rw", LOCK_WAIT_SECONDS) as database:
                database.execute("BEGIN")
                if Catalog(database).is_sound():
                    return False
        except (sqlite3.Error, UnicodeError, OSError, MemoryError) as error:
            if is_passing(error):
                return False
        with suppress(OSError):
            self._path.unlink()
        return True

    def _ask(self, question: Callable[[Catalog], T], options: str) -> T | None:
        with self._connect(options, wait=0) as database:
            database.execute("BEGIN")
            catalog = Catalog(database)
            return question(catalog) if catalog.exists else None

    @contextmanager
    def _connect(self, options: str, wait: float) -> Iterator[sqlite3.Connection]:
        address = f"{self._path.absolute().as_uri()}?{options}"
        with closing(sqlite3.connect(address, wait, isolation_level=None, uri=True)) as database:
            try:
                yield database
            except Exception as error:
                # A cursor that lived on in its frames would keep the lock, closed or not.
                traceback.clear_frames(error.__traceback__)
                raise
