"""Runs a worker until its supervisor closes its standard input, or dies."""

import asyncio
import hmac
import os
import sys
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from engine.protocol.drain import Drain
from engine.protocol.errors import Json, RequestError, StartupError
from engine.protocol.settings import MAX_BODY_BYTES, WorkerSettings
from engine.protocol.web import json_response
from engine.server.embeddings import Embeddings
from engine.server.feed import Feed
from engine.server.generation import Generation
from engine.server.helpers import Helpers
from engine.server.inspection import Inspection
from engine.server.upkeep import Trimmer, die_if_hung
from engine.worker.loading import Loaded
from engine.worker.submission import Submitter
from engine.worker.watchdog import Watchdog, processor_clock
from engine.worker.worker import Worker


async def serve(loaded: Loaded, until: asyncio.Event) -> None:
    settings, requests = loaded.settings, Drain()
    async with _routes(loaded, requests) as routes:
        middlewares = [_trimming(), _guard(settings)]
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=middlewares)
        app.add_routes([*routes, web.get("/health", _health)])
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.05
        )
        await runner.setup()
        if settings.socket:
            await web.UnixSite(runner, settings.socket, backlog=1024).start()
        else:
            await web.TCPSite(runner, settings.host, settings.port, backlog=1024).start()
        print("ready", flush=True)
        await until.wait()
        await requests.finish_within(settings.drain_seconds)
        await runner.cleanup()
        if settings.socket:  # a gateway that was killed cannot tidy up
            with suppress(OSError):
                settings.socket.unlink(missing_ok=True)
                settings.socket.parent.rmdir()


@asynccontextmanager
async def _routes(loaded: Loaded, requests: Drain) -> AsyncIterator[list[web.RouteDef]]:
    if loaded.model.is_embedding:
        if loaded.settings.lora:
            raise StartupError(f"{loaded.settings.name}: only a chat model can have LoRA adapters.")
        embeddings = Embeddings(loaded)
        watching = asyncio.create_task(die_if_hung(embeddings.watchdog))
        yield [*embeddings.routes(), _adapter_route([])]
        watching.cancel()
        return
    feed = Feed()
    # One thread computes, from the first probe on. A second would get OpenMP threads of its own,
    # and with more of those than cores they sleep at every barrier, which costs a third.
    in_decode_thread = partial(
        asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1, "decode")
    )
    worker = await in_decode_thread(Worker, loaded, feed.publish)
    submitter, helpers = Submitter(worker), Helpers()
    clock = await in_decode_thread(processor_clock)
    watchdog = Watchdog(worker.loop.pulse, clock, on_gpu=loaded.gpu_memory is not None)
    watching = asyncio.create_task(die_if_hung(watchdog))
    decoding = in_decode_thread(_or_die, worker.loop.run)
    feeding = asyncio.create_task(feed.run(worker.tiers.stores))

    try:
        yield [
            *Generation(worker, submitter, helpers, requests).routes(),
            *Inspection(worker, submitter, helpers).routes(),
            web.get("/cache/events", feed.serve),
            _adapter_route(worker.adapters.listing),
        ]
    finally:
        watching.cancel()  # the supervisor has a deadline of its own for the last save
        worker.loop.stop()
        await decoding
        feeding.cancel()


def _adapter_route(listing: list[Json]) -> web.RouteDef:
    async def answer(_: web.Request) -> web.Response:
        return json_response(listing)

    return web.get("/lora-adapters", answer)


def _or_die(run: Callable[[], None]) -> None:
    """A worker that answers but does not decode would hang its clients. Better to be restarted."""
    try:
        run()
    except Exception:
        traceback.print_exc(file=sys.stderr)
        os._exit(1)


async def _health(_: web.Request) -> web.Response:
    return json_response({"status": "ok"})


def _trimming() -> Middleware:
    trimmer = Trimmer()

    @web.middleware
    async def trimming(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        finally:
            trimmer.note(request.content.total_bytes + request.writer.output_size)

    return trimming


def _guard(settings: WorkerSettings) -> Middleware:
    expected = f"Bearer {settings.key}".encode()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            is_open = not settings.key or request.path == "/health"
            if not (is_open or hmac.compare_digest(given, expected)):
                raise RequestError("This worker needs its key.", status=401)
            return await handler(request)
        except web.HTTPNotFound:
            error = RequestError(f"The model {settings.name} cannot serve {request.path}.")
            return json_response(error.body(), error.status)
        except RequestError as error:
            return json_response(error.body(), error.status)

    return guard
