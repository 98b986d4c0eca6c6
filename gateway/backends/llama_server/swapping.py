"""A llama-server in router mode, which loads its models on demand and unloads them to make room.

The gateway loads a model itself before it sends a request, so that the new process is examined
while it is quiet. It first lets the requests of the model that will be unloaded finish.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass

from engine.protocol.errors import RequestError
from gateway.backends.client import StaleError
from gateway.backends.endpoint import Endpoint

RETRY_SECONDS = 30
LOOK_AGAIN_SECONDS = 0.1


class ModelSwapper:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._requests = defaultdict[str, set[asyncio.Future[None]]](set)
        self._last_used = defaultdict[str, float](float)
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._reloading = Counter[str]()
        self._one_load = asyncio.Lock()
        self._leaving: str | None = None

    def needs_swap(self, model: str) -> bool:
        return not self._is_ready(model) and self._is_full

    @asynccontextmanager
    async def keeping(self, model: str) -> AsyncIterator[None]:
        """No other request of this gateway unloads the model meanwhile."""
        done = asyncio.get_running_loop().create_future()
        self._requests[model].add(done)
        try:
            if not self._is_ready(model):
                await self._wait_for_load(model)
            yield
        finally:
            self._last_used[model] = time.monotonic()
            self._requests[model].discard(done)
            done.set_result(None)

    async def reload(self, model: str) -> None:
        """For a request whose model somebody else has unloaded."""
        if model not in self._loaded:
            self._reloading[model] += 1
            try:
                async with self.keeping(model):
                    pass
            finally:
                self._reloading[model] -= 1

    @property
    def _loaded(self) -> list[str]:
        backends = self._endpoint.backends
        return [backend.profile.remote_model for backend in backends if backend.driver.is_loaded]

    @property
    def _is_full(self) -> bool:
        limits = [backend.profile.most_loaded for backend in self._endpoint.backends]
        return 0 < max(limits, default=0) <= len(self._loaded)

    def _is_ready(self, model: str) -> bool:
        return model in self._loaded and model != self._leaving

    async def _wait_for_load(self, model: str) -> None:
        if model not in self._loads:
            self._loads[model] = load = asyncio.create_task(self._load(model))
            load.add_done_callback(lambda _: load.cancelled() or load.exception())
        await asyncio.shield(self._loads[model])

    async def _load(self, model: str) -> None:
        try:
            async with self._one_load:
                try:
                    await self._swap_in(model)
                finally:
                    self._leaving = None
        finally:
            del self._loads[model]

    async def _swap_in(self, model: str) -> None:
        deadline = None
        while model not in self._loaded and self._requests[model]:
            if deadline:
                await asyncio.sleep(LOOK_AGAIN_SECONDS)
                if time.monotonic() > deadline:
                    message = f"The server does not keep {model} loaded."
                    raise RequestError(message, status=503, retry_after=5)
            await self._drain_least_recently_used()
            with suppress(StaleError):  # an older router still lists a process that is stopping
                await self._endpoint.client.get("/props", model=model)
            await self._endpoint.check()
            deadline = deadline or time.monotonic() + RETRY_SECONDS

    async def _drain_least_recently_used(self) -> None:
        """An older router would cut its requests off, and a newer one would wait for a lull."""
        if not self._is_full:
            return
        leaving = min(self._loaded, key=lambda m: (bool(self._requests[m]), self._last_used[m]))
        # Those who are waiting for a load of their own would never finish.
        running = set() if leaving in self._loads else set(self._requests[leaving])
        self._leaving = leaving
        while running and leaving in self._loaded and not self._reloading[leaving]:
            _, running = await asyncio.wait(running, timeout=LOOK_AGAIN_SECONDS)


@dataclass(frozen=True)
class RoutedModel:
    swapper: ModelSwapper
    name: str

    @property
    def needs_swap(self) -> bool:
        return self.swapper.needs_swap(self.name)

    def keeping(self) -> AbstractAsyncContextManager[None]:
        return self.swapper.keeping(self.name)

    async def reload(self) -> None:
        await self.swapper.reload(self.name)
