"""`warmslot serve` and `warmslot worker`: the commands that run until they are told to stop."""

import argparse
import asyncio
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from itertools import count
from typing import Any

from aiohttp import web

from engine.protocol import machine
from engine.protocol.errors import StartupError
from engine.protocol.settings import ModelSettings
from engine.protocol.survey import Memory
from gateway.app import Gateway
from gateway.backends.local.launcher import Grant
from gateway.backends.local.workers import WorkerLauncher
from gateway.cli.flags import Commands, command, settings_of
from gateway.cli.summary import summary
from gateway.config.settings import Settings
from gateway.observe.output import Output
from gateway.request import allocator

WORKER_SETTINGS = (
    "model", "host", "port", "api_key", *ModelSettings.model_fields,
    "cache_ram", "cache_disk", "cache_dir", "chat_template_file", "drain_seconds",
)  # fmt: skip
IDLE_CONNECTION_SECONDS = 75
UNREAD_SECONDS = 120
LAST_WORDS_SECONDS = 0.5
SWITCH_SECONDS = 0.0002  # the loop waits this long for a busy thread, after each system call


def add_commands(commands: Commands) -> None:
    command(commands, "serve", serve, Settings.model_fields)
    command(commands, "worker", worker, WORKER_SETTINGS)


async def serve(arguments: argparse.Namespace) -> None:
    """Run the gateway."""
    settings = settings_of(arguments)
    stdout, stderr = Output(sys.stdout.fileno()), Output(sys.stderr.fileno())
    gateway = Gateway(settings, arguments.config, {"stdout": stdout, "stderr": stderr})
    _log_to(stdout, stderr)
    sys.setswitchinterval(SWITCH_SECONDS)
    _allow_many_connections()
    allocator.configure()
    runner = web.AppRunner(
        gateway.application(),
        handler_cancellation=True,  # a client that disconnects cancels its request
        access_log=None,
        keepalive_timeout=IDLE_CONNECTION_SECONDS,
        shutdown_timeout=LAST_WORDS_SECONDS,
    )
    await runner.setup()
    # Listening comes first, so that a taken port is reported before a long download.
    listener = _listen(settings)
    site = web.SockSite(runner, listener, backlog=2048)
    await site.start()

    async def run(stop: asyncio.Event) -> None:
        async with gateway.running():
            stderr.say(summary(gateway, listener.getsockname()[1]))
            await stop.wait()
            await site.stop()
            await gateway.drain()
            await runner.cleanup()

    await _until_signalled(run, has_started=lambda: gateway.is_ready)


async def worker(arguments: argparse.Namespace) -> None:
    """Run one engine worker, for a gateway on another machine to use as an upstream."""
    settings = settings_of(arguments)
    if len(settings.model) != 1 or settings.model[0].command:
        raise StartupError("A worker serves one --model.")
    # Whoever calls a worker names the cache scope, so only the gateway may.
    if settings.api_key is None:
        raise StartupError("A worker needs --api-key, which the gateway gives as --upstream-key.")
    _listen(settings).close()
    if settings.notice:
        print(settings.notice, file=sys.stderr)
    model = settings.local_models()[0].model_copy(update={"workers": 1})
    launcher = WorkerLauncher(model, settings, count())
    [supervisor] = launcher.supervisors
    address = {
        "host": settings.host,
        "port": settings.port,
        "key": settings.api_key.get_secret_value(),
        "drain_seconds": settings.drain_seconds,
    }
    started = asyncio.Event()

    async def run(stop: asyncio.Event) -> None:
        try:
            await launcher.fetch()
            launcher.configure(Grant(Memory(ram=machine.available_memory())))
            supervisor.settings = supervisor.settings.model_copy(update=address)
            await supervisor.start()
            started.set()
            print(
                f"{model.served_name} is served on {settings.host}:{settings.port}", file=sys.stderr
            )
            restarting = asyncio.create_task(supervisor.keep_running(lambda: None))
            await stop.wait()
            restarting.cancel()
        finally:
            await supervisor.stop()

    await _until_signalled(run, has_started=started.is_set)


async def _until_signalled(
    run: Callable[[asyncio.Event], Coroutine[Any, Any, None]], has_started: Callable[[], bool]
) -> None:
    """The first signal asks for a clean stop. One during start-up, or a second, does not wait."""
    stop = asyncio.Event()
    running = asyncio.create_task(run(stop))

    def on_signal() -> None:
        if stop.is_set() or not has_started():
            running.cancel()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    with suppress(asyncio.CancelledError):
        await running


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise StartupError(
            f"Cannot listen on {settings.host} port {settings.port}: {reason}"
        ) from None
    if sys.platform == "linux":  # drops a connection whose client has stopped reading for good
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
    return listener


def _log_to(stdout: Output, stderr: Output) -> None:
    stderr.setFormatter(logging.root.handlers[0].formatter)
    logging.root.handlers = [stderr]
    requests = logging.getLogger("warmslot.requests")
    requests.addHandler(stdout)
    requests.setLevel(logging.INFO)
    requests.propagate = False
    # Its messages about malformed requests quote their bytes, keys included.
    logging.getLogger("aiohttp.server").disabled = True


def _allow_many_connections() -> None:
    """A stream takes two descriptors, and the usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
