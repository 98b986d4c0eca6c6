"""Puts the gateway together."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from engine.protocol.errors import StartupError
from engine.protocol.web import json_response
from gateway import dialects
from gateway.auth.callers import require_admin
from gateway.auth.keys import Keyring
from gateway.backends.fleet import Fleet
from gateway.backends.registry import Registry
from gateway.config.settings import Settings
from gateway.dialects.responses import SHELVES
from gateway.http import warming
from gateway.http.access import Access
from gateway.http.inspection import Inspection
from gateway.http.passthrough import Passthrough
from gateway.http.relay import Relay
from gateway.http.service import GatewayService
from gateway.observe.dashboard import Dashboard
from gateway.observe.journal import Journal
from gateway.observe.metrics import Metrics
from gateway.observe.output import Output
from gateway.request.budget import Budget
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.intake import Intake
from gateway.routing.retries import Retries
from gateway.state.opening import State
from gateway.tasks import Tasks


def check(settings: Settings, keyring: Keyring) -> None:
    """What must hold before anything is started."""
    if not (settings.model or settings.upstream):
        raise StartupError("Nothing to serve: give a --model or an --upstream.")
    if not (settings.is_loopback or keyring.is_locked or settings.allow_anonymous):
        raise StartupError(
            f"Anyone who can reach {settings.host} could use the gateway. Add a key with "
            "`warmslot keys add`, or pass --allow-anonymous."
        )
    pinned = sum(model.pin for model in settings.model)
    if 0 < settings.models_max < min(pinned + 1, len(settings.model)):
        raise StartupError(f"models_max leaves no room beside the {pinned} pinned models.")
    served = [name for model in settings.model for name in (model.served_name, *model.alias)]
    aliases, default = settings.aliases, settings.default_model
    for name in [*aliases.values(), *([default] if default and default not in aliases else [])]:
        # An upstream's models may yet appear.
        if not settings.upstream and name.lower() not in map(str.lower, served):
            raise StartupError(f"There is no model '{name}'. The models are: {', '.join(served)}")


class Gateway:
    def __init__(
        self,
        settings: Settings,
        config_file: Path | None = None,
        outputs: Mapping[str, Output] | None = None,
    ) -> None:
        self.settings = settings
        self.is_ready = False
        self.keyring = Keyring(settings, config_file)
        check(settings, self.keyring)
        self._state = state = State(settings)
        self.redis = state.redis
        self.fleet = Fleet(settings, state, self.keyring, config_file and config_file.parent)
        registry = Registry(settings, self.fleet)
        self._dispatcher = dispatcher = Dispatcher(self.fleet, registry, state, settings.max_queue)
        retries, intake = Retries(dispatcher, registry, self.fleet), Intake(settings, registry)
        self._budget = Budget()
        self._metrics = Metrics(self.fleet, dispatcher, self.redis)
        self._metrics.watch_own(self._budget, outputs or {})
        self.journal = Journal(self._metrics.observe_gap)
        self.journal.listeners.append(self._metrics.count)
        self._dashboard = Dashboard(self.journal, self.fleet, dispatcher)
        self._relay = Relay(intake, dispatcher, retries, self.journal)
        self._passthrough = Passthrough(registry, retries, self.journal)
        self._inspection = Inspection(intake, registry, dispatcher)
        self._service = GatewayService(self._relay, registry, self._inspection)
        self._warming = warming.Warming(self.fleet, intake, retries, self.keyring)
        self.journal.listeners.append(self._warming.note)
        self._warm_prompts = [body for file in settings.warm for body in warming.read_prompts(file)]

    def application(self) -> web.Application:
        access = Access(self.settings, self.keyring, self._budget)
        app = web.Application(middlewares=[access.middleware()])
        app[SHELVES] = self._state.shelves
        app.on_response_prepare.append(access.add_cors_headers)
        app.add_routes(
            [
                *dialects.routes(self._service),
                *self._inspection.routes(),
                *self._dashboard.routes(),
                *self._passthrough.routes(),
                web.post("/warm", self._warming.handle),
                web.get("/metrics", self._serve_metrics),
                web.get("/health", self._health),
                web.get("/v1/health", self._health),
                web.get("/", self._greet),
            ]
        )
        return app

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._state.running())
            dispatching, warmers = Tasks(), Tasks()
            stack.push_async_callback(dispatching.cancel)
            dispatching.spawn(self._dispatcher.run())
            dispatching.spawn(self._dispatcher.keep_looking_up())
            await stack.enter_async_context(self.fleet.running())
            stack.push_async_callback(warmers.cancel)
            if self._warm_prompts:
                await self._warming.warm_what_is_new(self._warm_prompts)
            warmers.spawn(self._warming.keep_warm(self._warm_prompts))
            self.is_ready = True
            yield

    async def drain(self) -> None:
        self.is_ready = False
        await self._relay.drain(self.settings.drain_seconds)

    async def _serve_metrics(self, request: web.Request) -> web.Response:
        require_admin(request)
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=await self._metrics.exposition(), headers=headers)

    async def _health(self, _: web.Request) -> web.Response:
        """Anyone may ask, so upstreams are counted and not named."""
        up = sum(endpoint.problem is None for endpoint in self.fleet.endpoints)
        states = {model.state for model in self.fleet.models.values()}
        can_serve = self.is_ready and (up > 0 or bool(states - {"ready", "failed"}))
        is_whole = up == len(self.fleet.endpoints) and "failed" not in states
        is_whole &= not self.redis or self.redis.is_up
        body = {
            "status": ("ok" if is_whole else "degraded") if can_serve else "unavailable",
            "backends": {"up": up, "down": len(self.fleet.endpoints) - up},
            "workers": {
                name: {"state": one.state, "restarts": one.restarts}
                for name, one in self.fleet.supervisors.items()
            },
        }
        redis = {"redis": "up" if self.redis.is_up else "down"} if self.redis else {}
        return json_response(body | redis, 200 if can_serve else 503)

    async def _greet(self, _: web.Request) -> web.Response:
        return web.Response(text="Warmslot is running. Operators: see /dashboard\n")
