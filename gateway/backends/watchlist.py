"""The addresses that are being watched, each by a task of its own."""

import asyncio
from contextlib import suppress
from typing import Any

from engine.protocol.errors import RequestError
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError, Client
from gateway.backends.driver import Surroundings
from gateway.backends.drivers import Drivers
from gateway.backends.endpoint import Endpoint
from gateway.backends.profile import Profile
from gateway.tasks import Tasks

LOOK_AGAIN_SECONDS = 0.05
SAVE_SECONDS = 60


class Watchlist:
    def __init__(self, surroundings: Surroundings) -> None:
        self.endpoints: dict[Endpoint, asyncio.Task[None]] = {}
        self._surroundings = surroundings
        self._drivers = Drivers(surroundings)
        self._tasks = Tasks()

    def backend(self, name: str, client: Client, profile: Profile, **traits: Any) -> Backend:
        backend = Backend(name, client, profile, **traits)
        backend.driver = self._drivers.make(backend)
        return backend

    def add(self, name: str, client: Client, **traits: Any) -> Endpoint:
        def make_backend(profile: Profile) -> Backend:
            return self.backend(name, client, profile, **traits)

        index, changed = self._surroundings.state.index, self._surroundings.changed
        endpoint = Endpoint(name, client, make_backend, index, changed)
        self.endpoints[endpoint] = self._tasks.spawn(endpoint.watch())
        return endpoint

    async def remove(self, endpoint: Endpoint) -> None:
        """It gets no more requests. Those that it has finish, and then it saves its cache."""
        watching = self.endpoints.pop(endpoint)
        try:
            while any(backend.load.active for backend in endpoint.backends):  # noqa: ASYNC110
                await asyncio.sleep(LOOK_AGAIN_SECONDS)
            with suppress(BackendError, RequestError, TimeoutError):
                async with asyncio.timeout(SAVE_SECONDS):
                    for backend in endpoint.backends:
                        await backend.driver.save_cache()
        finally:
            watching.cancel()
            await asyncio.wait([watching])
            await endpoint.client.close()

    async def close(self) -> None:
        await self._tasks.cancel()
        await asyncio.gather(*(endpoint.client.close() for endpoint in self.endpoints))
