"""Lets the requests in progress finish before a server stops."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from engine.protocol.errors import RequestError


class Drain:
    def __init__(self) -> None:
        self._deadlines: set[asyncio.Timeout] = set()
        self._is_draining = False
        self._is_empty = asyncio.Event()

    @asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        """Raises a 503 for a request that comes too late, or runs too long."""
        stopping = RequestError("The server is shutting down.", status=503, retry_after=1)
        if self._is_draining:
            raise stopping
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            if deadline.expired():
                raise stopping from None
            raise
        finally:
            self._deadlines.discard(deadline)
            if self._is_draining and not self._deadlines:
                self._is_empty.set()

    async def finish_within(self, seconds: float) -> None:
        self._is_draining = True
        for deadline in self._deadlines:
            deadline.reschedule(asyncio.get_running_loop().time() + seconds)
        if self._deadlines:
            await self._is_empty.wait()
