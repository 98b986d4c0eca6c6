"""The shelves in Redis. They have no local copy: another replica may have deleted an entry."""

import asyncio
import secrets
from collections.abc import Collection
from typing import Any

from gateway.state.redis_link import RedisLink, Script
from gateway.state.redis_primary import FAILURES
from gateway.state.shelves import (
    BOOKKEEPING_BYTES,
    BUDGET_BYTES,
    KEPT_SECONDS,
    Entry,
    TooLargeError,
    UnavailableError,
)
from gateway.tasks import timeout_while_awake

SCRIPT = Script("shelves.lua")
WAIT_SECONDS = 3.0
CONNECTIONS = 8  # the link's own questions need the rest of the pool


class RedisShelves:
    """Each call is one round trip. Entries can be large, so they never ride with questions."""

    def __init__(
        self, link: RedisLink, budget: int = BUDGET_BYTES, seconds: float = KEPT_SECONDS
    ) -> None:
        self._link = link
        self._settings = (budget, round(seconds * 1000), BOOKKEEPING_BYTES)
        self._connections = asyncio.Semaphore(CONNECTIONS)

    async def write(self, entries: Collection[Entry]) -> bool:
        return bool(await self._run("write", *(field for entry in entries for field in entry)))

    async def read(self, names: Collection[str], limit: int) -> dict[str, bytes]:
        found = await self._run("read", limit, *names)
        if found is None:
            raise TooLargeError
        return {name.decode(): data for name, data in found}

    async def delete(self, names: Collection[str]) -> bool:
        return bool(await self._run("delete", *names))

    async def _run(self, *operation: object) -> Any:
        if not self._link.is_up:
            raise UnavailableError
        call_id = secrets.token_hex(8)
        try:
            async with timeout_while_awake(WAIT_SECONDS), self._connections:
                return await self._link.evaluate(SCRIPT, *self._settings, call_id, *operation)
        except FAILURES as error:
            raise UnavailableError from error
