"""Finished chats, whose next turn's history is rendered once the worker has nothing else to do."""

import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from cachetools import FIFOCache

WAITING_BYTES = 32 * 2**20
SMALLEST_BYTES = WAITING_BYTES // 64


class LookAheads:
    def __init__(self) -> None:
        self._waiting = FIFOCache[int, tuple[Callable[[], None], int]](
            WAITING_BYTES, lambda one: max(SMALLEST_BYTES, one[1])
        )
        self._numbers = count()
        self._lock = threading.Lock()
        self._working = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, work: Callable[[], None], size: int) -> None:
        with self._lock, suppress(ValueError):  # larger than the whole budget
            self._waiting[next(self._numbers)] = work, size

    def work_while(self, is_idle: Callable[[], bool]) -> None:
        while is_idle() and self._working.acquire(blocking=False):
            try:
                with self._lock:
                    if not self._waiting:
                        return
                    _, (work, _) = self._waiting.popitem()
                work()
            finally:
                self._working.release()
