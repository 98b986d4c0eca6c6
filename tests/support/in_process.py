"""A gateway inside the test's own process, so that a test can shorten its waits."""

import tempfile
from contextlib import AsyncExitStack, contextmanager
from types import SimpleNamespace

from aiohttp.test_utils import TestServer

from gateway.app import Gateway
from gateway.config.settings import Settings
from tests.support.fakes import background_loop


@contextmanager
def gateway_in_process(**settings):
    stack = AsyncExitStack()

    async def start():
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        gateway = Gateway(Settings(cache_dir=cache, threads=1, **settings))
        await stack.enter_async_context(gateway.running())
        port = (await stack.enter_async_context(TestServer(gateway.application()))).port
        return SimpleNamespace(gateway=gateway, port=port, url=f"http://127.0.0.1:{port}")

    with background_loop() as run:
        try:
            yield run(start())
        finally:
            run(stack.aclose())
