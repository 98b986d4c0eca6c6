"""Watches one address: its models, whether it is alive, and what a worker has cached."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import orjson

from engine.cache.blocks import unpack
from engine.cache.events import CacheEvent
from gateway.backends import probes
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError, Client
from gateway.backends.profile import Profile, profiles
from gateway.state.index import Index

POLL_SECONDS = 2.0
POLL_WHILE_DOWN_SECONDS = 0.5
SILENCE_SECONDS = 10.0  # after which a server counts as frozen, and its requests go elsewhere
PROBE_SECONDS = 30.0
SLOT_PROBE_EVERY = 15  # polls; only while the server has been too busy to tell

log = logging.getLogger(__name__)


class Endpoint:
    def __init__(
        self,
        name: str,
        client: Client,
        make_backend: Callable[[Profile], Backend],
        index: Index,
        on_change: Callable[[], None],
    ) -> None:
        self.name = name
        self.client = client
        self.backends: list[Backend] = []
        self.problem: str | None = "not reached yet"
        self.on_frozen: Callable[[], None] = lambda: None
        self.checked = asyncio.Event()
        self._make_backend = make_backend
        self._index = index
        self._on_change = on_change
        self._feeds: dict[Backend, asyncio.Task[None]] = {}
        self._nudged = asyncio.Event()
        self._checking = asyncio.Lock()

    def nudge(self) -> None:
        """Check now instead of at the next poll."""
        self._nudged.set()

    async def watch(self) -> None:
        try:
            for poll in itertools.count(1):
                self._nudged.clear()
                await self.check(probes_slots=poll % SLOT_PROBE_EVERY == 0)
                self.checked.set()
                self._on_change()
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        POLL_WHILE_DOWN_SECONDS if self.problem else POLL_SECONDS
                    ):
                        await self._nudged.wait()
        finally:
            for backend in self.backends:
                self._retire(backend, is_gone=backend.is_supervised)

    async def check(self, *, probes_slots: bool = False) -> None:
        try:
            async with self._checking:
                async with asyncio.timeout(SILENCE_SECONDS):
                    found = await profiles(self.client)
                await self._adopt(found, probes_slots)
        except BackendError as error:
            self._go_down(str(error))
        except TimeoutError:
            self._go_down("it does not answer")
            self.client.fail_requests()
            self.on_frozen()
        else:
            if self.problem and self.checked.is_set():
                log.info("%s is up", self.name)
            self.problem = None

    async def _adopt(self, found: list[Profile], probes_slots: bool) -> None:
        current = {backend.profile: backend for backend in self.backends}
        backends = [current.get(profile) or await self._new(profile) for profile in found]
        for replaced in {*self.backends} - {*backends}:
            self._retire(replaced, is_gone=True)
        self.backends = backends
        for backend in backends:
            backend.is_up = True
            is_unknown = backend.abilities.has_slot_files and backend.abilities.keeps_slots is None
            if probes_slots and is_unknown and not backend.profile.props.get("is_sleeping"):
                await _briefly(probes.probe_slots(backend))
            is_caching = backend.profile.kind == "worker" and "completion" in backend.capabilities
            if is_caching and (backend not in self._feeds or self._feeds[backend].done()):
                self._feeds[backend] = asyncio.create_task(self._follow_cache(backend))

    async def _new(self, profile: Profile) -> Backend:
        backend = self._make_backend(profile)
        await _briefly(probes.probe(backend))
        return backend

    async def _follow_cache(self, backend: Backend) -> None:
        with suppress(BackendError):
            async with self.client.open("GET", "/cache/events") as response:
                async for line in response.content:
                    place, change, blocks = orjson.loads(line)
                    owner = backend.disk_owner if place == "disk" else None
                    self._index.change(
                        owner or backend.owner, CacheEvent(place, change, unpack(blocks))
                    )
                    if len(line) > 2**14:
                        await asyncio.sleep(0)  # a large disk tier must not hold up the streams
        self.nudge()

    def _retire(self, backend: Backend, *, is_gone: bool) -> None:
        backend.is_up = False
        if feed := self._feeds.pop(backend, None):
            feed.cancel()
        if is_gone:  # otherwise other replicas may still be using it
            self._index.forget(backend.owner)

    def _go_down(self, problem: str) -> None:
        if problem != self.problem and not any(b.is_supervised for b in self.backends):
            log.warning("%s is down: %s", self.name, problem)
        self.problem = problem
        for backend in self.backends:
            backend.is_up = False


async def _briefly(probing: Awaitable[None]) -> None:
    """A busy llama-server answers probes only between batches. That does not make it frozen.

    And a server whose answers have another shape simply lacks what was probed for.
    """
    with suppress(TimeoutError, LookupError, TypeError, ValueError, AttributeError):
        async with asyncio.timeout(PROBE_SECONDS):
            await probing
