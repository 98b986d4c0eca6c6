"""Threads for work whose cost a client decides. Nobody waits in another's lane."""

import queue
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
_Item = tuple[Future[Any], Callable[[], Any], int]

LINGER_SECONDS = 5.0  # for which a thread waits for more work
BURST_SECONDS = 0.25  # of work beyond its share, before a lane has to rest
LONGEST_CHARGE_SECONDS = 2.0  # the process may have been stopped meanwhile


@dataclass
class _Lane:
    waiting: queue.SimpleQueue[_Item] = field(default_factory=queue.SimpleQueue)
    unfinished: int = 0
    threads: int = 0
    paid_until: float = 0.0
    """When the work done so far will have been no more than its share of the time."""


class Lanes:
    def __init__(self, name: str, width: int) -> None:
        """A lane runs `width` pieces of work at once, in the order in which they came."""
        self._width = width
        self._name = name
        self._lanes: dict[Hashable, _Lane] = {}
        self._lock = threading.Lock()

    def submit(self, key: Hashable, work: Callable[[], T], *, rivals: int) -> Future[T]:
        """The lane rests enough to leave each of its rivals as much time as it takes itself."""
        future = Future[T]()
        with self._lock:
            if not (lane := self._lanes.get(key)):
                lane = self._lanes[key] = _Lane()
            lane.unfinished += 1
            lane.waiting.put((future, work, rivals))
            if lane.threads < min(self._width, lane.unfinished):
                lane.threads += 1
                threading.Thread(None, self._serve, self._name, (key, lane), daemon=True).start()
        return future

    def _serve(self, key: Hashable, lane: _Lane) -> None:
        while True:
            try:
                self._run(lane, *lane.waiting.get(timeout=LINGER_SECONDS))
            except queue.Empty:
                with self._lock:
                    if lane.waiting.empty():
                        lane.threads -= 1
                        if not lane.threads:
                            del self._lanes[key]
                        return

    def _run(self, lane: _Lane, future: Future[T], work: Callable[[], T], rivals: int) -> None:
        rest = lane.paid_until - time.monotonic() - BURST_SECONDS * (1 + rivals)
        if rivals and rest > 0 and not future.cancelled():
            time.sleep(min(rest, LONGEST_CHARGE_SECONDS * rivals))
        started = time.monotonic()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # llguidance's panics are no Exception
                future.set_exception(error)
                del future, work  # or the traceback would keep them, and they it
        charge = min(time.monotonic() - started, LONGEST_CHARGE_SECONDS) * (1 + rivals)
        with self._lock:
            lane.unfinished -= 1
            if rivals:
                lane.paid_until = max(lane.paid_until, started) + charge
