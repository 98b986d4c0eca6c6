"""Starts a process, and starts it again whenever it dies. Closing its standard input stops it."""

import asyncio
import logging
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from engine.protocol.errors import StartupError
from gateway.backends.client import Client

STEADY_SECONDS = 10  # a process that lived this long is restarted at once
BACKOFF_SECONDS = (0.25, 30.0)

log = logging.getLogger(__name__)


class Supervisor(ABC):
    stop_seconds: float

    def __init__(self, name: str) -> None:
        self.name = name
        self.restarts = 0
        self.problem: str | None = None
        self.is_failing = False
        """It cannot start, so there is no point in waiting for it."""
        self._process: Process | None = None
        self._is_ready = False

    @abstractmethod
    def connect(self) -> Client: ...

    @abstractmethod
    async def _spawn(self) -> Process: ...

    @abstractmethod
    async def _wait_until_ready(self, process: Process) -> None:
        """Raises StartupError with the reason."""

    def divide_cores(self, busy_models: int) -> None:
        """A process that can change its number of threads takes its part."""
        return

    @property
    def state(self) -> str:
        if self.problem:
            return "restarting"
        return "up" if self._is_ready else "starting" if self._process else "stopped"

    async def start(self) -> None:
        self._is_ready = False
        await self._end()
        self._process = await self._spawn()
        await self._wait_until_ready(self._process)
        self._is_ready = True

    async def keep_running(self, on_restart: Callable[[], None]) -> None:
        shortest, longest = BACKOFF_SECONDS
        delay = 0.0
        while self._process:
            started = time.monotonic()
            self.problem = f"it exited with status {await self._process.wait()}"
            if time.monotonic() - started > STEADY_SECONDS:
                delay = 0.0
            while self.problem:
                log.warning("%s: %s; restarting in %g s", self.name, self.problem, delay)
                await asyncio.sleep(delay)
                delay = min(longest, max(shortest, 2 * delay))
                self.restarts += 1
                try:
                    await self.start()
                    self.problem = None
                except (StartupError, OSError) as error:
                    self.problem = str(error)
                self.is_failing = self.problem is not None
            on_restart()

    def kill(self) -> None:
        if self._process and not self.problem:
            kill(self._process)

    async def stop(self) -> None:
        try:
            if (process := self._process) and process.stdin and self._is_ready:
                process.stdin.close()
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), self.stop_seconds)
        finally:
            await self._end()
            self.problem, self.is_failing, self._is_ready = None, False, False

    async def _end(self) -> None:
        if process := self._process:
            kill(process)
            await process.wait()
            self._process = None


async def python(*arguments: str, **options: Any) -> Process:
    """In a process group of its own, which Ctrl-C does not reach before streams have drained."""
    # -P keeps a folder named `engine` in the user's working directory from being imported.
    return await asyncio.create_subprocess_exec(
        sys.executable, "-P", *arguments, stdin=PIPE, stdout=PIPE, start_new_session=True, **options
    )


def kill(process: Process, number: int = signal.SIGKILL) -> None:
    """With whatever it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
