"""Stand-ins, for behaviour that a real server cannot be made to show."""

import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from aiohttp import web

from bench.servers import free_port


@contextmanager
def background_loop():
    """Gives a function that runs a coroutine on an event loop of its own."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def fake_server(routes):
    app, port = web.Application(client_max_size=2**27), free_port()
    app.add_routes(routes)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    with background_loop() as run:
        run(runner.setup())
        run(web.TCPSite(runner, "127.0.0.1", port).start())
        try:
            yield SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}")
        finally:
            run(runner.cleanup())
