"""Watches one address: its models, and whether it is alive."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gateway.backends.backend import Backend
from gateway.backends.client import BackendError, Client
from gateway.backends.profile import Profile, profiles
from gateway.state.index import Index
from gateway.tasks import timeout_while_awake

POLL_SECONDS = 2.0
POLL_WHILE_DOWN_SECONDS = 0.5
SILENCE_SECONDS = 10.0  # after which a server counts as frozen, and its requests go elsewhere
PROBE_SECONDS = 30.0

log = logging.getLogger(__name__)


class Endpoint:
    def __init__(
        self,
        name: str,
        client: Client,
        make_backend: Callable[[Profile], Backend],
        index: Index,
        changed: asyncio.Event,
    ) -> None:
        self.name = name
        self.client = client
        self.backends: list[Backend] = []
        self.problem: str | None = "not reached yet"
        self.served_as: str | None = None
        """The name of its model, whatever the server calls it."""
        self.on_frozen: Callable[[], None] = lambda: None
        self.checked = asyncio.Event()
        self.is_probing = False
        self._make_backend = make_backend
        self._index = index
        self._changed = changed
        self._nudged = asyncio.Event()
        self._checking = asyncio.Lock()

    def nudge(self) -> None:
        """Check now instead of at the next poll."""
        self._nudged.set()

    async def watch(self) -> None:
        try:
            while True:
                self._nudged.clear()
                await self.check()
                self.checked.set()
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        POLL_WHILE_DOWN_SECONDS if self.problem else POLL_SECONDS
                    ):
                        await self._nudged.wait()
        finally:
            for backend in self.backends:
                self._retire(backend, is_gone=backend.is_supervised)

    async def check(self) -> None:
        try:
            async with self._checking:
                async with timeout_while_awake(SILENCE_SECONDS):
                    found = await profiles(self.client)
                await self._adopt([replace(p, model=self.served_as or p.model) for p in found])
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
        self._changed.set()

    async def _adopt(self, found: list[Profile]) -> None:
        current = {backend.profile: backend for backend in self.backends}
        backends = [current.get(profile) or self._make_backend(profile) for profile in found]
        for replaced in {*self.backends} - {*backends}:
            self._retire(replaced, is_gone=True)
        for backend in backends:
            if backend.driver.wants_probing:
                await self._probe(backend)
        self.backends = backends
        for backend in backends:
            backend.is_up = backend.driver.is_probed
            backend.driver.keep_watching(self.nudge)

    async def _probe(self, backend: Backend) -> None:
        """A busy llama-server answers probes only between batches. That does not make it frozen.

        And a server whose answers have another shape simply lacks what was probed for.
        """
        backend.is_up, self.is_probing = False, True
        try:
            with suppress(TimeoutError, LookupError, TypeError, ValueError, AttributeError):
                async with asyncio.timeout(PROBE_SECONDS):
                    await backend.driver.probe()
        finally:
            self.is_probing = False

    def _retire(self, backend: Backend, *, is_gone: bool) -> None:
        backend.is_up = False
        backend.driver.stop_watching()
        if is_gone:  # otherwise other replicas may still be using it
            self._index.forget(backend.owner)

    def _go_down(self, problem: str) -> None:
        if problem != self.problem and not self.served_as:  # whose supervisor says more
            log.warning("%s is down: %s", self.name, problem)
        self.problem = problem
        for backend in self.backends:
            backend.is_up = False
