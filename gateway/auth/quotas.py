"""A key's limits on concurrency and on tokens a minute, across all replicas."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from engine.protocol.errors import RequestError
from gateway.auth.keys import User, digest
from gateway.state.ledger import Ledger


class Quotas:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._prepaying = defaultdict[str, asyncio.Lock](asyncio.Lock)

    @asynccontextmanager
    async def running(self, user: User) -> AsyncIterator[None]:
        if user.max_concurrent is None:
            yield
            return
        if not await self._ledger.lease(_account(user), user.max_concurrent):
            raise _refusal(f"This key may have {user.max_concurrent} requests at once.", 1)
        try:
            yield
        finally:
            self._ledger.release(_account(user))
        await self._ledger.settle()

    async def check_allowance(self, user: User) -> None:
        if limit := user.tokens_per_minute:
            excess = await self._ledger.debt(_account(user), limit) - limit
            if excess >= 0:
                seconds = math.floor(excess * 60 / limit) + 1
                raise _refusal(f"This key has used its {limit} tokens a minute.", seconds)

    async def prepay(self, user: User, tokens: int) -> None:
        """One at a time, or requests that arrive together would all find the same allowance."""
        async with self._prepaying[user.name]:
            await self.check_allowance(user)
            self.spend(user, tokens)

    def spend(self, user: User, tokens: int) -> None:
        if user.tokens_per_minute and tokens:
            self._ledger.spend(_account(user), tokens, user.tokens_per_minute)


def _account(user: User) -> str:
    return f"key/{digest(user.name)[:32]}"


def _refusal(message: str, retry_after: int) -> RequestError:
    return RequestError(message, status=429, code="rate_limit_exceeded", retry_after=retry_after)
