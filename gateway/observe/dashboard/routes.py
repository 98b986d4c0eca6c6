"""The page's files, which are open to anyone, and its data, which is for admins."""

import asyncio
import itertools
import time
from functools import partial
from pathlib import Path

from aiohttp import web

from engine.protocol.errors import Json, RequestError
from engine.protocol.web import json_response
from gateway.auth.callers import require_admin
from gateway.backends.backend import Backend
from gateway.backends.endpoint import Endpoint
from gateway.backends.fleet import Fleet
from gateway.observe.dashboard.history import SPANS, Series
from gateway.observe.journal import Journal
from gateway.routing.dispatcher import Dispatcher

STATIC = Path(__file__).parent / "static"
OPEN_FOLDER = "/dashboard/static/"
SHOWN_REQUESTS = 50
POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser itself then refuses to turn any string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
FILE_HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Dashboard:
    def __init__(self, journal: Journal, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._recent = journal.recent
        self._queue = dispatcher.queue
        self._running = dispatcher.running
        self._fleet = fleet
        self._series = {span: Series(span) for span in SPANS}
        journal.listeners.extend(series.count for series in self._series.values())

    def routes(self) -> list[web.RouteDef]:
        files = {OPEN_FOLDER + file.name: file for file in STATIC.iterdir()}
        files["/dashboard"] = files.pop(OPEN_FOLDER + "index.html")
        return [
            *(web.get(path, partial(_serve_file, file)) for path, file in files.items()),
            web.get("/dashboard/data", self._serve_data),
        ]

    async def _serve_data(self, request: web.Request) -> web.Response:
        require_admin(request)
        span = self._span(request.query.get("span"))
        described = await asyncio.gather(*map(self._endpoint, self._fleet.endpoints))
        absent = (
            {"name": model.name, "state": model.state, "problem": model.problem}
            for model in self._fleet.models.values()
            if not model.endpoints
        )
        data = {
            "backends": list(itertools.chain(*described, absent)),
            "queued": len(self._queue),
            "span": span,
            "spans": SPANS,
            **self._series[span].describe(time.time()),
            "recent": list(reversed(self._recent))[:SHOWN_REQUESTS],
        }
        return json_response(data, headers={"Cache-Control": "no-store"})

    async def _endpoint(self, endpoint: Endpoint) -> list[Json]:
        state = {"name": endpoint.name, "problem": endpoint.problem}
        return [state | await self._backend(backend) for backend in endpoint.backends] or [state]

    async def _backend(self, backend: Backend) -> Json:
        profile, driver = backend.profile, backend.driver
        about: Json = {"kind": profile.kind, "model": profile.model, "team": backend.team}
        if backend.is_up:
            about |= await driver.describe_cache([a for a in self._running if a.backend is backend])
            about |= {"context": profile.context, "speed": backend.load.measured_speed}
        return about | {"advice": driver.advice()}

    def _span(self, asked: str | None) -> int:
        """Unless one is asked for, the shortest that has anything to show."""
        if asked is None:
            in_use = (span for span in SPANS if not self._series[span].is_empty(time.time()))
            return next(in_use, SPANS[0])
        if asked not in map(str, SPANS):
            raise RequestError(f"span: must be one of {', '.join(map(str, SPANS))}", param="span")
        return int(asked)


async def _serve_file(file: Path, _: web.Request) -> web.FileResponse:
    return web.FileResponse(file, headers=FILE_HEADERS)
