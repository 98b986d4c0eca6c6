"""Stand-ins, for behaviour that a real server cannot be made to show."""

import asyncio
import threading
from contextlib import contextmanager, suppress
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


@contextmanager
def cable(port, scheme="redis", delay=lambda data: 0):
    """Leads to a port, until `plug(False)` cuts it. `delay` gives the seconds that data takes."""
    writers, state = set(), SimpleNamespace(is_plugged=True)

    async def carry(reader, writer):
        writers.add(writer)
        with suppress(OSError):
            while state.is_plugged and (data := await reader.read(2**16)):
                await asyncio.sleep(delay(data))
                writer.write(data)
        writer.close()
        writers.discard(writer)

    async def connect(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            return writer.close()
        return await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async def plug(is_plugged):
        state.is_plugged = is_plugged
        for writer in () if is_plugged else writers:
            writer.close()

    with background_loop() as run:
        listener = run(asyncio.start_server(connect, "127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield SimpleNamespace(url=url, plug=lambda is_plugged: run(plug(is_plugged)))
        run(plug(False))
        run(asyncio.sleep(0.05))
        listener.close()
