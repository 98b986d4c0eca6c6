"""Without Redis, the ledger's records outlive a restart in a file. They hold hashes, never text."""

import logging
import sqlite3
import time
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from cachetools import TTLCache

FILE = "ledger-v1.sqlite"  # the format's version
KEPT_SECONDS = 30 * 86400
RENEW_SECONDS = 3600
LOCK_WAIT_SECONDS = 2
TABLE = "CREATE TABLE IF NOT EXISTS records (name TEXT PRIMARY KEY, value TEXT, written REAL)"

log = logging.getLogger(__name__)


def read_records(cache_dir: Path) -> dict[str, str]:
    """A file that is missing or damaged has none."""
    address = f"{(cache_dir / FILE).as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
        query = "SELECT name, value FROM records WHERE written > ?"
        return dict(database.execute(query, [time.time() - KEPT_SECONDS]))
    return {}


class DiskRecords(UserDict[str, str]):
    """Changes follow behind on a thread, so a slow or broken disk holds up no request."""

    def __init__(self, cache_dir: Path) -> None:
        super().__init__()
        self.data = read_records(cache_dir)
        self._file = cache_dir / FILE
        self._unwritten: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._database: sqlite3.Connection | None = None
        self._is_failing = False
        self._renewed: TTLCache[str, None] = TTLCache(4096, RENEW_SECONDS)

    def __setitem__(self, name: str, value: str) -> None:
        """One that has not changed is written only now and then, so that it does not expire."""
        if self.data.get(name) == value and name in self._renewed and not self._is_failing:
            return
        self.data[name], self._renewed[name] = value, None
        self._follow(name)

    def __delitem__(self, name: str) -> None:
        del self.data[name]
        self._follow(name)

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown()

    def _follow(self, name: str) -> None:
        if name not in self._unwritten:
            self._unwritten.add(name)
            with suppress(RuntimeError):  # closed, and a last request is ending
                self._thread.submit(self._write, name)

    def _write(self, name: str) -> None:
        self._unwritten.discard(name)
        try:
            database = self._database = self._database or self._connect()
            if value := self.data.get(name):
                database.execute(
                    "REPLACE INTO records VALUES (?, ?, ?)", [name, value, time.time()]
                )
            else:
                database.execute("DELETE FROM records WHERE name = ?", [name])
        except (sqlite3.Error, OSError) as error:
            if not self._is_failing:
                log.warning("cannot write %s, so a restart will forget it: %s", self._file, error)
            self._is_failing = True
            self._disconnect()
            if type(error) is sqlite3.DatabaseError:  # damaged, rather than locked or full
                self._file.unlink(missing_ok=True)
                for kept in list(self.data):
                    self._follow(kept)

    def _connect(self) -> sqlite3.Connection:
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file.touch(mode=0o600)
        database = sqlite3.connect(self._file, timeout=LOCK_WAIT_SECONDS, isolation_level=None)
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute(TABLE)
        database.execute("DELETE FROM records WHERE written < ?", [time.time() - KEPT_SECONDS])
        return database

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
        self._database = None
