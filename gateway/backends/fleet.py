"""Every server behind the gateway, from start-up to shutdown."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Protocol

from engine.protocol.errors import StartupError
from gateway.auth.keys import Keyring
from gateway.backends.addresses import may_change, resolve
from gateway.backends.backend import Backend
from gateway.backends.client import Client
from gateway.backends.driver import Surroundings
from gateway.backends.endpoint import Endpoint
from gateway.backends.llama_server.swapping import ModelSwapper, RoutedModel
from gateway.backends.local.manager import Manager
from gateway.backends.local.model import ManagedModel
from gateway.backends.watchlist import Watchlist
from gateway.config.settings import Settings, Upstream
from gateway.state.opening import State
from gateway.tasks import Tasks

RESOLVE_SECONDS = 5.0

Watched = dict[str | None, Endpoint]


class Loader(Protocol):
    """For a model that is loaded on demand, here or by a llama-server in router mode."""

    @property
    def needs_swap(self) -> bool:
        """If so, it is left alone while any other backend can serve."""

    def keeping(self) -> AbstractAsyncContextManager[None]: ...

    async def reload(self) -> None: ...


class Fleet:
    def __init__(
        self, settings: Settings, state: State, keyring: Keyring, folder: Path | None = None
    ) -> None:
        """Models' commands run in `folder`."""
        self.changed = asyncio.Event()
        """Set when a waiting request may have become able to start."""
        self._settings = settings
        surroundings = Surroundings(state, keyring, lambda: self.backends, self.changed)
        self._watchlist = Watchlist(surroundings)
        self._manager = Manager(settings, folder, self._watchlist)
        self.models = {model.name: model for model in self._manager.models}
        self.supervisors = {
            one.name: one for model in self.models.values() for one in model.launcher.supervisors
        }
        self._stand_ins: dict[ManagedModel, Backend] = {}
        self._upstreams: dict[Upstream, Watched] = {}
        self._swappers: dict[Endpoint, ModelSwapper] = {}
        self._tasks = Tasks()

    @property
    def endpoints(self) -> list[Endpoint]:
        return [*self._watchlist.endpoints]

    @property
    def backends(self) -> list[Backend]:
        """The upstreams' first. A local model that is not loaded has a stand-in."""
        backends = [backend for endpoint in self._swappers for backend in endpoint.backends]
        for model in self.models.values():
            own = [backend for endpoint in model.endpoints for backend in endpoint.backends]
            backends += own if model.state == "ready" else [self._stand_in(model)]
        return backends

    def has_unknown_models(self, team: str | None) -> bool:
        """An upstream says what it serves only once one of its addresses answers."""
        return any(
            all(endpoint.problem and not endpoint.backends for endpoint in watched.values())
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
        if supervisor := self.supervisors.get(backend.name):
            return not supervisor.is_failing
        return any(endpoint.is_probing for endpoint in self._endpoints_of(backend))

    def local_model(self, backend: Backend) -> ManagedModel | None:
        return self.models[backend.profile.model] if backend.is_supervised else None

    def loader_of(self, backend: Backend) -> Loader | None:
        if backend.profile.is_routed:
            swapper = self._swappers[self._endpoints_of(backend)[0]]
            return RoutedModel(swapper, backend.profile.remote_model)
        return self.local_model(backend)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            await self._start()
            yield
        finally:
            await self._tasks.cancel()
            await self._manager.stop()
            await self._watchlist.close()

    def _stand_in(self, model: ManagedModel) -> Backend:
        known = self._stand_ins.get(model)
        if known is None or known.profile is not model.profile:
            name = model.launcher.supervisors[0].name
            known = self._watchlist.backend(name, Client(""), model.profile, is_supervised=True)
            self._stand_ins[model] = known
        return known

    def _endpoints_of(self, backend: Backend) -> list[Endpoint]:
        return [endpoint for endpoint in self.endpoints if endpoint.client is backend.client]

    async def _start(self) -> None:
        for upstream in dict.fromkeys(self._settings.upstream):
            watched = self._upstreams[upstream] = {}
            await self._follow_addresses(upstream, watched)
            if may_change(upstream.url):
                self._tasks.spawn(self._keep_following(upstream, watched))
        await self._manager.start()
        for endpoint in self.endpoints:
            await endpoint.checked.wait()

    async def _keep_following(self, upstream: Upstream, watched: Watched) -> None:
        while True:
            await asyncio.sleep(RESOLVE_SECONDS)
            await self._follow_addresses(upstream, watched)

    async def _follow_addresses(self, upstream: Upstream, watched: Watched) -> None:
        """Keep one endpoint for each machine behind the upstream's name, as they come and go."""
        # While the name does not resolve, the machines that are already known stay.
        addresses: set[str | None] = {*await resolve(upstream.url)} or {*watched} or {None}
        for gone in watched.keys() - addresses:
            del self._swappers[endpoint := watched.pop(gone)]
            self._tasks.spawn(self._watchlist.remove(endpoint))
        for address in sorted(addresses - watched.keys(), key=str):
            name = upstream.url.partition("://")[2] + (f"@{address}" if address else "")
            client = self._connect(upstream, address)
            endpoint = watched[address] = self._watchlist.add(
                name, client, team=upstream.team, slot_file_budget=upstream.slot_files
            )
            self._swappers[endpoint] = ModelSwapper(endpoint)

    def _connect(self, upstream: Upstream, address: str | None) -> Client:
        secret = upstream.key or self._settings.upstream_key
        key = secret.get_secret_value() if secret else None
        try:
            tls = ssl.create_default_context(cafile=upstream.ca_file) if upstream.ca_file else True
        except OSError as error:
            raise StartupError(f"Cannot use ca_file {upstream.ca_file}: {error}") from None
        return Client(upstream.url, address=address, key=key, tls=tls)
