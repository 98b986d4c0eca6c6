"""A worker picks its own slots and keeps scopes apart itself. We only follow what it holds."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import orjson

from engine.protocol.blocks import unpack
from engine.protocol.events import CacheEvent
from gateway.backends.client import BackendError
from gateway.backends.driver import Driver, takes_late_system


class WorkerDriver(Driver):
    _feed: asyncio.Task[None] | None = None

    async def probe(self) -> None:
        await super().probe()
        if "completion" in self.backend.capabilities:
            self.takes_late_system = await takes_late_system(self.backend)

    def keep_watching(self, on_lost: Callable[[], None]) -> None:
        if "completion" in self.backend.capabilities and (not self._feed or self._feed.done()):
            self._feed = asyncio.create_task(self._follow_cache(on_lost))

    def stop_watching(self) -> None:
        if self._feed:
            self._feed.cancel()

    def summary(self) -> str:
        return "a Warmslot worker, with nothing to tune"

    def owners(self) -> list[str]:
        return [self.backend.owner, *filter(None, [self._disk_owner])]

    @property
    def _disk_owner(self) -> str | None:
        disk = self.backend.profile.engine.get("disk")
        return f"disk/{disk}" if disk else None

    async def _follow_cache(self, on_lost: Callable[[], None]) -> None:
        with suppress(BackendError):
            async with self.backend.client.open("GET", "/cache/events") as response:
                async for line in response.content:
                    place, change, blocks = orjson.loads(line)
                    owner = self._disk_owner if place == "disk" else None
                    self.index.change(
                        owner or self.backend.owner, CacheEvent(place, change, unpack(blocks))
                    )
                    if len(line) > 2**14:
                        await asyncio.sleep(0)  # a large disk tier must not hold up the streams
        on_lost()
