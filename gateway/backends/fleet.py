"""Every server behind the gateway, from start-up to shutdown."""

import asyncio
import ssl
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from engine.protocol.errors import StartupError
from gateway.auth.keys import Keyring
from gateway.backends.addresses import may_change, resolve
from gateway.backends.backend import Backend
from gateway.backends.client import Client
from gateway.backends.driver import Surroundings
from gateway.backends.drivers import Drivers
from gateway.backends.endpoint import Endpoint
from gateway.backends.llama_server.swapping import ModelSwapper
from gateway.backends.profile import Profile
from gateway.backends.worker.planning import plan_workers
from gateway.backends.worker.supervisor import Supervisor
from gateway.config.settings import Settings, Upstream
from gateway.state.opening import State
from gateway.tasks import Tasks

RESOLVE_SECONDS = 5.0

Watched = dict[str | None, tuple[Endpoint, asyncio.Task[None]]]


class Fleet:
    def __init__(self, settings: Settings, state: State, keyring: Keyring) -> None:
        self.endpoints: list[Endpoint] = []
        self.supervisors: dict[str, Supervisor] = {}
        self.is_started = False
        self.changed = asyncio.Event()
        """Set when a waiting request may have become able to start."""
        self._settings = settings
        self._index = state.index
        self._drivers = Drivers(Surroundings(state, keyring, lambda: self.backends, self.changed))
        self._upstreams: dict[Upstream, Watched] = {}
        self._swappers: dict[Endpoint, ModelSwapper] = {}
        self._tasks = Tasks()

    @property
    def backends(self) -> list[Backend]:
        return [backend for endpoint in self.endpoints for backend in endpoint.backends]

    def has_unknown_models(self, team: str | None) -> bool:
        """An upstream says what it serves only once one of its addresses answers."""
        return any(
            all(endpoint.problem and not endpoint.backends for endpoint, _ in watched.values())
            for upstream, watched in self._upstreams.items()
            if upstream.team in (None, team)
        )

    def suspect(self, backend: Backend) -> None:
        """A request failed there. It gets no more until a check, made at once, finds it well."""
        for endpoint in self._endpoints_of(backend):
            backend.is_up = False
            endpoint.nudge()

    async def recheck(self, backend: Backend) -> None:
        for endpoint in self._endpoints_of(backend):
            # A client that leaves must not cut a probe short.
            await asyncio.shield(self._tasks.spawn(endpoint.check()))

    def is_restarting(self, backend: Backend) -> bool:
        if backend.is_supervised:
            return not self.supervisors[backend.name].is_failing
        return any(endpoint.is_probing for endpoint in self._endpoints_of(backend))

    def swapper_of(self, backend: Backend) -> ModelSwapper:
        return self._swappers[self._endpoints_of(backend)[0]]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with tempfile.TemporaryDirectory(prefix="warmslot-") as sockets:
            try:
                await self._start(Path(sockets))
                self.is_started = True
                yield
            finally:
                await self._tasks.cancel()
                await asyncio.gather(
                    *(endpoint.client.close() for endpoint in self.endpoints),
                    *(one.stop(is_ready=self.is_started) for one in self.supervisors.values()),
                )

    def _endpoints_of(self, backend: Backend) -> list[Endpoint]:
        return [endpoint for endpoint in self.endpoints if endpoint.client is backend.client]

    async def _start(self, sockets: Path) -> None:
        for upstream in dict.fromkeys(self._settings.upstream):
            watched = self._upstreams[upstream] = {}
            await self._follow_addresses(upstream, watched)
            if may_change(upstream.url):
                self._tasks.spawn(self._keep_following(upstream, watched))
        for number, settings in enumerate(await plan_workers(self._settings)):
            name = f"worker-{number}"
            settings.socket = sockets / name
            self.supervisors[name] = Supervisor(name, settings)
        # One model at a time, so that each fits its pool to the GPU memory that is really left.
        for _, group in groupby(self.supervisors.values(), lambda one: one.settings.name):
            await asyncio.gather(*(supervisor.start() for supervisor in group))
        for name, supervisor in self.supervisors.items():
            client = Client("http://worker", unix_socket=supervisor.settings.socket)
            endpoint, _ = self._watch(name, client, is_supervised=True)
            endpoint.on_frozen = supervisor.kill
            self._tasks.spawn(supervisor.keep_running(endpoint.nudge))
        for endpoint in list(self.endpoints):
            await endpoint.checked.wait()

    def _watch(
        self, name: str, client: Client, **traits: Any
    ) -> tuple[Endpoint, asyncio.Task[None]]:
        def make_backend(profile: Profile) -> Backend:
            backend = Backend(name, client, profile, **traits)
            backend.driver = self._drivers.make(backend)
            return backend

        endpoint = Endpoint(name, client, make_backend, self._index, self.changed)
        self.endpoints.append(endpoint)
        self._swappers[endpoint] = ModelSwapper(endpoint)
        return endpoint, self._tasks.spawn(endpoint.watch())

    def _retire(self, endpoint: Endpoint, watching: asyncio.Task[None]) -> None:
        async def close_when_idle() -> None:
            try:
                while any(backend.load.active for backend in endpoint.backends):  # noqa: ASYNC110
                    await asyncio.sleep(1)
            finally:
                await endpoint.client.close()

        self.endpoints.remove(endpoint)
        del self._swappers[endpoint]
        watching.cancel()
        self._tasks.spawn(close_when_idle())

    async def _keep_following(self, upstream: Upstream, watched: Watched) -> None:
        while True:
            await asyncio.sleep(RESOLVE_SECONDS)
            await self._follow_addresses(upstream, watched)

    async def _follow_addresses(self, upstream: Upstream, watched: Watched) -> None:
        """Keep one endpoint for each machine behind the upstream's name, as they come and go."""
        # While the name does not resolve, the machines that are already known stay.
        addresses: set[str | None] = {*await resolve(upstream.url)} or {*watched} or {None}
        for gone in watched.keys() - addresses:
            self._retire(*watched.pop(gone))
        for address in sorted(addresses - watched.keys(), key=str):
            name = upstream.url.partition("://")[2] + (f"@{address}" if address else "")
            client = self._connect(upstream, address)
            traits = {"team": upstream.team, "slot_file_budget": upstream.slot_files}
            watched[address] = self._watch(name, client, **traits)

    def _connect(self, upstream: Upstream, address: str | None) -> Client:
        secret = upstream.key or self._settings.upstream_key
        key = secret.get_secret_value() if secret else None
        try:
            tls = ssl.create_default_context(cafile=upstream.ca_file) if upstream.ca_file else True
        except OSError as error:
            raise StartupError(f"Cannot use ca_file {upstream.ca_file}: {error}") from None
        return Client(upstream.url, address=address, key=key, tls=tls)
