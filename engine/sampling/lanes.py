"""Threads for work whose cost a client decides. Nobody waits in another's lane."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

MOST_THREADS = 256
BURST_SECONDS = 0.25  # of work beyond its share, before a lane has to rest
LONGEST_CHARGE_SECONDS = 2.0  # the process may have been stopped meanwhile


@dataclass
class _Lane:
    waiting: deque[tuple[Future[Any], Callable[[], Any], int]] = field(default_factory=deque)
    threads: int = 0
    paid_until: float = 0.0
    """When the work done so far will have been no more than its share of the time."""


class Lanes:
    def __init__(self, name: str, width: int) -> None:
        """A lane runs `width` pieces of work at once, in the order in which they came."""
        self._width = width
        self._threads = ThreadPoolExecutor(MOST_THREADS, name)
        self._lanes: dict[Hashable, _Lane] = {}
        self._lock = threading.Lock()

    def submit(self, key: Hashable, work: Callable[[], T], *, rivals: int) -> Future[T]:
        """The lane rests enough to leave each of its rivals as much time as it takes itself."""
        future = Future[T]()
        with self._lock:
            if not (lane := self._lanes.get(key)):
                self._forget_idle_lanes()
                lane = self._lanes[key] = _Lane()
            lane.waiting.append((future, work, rivals))
            if lane.threads < self._width:
                lane.threads += 1
                self._threads.submit(self._drain, lane)
        return future

    def _forget_idle_lanes(self) -> None:
        now = time.monotonic()
        self._lanes = {k: v for k, v in self._lanes.items() if v.threads or v.paid_until > now}

    def _drain(self, lane: _Lane) -> None:
        while True:
            with self._lock:
                if not lane.waiting:
                    lane.threads -= 1
                    return
                item = lane.waiting.popleft()
            self._run(lane, *item)

    def _run(self, lane: _Lane, future: Future[T], work: Callable[[], T], rivals: int) -> None:
        rest = lane.paid_until - time.monotonic() - BURST_SECONDS * (1 + rivals)
        if rivals and rest > 0 and not future.cancelled():
            time.sleep(min(rest, LONGEST_CHARGE_SECONDS * rivals))
        if not future.set_running_or_notify_cancel():
            return
        started = time.monotonic()
        try:
            future.set_result(work())
        except BaseException as error:  # llguidance's panics are no Exception
            future.set_exception(error)
            del future, work  # or the traceback would keep them, and they it
        if rivals:
            charge = min(time.monotonic() - started, LONGEST_CHARGE_SECONDS) * (1 + rivals)
            with self._lock:
                lane.paid_until = max(lane.paid_until, started) + charge
