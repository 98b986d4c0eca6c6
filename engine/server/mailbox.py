"""Carries items from other threads to one reader on the event loop."""

import asyncio
import math
import time
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Wakes the loop once for each burst of items, and never makes the sender wait."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._is_waking = False
        self._last_woken = -math.inf

    def post(self, item: T, *, can_wait: float = 0.0) -> None:
        """Within `can_wait` seconds of the last delivery, the item travels with the next one."""
        self._items.append(item)
        if not self._is_waking and (now := time.monotonic()) - self._last_woken >= can_wait:
            self._is_waking, self._last_woken = True, now
            self._loop.call_soon_threadsafe(self._arrived.set)

    async def take_all(self) -> list[T]:
        await self._arrived.wait()
        self._arrived.clear()
        self._is_waking = False
        return [self._items.popleft() for _ in range(len(self._items))]
