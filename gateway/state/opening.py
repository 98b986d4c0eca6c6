"""Picks where the index, the ledger and the shelves live."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from gateway.config.settings import Settings
from gateway.state.in_redis import RedisIndex, RedisLedger
from gateway.state.index import Index
from gateway.state.ledger import Ledger
from gateway.state.on_disk import DiskRecords, read_records
from gateway.state.redis_link import RedisLink
from gateway.state.shelves import Shelves
from gateway.state.shelves_in_redis import RedisShelves


class State:
    def __init__(self, settings: Settings, *, is_visiting: bool = False) -> None:
        """A visitor, such as `doctor`, learns what a gateway knows and leaves its file alone."""
        self.is_visiting = is_visiting
        self.redis = RedisLink(settings.redis.get_secret_value()) if settings.redis else None
        self.index = RedisIndex(self.redis) if self.redis and not is_visiting else Index()
        self.shelves = RedisShelves(self.redis) if self.redis else Shelves()
        self._disk: DiskRecords | None = None
        if self.redis:
            self.ledger: Ledger = RedisLedger(self.redis)
        elif is_visiting:
            self.ledger = Ledger(read_records(settings.cache_dir))
        else:
            self._disk = DiskRecords(settings.cache_dir)
            self.ledger = Ledger(self._disk)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if self.redis:
                await self.redis.start()
                stack.push_async_callback(self.redis.close)
            if self._disk is not None:
                stack.callback(self._disk.close)
            yield
